"""`lyapcert synthesize`."""

from typing import Any

import click

import lyapcert
from lyapcert.commands._certificate import certificate_option
from lyapcert.console import command


def _widths(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(width) for width in text.replace(",", " ").split())
    except ValueError:
        raise ValueError(f"{text!r} is not a list of whole numbers such as 8,4.") from None


@command
@click.argument("problem")
@click.option("-o", "--output", metavar="FILE", required=True, help="The ONNX file to write.")
@click.option("--widths", type=_widths, metavar="N,N", help="Train these hidden widths.")
@click.option("--best-rate", is_flag=True, help="Maximise the proved eps2.")
@click.option(
    "--method",
    type=click.Choice(["auto", "paper"]),
    default="auto",
    show_default=True,
    help="paper: train as Dai et al. (2020) do.",
)
@click.option("--controller-out", metavar="FILE", help="Tune the controller too, and write it.")
@certificate_option
@click.option("--seed", default=0, show_default=True, help="The same seed gives the same network.")
def synthesize(**arguments: Any) -> lyapcert.Result:
    """Find a proved Lyapunov network for PROBLEM, or show that it is unstable."""
    return lyapcert.synthesize(**arguments)
