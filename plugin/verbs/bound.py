"""The range of a network over a box."""

from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from lyapcert.adapters.networks import Inputs, cross_check
from lyapcert.analyses import bounds
from lyapcert.analyses.bounds import Bounds
from lyapcert.core.arrays import Floats
from lyapcert.core.errors import InputError
from lyapcert.inputs import NetworkLike, load_box, load_network, load_numbers
from lyapcert.session import Progress, session, verb

_MOST_OUTPUTS = 4096
"""Without `directions`, an identity matrix of this order is the largest that is made."""


@verb
def bound(
    network: NetworkLike,
    lower: ArrayLike,
    upper: ArrayLike,
    directions: ArrayLike | None = None,
    *,
    method: str = "crown",
    side: str = "both",
    tolerance: float = 1e-3,
    device: str = "cpu",
    inputs: Inputs = None,
    timeout: float | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Bounds:
    """Prove bounds on `directions @ network(x)` for every x with `lower <= x <= upper`.

    Args:
        lower, upper: One input each, in any shape. One number stands for every entry.
        directions: One row for each function, or a single row. By default, each output.
        method: "interval", "crown", "alpha-crown", "admm" (DeepSplit; needs torch), "sdp"
            (DeepSDP), "milp" or "search". The last two are tight to the tolerance.
        side: "both", or "upper" or "lower" for half the work.
        tolerance: The relative gap at which "admm", "milp" and "search" stop.
        device: Where "admm" iterates, such as "cuda".
        inputs: The size or shape of one input, for a network that does not declare it.
    """
    if not isinstance(tolerance, Real) or not 0 < float(tolerance) < 1:
        raise InputError(f"tolerance must be a number between 0 and 1, not {tolerance!r}.")
    with session(timeout, threads, progress) as budget:
        graph = (read := load_network(network, inputs)).graph
        box, rows = load_box(graph.inputs, lower, upper), _rows(directions, len(graph.outputs))
        cross_check(read, box)
        return bounds.bound(
            graph, box, rows, budget, method, side=side, tolerance=float(tolerance), device=device
        )


def _rows(directions: ArrayLike | None, outputs: int) -> Floats:
    if directions is None:
        if outputs > _MOST_OUTPUTS:
            raise InputError(f"The network has {outputs} outputs. Choose some with directions.")
        return np.eye(outputs)
    rows = np.atleast_2d(load_numbers("directions", directions))
    if rows.ndim != 2 or rows.shape[1] != outputs or not len(rows):
        raise InputError(
            f"directions has shape {rows.shape}, but needs rows of {outputs} numbers, one for each"
            " of the network's outputs."
        )
    return rows
