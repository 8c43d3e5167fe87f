"""VNN-LIB 1.0, and the part of 2.0 that has one network and linear arithmetic."""

import itertools
import re
from pathlib import Path

from lyapcert.adapters.files import PathLike
from lyapcert.adapters.vnnlib.formulas import Formulas, conjunction
from lyapcert.adapters.vnnlib.syntax import Refusal, Term, commands, located, read_text, shown
from lyapcert.core.errors import InputError
from lyapcert.core.properties import Property, Variable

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
