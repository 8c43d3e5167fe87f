"""`lyapcert check`."""

from typing import Any

import click

import lyapcert
from lyapcert.console import command


@command
@click.argument("problem")
@click.argument("network")
@click.argument("certificate")
def check(**arguments: Any) -> lyapcert.Result:
    """Check the proof in CERTIFICATE, in exact arithmetic."""
    return lyapcert.check(**arguments)
