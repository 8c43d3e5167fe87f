"""The flags of commands that build a MILP."""

import click

bounds_option = click.option(
    "--bounds",
    default="auto",
    show_default=True,
    metavar="METHOD",
    help="Big-M constants of a MILP: interval, lp, or auto_LiRPA's ibp, crown or alpha-crown, "
    "which may be followed by +lp.",
)
