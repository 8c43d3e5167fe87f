"""`lyapcert attraction`."""

from typing import Any

import click

import lyapcert
from lyapcert.commands._certificate import certificate_option
from lyapcert.console import command


@command
@click.argument("problem")
@click.argument("network")
@certificate_option
@click.option("--plot", metavar="FILE", help="Draw the set, trajectories and what limits it.")
def attraction(**arguments: Any) -> lyapcert.Result:
    """Prove the largest region of attraction that is a sublevel set of NETWORK."""
    return lyapcert.attraction(**arguments)
