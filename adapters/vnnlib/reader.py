"""Reading VNN-LIB 1.0, and the part of 2.0 that has one network and linear arithmetic.

The text is parsed as S-expressions. `assertions` puts them in disjunctive normal form.
"""

import itertools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from lyapcert.adapters.files import PathLike, chunks
from lyapcert.adapters.vnnlib.assertions import Assertions, Refusal, Term, shown
from lyapcert.core.budget import checkpoint
from lyapcert.core.errors import InputError
from lyapcert.core.properties import Property, Variable

MAX_BYTES = 256 * 2**20
MAX_DEPTH = 200
MAX_TERMS = 2**22
"""Words and brackets that are kept. An innermost bracket counts only when it first occurs."""

_TOKENS_PER_POLL = 2**14
_TOKEN = re.compile(
    r"""(?:
        (?P<flat> \( [^()\[;"]{0,4096}+ \) )  # An innermost bracket: most of a large file.
      | ;[^\r\n]*+ | \s
      | (?P<word> [()] | "[^"]*+" | [^\s()\[;]*+ \s*+ \[ [^][()]*+ ] | [^\s();]++ )
    )\s*+""",
    re.VERBOSE,
)
_SCALAR = re.compile(r"([XY])((?:_\d{1,9}){1,16})", re.ASCII)
_INDEXED = re.compile(r"([^\s\[]*)\s*\[\s*((?:\d{1,9}\s*,\s*){0,15}\d{1,9})?\s*\]", re.ASCII)
_IGNORED = ("set-logic", "set-info", "set-option", "check-sat", "get-model", "get-value", "exit")
_TYPES = ("real", "float16", "float32", "float64")


def read_property(source: PathLike) -> Property:
    """Return the property in a .vnnlib or .vnnlib.gz file. Its decimals are read exactly."""
    path = Path(source)
    text, declared, formulas, parts = read_text(path), _Declarations(), [], []
    offset = 0
    try:
        for offset, command in _commands(text, path):
            match command:
                case ["assert", formula]:
                    formulas.append((offset, formula))
                case _:
                    declared.read(command)
        offset = 0
        inputs, outputs = declared.finish()
        assertions = Assertions(declared.number, sum(v.size for v in inputs), str(path))
        for offset, formula in formulas:  # noqa: B007  # the handler reads it
            parts.append(assertions.cases(formula))
    except Refusal as problem:
        raise _located(text, path, offset, problem) from None
    try:
        cases = assertions.conjunction(parts)
    except Refusal as problem:
        raise InputError(f"{path}: {problem}") from None
    return Property(inputs, outputs, tuple(cases), str(path), declared.network)


def read_text(path: Path) -> str:
    """Return the text of a file, which may be gzipped, in UTF-8 or UTF-16."""
    data = bytearray()
    try:
        for chunk in chunks(path):
            data += chunk
            if len(data) > MAX_BYTES:
                raise InputError(f"{path}: holds more than the limit of {MAX_BYTES >> 20} MiB.")
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: cannot be read ({cause}).") from None
    return data.decode(json.detect_encoding(data), "replace")


def _commands(text: str, path: Path) -> Iterator[tuple[int, list[Term]]]:
    """Yield each top-level list, with the offset at which it starts."""
    stack: list[list[Term]] = []
    known: dict[str, list[Term]] = {}
    start = terms = 0
    for count, match in enumerate(_TOKEN.finditer(text), 1):
        if not count % _TOKENS_PER_POLL:
            checkpoint(f"reading {path}")
        flat, word = match.groups()
        start = start if stack else match.start()
        term: Term
        if flat:
            if flat not in known:
                known[flat] = [*flat[1:-1].split()]
                terms += 1 + len(known[flat])
            term = known[flat]
        elif word is None:
            continue
        elif word == "(":
            stack.append([])
            if len(stack) > MAX_DEPTH:
                raise _located(text, path, start, f"it nests deeper than the limit of {MAX_DEPTH}")
            continue
        elif not stack:
            raise _located(text, path, start, f"{shown(word)} stands outside any command")
        else:
            term, terms = stack.pop() if word == ")" else word, terms + 1
        if terms > MAX_TERMS:
            raise _located(text, path, start, f"it passes the limit of {MAX_TERMS:,} terms")
        if stack:
            stack[-1].append(term)
        elif isinstance(term, list):
            yield start, term
    if stack:
        raise _located(text, path, start, "this bracket is never closed; is the file cut short?")


def _located(text: str, path: Path, offset: int, problem: object) -> InputError:
    line = 1 + max(text.count(ending, 0, offset) for ending in "\r\n")
    return InputError(f"{path}, line {line}: {problem}")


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
                    raise Refusal(
                        f"{name[:40]} has type {shown(typed[1])}; use {', '.join(_TYPES)}."
                    )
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
                    raise Refusal(f"{variable.name[:40]} is declared twice.")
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
            raise Refusal(
                f"{shown(word)} is not an element of {name[:40]}, of shape {list(shape)}."
            )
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
    ranges = (
        range(min(1 + max(axis), len(keys) + 1)) for axis in zip(*keys.values(), strict=False)
    )
    for variable, expected in itertools.zip_longest(group, itertools.product(*ranges)):
        if expected is None or (variable and len(keys[variable.name]) != len(expected)):
            raise Refusal(
                f"{shown(variable.name)} is declared twice, or numbered unlike the others."
            )
        if variable is None or keys[variable.name] != expected:
            missing = "_".join([group[0].name[0], *map(str, expected)])
            raise Refusal(f"{missing[:40]} is not declared. Variables count from 0, without gaps.")
