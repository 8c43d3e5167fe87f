"""A graph's signals at one state, with an exact test for zero.

Ball arithmetic cannot show that tanh(b) - tanh(b) is zero. Where a ball leaves that open, each
signal is written as a rational combination of *atoms*, the values that have no rational form.
Atoms that are made in the same way from equal combinations are one atom (value numbering).
"""

from collections.abc import Hashable
from fractions import Fraction
from functools import cached_property

import numpy as np
from flint import arb, ctx
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from lyapcert.analyses.local.derivatives import weight_sizes
from lyapcert.core.arrays import Bools, Floats, Ints, entries, entry_rows
from lyapcert.core.balls import PRECISION, Balls, ball_trace, balls, lower_end
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.rational import exact_bias
from lyapcert.core.rounding import FLOOR, upward
from lyapcert.core.sets import NO_AXES, Box
from lyapcert.core.units import Product, Secant, Smooth, TwoSlope, partners

type Form = dict[int, Fraction]
"""The nonzero coefficient of each atom. Atom 0 is the number one."""


class Point:
    """The signals of a graph of (x, w) at the state `x`, for every w in `uncertainty`.

    Attributes:
        before, values: Balls around each signal's input z and its value.
    """

    def __init__(self, graph: Graph, x: Floats, uncertainty: Box = NO_AXES) -> None:
        self.graph = graph
        with ctx.workprec(PRECISION):
            ranges = map(arb.union, balls(uncertainty.lower), balls(uncertainty.upper), strict=True)
            self.before, self.values, _ = ball_trace(graph, balls([*x, *ranges]))

    def miss(self, signals: Ints, target: ArrayLike = 0.0) -> Floats:
        """Bound how far the values of `signals` are from `target`. Only an exact hit gives 0."""
        return self._distances(self.values, 1, signals, np.broadcast_to(target, len(signals)))

    def input_miss(self, signals: Ints) -> Floats:
        """Bound how far the inputs z of `signals` are from zero. Only an exact hit gives 0."""
        return self._distances(self.before, 0, signals, np.zeros(len(signals)))

    def _distances(self, enclosures: Balls, side: int, signals: Ints, targets: Floats) -> Floats:
        distances = np.zeros(len(signals))
        for index, (signal, target) in enumerate(zip(signals, targets.tolist(), strict=True)):
            gap = enclosures[signal] - target
            if gap.is_zero():
                continue
            if gap.is_finite() and 0 in gap and self._forms[side][signal] == _constant(target):
                continue
            distances[index] = upward(np.array(float(gap.abs_upper()) + FLOOR))
        return distances

    @cached_property
    def _forms(self) -> tuple[list[Form], list[Form]]:
        algebra = _Algebra(self.before, self.values)
        with ctx.workprec(PRECISION):
            for stage, span in zip(self.graph.stages, self.graph.spans, strict=True):
                algebra.add(stage, span.start)
        return algebra.inputs, algebra.outputs


class _Algebra:
    """The forms of the signals, stage by stage. A signal whose ball is exact is that number."""

    def __init__(self, before: Balls, values: Balls) -> None:
        self.before, self.values = before, values
        self.atoms: dict[Hashable, int] = {"one": 0}
        self.inputs = [self._known(ball, signal) for signal, ball in enumerate(before)]
        self.outputs = [self._known(ball, signal) for signal, ball in enumerate(values)]

    def add(self, stage: Stage, first: int) -> None:
        """Find the forms of a stage whose signals are numbered from `first`."""
        weight, bias = stage.weight, exact_bias(stage)
        numbers = np.ravel(stage.exact.get("weight", entries(weight)))
        starts = np.searchsorted(entry_rows(weight), np.arange(stage.size + 1))
        reads = stage.reads[weight.indices] if isinstance(weight, csr_array) else stage.reads
        operands = [self.outputs[signal] for signal in reads] * (len(numbers) // max(len(reads), 1))
        for row, signal in enumerate(range(first, first + stage.size)):
            if not self.before[signal].is_exact():
                span = slice(starts[row], starts[row + 1])
                pairs = zip(numbers[span].tolist(), operands[span], strict=True)
                terms = [term for term in (*pairs, (bias[row], {0: Fraction(1)})) if all(term)]
                # Numbers that are only approximate cannot be shown to cancel.
                if not (stage.irrational and terms):
                    self.inputs[signal] = _sum(terms)
                elif self.values[signal].is_finite():
                    self.inputs[signal] = self._atom("input", signal)
            if self.values[signal].is_finite() and not self.values[signal].is_exact():
                self.outputs[signal] = self._output(stage, row, signal)

    def _output(self, stage: Stage, row: int, signal: int) -> Form:
        z, unit = self.inputs[signal], stage.unit
        if isinstance(unit, Product):
            return self._product(z, self.outputs[unit.factors[row]])
        if isinstance(unit, Smooth):
            name = unit.function.name
            if name == "square":
                return self._product(z, z)
            if name == "reciprocal" and z.keys() == {0}:
                return {0: 1 / z[0]}
            if z.keys() <= {0} and (y := unit.function.ball(balls([z.get(0, 0)])[0])).is_exact():
                return _constant(lower_end(y))
            return self._atom(name, _frozen(z))
        left, right = unit.left[row], unit.right[row]
        gate = self.before[signal if isinstance(unit, TwoSlope) else unit.gates[row]]
        if not z or left == right:
            return _sum([(right, z)])
        if isinstance(unit, Secant) or 0 in gate:
            named = (left, right, _frozen(z)) if isinstance(unit, TwoSlope) else (signal,)
            return self._atom("kink", *named)
        return _sum([(left if gate < 0 else right, z)])

    def _product(self, first: Form, second: Form) -> Form:
        for factor, other in ((first, second), (second, first)):
            if factor.keys() <= {0}:
                return _sum([(factor.get(0, 0), other)])
        return self._atom("product", frozenset((_frozen(first), _frozen(second))))

    def _known(self, ball: arb, signal: int) -> Form:
        exact = ball.is_exact() and ball.is_finite()
        return _constant(lower_end(ball)) if exact else self._atom("signal", signal)

    def _atom(self, *key: Hashable) -> Form:
        return {self.atoms.setdefault(key, len(self.atoms)): Fraction(1)}


def _constant(value: float | Fraction) -> Form:
    return {0: Fraction(value)} if value else {}


def _frozen(form: Form) -> Hashable:
    return frozenset((atom, *factor.as_integer_ratio()) for atom, factor in form.items())


def _sum(terms: list[tuple[float | Fraction, Form]]) -> Form:
    total: Form = {}
    for number, form in terms:
        factor = Fraction(number)
        for atom, coefficient in form.items():
            term = factor if coefficient == 1 else factor * coefficient
            total[atom] = total[atom] + term if atom in total else term
    return {atom: coefficient for atom, coefficient in total.items() if coefficient}


def varying(graph: Graph, sources: slice, values: bool = False) -> Bools:
    """Mark the signals whose input z, or whose value, depends on the inputs `sources`."""
    inputs, outputs = np.zeros((2, graph.signals), bool)
    inputs[sources] = outputs[sources] = True
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        inputs[span] = outputs[span] = weight_sizes(stage) @ outputs[stage.reads] > 0
        if len(others := partners(stage.unit)):
            outputs[span] |= outputs[others]
    return outputs if values else inputs
