"""`lyapcert reach`."""

from typing import Any

import click

import lyapcert
from lyapcert.console import command


@command
@click.argument("problem")
@click.option(
    "--method",
    type=click.Choice(["search", "sdp", "lipschitz"]),
    default="search",
    show_default=True,
    help="How faces are bounded: over all steps at once, by Reach-SDP, or by ReachLipBnB.",
)
@click.option(
    "--tolerance",
    type=float,
    metavar="SHARE",
    help="Refine until faces are within this share of the set's width, however long it takes. "
    "[default: 0.01 / states, with a few seconds' work at most]",
)
@click.option("--plot", metavar="FILE", help="Draw the sets over simulations.")
def reach(**arguments: Any) -> lyapcert.Result:
    """Enclose the reachable states of PROBLEM, and check its `avoid` and `goal`."""
    return lyapcert.reach(**arguments)
