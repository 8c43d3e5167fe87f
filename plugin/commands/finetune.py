"""`lyapcert finetune`."""

from typing import Any

import click

import lyapcert
from lyapcert.commands._certificate import certificate_option
from lyapcert.console import command


@command
@click.argument("problem")
@click.argument("network")
@click.option("-o", "--output", metavar="FILE", required=True, help="The ONNX file to write.")
@click.option("--controller-out", metavar="FILE", help="Tune the controller too, and write it.")
@certificate_option
@click.option("--seed", default=0, show_default=True, help="The same seed gives the same network.")
def finetune(**arguments: Any) -> lyapcert.Result:
    """Change the weights of NETWORK until it is proved for PROBLEM."""
    return lyapcert.finetune(**arguments)
