"""Assertions in disjunctive normal form: a list of cases, of which one must hold."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction

from lyapcert.core.budget import checkpoint
from lyapcert.core.properties import Case, Inequality, Limit

type Term = str | list[Term]

MAX_CASES = 20_000
MAX_STEPS = 2**25
"""The work of one file, where copying a comparison into a case is one step."""

_OBJECT = 16
"""The steps for making a case, a comparison or a coefficient: about their memory, to scale."""
_STEPS_PER_POLL = 2**18
_NUMBER = re.compile(r"[-+]?(\d{1,400}\.?\d{0,1200}|\.\d{1,1200})([eE][-+]?\d{1,3})?", re.ASCII)
_MAX_BITS = 8192
_ONE = -1
type _Linear = dict[int, Fraction]
"""Factors by variable, with the constant under `_ONE`."""

# For each comparison of a with b, its alternatives, each a conjunction of (sign of a - b, strict).
_COMPARISONS = {
    ">=": [[(1, False)]],
    ">": [[(1, True)]],
    "<=": [[(-1, False)]],
    "<": [[(-1, True)]],
    "=": [[(1, False), (-1, False)]],
    "!=": [[(1, True)], [(-1, True)]],
}
_SYNONYMS = {"==": "=", "distinct": "!="}
_OPPOSITES = {">=": "<", ">": "<=", "<=": ">", "<": ">=", "=": "!=", "!=": "="}


class Refusal(Exception):
    """What is wrong with one command. The reader adds the file and the line."""


def shown(term: Term) -> str:
    """Return the start of a term, for a message."""
    if isinstance(term, str):
        return repr(term[:40])
    return f"({term[0][:40]} ...)" if term and isinstance(term[0], str) else "(...)"


class Assertions:
    """Those of the file `name`. `number` numbers a variable, and the first `inputs` are inputs."""

    def __init__(self, number: Callable[[str], int], inputs: int, name: str) -> None:
        self._number, self._inputs, self._name = number, inputs, name
        self._limits: dict[tuple[str, str, str], list[Case]] = {}
        self._steps = 0

    def cases(self, term: Term, negated: bool = False) -> list[Case]:
        """Return the disjunctive normal form of a formula, or of its negation."""
        self._spend(1)
        match term:
            case [(">=" | "<=") as word, str(name), str(number)] if not negated and (
                limit := self._plain_limit(word, name, number)
            ):
                return limit
            case "true" | "false":
                return [Case()] if (term == "true") != negated else []
            case ["not", inner]:
                return self.cases(inner, not negated)
            case ["=>", premise, conclusion]:
                return self.cases(["or", ["not", premise], conclusion], negated)
            case [("and" | "or") as connective, *parts]:
                join = self.conjunction if (connective == "and") != negated else _disjunction
                return join([self.cases(part, negated) for part in parts])
            case [str(word), left, right] if _SYNONYMS.get(word, word) in _COMPARISONS:
                word = _SYNONYMS.get(word, word)
                difference = _sum([self._linear(left), _scaled(self._linear(right), -1)])
                return [
                    case
                    for atoms in _COMPARISONS[_OPPOSITES[word] if negated else word]
                    for case in self.conjunction([self._atom(difference, *atom) for atom in atoms])
                ]
            case [(">=" | ">" | "<=" | "<" | "=") as word, _, _, _, *_]:
                pairs: list[Term] = [[word, a, b] for a, b in itertools.pairwise(term[1:])]
                return self.cases(["and", *pairs], negated)
        raise Refusal(f"{shown(term)} is not a comparison, or an and, or or not of comparisons.")

    def conjunction(self, parts: Sequence[list[Case]]) -> list[Case]:
        """Return the cases in which one case of every part holds."""
        if len(parts) == 1 or not all(parts):
            return min(parts, key=len)
        common = self._merged([part[0] for part in parts if len(part) == 1])
        if len(common.rows) > 1:
            common = Case(common.limits, self._tightest(common.rows))
        choices = [part for part in parts if len(part) > 1]
        if math.prod(map(len, choices[: MAX_CASES.bit_length()])) > MAX_CASES:
            raise _too_many()
        return [self._merged([common, *chosen]) for chosen in itertools.product(*choices)]

    def _merged(self, cases: Sequence[Case]) -> Case:
        """Return their conjunction. Limits that come from one case alone are shared, not copied."""
        if len(cases) == 1:
            return cases[0]
        self._spend(_OBJECT + sum(len(case.rows) for case in cases))
        first, *others = [case.limits for case in cases if case.limits] or [{}]
        if others:
            self._spend(3 * (len(first) + sum(map(len, others))))
            first = dict(first)
            for limits in others:
                for key, limit in limits.items():
                    first[key] = max(first[key], limit) if key in first else limit
        return Case(first, tuple(row for case in cases for row in case.rows))

    def _tightest(self, rows: Sequence[Inequality]) -> tuple[Inequality, ...]:
        """Return `rows` without those that a parallel one implies."""
        best: dict[object, tuple[Limit, Inequality]] = {}
        for row in rows:
            self._spend(_OBJECT * len(row.terms))
            scale = abs(row.terms[min(row.terms)])
            direction = frozenset((index, factor / scale) for index, factor in row.terms.items())
            limit = Limit(-row.constant / scale, row.strict)
            if direction not in best or limit > best[direction][0]:
                best[direction] = limit, row
        return tuple(row for _, row in best.values())

    def _spend(self, steps: int) -> None:
        before, self._steps = self._steps, self._steps + steps
        if self._steps > MAX_STEPS:
            raise _too_many()
        if before // _STEPS_PER_POLL < self._steps // _STEPS_PER_POLL:
            checkpoint(f"reading {self._name}")

    def _plain_limit(self, word: str, name: str, number: str) -> list[Case]:
        """A short cut for an input against a number, which is nearly all of a large file."""
        if (key := (word, name, number)) not in self._limits:
            self._spend(_OBJECT)
            self._limits[key] = []
            if name[0].isalpha() and _NUMBER.fullmatch(number):
                index, value = self._number(name), _decimal(number)
                if index < self._inputs:
                    sign, value = (1, value) if word == ">=" else (-1, -value)
                    self._limits[key] = [Case({(index, sign): Limit(value)})]
        return self._limits[key]

    def _atom(self, difference: _Linear, sign: int, strict: bool) -> list[Case]:
        form = _scaled(difference, sign)
        terms = {index: factor for index, factor in form.items() if factor and index != _ONE}
        constant = form.get(_ONE, Fraction(0))
        if not terms:
            return [Case()] if constant > 0 or (constant == 0 and not strict) else []
        if len(terms) == 1 and min(terms) < self._inputs:
            ((index, factor),) = terms.items()
            limit = Limit(_checked(-constant / abs(factor)), strict)
            return [Case({(index, 1 if factor > 0 else -1): limit})]
        return [Case(rows=(Inequality(terms, constant, strict),))]

    def _linear(self, term: Term) -> _Linear:
        form = self._expanded(term)
        self._spend(_OBJECT * len(form))
        return form

    def _expanded(self, term: Term) -> _Linear:
        match term:
            case str(word) if _NUMBER.fullmatch(word):
                return {_ONE: _decimal(word)}
            case str(word):
                return {self._number(word): Fraction(1)}
            case ["+", _, *_]:
                return _sum([self._linear(part) for part in term[1:]])
            case ["-", only]:
                return _scaled(self._linear(only), -1)
            case ["-", first, *rest]:
                return _sum([self._linear(first), _scaled(self._linear(["+", *rest]), -1)])
            case [("*" | "/") as operator, first, *rest]:
                product = self._linear(first)
                for part in rest:
                    product = _product(product, self._linear(part), operator == "/")
                    self._spend(_OBJECT * len(product))
                return product
        raise Refusal(f"{shown(term)} is not a linear term: use numbers, variables, +, - and *.")


def _disjunction(parts: Sequence[list[Case]]) -> list[Case]:
    if sum(map(len, parts)) > MAX_CASES:
        raise _too_many()
    return [case for part in parts for case in part]


def _too_many() -> Refusal:
    return Refusal(
        f"multiplied out, the assertions pass the limit of {MAX_CASES:,} cases or {MAX_STEPS:,} "
        "steps. Split the property into several."
    )


def _sum(forms: Sequence[_Linear]) -> _Linear:
    total = dict(forms[0])
    for form in forms[1:]:
        for index, factor in form.items():
            total[index] = _checked(total[index] + factor) if index in total else factor
    return total


def _scaled(form: _Linear, factor: Fraction | int) -> _Linear:
    if factor in (1, -1):
        return form if factor == 1 else {index: -value for index, value in form.items()}
    return {index: _checked(value * factor) for index, value in form.items()}


def _product(left: _Linear, right: _Linear, divide: bool) -> _Linear:
    if set(right) == {_ONE} and (right[_ONE] or not divide):
        return _scaled(left, 1 / right[_ONE] if divide else right[_ONE])
    if set(left) == {_ONE} and not divide:
        return _scaled(right, left[_ONE])
    raise Refusal("it is nonlinear: multiply and divide only by numbers, and never divide by 0.")


def _decimal(word: str) -> Fraction:
    return _checked(Fraction(*Decimal(word).as_integer_ratio()))


def _checked(value: Fraction) -> Fraction:
    above, below = value.numerator.bit_length(), value.denominator.bit_length()
    if above - below > 1000 or below > _MAX_BITS:
        raise Refusal("a number is beyond 1e300, or has thousands of digits.")
    return value
