"""Cutting the function of one sample out of a graph that computes a fixed batch."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
from scipy.sparse import csr_array

from lyapcert.adapters.onnx.pool import ZERO
from lyapcert.adapters.onnx.tape import LARGEST_DENSE
from lyapcert.core.arrays import Ints, Matrix, entries, with_entries
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.units import partners, renumbered, selected


def restricted(graph: Graph, inputs: Ints, outputs: Ints) -> Graph:
    """Return the units that the signals `outputs` need. They may read only `inputs`."""
    kept = np.zeros(graph.signals, bool)
    kept[inputs] = kept[outputs] = True
    stages = []
    for stage, span in zip(graph.stages[::-1], graph.spans[::-1], strict=True):
        if kept[span].any():
            stages.append(_only(stage, np.flatnonzero(kept[span])))
            kept[stages[-1].reads] = kept[partners(stages[-1].unit)] = True
    if kept[: graph.inputs].sum() > len(inputs):
        raise InputError("it mixes the samples of its batch; export with a batch of 1")
    numbers = np.cumsum(kept) - 1
    stages = [replace(s, reads=numbers[s.reads], unit=renumbered(s.unit, numbers)) for s in stages]
    return Graph(len(inputs), tuple(stages[::-1]), numbers[outputs])


def _only(stage: Stage, units: Ints) -> Stage:
    """Return some of the units of a stage whose origins still count entries of the pool."""
    weights = entries(stage.weight)
    # A stored zero is a real entry, since it may be tuned. The zeros that fill a matrix are not.
    real = stage.origin["weight"] != ~ZERO if "weight" in stage.origin else weights != 0
    ranks = csr_array(with_entries(stage.weight, real * np.arange(1.0, len(real) + 1)))[units]
    columns = np.unique(ranks.indices)
    layout: Matrix = ranks[:, columns].sorted_indices()
    if len(units) * len(columns) <= max(LARGEST_DENSE, ranks.nnz):
        layout = ranks[:, columns].toarray()
    taken = entries(layout).astype(np.int64)

    def part(name: str, numbers: np.ndarray, filler: object) -> np.ndarray:
        return np.append([filler], numbers)[taken] if name == "weight" else numbers[units]

    return replace(
        stage,
        reads=stage.reads[columns],
        weight=with_entries(layout, part("weight", weights, 0.0)),
        exact={name: part(name, numbers, Fraction(0)) for name, numbers in stage.exact.items()},
        origin={name: part(name, numbers, ~ZERO) for name, numbers in stage.origin.items()},
        bias=stage.bias[units],
        unit=selected(stage.unit, units),
    )
