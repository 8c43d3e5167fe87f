"""From a tape to a graph: dead-code elimination, and the fusion of stages that needs no rounding.

`restricted` then cuts the function of one sample out of a graph that computes a fixed batch.
"""

from dataclasses import replace
from fractions import Fraction

import numpy as np
from scipy.sparse import csr_array

from lyapcert.adapters.onnx import limits
from lyapcert.adapters.onnx.tape import LARGEST_DENSE, Tape, sources
from lyapcert.adapters.onnx.values import ONE, ZERO
from lyapcert.core.arrays import Ints, Matrix, entries, with_entries
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.units import TwoSlope, partners, renumbered, selected


def assemble(tape: Tape, outputs: Ints, inputs: int) -> Graph:
    """Return the graph of the signals `outputs`, which read the tape's first `inputs` inputs.

    A product, the addition of a bias and an activation become one stage where nothing else reads
    the values between them.
    """
    needed = needed_stages(tape, outputs)
    uses = np.bincount(np.concatenate([outputs, *(sources(tape.stages[i]) for i in needed)]))
    numbers = np.arange(tape.size)
    stages: list[Stage] = []
    starts: list[int] = []
    homes: dict[int, int] = {}
    size = inputs
    for index in needed:
        limits.poll()
        stage = tape.stages[index]
        stage = replace(stage, reads=numbers[stage.reads], unit=renumbered(stage.unit, numbers))
        units = numbers[tape.starts[index] :][: stage.size]
        if _consumes_one_stage(tape, index, uses):
            home = homes[tape.stage_of(tape.stages[index].reads[0])]
            factors_exist = (partners(stage.unit) < starts[home]).all()
            if factors_exist and (fused := _fused(stages[home], stage, np.argsort(stage.reads))):
                stages[home], homes[index], units[:] = fused, home, stage.reads
                continue
        homes[index], units[:] = len(stages), np.arange(size, size + stage.size)
        stages.append(stage)
        starts.append(size)
        size += stage.size
    return Graph(inputs, tuple(stages), numbers[outputs])


def needed_stages(tape: Tape, outputs: Ints) -> list[int]:
    """Return the numbers of the stages on which the signals `outputs` depend, in order."""
    needed = tape.stages_of(outputs)
    pending = list(needed)
    while pending:
        limits.poll()
        found = tape.stages_of(sources(tape.stages[pending.pop()])) - needed
        needed |= found
        pending += found
    return sorted(needed)


def _consumes_one_stage(tape: Tape, index: int, uses: Ints) -> bool:
    """Whether this stage is elementwise on all the units of another, and is their only reader."""
    if index not in tape.elementwise:
        return False
    reads = tape.stages[index].reads
    source = tape.stage_of(reads.min())
    return bool(
        source >= 0
        and source == tape.stage_of(reads.max())
        and len(reads) == tape.stages[source].size
        and (uses[reads] == 1).all()
    )


def _fused(first: Stage, second: Stage, order: Ints) -> Stage | None:
    """Return one stage for `first` followed by `second`, whose unit `order[i]` reads unit i."""
    if (
        not isinstance(first.unit, TwoSlope)
        or not _absent(first, "left", ONE)
        or not _absent(first, "right", ONE)
    ):
        return None
    slopes = ["left", "right"]
    kept = {name: at for name, at in first.origin.items() if name not in slopes}
    taken = slopes if isinstance(second.unit, TwoSlope) else []
    if not _absent(second, "bias", ZERO):
        if not _absent(first, "bias", ZERO):
            return None
        taken.append("bias")
    return replace(
        first,
        unit=selected(second.unit, order),
        exact={**first.exact, **{name: array[order] for name, array in second.exact.items()}},
        irrational=first.irrational or second.irrational,
        origin=kept | {name: second.origin[name][order] for name in taken},
        bias=second.bias[order] if "bias" in taken else first.bias,
    )


def _absent(stage: Stage, name: str, neutral: int) -> bool:
    """Whether the vector is the `neutral` constant itself: a stored one may yet be tuned."""
    return name not in stage.origin or bool((stage.origin[name] == ~neutral).all())


def restricted(graph: Graph, inputs: Ints, outputs: Ints) -> Graph:
    """Return the units that the signals `outputs` need. They may read only `inputs`."""
    kept = np.zeros(graph.signals, bool)
    kept[inputs] = kept[outputs] = True
    stages = []
    for stage, span in zip(graph.stages[::-1], graph.spans[::-1], strict=True):
        limits.poll()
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
