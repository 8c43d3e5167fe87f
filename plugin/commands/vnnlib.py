"""`lyapcert vnnlib`."""

from typing import Any

import click

import lyapcert
from lyapcert.commands._cluster import scheduler_option
from lyapcert.console import command


@command
@click.argument("network")
@click.argument("property", required=False)
@click.option("--result", metavar="FILE", help="Write VNN-COMP's result file, or the table as CSV.")
@scheduler_option
def vnnlib(**arguments: Any) -> lyapcert.Result:
    """Decide a VNN-LIB PROPERTY of NETWORK, or run an instances.csv given alone."""
    return lyapcert.vnnlib(**arguments)
