"""The flag of the commands that can run on a cluster."""

import click

scheduler_option = click.option(
    "--scheduler", metavar="ADDRESS", help="Spread the work over this Dask scheduler's workers."
)
