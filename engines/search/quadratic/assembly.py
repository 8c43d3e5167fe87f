"""Turning a graph into the instructions of the smooth search."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, repeat
from typing import Any

import numpy as np

from lyapcert.core.arrays import Floats, Ints, entries, entry_rows
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.units import Gated, Product, Secant, Smooth, TwoSlope, Unit, partners
from lyapcert.engines.search.quadratic.elementary import CODES
from lyapcert.engines.search.quadratic.layout import (
    FUNCTION,
    GATE,
    INSTRUCTION_FIELDS,
    KINK,
    PANEL,
    PRODUCT,
    ROW,
    SECANT,
    TIGHTEN,
)
from lyapcert.engines.search.simd import WIDTH

_NARROW = 8
_DEEP = 2
"""Errors are tightened where at most `_NARROW` signals feed a stage of nonlinear units, behind at
least `_DEEP` such stages. Elsewhere it costs more than it saves."""
_CONSTANT = -1
"""The depth of a record that reads no input."""
_MOST_FIXED = 64
"""Up to so many constants are tightened too, once for each walk."""
_PANEL_DENSITY = 0.25
"""Dense panels are quicker than sparse rows if this share of their entries is used."""
_UNIT_COST, _NODE_COST = 24, 1500
"""An instruction, and a node's quadratic program, take about as long as this many weights."""


@dataclass(frozen=True, eq=False)
class Instructions:
    """A query graph in the layout of a `Context`, whose attributes these are.

    Attributes:
        longest_sum: The most terms that a pass adds up, forwards or backwards.
    """

    code: Ints
    columns: Ints
    weights: Floats
    magnitudes: Floats
    numbers: Floats
    outputs: Ints
    ends: Ints
    partial: Ints
    fixed: Ints
    finest: Floats
    constants: int
    longest_sum: int

    @property
    def cost(self) -> int:
        """The time of one node, in weights of the piecewise linear search, roughly."""
        return (len(self.weights) + _UNIT_COST * len(self.code) + _NODE_COST) // 3


def assemble(graph: Graph, finest: Floats) -> Instructions:
    """Return the instructions of `graph`, for boxes that are split down to the widths `finest`."""
    assembler, partial = _Assembler(graph.inputs), np.zeros(graph.signals, bool)
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        assembler.add(stage)
        partial[span] = isinstance(stage.unit, Smooth) and stage.unit.function.partial
    if partial.any():
        partial &= graph.needed(graph.outputs)
    values = np.array(assembler.values)
    outputs = values[graph.outputs]
    fixed = assembler.fixed(outputs.tolist())
    code = np.array(assembler.constant_code + assembler.code, np.int64)
    code, weights = code.reshape(-1, INSTRUCTION_FIELDS), np.concatenate(assembler.weights)
    return Instructions(
        code=code,
        columns=np.array(assembler.columns, np.int64),
        weights=weights,
        magnitudes=np.abs(weights),
        numbers=np.array(assembler.numbers, float),
        outputs=outputs,
        ends=len(assembler.constant_code) + np.array(assembler.ends)[outputs],
        partial=values[partial],
        fixed=np.array(fixed, np.int64),
        finest=finest,
        constants=len(assembler.constant_code),
        longest_sum=assembler.longest_sums + 2 * len(assembler.numbers),
    )


class _Assembler:
    """Splits each stage into affine rows and units, and computes equal ones once.

    Stages are small and many, so it works on lists.

    Attributes:
        before, values: For each signal of the graph, the record of its z and of its value.
        depths: For each record, how many nonlinear units lie on its way from the inputs.
        ends: For each record, the number of instructions in `code` up to its own.
        longest_sums: A bound on the terms in a row, plus one on the rows that read a signal.
    """

    def __init__(self, inputs: int) -> None:
        self.before, self.values = list(range(inputs)), list(range(inputs))
        self.depths, self.ends = [0] * inputs, [0] * inputs
        self.numbers = [(0.0, 0.0)] * inputs
        self.code: list[tuple[int, ...]] = []
        self.constant_code: list[tuple[int, ...]] = []
        self.columns: list[int] = []
        self.weights, self._stored = [np.empty(0)], 0
        self._longest_row = 0
        self._readers: Counter[int] = Counter()
        self._fixed: set[int] = set()
        self._tightened: set[int] = set()
        self._known: dict[Any, Any] = {}

    @property
    def longest_sums(self) -> int:
        return self._longest_row + max(self._readers.values(), default=0)

    def add(self, stage: Stage) -> None:
        unit, reads = stage.unit, [self.values[read] for read in stage.reads.tolist()]
        if len(reads) <= _NARROW < stage.size and stage.bends.any():
            self._tighten(reads)
        inputs = self._affine(stage, reads)
        self.before += inputs
        if isinstance(unit, Smooth | Product):
            factors = partners(unit).tolist()
            others = [self.values[factor] for factor in factors] or inputs
            if stage.size <= _NARROW:
                self._tighten(inputs + others)
            self.values += map(self._curved, repeat(unit), inputs, others)
        elif isinstance(unit, TwoSlope) and unit.is_identity:
            self.values += inputs
        else:
            gates = inputs if unit.gates is None else [self.before[g] for g in unit.gates.tolist()]
            slopes = zip(unit.left.tolist(), unit.right.tolist(), strict=True)
            self.values += map(self._sloped, repeat(unit), inputs, gates, slopes)

    def fixed(self, outputs: list[int]) -> list[int]:
        """Return the constant records that varying ones or `outputs` read, and tighten them."""
        fixed = sorted(self._fixed.union(o for o in outputs if self.depths[o] == _CONSTANT))
        if 0 < len(fixed) <= _MOST_FIXED:
            self.constant_code.append((TIGHTEN, 0, *self._list(fixed), 0, 0))
        return fixed

    def _curved(self, unit: Smooth | Product, z: int, other: int) -> int:
        if isinstance(unit, Product) or unit.function.name == "square":
            return self._unit(PRODUCT, (z, other))
        function = unit.function
        details = CODES[function.name], function.turns is None
        return self._unit(FUNCTION, (z, z), details, (function.least, function.most))

    def _sloped(self, unit: Unit, z: int, gate: int, slopes: tuple[float, float]) -> int:
        if slopes[0] == slopes[1]:
            return self._row((z,), (slopes[0],), 0.0)
        if isinstance(unit, Secant):
            return self._unit(SECANT, (z, gate), (self._row((z, gate), (1, 1), 0.0), 0), slopes)
        return self._unit(GATE if isinstance(unit, Gated) else KINK, (z, gate), (0, 0), slopes)

    def _unit(
        self,
        kind: int,
        operands: tuple[int, int],
        details: tuple[int, int] = (0, 0),
        numbers: tuple[float, float] = (0.0, 0.0),
    ) -> int:
        if (key := (kind, operands, details, numbers)) not in self._known:
            self._known[key] = self._emit(kind, (*operands, *details), operands, [numbers])
        return self._known[key]

    def _affine(self, stage: Stage, reads: list[int]) -> list[int]:
        weight, numbers = stage.weight, entries(stage.weight)
        if "weight" in stage.exact:
            # A weight that underflows keeps its sign, on which a range may rest.
            lost = (numbers == 0) & (np.ravel(stage.exact["weight"]) != 0)
            numbers = np.where(lost, np.copysign(5e-324, numbers), numbers)
        # Rows with equal floats are equal only if they stand for the same true numbers.
        source, used = tuple(map(id, stage.exact.values())), numbers.nonzero()[0]
        if isinstance(weight, np.ndarray):
            if len(used) > max(
                _PANEL_DENSITY * max(stage.size, WIDTH) * len(reads), 2 * stage.size
            ):
                return self._panels(reads, numbers.reshape(weight.shape), stage.bias, source)
            rows, columns = np.divmod(used, max(len(reads), 1))
        else:
            rows, columns = entry_rows(weight)[used], weight.indices[used]
        signals = tuple(reads[column] for column in columns.tolist())
        factors = tuple(numbers[used].tolist())
        limits = pairwise(rows.searchsorted(np.arange(stage.size + 1)).tolist())
        return [
            self._row(signals[start:stop], factors[start:stop], bias, source and (source, index))
            for index, (bias, (start, stop)) in enumerate(
                zip(stage.bias.tolist(), limits, strict=True)
            )
        ]

    def _row(
        self, reads: tuple[int, ...], weights: tuple[float, ...], bias: float, source: Any = ()
    ) -> int:
        if weights == (1,) and not bias and not source:
            return reads[0]
        if (key := (reads, weights, bias, source)) not in self._known:
            fields = *self._list(reads), self._store(weights), 1
            self._known[key] = self._emit(ROW, fields, reads, [(bias, 0.0)])
            self._readers.update(reads)
        return self._known[key]

    def _panels(self, reads: list[int], weight: Floats, bias: Floats, source: Any) -> list[int]:
        """A panel's weights lie column by column. The last one is padded with rows of zeros."""
        if (key := (tuple(reads), weight.tobytes(), bias.tobytes(), source)) in self._known:
            return self._known[key]
        size, columns, first = len(bias), self._list(reads), len(self.numbers)
        padded = np.zeros((-size % WIDTH + size, len(reads) + 1))
        padded[:size, :-1], padded[:size, -1] = weight, bias
        for start in range(0, size, WIDTH):
            panel = padded[start : start + WIDTH].T
            fields = *columns, self._store(panel[:-1].ravel()), min(size - start, WIDTH)
            self._emit(PANEL, fields, reads, [(entry, 0.0) for entry in panel[-1].tolist()])
        for read in reads:
            self._readers[read] += size
        self._known[key] = list(range(first, first + size))
        return self._known[key]

    def _tighten(self, signals: list[int]) -> None:
        if fresh := sorted({s for s in signals if self.depths[s] >= _DEEP} - self._tightened):
            self._tightened.update(fresh)
            self.code.append((TIGHTEN, 0, *self._list(fresh), 0, 0))

    def _list(self, signals: Sequence[int]) -> tuple[int, int]:
        """Add `signals` to the columns, and return their range."""
        self.columns += signals
        self._longest_row = max(self._longest_row, len(signals))
        return len(self.columns) - len(signals), len(self.columns)

    def _store(self, weights: Any) -> int:
        """Keep more weights, and return where they start."""
        self.weights.append(weights)
        self._stored += len(weights)
        return self._stored - len(weights)

    def _emit(
        self,
        kind: int,
        fields: tuple[int, ...],
        reads: Sequence[int],
        numbers: list[tuple[float, float]],
    ) -> int:
        """Add an instruction, and a record for each of its `numbers`. Return the first."""
        target, depths = len(self.numbers), [self.depths[read] for read in reads]
        if (depth := max(depths, default=_CONSTANT)) == _CONSTANT:
            self.constant_code.append((kind, target, *fields))
        else:
            self.code.append((kind, target, *fields))
            depth += kind > PANEL
            if _CONSTANT in depths:
                self._fixed.update(read for read in reads if self.depths[read] == _CONSTANT)
        self.numbers += numbers
        self.depths += [depth] * len(numbers)
        self.ends += [len(self.code)] * len(numbers)
        return target
