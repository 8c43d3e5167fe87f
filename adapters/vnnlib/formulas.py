"""Linear terms and Boolean formulas, as unions of cases."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction

from lyapcert.adapters.vnnlib.syntax import Refusal, Term, shown
from lyapcert.core.properties import Case, Inequality, Limit

MAX_CASES = 20_000
MAX_ATOMS = 10_000_000
"""The most comparisons that multiplying out one conjunction may copy."""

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


class Formulas:
    """Reads assertions. `number` gives a variable's number; those below `inputs` are inputs."""

    def __init__(self, number: Callable[[str], int], inputs: int) -> None:
        self._number, self._inputs = number, inputs

    def cases(self, term: Term, negated: bool = False) -> list[Case]:
        """Return the disjunctive normal form of a formula, or of its negation."""
        match term:
            case [(">=" | "<=") as word, str(name), str(number)] if not negated and (
                limit := self._plain_limit(name, 1 if word == ">=" else -1, number)
            ):
                return [limit]
            case "true" | "false":
                return [Case()] if (term == "true") != negated else []
            case ["not", inner]:
                return self.cases(inner, not negated)
            case ["=>", premise, conclusion]:
                return self.cases(["or", ["not", premise], conclusion], negated)
            case [("and" | "or") as connective, *parts]:
                join = conjunction if (connective == "and") != negated else _disjunction
                return join([self.cases(part, negated) for part in parts])
            case [str(word), left, right] if _SYNONYMS.get(word, word) in _COMPARISONS:
                word = _SYNONYMS.get(word, word)
                difference = _sum([self._linear(left), _scaled(self._linear(right), -1)])
                return [
                    case
                    for atoms in _COMPARISONS[_OPPOSITES[word] if negated else word]
                    for case in conjunction([self._atom(difference, *atom) for atom in atoms])
                ]
            case [(">=" | ">" | "<=" | "<" | "=") as word, _, _, _, *_]:
                pairs: list[Term] = [[word, a, b] for a, b in itertools.pairwise(term[1:])]
                return self.cases(["and", *pairs], negated)
        raise Refusal(f"{shown(term)} is not a comparison, or an and, or or not of comparisons.")

    def _plain_limit(self, name: str, sign: int, number: str) -> Case | None:
        """A short cut for an input against a number, which is nearly all of a large file."""
        if not (name[0].isalpha() and _NUMBER.fullmatch(number)):
            return None
        index, value = self._number(name), _decimal(number)
        if index >= self._inputs:
            return None
        return Case({(index, sign): Limit(value if sign > 0 else -value)})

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
                return product
        raise Refusal(f"{shown(term)} is not a linear term: use numbers, variables, +, - and *.")


def conjunction(parts: Sequence[list[Case]]) -> list[Case]:
    """Return the cases in which one case of every part holds."""
    if len(parts) == 1:
        return parts[0]
    common = _merged([part[0] for part in parts if len(part) == 1])
    choices = [part for part in parts if len(part) != 1]
    if not choices:
        return [common]
    count = math.prod(min(len(part), MAX_CASES + 1) for part in choices[:64]) if all(choices) else 0
    if count > MAX_CASES:
        raise _too_many()
    copied = len(common.rows) + sum(
        max(len(c.limits) + len(c.rows) for c in p) for p in choices if p
    )
    if any(case.limits for part in choices for case in part):
        copied += len(common.limits)
    if count > 1 and count * copied > MAX_ATOMS:
        raise _too_many()
    return [_merged([common, *chosen]) for chosen in itertools.product(*choices)]


def _disjunction(parts: Sequence[list[Case]]) -> list[Case]:
    if sum(map(len, parts)) > MAX_CASES:
        raise _too_many()
    return [case for part in parts for case in part]


def _too_many() -> Refusal:
    return Refusal(
        f"multiplied out, the disjunctions pass the limit of {MAX_CASES:,} cases or {MAX_ATOMS:,} "
        "comparisons. Split the property into several."
    )


def _merged(cases: Sequence[Case]) -> Case:
    """Limits that come from one case alone are shared with it, not copied."""
    if len(cases) == 1:
        return cases[0]
    first, *others = [case.limits for case in cases if case.limits] or [{}]
    if others:
        first = dict(first)
        for limits in others:
            for key, limit in limits.items():
                first[key] = max(first[key], limit) if key in first else limit
    return Case(first, tuple(row for case in cases for row in case.rows))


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
