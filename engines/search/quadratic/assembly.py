"""Turning a graph into the instructions of the smooth search."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lyapcert.core.arrays import Floats, Ints, entries, entry_rows
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.units import Gated, Product, Secant, Smooth, TwoSlope, partners
from lyapcert.engines.search.quadratic.elementary import CODES
from lyapcert.engines.search.quadratic.layout import (
    FIRST,
    FUNCTION,
    GATE,
    INSTRUCTION_FIELDS,
    KIND,
    KINK,
    PANEL,
    PRODUCT,
    ROW,
    SECANT,
    SECOND,
    TARGET,
    TIGHTEN,
)
from lyapcert.engines.search.simd import WIDTH

_NARROW = 8
_DEEP = 2
"""Errors are tightened where at most `_NARROW` signals feed a stage of nonlinear units, behind at
least `_DEEP` such stages. Elsewhere it costs more than it saves."""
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
        units: The unit of each signal in `partial`.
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
    units: tuple[Smooth, ...]
    longest_sum: int

    @property
    def cost(self) -> int:
        """The time of one node, in weights of the piecewise linear search, roughly."""
        return (len(self.weights) + _UNIT_COST * len(self.code) + _NODE_COST) // 3


def assemble(graph: Graph, finest: Floats) -> Instructions:
    """Return the instructions of `graph`, for boxes that are split down to the widths `finest`."""
    assembler = _Assembler(graph)
    needed = graph.needed(graph.outputs)
    partial: dict[int, Smooth] = {}
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        assembler.add(stage, span)
        if isinstance(unit := stage.unit, Smooth) and unit.function.partial:
            partial |= dict.fromkeys(assembler.values[span][needed[span]].tolist(), unit)
    fixed = assembler.fixed(graph.outputs)
    code = np.concatenate([*assembler.constant_code, *assembler.code])
    columns, weights = np.concatenate(assembler.columns), np.concatenate(assembler.weights)
    rows = code[code[:, KIND] <= PANEL]
    longest = (rows[:, SECOND] - rows[:, FIRST]).max(initial=0) + WIDTH * np.bincount(columns).max(
        initial=0
    )
    outputs, ends = assembler.values[graph.outputs], np.zeros(assembler.signals, np.int64)
    filling = np.flatnonzero(code[:, KIND] != TIGHTEN)
    ends[code[filling, TARGET]] = filling + 1
    panels = code[code[:, KIND] == PANEL, TARGET, None]
    ends[panels + np.arange(WIDTH)] = ends[panels]
    return Instructions(
        code=code,
        columns=columns,
        weights=weights,
        magnitudes=np.abs(weights),
        numbers=np.concatenate(assembler.numbers),
        outputs=outputs,
        ends=ends[outputs],
        partial=np.array(list(partial), np.int64),
        fixed=fixed,
        finest=finest,
        constants=sum(map(len, assembler.constant_code)),
        units=tuple(partial.values()),
        longest_sum=int(longest) + 2 * assembler.signals,
    )


class _Assembler:
    """Splits each stage into affine rows and units, and computes equal ones once.

    `before` and `values` hold, for each signal of the graph, the record of its z and of its value.
    """

    def __init__(self, graph: Graph) -> None:
        self.signals = graph.inputs
        self.before, self.values = np.arange(graph.signals), np.arange(graph.signals)
        self.varies = np.arange(graph.signals) < graph.inputs
        self.code = [np.empty((0, INSTRUCTION_FIELDS), np.int64)]
        self.constant_code: list[Ints] = []
        self.columns, self.weights = [np.empty(0, np.int64)], [np.empty(0)]
        self.numbers = [np.zeros((graph.inputs, 2))]
        self.depth = np.zeros(graph.signals, int)
        self._tightened: set[int] = set()
        self._inputs = graph.inputs
        self._read: list[Ints] = []
        self._stored = [0, 0]
        self._known: dict[Any, Ints] = {}
        self._section: list[Ints] = self.code

    def add(self, stage: Stage, span: slice) -> None:
        unit, other = stage.unit, partners(stage.unit)
        varies = self.varies[stage.reads].any() or self.varies[other].any()
        self.varies[span] = varies
        self._section = self.code if varies else self.constant_code
        bends, depth = stage.bends.any(), self.depth[np.append(stage.reads, other)].max(initial=0)
        self.depth[span] = depth + (bends and varies)
        if bends and len(stage.reads) <= _NARROW < stage.size:
            self._tighten(self.values[stage.reads], depth)
        self.before[span] = z = self._affine(stage)
        if varies and isinstance(unit, Smooth | Product) and stage.size <= _NARROW:
            self._tighten(
                np.append(z, self.values[other]) if isinstance(unit, Product) else z, depth
            )
        match unit:
            case TwoSlope():
                self.values[span] = z
                bent = np.flatnonzero((unit.left != 1) | (unit.right != 1))
                if len(bent):
                    slopes = unit.left[bent], unit.right[bent]
                    self.values[span][bent] = self._units(KINK, (z[bent], z[bent]), slopes)
            case Gated():
                operands = z, self.before[unit.gates]
                self.values[span] = self._units(GATE, operands, (unit.left, unit.right))
            case Secant():
                gates, count = self.before[unit.gates], stage.size
                pairs = np.column_stack([z, gates]).ravel()
                sums = self._rows(np.full(count, 2), pairs, np.ones(2 * count), np.zeros(count))
                self.values[span] = self._units(SECANT, (z, gates, sums), (unit.left, unit.right))
            case Product():
                self.values[span] = self._units(PRODUCT, (z, self.values[unit.factors]))
            case Smooth(function) if function.name == "square":
                self.values[span] = self._units(PRODUCT, (z, z))
            case Smooth(function):
                which = z, z, CODES[function.name], function.turns is None
                self.values[span] = self._units(FUNCTION, which, (function.least, function.most))

    def fixed(self, outputs: Ints) -> Ints:
        """Return the constant records that varying ones or `outputs` read, and tighten them."""
        code, constant = np.concatenate(self.code), np.ones(self.signals + WIDTH, bool)
        kinds = code[:, KIND]
        panels = code[kinds == PANEL, TARGET, None] + np.arange(WIDTH)
        constant[: self._inputs] = constant[panels] = False
        constant[code[kinds != TIGHTEN, TARGET]] = False
        operands = code[(kinds > PANEL) & (kinds != TIGHTEN), FIRST : SECOND + 1].ravel()
        read = np.concatenate([operands, self.values[outputs], *self._read])
        fixed = np.unique(read[constant[read]])
        self._section = self.constant_code
        self._tightened.clear()
        self._tighten(fixed if len(fixed) <= _MOST_FIXED else fixed[:0], _DEEP)
        return fixed

    def _tighten(self, signals: Ints, depth: int) -> None:
        fresh = sorted(set(signals.tolist()) - self._tightened)
        if fresh and depth >= _DEEP:
            self._tightened.update(fresh)
            start, _ = self._store(np.array(fresh), np.empty(0))
            self._emit(TIGHTEN, np.zeros(1, np.int64), start, start + len(fresh))

    def _units(self, kind: int, operands: tuple[Any, ...], numbers: tuple[Any, ...] = ()) -> Ints:
        key = kind, *(np.asarray(part).tobytes() for part in (*operands, *numbers))
        if key not in self._known:
            targets = self._known[key] = self._records(len(operands[0]), *numbers)
            self._emit(kind, targets, *operands)
        return self._known[key]

    def _affine(self, stage: Stage) -> Ints:
        weight, reads = stage.weight, self.values[stage.reads]
        dense = isinstance(weight, np.ndarray)
        pattern = () if isinstance(weight, np.ndarray) else (weight.indices, weight.indptr)
        arrays = reads, entries(weight), stage.bias, *pattern
        key = *(array.tobytes() for array in arrays), *map(id, stage.exact.values())
        if key in self._known:
            return self._known[key]
        numbers = entries(weight)
        if "weight" in stage.exact:
            # A weight that underflows keeps its sign, on which a range may rest.
            lost = (numbers == 0) & (np.ravel(stage.exact["weight"]) != 0)
            numbers = np.where(lost, np.copysign(5e-324, numbers), numbers)
        used, panels = np.flatnonzero(numbers), -(-stage.size // WIDTH)
        if dense and len(used) > max(_PANEL_DENSITY * WIDTH * panels * len(reads), 2 * stage.size):
            z = self._panels(reads, numbers.reshape(weight.shape), stage.bias)
        else:
            if isinstance(weight, np.ndarray):
                rows, columns = np.divmod(used, max(len(reads), 1))
            else:
                rows, columns = entry_rows(weight)[used], weight.indices[used]
            counts, numbers = np.bincount(rows, minlength=stage.size), numbers[used]
            copies = (counts == 1).all() and (numbers == 1).all() and not stage.bias.any()
            if copies and not stage.exact:
                z = reads[columns]
            else:
                z = self._rows(counts, reads[columns], numbers, stage.bias)
        self._known[key] = z
        return z

    def _rows(self, counts: Ints, columns: Ints, weights: Floats, bias: Floats) -> Ints:
        first_column, first_weight = self._store(columns, weights)
        ends, targets = np.cumsum(counts), self._records(len(bias), bias)
        starts = ends - counts
        self._emit(
            ROW, targets, first_column + starts, first_column + ends, first_weight + starts, 1
        )
        return targets

    def _panels(self, reads: Ints, weight: Floats, bias: Floats) -> Ints:
        """A panel's weights lie column by column. The last one is padded with rows of zeros."""
        starts = np.arange(0, len(bias), WIDTH)
        padded = np.zeros((WIDTH * len(starts), len(reads) + 1))
        padded[: len(bias), :-1], padded[: len(bias), -1] = weight, bias
        weights = padded[:, :-1].reshape(len(starts), WIDTH, -1).transpose(0, 2, 1).ravel()
        first_column, first_weight = self._store(reads, weights)
        targets, sizes = (
            self._records(len(padded), padded[:, -1]),
            np.minimum(len(bias) - starts, WIDTH),
        )
        columns = first_column, first_column + len(reads)
        self._emit(PANEL, targets[::WIDTH], *columns, first_weight + starts * len(reads), sizes)
        return targets[: len(bias)]

    def _store(self, columns: Ints, weights: Floats) -> list[int]:
        """Keep more columns and weights, and return where each starts."""
        starts = self._stored
        self._stored = [starts[0] + len(columns), starts[1] + len(weights)]
        self.columns.append(columns)
        if self._section is self.code:
            self._read.append(columns)
        self.weights.append(weights)
        return starts

    def _records(self, count: int, first: Any = 0.0, second: Any = 0.0) -> Ints:
        numbers = np.empty((count, 2))
        numbers[:, 0], numbers[:, 1] = first, second
        self.numbers.append(numbers)
        self.signals += count
        return np.arange(self.signals - count, self.signals)

    def _emit(self, kind: int, targets: Ints, *operands: Any) -> None:
        code = np.zeros((len(targets), INSTRUCTION_FIELDS), np.int64)
        code[:, KIND], code[:, TARGET] = kind, targets
        for field, operand in enumerate(operands, FIRST):
            code[:, field] = operand
        self._section.append(code)
