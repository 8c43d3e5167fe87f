"""`lyapcert export`."""

from typing import Any

import click

import lyapcert
from lyapcert.commands._milp import bounds_option
from lyapcert.console import command


@command
@click.argument("problem")
@click.argument("network")
@click.option("-o", "--output", required=True, metavar="DIR", help="The folder to write into.")
@click.option(
    "--format", type=click.Choice(["mps", "lp", "vnnlib"]), default="mps", show_default=True
)
@click.option(
    "--domain",
    type=click.Choice(["box", "boundary"]),
    help="Where a MILP's state lies. [default: boundary, or box with a region]",
)
@bounds_option
def export(**arguments: Any) -> lyapcert.Result:
    """Write the Lyapunov conditions for another solver."""
    return lyapcert.export(**arguments)
