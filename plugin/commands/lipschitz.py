"""`lyapcert lipschitz`."""

from typing import Any

import click

import lyapcert
from lyapcert.console import command

_METHODS = ["auto", "neuron", "layer", "closed-form", "norms", "search"]


def _entries(_: click.Context, __: click.Parameter, text: str | None) -> list[str] | None:
    return None if text is None else text.split(",")


@command
@click.argument("network")
@click.option("--norm", type=click.Choice(["1", "2", "inf"]), default="2", show_default=True)
@click.option("--lower", metavar="A,B,...", callback=_entries, help="A box's lower corner.")
@click.option("--upper", metavar="A,B,...", callback=_entries, help="Its upper corner.")
@click.option(
    "--method",
    type=click.Choice(_METHODS),
    default="auto",
    help="By default, the tightest that fits the timeout.",
)
@click.option("--inputs", type=int, metavar="N", help="For a network that leaves its size open.")
def lipschitz(**arguments: Any) -> lyapcert.Result:
    """Bound the Lipschitz constant of NETWORK, everywhere or on a box."""
    return lyapcert.lipschitz(**arguments)
