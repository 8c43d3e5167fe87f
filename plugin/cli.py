"""The `lyapcert` program. Each command passes its flags, as keywords, to the verb of its name."""

from typing import Any

import click

import lyapcert
from lyapcert.console import CommandGroup, command

_certificate_option = click.option(
    "--certificate", metavar="FILE", help="If proved, write the proof for `lyapcert check`."
)
_checkpoint_option = click.option(
    "--checkpoint", metavar="FILE", help="Save a stopped search here, and resume from it."
)
_level_option = click.option(
    "--level", type=float, help="Ask only about the states with V(x) <= LEVEL."
)
_slice_option = click.option(
    "--slice", metavar="A,B[,C=VALUE]", help="The states to draw. [default: every pair]"
)
_scheduler_option = click.option(
    "--scheduler", metavar="ADDRESS", help="Spread the work over this Dask scheduler's workers."
)
_bounds_option = click.option(
    "--bounds",
    default="auto",
    show_default=True,
    metavar="METHOD",
    help="Big-M constants of a MILP: interval, lp, or auto_LiRPA's ibp, crown or alpha-crown, "
    "which may be followed by +lp.",
)


def _widths(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(width) for width in text.replace(",", " ").split())
    except ValueError:
        raise ValueError(f"{text!r} is not a list of whole numbers such as 8,4.") from None


def _entries(_: click.Context, __: click.Parameter, text: str | None) -> list[str] | None:
    return None if text is None else text.split(",")


@click.group("lyapcert", cls=CommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="lyapcert")
def main() -> None:
    """Prove that a control loop is stable, and from which states.

    PROBLEM is a YAML file with the plant, the controller and a region. To begin:

    lyapcert attraction PROBLEM -o V.onnx --plot set.png

    Exit status: 0 proved, 1 refuted, 2 bad input, 3 unknown, 4 crashed.
    """


@command(main)
@click.argument("problem")
@click.argument("network", metavar="V")
@_level_option
@click.option("--best-rate", is_flag=True, help="Also bracket the largest eps2, to 0.1%.")
@click.option(
    "--engine", type=click.Choice(["search", "milp"]), default="search", show_default=True
)
@click.option(
    "--solver", type=click.Choice(["highs", "gurobi"]), default="highs", show_default=True
)
@_bounds_option
@_certificate_option
@click.option("--plot", metavar="FILE", help="Draw V, trajectories and any counterexample.")
@_slice_option
@_checkpoint_option
@_scheduler_option
def verify(**arguments: Any) -> lyapcert.Result:
    """Prove or refute that V is a Lyapunov function of PROBLEM.

    V is an ONNX file, a matrix such as "[[2, 1], [1, 1]]", or a formula of the states.
    """
    return lyapcert.verify(**arguments)


@command(main)
@click.argument("problem")
@click.argument("network", metavar="[V]", required=False)
@click.option("-o", "--output", metavar="FILE", help="Train V, and write it to this ONNX file.")
@click.option("--controller-out", metavar="FILE", help="Improve or design the controller too.")
@click.option("--seed", default=0, show_default=True, help="The seed of the training.")
@_certificate_option
@click.option("--plot", metavar="FILE", help="Draw the set, trajectories and what limits it.")
@_slice_option
@_checkpoint_option
@_scheduler_option
def attraction(**arguments: Any) -> lyapcert.Result:
    """Prove a region of attraction of PROBLEM.

    It is the largest set V(x) <= level that can be proved.
    V is an ONNX file, a matrix such as "[[2, 1], [1, 1]]", or a formula of the states.

    With -o, V is trained to make the set as large as can be: a new V, if none is given.
    """
    if arguments["output"] is None and (arguments["controller_out"] or not arguments["network"]):
        raise click.UsageError(
            "Add -o V.onnx, the file for the V that is trained. Without it, give your own V and "
            "no --controller-out."
        )
    return lyapcert.attraction(**arguments)


@command(main)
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
@_level_option
@_certificate_option
@click.option("--seed", default=0, show_default=True, help="The same seed gives the same network.")
def synthesize(**arguments: Any) -> lyapcert.Result:
    """Find a V for the whole region, or prove instability."""
    return lyapcert.synthesize(**arguments)


@command(main)
@click.argument("problem")
@click.argument("network", metavar="V")
@click.option("-o", "--output", metavar="FILE", required=True, help="The ONNX file to write.")
@click.option("--controller-out", metavar="FILE", help="Tune the controller too, and write it.")
@_level_option
@_certificate_option
@click.option("--seed", default=0, show_default=True, help="The same seed gives the same network.")
def finetune(**arguments: Any) -> lyapcert.Result:
    """Change the weights of the network V until it is proved."""
    return lyapcert.finetune(**arguments)


@command(main)
@click.argument("problem")
@click.argument("network", metavar="V")
@click.argument("certificate")
def check(**arguments: Any) -> lyapcert.Result:
    """Check a CERTIFICATE, independently of the search."""
    return lyapcert.check(**arguments)


@command(main)
@click.argument("problem")
def equilibrium(**arguments: Any) -> lyapcert.Result:
    """Find the equilibrium nearest to the one that PROBLEM states."""
    return lyapcert.equilibrium(**arguments)


@command(main)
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


@command(main)
@click.argument("problem")
@click.argument("network", metavar="V")
@click.option("-o", "--output", required=True, metavar="DIR", help="The folder to write into.")
@click.option(
    "--format", type=click.Choice(["mps", "lp", "vnnlib"]), default="mps", show_default=True
)
@_level_option
@click.option(
    "--domain",
    type=click.Choice(["box", "boundary"]),
    help="Where a MILP's state lies. [default: boundary, or box with a region]",
)
@_bounds_option
def export(**arguments: Any) -> lyapcert.Result:
    """Write the Lyapunov conditions for another solver."""
    return lyapcert.export(**arguments)


@command(main)
@click.argument("network")
@click.argument("property", required=False)
@click.option("--result", metavar="FILE", help="Write VNN-COMP's result file, or the table as CSV.")
@_scheduler_option
def vnnlib(**arguments: Any) -> lyapcert.Result:
    """Decide a VNN-LIB PROPERTY of NETWORK, or run an instances.csv given alone."""
    return lyapcert.vnnlib(**arguments)


@command(main)
@click.argument("network")
@click.option(
    "--lower", metavar="A,B,...", callback=_entries, required=True, help="A box's lower corner."
)
@click.option(
    "--upper", metavar="A,B,...", callback=_entries, required=True, help="Its upper corner."
)
@click.option(
    "--direction",
    "directions",
    metavar="A,B,...",
    multiple=True,
    callback=lambda _, __, rows: [row.split(",") for row in rows] or None,
    help="Bound this weighted sum of the outputs. May be repeated. [default: each output]",
)
@click.option(
    "--method",
    type=click.Choice(["interval", "crown", "alpha-crown", "admm", "sdp", "milp", "search"]),
    default="crown",
    show_default=True,
    help="The last two are tight to the tolerance.",
)
@click.option(
    "--side", type=click.Choice(["both", "upper", "lower"]), default="both", show_default=True
)
@click.option(
    "--tolerance",
    type=float,
    default=1e-3,
    show_default=True,
    help="The relative gap at which admm, milp and search stop.",
)
@click.option("--device", default="cpu", show_default=True, help="Where admm iterates.")
@click.option("--inputs", type=int, metavar="N", help="For a network that leaves its size open.")
def bound(**arguments: Any) -> lyapcert.Result:
    """Bound the outputs of NETWORK over a box of inputs."""
    return lyapcert.bound(**arguments)


@command(main)
@click.argument("network")
@click.option("--norm", type=click.Choice(["1", "2", "inf"]), default="2", show_default=True)
@click.option("--lower", metavar="A,B,...", callback=_entries, help="A box's lower corner.")
@click.option("--upper", metavar="A,B,...", callback=_entries, help="Its upper corner.")
@click.option(
    "--method",
    type=click.Choice(["auto", "neuron", "layer", "closed-form", "norms", "search"]),
    default="auto",
    help="By default, the tightest that fits the timeout.",
)
@click.option("--inputs", type=int, metavar="N", help="For a network that leaves its size open.")
def lipschitz(**arguments: Any) -> lyapcert.Result:
    """Bound the Lipschitz constant of NETWORK, everywhere or on a box."""
    return lyapcert.lipschitz(**arguments)
