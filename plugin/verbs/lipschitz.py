"""Lipschitz constants, and other incremental quadratic constraints."""

import math

import numpy as np
from numpy.typing import ArrayLike

from lyapcert.adapters.networks import Inputs, cross_check
from lyapcert.analyses.lipschitz import analysis
from lyapcert.analyses.lipschitz.analysis import Lipschitz
from lyapcert.analyses.lipschitz.layerwise import check_samples, proved_radii
from lyapcert.analyses.lipschitz.quadratic import IncrementalConstraint, certify
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph
from lyapcert.core.sets import Box
from lyapcert.inputs import NetworkLike, load_box, load_network, load_numbers
from lyapcert.session import Progress, session, verb

_NORMS = {1: 1, 2: 2, math.inf: math.inf, "1": 1, "2": 2, "inf": math.inf}


@verb
def lipschitz(
    network: NetworkLike,
    *,
    norm: float | str = 2,
    lower: ArrayLike | None = None,
    upper: ArrayLike | None = None,
    method: str = "auto",
    inputs: Inputs = None,
    timeout: float | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Lipschitz:
    """Bracket the Lipschitz constant of a network, everywhere or on a box.

    Args:
        norm: 1, 2 or "inf", for both the inputs and the outputs.
        lower, upper: A box of inputs, for a local constant. One number stands for every entry.
        method: "neuron" or "layer" (LipSDP), "closed-form", "norms" or "search" (exact, on a box
            with few inputs). "auto" takes the tightest that fits the timeout.
        inputs: The size or shape of one input, for a network that does not declare it.
    """
    if not isinstance(norm, str | int | float) or norm not in _NORMS:
        raise InputError(f"norm must be 1, 2 or 'inf', not {norm!r}.")
    with session(timeout, threads, progress) as budget:
        graph, box = _read(network, inputs, lower, upper)
        return analysis.lipschitz(graph, budget, _NORMS[norm], box, method)


@verb
def incremental_constraint(
    network: NetworkLike,
    matrix: ArrayLike,
    *,
    lower: ArrayLike | None = None,
    upper: ArrayLike | None = None,
    inputs: Inputs = None,
    timeout: float | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> IncrementalConstraint:
    """Prove or refute that v @ matrix @ v >= 0 for every v = (x - y, f(x) - f(y)).

    With `lower` and `upper`, x and y range over that box only.
    """
    with session(timeout, threads, progress) as budget:
        graph, box = _read(network, inputs, lower, upper)
        form, size = load_numbers("matrix", matrix), graph.inputs + len(graph.outputs)
        if form.shape != (size, size):
            raise InputError(
                f"matrix has shape {form.shape}, but must be {size} x {size}: the network has "
                f"{graph.inputs} inputs and {len(graph.outputs)} outputs."
            )
        return certify(graph, form, box, budget)


def certified_radii(network: NetworkLike, inputs: ArrayLike, labels: ArrayLike) -> Floats:
    """Return for each sample a 2-norm radius, proved, within which the network gives its label.

    A misclassified sample gets 0.
    """
    x, classes = load_numbers("inputs", inputs), load_numbers("labels", labels)
    graph = load_network(network, x.shape[1:]).graph
    check_samples(graph, x.shape, classes)
    return proved_radii(graph, x.reshape(len(x), -1), classes.astype(np.int64), Budget())


def _read(
    network: NetworkLike, inputs: Inputs, lower: ArrayLike | None, upper: ArrayLike | None
) -> tuple[Graph, Box | None]:
    read = load_network(network, inputs)
    if lower is None and upper is None:
        return read.graph, None
    if lower is None or upper is None:
        raise InputError("a box needs both lower and upper.")
    box = load_box(read.graph.inputs, lower, upper)
    cross_check(read, box)
    return read.graph, box
