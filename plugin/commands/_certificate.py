"""The flag of the commands that can record their proof."""

import click

certificate_option = click.option(
    "--certificate", metavar="FILE", help="If proved, write the proof for `lyapcert check`."
)
