"""Radii within which a classifier provably keeps its answer."""

import math

import numpy as np

from lyapcert.analyses.lipschitz.layerwise import sweeps
from lyapcert.analyses.lipschitz.pairs import enclosed_outputs
from lyapcert.analyses.lipschitz.slopes import Slopes
from lyapcert.core.arrays import Floats, Ints
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph
from lyapcert.core.rounding import growth


def check_samples(graph: Graph, shape: tuple[int, ...], labels: np.ndarray) -> None:
    """Raise InputError unless samples of `shape` and their `labels` suit the classifier."""
    classes = len(graph.outputs)
    if classes < 2:
        raise InputError("a classifier needs one output for each class, and at least two.")
    if len(shape) < 2 or not shape[0] or math.prod(shape[1:]) != graph.inputs:
        raise InputError(f"inputs have shape {shape}, not (samples, {graph.inputs}).")
    if labels.shape != shape[:1] or not np.isin(labels, np.arange(classes)).all():
        raise InputError(f"labels must be {shape[0]} class numbers, from 0 to {classes - 1}.")


@np.errstate(all="ignore")
def proved_radii(graph: Graph, x: Floats, labels: Ints, budget: Budget) -> Floats:
    """Return, for each row of `x`, a 2-norm distance within which its label's output is largest.

    The lead over each other class is divided by a Lipschitz constant of that difference. A sample
    that is not classified correctly gets 0.
    """
    classes = len(graph.outputs)
    constants = np.full((classes, classes), np.inf)
    for ellipsoid in sweeps(Slopes.on_box(graph, None, budget), budget):
        own = np.diag(ellipsoid.shape)
        squares = (own + own[:, None]) * (1 + growth(0)) - 2 * ellipsoid.shape
        constants = np.minimum(constants, np.sqrt(squares))
    radii = np.zeros(len(x))
    for index, (sample, label) in enumerate(zip(x, labels, strict=True)):
        logits = enclosed_outputs(graph, sample)
        leads = (logits.lower[label] - logits.upper) / constants[label]
        radii[index] = np.delete(leads, label).min() * (1 - growth(0))
    return np.fmax(radii, 0.0)
