"""From a tape to a graph: dropping unused stages, and merging those that merge without rounding."""

from dataclasses import replace

import numpy as np

from lyapcert.adapters.onnx.pool import ONE, ZERO
from lyapcert.adapters.onnx.tape import Tape
from lyapcert.core.arrays import Ints
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.units import TwoSlope, partners, renumbered, selected


def assemble(tape: Tape, outputs: Ints, inputs: int) -> Graph:
    """Return the graph of the signals `outputs`, which read the tape's first `inputs` inputs.

    A product, the addition of a bias and an activation become one stage where nothing else reads
    the values between them.
    """
    needed = needed_stages(tape, outputs)
    uses = np.bincount(np.concatenate([outputs, *(_sources(tape.stages[i]) for i in needed)]))
    numbers = np.arange(tape.size)
    stages: list[Stage] = []
    starts: list[int] = []
    homes: dict[int, int] = {}
    size = inputs
    for index in needed:
        stage = tape.stages[index]
        stage = replace(stage, reads=numbers[stage.reads], unit=renumbered(stage.unit, numbers))
        units = numbers[tape.starts[index] :][: stage.size]
        if _consumes_one_stage(tape, index, uses):
            home = homes[tape.stage_of(tape.stages[index].reads[0])]
            factors_exist = (partners(stage.unit) < starts[home]).all()
            if factors_exist and (merged := _merged(stages[home], stage, np.argsort(stage.reads))):
                stages[home], homes[index], units[:] = merged, home, stage.reads
                continue
        homes[index], units[:] = len(stages), np.arange(size, size + stage.size)
        stages.append(stage)
        starts.append(size)
        size += stage.size
    return Graph(inputs, tuple(stages), numbers[outputs])


def _sources(stage: Stage) -> Ints:
    return np.append(stage.reads, partners(stage.unit))


def needed_stages(tape: Tape, outputs: Ints) -> list[int]:
    """Return the numbers of the stages on which the signals `outputs` depend, in order."""
    needed = tape.stages_of(outputs)
    pending = list(needed)
    while pending:
        found = tape.stages_of(_sources(tape.stages[pending.pop()])) - needed
        needed |= found
        pending += found
    return sorted(needed)


def _consumes_one_stage(tape: Tape, index: int, uses: Ints) -> bool:
    """Whether this stage copies all the units of another, and is their only reader."""
    if index not in tape.copies:
        return False
    reads = tape.stages[index].reads
    source = tape.stage_of(reads.min())
    return bool(
        source >= 0
        and source == tape.stage_of(reads.max())
        and len(reads) == tape.stages[source].size
        and (uses[reads] == 1).all()
    )


def _merged(first: Stage, copy: Stage, order: Ints) -> Stage | None:
    """Return one stage for `first` followed by `copy`, whose unit `order[i]` reads unit i."""
    if (
        not isinstance(first.unit, TwoSlope)
        or not _absent(first, "left", ONE)
        or not _absent(first, "right", ONE)
    ):
        return None
    slopes = ["left", "right"]
    kept = {name: at for name, at in first.origin.items() if name not in slopes}
    taken = slopes if isinstance(copy.unit, TwoSlope) else []
    if not _absent(copy, "bias", ZERO):
        if not _absent(first, "bias", ZERO):
            return None
        taken.append("bias")
    return replace(
        first,
        unit=selected(copy.unit, order),
        exact={**first.exact, **{name: array[order] for name, array in copy.exact.items()}},
        irrational=first.irrational or copy.irrational,
        origin=kept | {name: copy.origin[name][order] for name in taken},
        bias=copy.bias[order] if "bias" in taken else first.bias,
    )


def _absent(stage: Stage, name: str, neutral: int) -> bool:
    """Whether the vector is the `neutral` constant itself: a stored one may yet be tuned."""
    return name not in stage.origin or bool((stage.origin[name] == ~neutral).all())
