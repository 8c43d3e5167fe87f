"""Formulas, parsed by an LALR grammar and lowered to a graph. They are never run as code.

A number is the float64 nearest to its text, and so is pi. The arithmetic is real: constants are
combined as fractions, and a function of a constant stays a unit unless its value is rational.
"""

import difflib
import math
import sys
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cache, reduce
from itertools import batched
from typing import Any

import numpy as np
from lark import Lark, Token, Transformer_NonRecursive, Tree, UnexpectedInput, v_args
from lark.exceptions import VisitError
from scipy.sparse import csr_array

from lyapcert.core.arrays import Floats, Ints, entries
from lyapcert.core.budget import checkpoint
from lyapcert.core.builder import Builder
from lyapcert.core.errors import InputError
from lyapcert.core.expressions import Expression
from lyapcert.core.functions import FUNCTIONS
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.units import Product, Smooth, TwoSlope, Unit, partners

MAX_LENGTH = 10_000
MAX_NESTING = 100
MAX_EXPONENT = 1_000
MAX_UNITS = 5_000
MAX_WORK = 2_000_000
"""The characters of a problem's formulas, plus the terms of every sum that is formed from them."""
_QUICK_WORK = 20_000
"""So little that it is finished even after the time has run out."""
_MAX_BITS = 4_096
"""Of the numerator or the denominator of a constant."""
_LARGEST_DENSE = 4_096
"""A stage with more weights than this stores them sparsely."""

_GRAMMAR = r"""
?sum: product ((PLUS | MINUS) product)*
?product: signed ((TIMES | OVER) signed)*
?signed: (PLUS | MINUS) signed | power
?power: atom (POWER signed)?
?atom: NUMBER -> number | NAME -> name | NAME "(" sum ("," sum)* ")" -> call | "(" sum ")"
PLUS: "+"
MINUS: "-" | "\u2212"
TIMES: "*" | "\u00b7" | "\u00d7"
OVER: "/"
POWER: "^" | "**"
NUMBER: /([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?/
NAME: /[^\W\d]\w*/
%ignore /\s+/
"""
_SMOOTH = ("sin", "cos", "tan", "atan", "tanh", "sigmoid", "exp", "log", "sqrt")
_ARGUMENTS = dict.fromkeys((*_SMOOTH, "abs"), 1) | {"min": 2, "max": 2, "clip": 3}
_REWRITES = {
    "sign": "A jump needs `modes`, one for each side; or approximate it, as in tanh(100*x).",
    "sinh": "Write (exp(x) - exp(-x))/2.",
    "cosh": "Write (exp(x) + exp(-x))/2.",
    "relu": "Write max(x, 0).",
    "sat": "Write clip(x, lower, upper).",
    "ln": "Write log(x), which is the natural logarithm.",
}
"""Functions that plants often have, for which the nearest spelling would be wrong advice."""
_PARTIAL = ("tan", "log", "sqrt", "reciprocal")
"""The functions that may be undefined, whose units must name their own formula."""
_AT_ZERO = {"sin": 0, "cos": 1, "tan": 0, "atan": 0, "tanh": 0, "sigmoid": 0.5, "exp": 1}
"""Zero is the only rational number at which these functions have a rational value."""


class _Fault(Exception):
    """What is wrong with a formula, and the index of the character at fault."""

    def __init__(self, place: int | None, text: str) -> None:
        self.place, self.text = place, text


@v_args(inline=True)
class Scope(Transformer_NonRecursive):
    """The names that a problem's formulas may read. Each rule of the grammar has its method."""

    def __init__(
        self,
        states: Sequence[str],
        inputs: Sequence[str],
        ranged: Sequence[str],
        parameters: Mapping[str, object],
    ) -> None:
        """Graphs read (states, inputs, ranged). Other `parameters` are numbers or formulas."""
        super().__init__(visit_tokens=False)
        for name in (*inputs, *parameters):
            if name in states or (name in inputs and name in parameters):
                raise InputError(f"{name!r} names two of a state, an input and a parameter.")
        variables = [*states, *inputs, *ranged]
        self._builder = _SharingBuilder(len(variables))
        self._names = {
            name: Expression.of(self._builder, np.array([signal]))
            for signal, name in enumerate(variables)
        }
        self._work, self._key = 0, ""
        for name, value in parameters.items():
            if isinstance(value, str | float):
                self._names[name] = self._read(f"parameters.{name}", value)

    def lower(self, formulas: Mapping[str, str | float]) -> Graph:
        """Return the graph with one output for each of `formulas`, which errors call by key."""
        last = TwoSlope.identity(1)
        outputs = [self._read(key, text).through(last).signals for key, text in formulas.items()]
        return _packed(self._builder.finish(*outputs))

    def _read(self, key: str, text: str | float) -> Expression:
        if not isinstance(text, str):
            return self._constant(text)
        self._key = key
        try:
            self._spend(len(text), None)
            return self.transform(_parse(text))
        except VisitError as error:
            if not isinstance(fault := error.orig_exc, _Fault):
                raise fault from None
        except _Fault as error:
            fault = error
        if fault.place is None:
            raise InputError(f"{key}: {fault.text}")
        start = max(fault.place - 40, 0)
        shown = "".join(c if c.isprintable() else " " for c in text[start : fault.place + 40])
        mark = "^".rjust(fault.place - start + 1)
        raise InputError(f"{key}, character {fault.place + 1}: {fault.text}\n  {shown}\n  {mark}")

    def number(self, token: Token) -> Expression:
        if math.isinf(value := float(token)):
            raise _Fault(token.start_pos, "this number lies beyond 1e308, the range of float64.")
        return self._constant(value)

    def name(self, token: Token) -> Expression:
        if token in self._names:
            return self._names[token]
        if token == "pi":
            return self._constant(math.pi)
        hint = _nearest(token, [*self._names, "pi"])
        if token in _ARGUMENTS:
            hint = f"Write {token}(...)."
        elif token == "e":
            hint = "Write exp(...) for a power of Euler's number."
        raise _Fault(token.start_pos, f"unknown name {str(token)[:60]!r}. {hint}")

    def sum(self, first: Expression, *rest: Any) -> Expression:
        terms = [first, *(self.signed(*pair) for pair in batched(rest, 2, strict=True))]
        while len(terms) > 1:  # In pairs, or a long sum would take quadratic time.
            pairs = batched(terms, 2, strict=False)
            terms = [self._checked(reduce(Expression.__add__, pair), rest[0]) for pair in pairs]
        return terms[0]

    def signed(self, sign: Token, value: Expression) -> Expression:
        return value if sign.type == "PLUS" else self._checked(-value, sign)

    def product(self, value: Expression, *rest: Any) -> Expression:
        for sign, factor in batched(rest, 2, strict=True):
            if sign.type == "OVER":
                factor = self._apply("reciprocal", factor, sign)
            value = self._times(value, factor, sign)
        return value

    def power(self, base: Expression, sign: Token, exponent: Expression) -> Expression:
        if not self._builder.is_constant(exponent):
            raise _Fault(sign.start_pos, "an exponent must be constant. Write exp(b*log(a)).")
        power = exponent.constant
        if exponent.terms or power.denominator > 4 or power.denominator == 3:
            logarithm = self._apply("log", base, sign)
            return self._apply("exp", self._times(logarithm, exponent, sign), sign)
        if abs(power) > MAX_EXPONENT:
            raise _Fault(sign.start_pos, f"an exponent may be {MAX_EXPONENT:,} at most.")
        if power == 0:
            return base * 0 + 1  # The base stays, since it may be undefined.
        if power < 0:
            base, power = self._apply("reciprocal", base, sign), -power
        # The binary digits of the exponent pick from the base's repeated squares and square roots.
        whole, part = divmod(power, 1)
        value, root = self._constant(1), base
        while part:
            root = self._apply("sqrt", root, sign)
            digit, part = divmod(2 * part, 1)
            value = self._times(value, root, sign) if digit else value
        while whole:
            whole, digit = divmod(whole, 2)
            value = self._times(value, base, sign) if digit else value
            base = self._times(base, base, sign) if whole else base
        return value

    def call(self, token: Token, *arguments: Expression) -> Expression:
        name, place = str(token), token.start_pos
        if name not in _ARGUMENTS:
            hint = "Write * for a product." if name in self._names else _nearest(name, _ARGUMENTS)
            raise _Fault(place, f"unknown function {name[:60]!r}. {_REWRITES.get(name, hint)}")
        count, variadic = _ARGUMENTS[name], name in ("min", "max")
        if len(arguments) < count or (len(arguments) > count and not variadic):
            raise _Fault(place, f"{name} takes {count} argument(s), not {len(arguments)}.")
        value, *others = arguments
        if name in _SMOOTH:
            return self._apply(name, value, token)
        if name == "abs":
            return self._bent(value, -1, 1, token)
        for index, other in enumerate(others):
            # max(a, b) = b + max(a - b, 0), and likewise min.
            raises = name == "max" or (name == "clip" and index == 0)
            excess = self._bent(self._checked(value - other, token), not raises, raises, token)
            value = self._checked(other + excess, token)
        return value

    def _bent(self, value: Expression, left: int, right: int, token: Token) -> Expression:
        if not value.terms:
            return value * int(left if value.constant < 0 else right)
        return self._checked(value.bent(left, right), token)

    def _times(self, first: Expression, second: Expression, token: Token) -> Expression:
        """A factor that is a single signal goes second, where it needs no stage of its own."""
        if (
            len(first.terms) == 1
            and not first.constant
            and len(second.terms) + bool(second.constant) > 1
        ):
            first, second = second, first
        if len(first.terms) == len(second.terms) == 1 and first is not second:
            # The numbers stay outside the unit, so that formulas which differ in them share it.
            (a, x), (b, y) = first.terms[0], second.terms[0]
            if not first.constant and not second.constant:
                low, high = (Expression.of(self._builder, s) for s in sorted((x, y), key=min))
                return self._checked(low * (low if x[0] == y[0] else high) * (a * b), token)
        return self._checked(first * second, token)

    def _apply(self, name: str, value: Expression, token: Token) -> Expression:
        if not value.terms and (exact := _rational(name, value.constant, token)) is not None:
            return self._checked(self._constant(exact), token)
        return self._checked(value.apply(FUNCTIONS[name], self._key), token)

    def _constant(self, value: float | Fraction) -> Expression:
        return Expression(self._builder, 1, constant=Fraction(value))

    def _checked(self, value: Expression, token: Token) -> Expression:
        """Hold `value` and the graph to the limits."""
        self._spend(1 + len(value.terms), token.start_pos)
        for number in (value.constant, *(factor for factor, _ in value.terms)):
            above, below = number.numerator.bit_length(), number.denominator.bit_length()
            if above and not sys.float_info.min_exp < above - below < sys.float_info.max_exp - 1:
                raise _Fault(token.start_pos, "a constant lies outside the range of float64.")
            if max(above, below) > _MAX_BITS:
                raise _Fault(token.start_pos, "a constant has too many digits. Write its value.")
        if self._builder.units > MAX_UNITS:
            raise _Fault(token.start_pos, f"formulas may have {MAX_UNITS:,} operations at most.")
        return value

    def _spend(self, work: int, place: int | None) -> None:
        self._work += work
        if self._work > _QUICK_WORK:
            checkpoint("reading the formulas")
        if self._work > MAX_WORK:
            raise _Fault(place, "the formulas are too long. Give the plant as matrices or ONNX.")


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, start="sum", parser="lalr", lexer="basic")


def _parse(text: str) -> Tree[Token]:
    if len(text) > MAX_LENGTH:
        raise _Fault(None, f"a formula may have {MAX_LENGTH:,} characters at most.")
    opened = []
    for place, character in enumerate(text):
        if character == "(":
            opened.append(place)
            if len(opened) > MAX_NESTING:
                raise _Fault(place, f"brackets may nest {MAX_NESTING} deep at most.")
        elif character == ")" and opened:
            opened.pop()
    try:
        return _parser().parse(text)
    except UnexpectedInput as error:
        token = getattr(error, "token", None)
        if token is not None and token.type == "$END":
            if opened:
                raise _Fault(opened[-1], "this bracket is never closed.") from None
            raise _Fault(
                len(text), "the formula ends where a number or a name must follow."
            ) from None
        place = error.pos_in_stream or 0
        found = text[place] if token is None else str(token)[:60]
        hint = "A formula has numbers, names, + - * / ^, brackets and functions such as sin(x)."
        if token is not None and token.type in ("NAME", "NUMBER", "LPAR"):
            hint = "Write * for a product, and brackets around a function's argument."
        elif found == ",":
            hint = "The decimal mark is a point."
        raise _Fault(place, f"unexpected {found!r}. {hint}") from None


def _nearest(name: str, known: Sequence[str] | Mapping[str, int]) -> str:
    spellings = {other.lower()[:100]: other for other in known}
    if close := difflib.get_close_matches(name.lower()[:100], spellings, n=1):
        return f"Did you mean {spellings[close[0]]!r}?"
    return f"Those known here are {', '.join(known):.300}."


def _rational(name: str, value: Fraction, token: Token) -> float | Fraction | None:
    """Return the function `name` of a constant, if that is rational."""
    if (value == 0 and name in ("reciprocal", "log")) or (value < 0 and name in ("sqrt", "log")):
        operation = "division by" if name == "reciprocal" else f"{name} of"
        raise _Fault(token.start_pos, f"{operation} {float(value):g} is undefined.")
    if name == "reciprocal":
        return 1 / value
    if name == "sqrt":
        root = Fraction(math.isqrt(value.numerator), math.isqrt(value.denominator))
        return root if root * root == value else None
    if name == "log":
        return 0 if value == 1 else None
    return _AT_ZERO[name] if value == 0 else None


class _SharingBuilder(Builder):
    """Takes stages of one unit, and adds each once: common subexpression elimination."""

    def __init__(self, inputs: int) -> None:
        super().__init__(inputs)
        self._added: dict[object, Ints] = {}
        self._varying = set(range(inputs))

    @property
    def units(self) -> int:
        return len(self._added)

    def add(self, stage: Stage) -> Ints:
        unit = stage.unit
        slopes = (unit.left[0], unit.right[0]) if isinstance(unit, TwoSlope) else ()
        needs = [*stage.reads.tolist(), *partners(unit).tolist()]
        numbers = *_exact(stage, "weight"), *_exact(stage, "bias")
        key = type(unit), getattr(unit, "function", slopes), tuple(needs), numbers
        if key not in self._added:
            self._added[key] = signals = super().add(stage)
            if not self._varying.isdisjoint(needs):
                self._varying.add(int(signals[0]))
        return self._added[key]

    def is_constant(self, value: Expression) -> bool:
        return self._varying.isdisjoint(int(signals[0]) for _, signals in value.terms)


def _exact(stage: Stage, name: str) -> list[float | Fraction]:
    return stage.exact.get(name, entries(stage.numbers(name))).tolist()


def _packed(graph: Graph) -> Graph:
    """Join a graph's stages of one unit each into one stage for each depth and kind of unit."""
    depths = np.zeros(graph.signals, np.int64)
    last = set(graph.outputs.tolist())
    for signal, stage in enumerate(graph.stages, graph.inputs):
        needs = np.append(stage.reads, partners(stage.unit))
        depths[signal] = 1 + depths[needs].max(initial=0)
        last.difference_update(needs.tolist())
    depths[list(last)] = depths.max()
    groups: dict[tuple[int, str], list[int]] = {}
    for signal, stage in enumerate(graph.stages, graph.inputs):
        groups.setdefault((depths[signal], _kind(stage.unit)), []).append(signal)
    builder, numbers = Builder(graph.inputs), np.arange(graph.signals)
    for _, signals in sorted(groups.items()):
        stages = [graph.stages[signal - graph.inputs] for signal in signals]
        numbers[signals] = builder.add(_joined(stages, numbers))
    return builder.finish(numbers[graph.outputs])


def _kind(unit: Unit) -> str:
    if isinstance(unit, Smooth):
        return str(unit) if unit.function.name in _PARTIAL else unit.function.name
    return type(unit).__name__


def _joined(stages: list[Stage], numbers: Ints) -> Stage:
    """Return one stage for `stages`, in a graph where signal i has become `numbers[i]`."""
    reads, columns = np.unique(
        numbers[np.concatenate([s.reads for s in stages])], return_inverse=True
    )
    rows = np.repeat(np.arange(len(stages)), [len(stage.reads) for stage in stages])
    true = {
        name: np.array([Fraction(v) for stage in stages for v in _exact(stage, name)], object)
        for name in ("weight", "bias")
    }
    shape = len(stages), len(reads)
    if math.prod(shape) <= _LARGEST_DENSE:
        spread = np.full(shape, Fraction(0), object)
        spread[rows, columns] = true["weight"]
        weight, true["weight"] = spread.astype(float), spread.ravel()
    else:
        order = np.lexsort((columns, rows))
        true["weight"], starts = (
            true["weight"][order],
            np.searchsorted(rows, np.arange(shape[0] + 1)),
        )
        weight = csr_array((true["weight"].astype(float), columns[order], starts), shape=shape)
    unit = stages[0].unit
    if isinstance(unit, TwoSlope):
        sides = (np.concatenate([s.numbers(side) for s in stages]) for side in ("left", "right"))
        unit = TwoSlope(*sides)
    elif isinstance(unit, Product):
        unit = Product(numbers[np.concatenate([partners(stage.unit) for stage in stages])])
    exact = {name: true[name] for name in true if any(name in stage.exact for stage in stages)}
    return Stage(reads, weight, true["bias"].astype(float), unit, exact)


def quadratic_form(matrix: Floats, centre: Floats) -> Graph:
    """Return the graph of (x - centre)' matrix (x - centre)."""
    builder = Builder(len(centre))
    y = builder.combine((1.0, builder.input), bias=-centre) if centre.any() else builder.input
    terms = builder.add(Stage(y, matrix, np.zeros(len(y)), Product(y)))
    return builder.finish(builder.affine(terms, np.ones((1, len(y)))))
