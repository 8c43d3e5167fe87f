"""Comparisons and Where: on constants, or on a sign test with an exact proof of continuity.

Let d be the tested difference and g the first branch minus the second. The result is the second
branch plus g where d > 0. We expand both in rational arithmetic until

    g = k d + c + sum of w_j bend_j(k_j d + c_j),

a function of d alone. It is continuous if and only if g(0) = 0, and then the result is the second
branch plus g(max(d, 0)). The sum is empty for a leaky ReLU; a nested Where or Clip fills it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from lyapcert.adapters.onnx.constants import exact_values
from lyapcert.adapters.onnx.operators.arithmetic import aligned
from lyapcert.adapters.onnx.tape import Tape
from lyapcert.adapters.onnx.values import (
    MINUS_ONE,
    ONE,
    ZERO,
    SignTest,
    Value,
    discrete,
    positions,
    same_kind,
)
from lyapcert.adapters.onnx.values import broadcast as common
from lyapcert.core.arrays import Ints
from lyapcert.core.errors import InputError
from lyapcert.core.rational import rationals
from lyapcert.core.units import Smooth, TwoSlope

Form = dict[int, Fraction]
"""An affine function: the nonzero coefficient of each signal, and of `ONE`."""

_SOFTPLUS_THRESHOLD = 20
"""From here on z is within 2.1e-9 of softplus(z), closer than a runtime's tanh is to tanh."""


@dataclass(frozen=True)
class _Term:
    """`weight` times a unit with these slopes, whose input is `gain * d + offset`."""

    weight: Fraction
    gain: Fraction
    offset: Fraction
    left: float
    right: float

    @property
    def at_zero(self) -> Fraction:
        return self.weight * self.offset * Fraction(self.left if self.offset < 0 else self.right)


@dataclass(frozen=True)
class _Choice:
    """One element of the result: `base + gain * e + offset` and the terms, at e = max(d, 0)."""

    base: int
    gain: Fraction = Fraction(0)
    offset: Fraction = Fraction(0)
    terms: tuple[_Term, ...] = ()


def continuous_choice(tape: Tape, above: Ints, below: Ints, then: Ints, otherwise: Ints) -> Ints:
    """Return references to `then` where above > below and `otherwise` elsewhere, or refuse."""
    expander = _Expander(tape)
    tape.fractions.spend(then.size)
    elements = zip(*(a.ravel().tolist() for a in (above, below, then, otherwise)), strict=True)
    choices = [expander.choice(*element) for element in elements]
    if tape.smooth(otherwise).all() and choices == list(map(_Choice, otherwise.ravel().tolist())):
        return otherwise
    terms = [term for choice in choices for term in choice.terms]
    counts = np.array([len(choice.terms) for choice in choices], int)

    def numbers(records: list[_Choice] | list[_Term], name: str) -> Ints:
        return tape.pool.add_fractions(rationals([getattr(record, name) for record in records]))

    excess = tape.two_slope(tape.weighted_sum((ONE, above), (MINUS_ONE, below)), ZERO).ravel()
    inputs = tape.weighted_sum(
        (numbers(terms, "gain"), np.repeat(excess, counts)), bias=numbers(terms, "offset")
    )
    present = np.arange(counts.max(initial=0)) < counts[:, None]
    units, weights = np.repeat(excess[:, None], present.shape[1], 1), np.full(present.shape, ZERO)
    units[present] = tape.two_slope(inputs, numbers(terms, "left"), numbers(terms, "right"))
    weights[present] = numbers(terms, "weight")
    operands = np.column_stack([[choice.base for choice in choices], excess, units])
    factors = np.column_stack([np.full(len(choices), ONE), numbers(choices, "gain"), weights])
    total = tape.linear(operands, positions(operands), factors, numbers(choices, "offset"))
    return total.reshape(then.shape)


class _Expander:
    """Rewrites signals in terms of earlier ones. Every number that it looks at is frozen."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._constants: dict[int, Fraction] = {}
        self._inputs: dict[int, Form] = {}

    def choice(self, above: int, below: int, then: int, otherwise: int) -> _Choice:
        """Return how to compute one element, or refuse."""
        test = self._form([(above, Fraction(1)), (below, Fraction(-1))])
        gap = self._form([(then, Fraction(1)), (otherwise, Fraction(-1))])
        if choice := self._continuous(otherwise, gap, test):
            return choice
        if self._is_softplus(gap, test):
            return _Choice(otherwise)
        if (constant := self._line(test, {})) and constant[1]:
            return _Choice(then if constant[1] > 0 else otherwise)
        raise InputError(
            "its branches cannot be shown to meet exactly where the test changes sign, so it may "
            "jump; write it with Relu, Abs, Min, Max or Clip"
        )

    def _continuous(self, base: int, gap: Form, test: Form) -> _Choice | None:
        terms = []
        # The latest signal goes first, so expansion stops at the shared input of the branches.
        while (line := _as_line(gap, test)) is None:
            signal = max(gap.keys() | test.keys())
            if (slopes := self._slopes(signal)) is None:
                return None
            if slopes[0] == slopes[1]:
                test, gap = self._expanded(test, signal), self._expanded(gap, signal)
            elif signal not in test and (inner := self._line(self._input(signal), test)):
                terms.append(_Term(gap.pop(signal), *inner, *slopes))
            else:
                return None
        jump = line[1] + sum(term.at_zero for term in terms)
        return None if jump else _Choice(base, *line, tuple(terms))

    def _is_softplus(self, gap: Form, test: Form) -> bool:
        """Whether this is torch's way to compute softplus(z): as z, where z > 20."""
        while (slopes := self._slopes(signal := max(gap, default=ONE))) and slopes[0] == slopes[1]:
            gap = self._expanded(gap, signal)
        index = self._tape.stage_of(signal)
        unit = self._tape.stages[index].unit if index >= 0 else None
        if not isinstance(unit, Smooth) or unit.function.name != "softplus":
            return False
        z, rest = self._input(signal), {ref: gap[ref] for ref in gap.keys() - {signal}}
        gain, offset = self._line(test, z) or (0, 0)
        same = self._line(rest, z) == (-gap[signal], 0)
        return same and gain > 0 and -offset >= _SOFTPLUS_THRESHOLD * gain

    def _line(self, form: Form, test: Form) -> tuple[Fraction, Fraction] | None:
        """Return (k, c) with form = k test + c, looking through linear units."""
        while (line := _as_line(form, test)) is None:
            signal = max(form.keys() | test.keys())
            if (slopes := self._slopes(signal)) is None or slopes[0] != slopes[1]:
                return None
            form, test = self._expanded(form, signal), self._expanded(test, signal)
        return line

    def _slopes(self, signal: int) -> tuple[float, float] | None:
        """Return a unit's slopes, or None for an input or a unit with no exact form."""
        index = self._tape.stage_of(signal)
        if (
            index < 0
            or not isinstance((stage := self._tape.stages[index]).unit, TwoSlope)
            or stage.irrational
        ):
            return None
        unit = signal - self._tape.starts[index]
        for name in stage.origin.keys() & {"left", "right"}:
            self._tape.pool.freeze(~stage.origin[name][unit])
        return float(stage.unit.left[unit]), float(stage.unit.right[unit])

    def _input(self, signal: int) -> Form:
        """Return the z of a unit."""
        if signal not in self._inputs:
            index = self._tape.stage_of(signal)
            stage, unit = self._tape.stages[index], signal - self._tape.starts[index]
            if index in self._tape.elementwise:
                reads, weights = stage.reads[[unit]], np.array([ONE])
            elif isinstance(stage.weight, np.ndarray):
                reads, weights = stage.reads, ~stage.origin["weight"].reshape(stage.size, -1)[unit]
            else:
                row = slice(*stage.weight.indptr[unit : unit + 2])
                reads, weights = (
                    stage.reads[stage.weight.indices[row]],
                    ~stage.origin["weight"][row],
                )
            refs = np.append(weights[weights != ZERO], ~stage.origin["bias"][unit])
            operands = [*reads[weights != ZERO].tolist(), ONE]
            numbers = exact_values(self._tape, refs)
            self._inputs[signal] = self._form(list(zip(operands, numbers, strict=True)))
        return self._inputs[signal]

    def _expanded(self, form: Form, signal: int) -> Form:
        """Return `form` with a linear unit replaced by what it reads."""
        if signal not in form:
            return form
        index = self._tape.stage_of(signal)
        slope = self._tape.stages[index].numbers("right")[signal - self._tape.starts[index]]
        factor = form[signal] * Fraction(slope)
        inner = [(ref, factor * weight) for ref, weight in self._input(signal).items()]
        return self._form([term for term in form.items() if term[0] != signal] + inner)

    def _form(self, terms: list[tuple[int, Fraction]]) -> Form:
        self._tape.fractions.spend(len(terms))
        form: Form = {}
        for ref, weight in terms:
            if ref != ONE and not self._tape.varies(ref):
                ref, weight = ONE, weight * self._constant(ref)
            form[ref] = form.get(ref, 0) + weight
        return {ref: weight for ref, weight in form.items() if weight}

    def _constant(self, ref: int) -> Fraction:
        if ref not in self._constants:
            # Its neighbours will be asked for too, so a whole stage is evaluated at once.
            refs = np.array([ref])
            if ref >= 0:
                index = self._tape.stage_of(ref)
                refs = self._tape.units_of(index)
            self._constants.update(zip(refs.tolist(), exact_values(self._tape, refs), strict=True))
        return self._constants[ref]


def _as_line(form: Form, test: Form) -> tuple[Fraction, Fraction] | None:
    """Return (k, c) if form = k test + c as they stand."""
    pivot = max(test, default=ONE)
    gain = Fraction(0) if pivot == ONE else form.get(pivot, 0) / test[pivot]
    if any(form.get(s, 0) != gain * test.get(s, 0) for s in (form.keys() | test.keys()) - {ONE}):
        return None
    return gain, form.get(ONE, 0) - gain * test.get(ONE, 0)


def _comparison(function: Callable[..., Any], sign: int = 0) -> Callable[..., Value | SignTest]:
    """`sign` is that of a - b where `function` holds, if it is an inequality."""

    def operator(
        tape: Tape, a: Value, b: Value, *, axis: int | None = None, broadcast: int = 0
    ) -> Value | SignTest:
        operands = common(*aligned(a, b, axis))
        if not a.real:
            return discrete(function(*operands))
        if not any(tape.varies(refs).any() for refs in operands):
            return discrete(function(*(exact_values(tape, refs) for refs in operands)))
        if not sign:
            raise InputError("it tests a function of the input for equality; use an inequality")
        return SignTest(*operands[::sign])

    return operator


def not_(tape: Tape, x: Value | SignTest) -> Value | SignTest:
    if isinstance(x, SignTest):
        return SignTest(x.below, x.above)
    return discrete(np.logical_not(x.integers))


def where(tape: Tape, condition: Value | SignTest, then: Value, otherwise: Value) -> Value:
    if isinstance(condition, Value):
        return then.like(np.where(*common(condition.integers, *same_kind(then, otherwise))))
    operands = common(condition.above, condition.below, then.refs, otherwise.refs)
    return then.like(continuous_choice(tape, *operands))


OPERATORS = {
    "And": _comparison(np.logical_and),
    "Equal": _comparison(np.equal),
    "Greater": _comparison(np.greater, 1),
    "GreaterOrEqual": _comparison(np.greater_equal, 1),
    "Less": _comparison(np.less, -1),
    "LessOrEqual": _comparison(np.less_equal, -1),
    "Not": not_,
    "Or": _comparison(np.logical_or),
    "Where": where,
}
