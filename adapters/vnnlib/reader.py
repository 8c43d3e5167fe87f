"""Reading VNN-LIB 1.0, and the part of 2.0 that has one network and linear arithmetic.

The text is parsed as S-expressions, and the assertions are put in disjunctive normal form.
"""

import gzip
import itertools
import json
import math
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

from lyapcert.adapters.files import PathLike
from lyapcert.core.errors import InputError
from lyapcert.core.properties import Case, Inequality, Limit, Property, Variable

_SCALAR = re.compile(r"([XY])((?:_\d{1,9})+)", re.ASCII)
_INDEXED = re.compile(r"([^\s\[]*)\s*\[\s*((?:\d{1,9}\s*,\s*)*\d{1,9})?\s*\]", re.ASCII)
_IGNORED = ("set-logic", "set-info", "set-option", "check-sat", "get-model", "get-value", "exit")
_TYPES = ("real", "float16", "float32", "float64")


def read_property(source: PathLike) -> Property:
    """Return the property in a .vnnlib or .vnnlib.gz file. Its decimals are read exactly."""
    path = Path(source)
    text, declared, assertions, parts = read_text(path), _Declarations(), [], []
    offset = 0
    try:
        for offset, command in commands(text, path):
            match command:
                case ["assert", formula]:
                    assertions.append((offset, formula))
                case _:
                    declared.read(command)
        offset = 0
        inputs, outputs = declared.finish()
        formulas = Formulas(declared.number, sum(variable.size for variable in inputs))
        for offset, formula in assertions:  # noqa: B007  # the handler reads it
            parts.append(formulas.cases(formula))
    except Refusal as problem:
        raise located(text, path, offset, problem) from None
    try:
        return Property(inputs, outputs, tuple(conjunction(parts)), str(path), declared.network)
    except Refusal as problem:
        raise InputError(f"{path}: {problem}") from None


class _Declarations:
    def __init__(self) -> None:
        self.network: str | None = None
        self._inputs: list[Variable] = []
        self._outputs: list[Variable] = []
        self._places: dict[str, tuple[int, tuple[int, ...]]] = {}

    def read(self, command: list[Term]) -> None:
        match command:
            case ["declare-const", str(name), "Real"] | ["declare-fun", str(name), [], "Real"]:
                if not _SCALAR.fullmatch(name):
                    raise Refusal(f"{shown(name)} must be named as X_0 (inputs) or Y_0 (outputs).")
                (self._inputs if name[0] == "X" else self._outputs).append(
                    Variable(name, "real", ())
                )
            case ["declare-network", str(name), *ports]:
                if self.network is not None:
                    raise Refusal("a second network is declared, and only one is supported.")
                self.network = name
                for port in ports:
                    self._read_port(port)
            case ["vnnlib-version", str(version)]:
                if not re.fullmatch(r"[12]\.\d+", version.strip("<>")):
                    raise Refusal(f"version {shown(version)} is not supported; 1.x and 2.x are.")
            case [str(word), *_] if word in _IGNORED:
                pass
            case _:
                raise Refusal(
                    f"{shown(command)} is not a supported VNN-LIB command, or is malformed."
                )

    def _read_port(self, port: Term) -> None:
        match port:
            case [("declare-input" | "declare-output") as kind, str(name), *words] if all(
                isinstance(word, str) for word in words
            ) and (typed := _INDEXED.fullmatch(" ".join(map(str, words)))):
                if typed[1].lower() not in _TYPES:
                    raise Refusal(f"{name} has type {shown(typed[1])}; use {', '.join(_TYPES)}.")
                variable = Variable(name, typed[1].lower(), _indices(typed[2]))
                (self._inputs if kind == "declare-input" else self._outputs).append(variable)
            case _:
                raise Refusal(
                    f"{shown(port)} is not supported. A network declares only inputs and outputs, "
                    "as in (declare-input X real [1, 5])."
                )

    def finish(self) -> tuple[tuple[Variable, ...], tuple[Variable, ...]]:
        """Number the variables, and return the inputs and the outputs."""
        if not self._inputs or not self._outputs:
            raise Refusal("it declares no inputs or no outputs. Is it a VNN-LIB file?")
        start = 0
        for group in (self._inputs, self._outputs):
            if self.network is None:
                _sort_scalars(group)
            for variable in group:
                if variable.name in self._places:
                    raise Refusal(f"{variable.name} is declared twice.")
                self._places[variable.name] = start, variable.shape
                start += variable.size
        return tuple(self._inputs), tuple(self._outputs)

    def number(self, word: str) -> int:
        """Return the number of a scalar variable, or of an element such as X[0, 3]."""
        indexed = _INDEXED.fullmatch(word) if word.endswith("]") else None
        name, indices = (indexed[1], _indices(indexed[2])) if indexed else (word, ())
        if name not in self._places:
            raise Refusal(f"{shown(word)} is neither a number nor a declared variable.")
        start, shape = self._places[name]
        if len(indices) != len(shape) or any(map(int.__ge__, indices, shape, strict=True)):
            raise Refusal(f"{shown(word)} is not an element of {name}, of shape {list(shape)}.")
        flat = 0
        for index, size in zip(indices, shape, strict=True):
            flat = flat * size + index
        return start + flat


def _indices(text: str | None, separator: str = ",") -> tuple[int, ...]:
    return tuple(map(int, text.split(separator))) if text else ()


def _sort_scalars(group: list[Variable]) -> None:
    """Put X_0, X_1, ... (or X_0_0, X_0_1, ...) in row-major order, which must have no gap."""
    keys = {variable.name: _indices(variable.name[2:], "_") for variable in group}
    group.sort(key=lambda variable: keys[variable.name])
    ranges = (range(min(1 + max(axis), len(keys))) for axis in zip(*keys.values(), strict=False))
    for key, expected in zip(sorted(keys.values()), itertools.product(*ranges), strict=False):
        if key != expected:
            missing = "_".join([group[0].name[0], *map(str, expected)])
            raise Refusal(f"{missing} is not declared. Variables count from 0, without gaps.")


MAX_BYTES = 64 * 2**20
MAX_DEPTH = 200

_TOKEN = re.compile(r';[^\r\n]*|([()]|"[^"]*"|[^\s()\[;]*\s*\[[^\]()]*\]|[^\s();]+)')

type Term = "str | list[Term]"


class Refusal(Exception):
    """What is wrong with one command. The reader adds the file and the line."""


def read_text(path: Path) -> str:
    """Return the text of a file, which may be gzipped, in UTF-8 or UTF-16."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: cannot be read ({cause}).") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path}: holds more than the limit of {MAX_BYTES >> 20} MiB.")
    return data.decode(json.detect_encoding(data), "replace")


def commands(text: str, path: Path) -> Iterator[tuple[int, list[Term]]]:
    """Yield each top-level list, with the offset at which it starts."""
    stack: list[list[Term]] = []
    start = 0
    for match in _TOKEN.finditer(text):
        word = match[1]
        if word == "(":
            start = start if stack else match.start()
            stack.append([])
            if len(stack) > MAX_DEPTH:
                raise located(text, path, start, f"it nests deeper than the limit of {MAX_DEPTH}")
        elif word is None:
            continue
        elif not stack:
            raise located(text, path, match.start(), f"{shown(word)} stands outside any command")
        elif word != ")":
            stack[-1].append(word)
        elif len(stack) > 1:
            closed = stack.pop()
            stack[-1].append(closed)
        else:
            yield start, stack.pop()
    if stack:
        raise located(text, path, start, "this bracket is never closed; is the file cut short?")


def located(text: str, path: Path, offset: int, problem: object) -> InputError:
    line = len(f"{text[:offset]}.".splitlines())
    return InputError(f"{path}, line {line}: {problem}")


def shown(term: Term) -> str:
    """Return the start of a term, for a message."""
    if isinstance(term, str):
        return repr(term[:40])
    return f"({term[0][:40]} ...)" if term and isinstance(term[0], str) else "(...)"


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
