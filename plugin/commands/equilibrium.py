"""`lyapcert equilibrium`."""

from typing import Any

import click

import lyapcert
from lyapcert.console import command


@command
@click.argument("problem")
def equilibrium(**arguments: Any) -> lyapcert.Result:
    """Find the equilibrium of PROBLEM that is nearest to the one it states."""
    return lyapcert.equilibrium(**arguments)
