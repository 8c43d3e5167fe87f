"""`lyapcert verify`."""

from typing import Any

import click

import lyapcert
from lyapcert.commands._certificate import certificate_option
from lyapcert.commands._cluster import scheduler_option
from lyapcert.commands._milp import bounds_option
from lyapcert.console import command


@command
@click.argument("problem")
@click.argument("network")
@click.option("--best-rate", is_flag=True, help="Also bracket the largest eps2, to 0.1%.")
@click.option(
    "--engine", type=click.Choice(["search", "milp"]), default="search", show_default=True
)
@click.option(
    "--solver", type=click.Choice(["highs", "gurobi"]), default="highs", show_default=True
)
@bounds_option
@certificate_option
@click.option("--plot", metavar="FILE", help="Draw V, trajectories and any counterexample.")
@click.option(
    "--checkpoint", metavar="FILE", help="Save a stopped search here, and resume from it."
)
@scheduler_option
def verify(**arguments: Any) -> lyapcert.Result:
    """Prove or refute that NETWORK is a Lyapunov function of PROBLEM."""
    return lyapcert.verify(**arguments)
