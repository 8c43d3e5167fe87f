"""Turning the arguments of a verb into problems and networks, and protecting their files."""

import os
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

# Imported here, and not on first use, to keep the import out of the `seconds` of a verb.
import lyapcert.adapters.onnx  # noqa: F401
from lyapcert.adapters.files import PathLike
from lyapcert.adapters.networks import NetworkLike, load_network
from lyapcert.adapters.problem_file import read_problem
from lyapcert.core.arrays import Floats
from lyapcert.core.errors import InputError
from lyapcert.core.network import Network
from lyapcert.core.problem import EquilibriumOutside, Problem
from lyapcert.core.sets import Box

__all__ = [
    "NetworkLike",
    "PathLike",
    "ProblemLike",
    "check_outputs",
    "load_box",
    "load_network",
    "load_numbers",
    "load_problem",
    "refuse_network",
    "require_path",
]

type ProblemLike = PathLike | Problem


def load_problem(source: ProblemLike) -> Problem:
    """Return the problem in a file, or a `lyapcert.Problem` as the plain record it extends."""
    if isinstance(source, Problem):
        return Problem(**{field.name: getattr(source, field.name) for field in fields(Problem)})
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            "A problem is the path of a YAML or JSON file, or a lyapcert.Problem, "
            f"not {type(source).__name__}."
        )
    refuse_network(source, "the problem file")
    try:
        return read_problem(source)
    except EquilibriumOutside as error:
        # Not at the top: `check` must reach its verdict without the analyses.
        from lyapcert.analyses.system.equilibria import suggestion

        raise EquilibriumOutside(f"{error} {suggestion(error.problem)}", error.problem) from None


def require_path(name: str, path: object) -> None:
    """Refuse an argument `name` that should be the path of a file or folder."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"{name} must be a path, not {path!r}.")


def refuse_network(path: PathLike, expected: str) -> None:
    """Name the likely cause when an ONNX file stands where a text file is `expected`."""
    if str(path).lower().endswith((".onnx", ".onnx.gz")):
        raise InputError(
            f"{path} is a network, but {expected} belongs here. Check the order of the arguments."
        )


def load_numbers(name: str, values: ArrayLike) -> Floats:
    """Return the argument `name` as an array of finite numbers."""
    try:
        return np.asarray_chkfinite(values, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of finite numbers: {error}.") from None


def load_box(size: int, lower: ArrayLike, upper: ArrayLike) -> Box:
    """Return a box of `size` inputs. Its ends are flattened, and one number stands for all."""
    ends = []
    for name, given in (("lower", lower), ("upper", upper)):
        end = load_numbers(name, given).ravel()
        if len(end) not in (1, size):
            raise InputError(f"{name} has {len(end)} entries, for {size} inputs.")
        ends.append(np.full(size, end))
    if (crossed := ends[0] > ends[1]).any():
        raise InputError(f"lower[{crossed.argmax()}] is above upper[{crossed.argmax()}].")
    return Box(*ends)


def check_outputs(
    *outputs: PathLike | None, inputs: tuple[Problem | Network | PathLike, ...] = ()
) -> None:
    """Refuse, before any work, an output file that is unwritable, an input, or named twice."""
    sources = [path for source in inputs for path in _files(source) if os.path.isfile(path)]  # noqa: PTH113
    taken: set[Path] = set()
    for output in (output for output in outputs if output is not None):
        require_path("An output", output)
        path = Path(os.path.realpath(output))
        if path in taken:
            raise InputError(f"{output}: two outputs have this name. Give each its own.")
        taken.add(path)
        try:
            overwrites = path.exists() and any(path.samefile(source) for source in sources)
            obstacle = "it is also an input" if overwrites else _obstacle(path)
        except OSError as error:
            obstacle = error.strerror
        if obstacle:
            raise InputError(f"{output}: cannot be written, as {obstacle}. Choose another path.")


def _files(source: Problem | Network | PathLike) -> Iterator[PathLike]:
    """Whatever was read from a file has the path for its name."""
    yield source.name if isinstance(source, Problem | Network) else source
    if isinstance(source, Problem):
        if source.dynamics is not None:
            yield source.dynamics.name
        if source.controller is not None:
            yield source.controller.network.name


def _obstacle(path: Path) -> str | None:
    if path.is_dir():
        return "it is a folder"
    if path.exists() and not os.access(path, os.W_OK):
        return "it is read-only"
    if path.exists() and not path.is_file():
        return None
    if not path.parent.is_dir():
        return f"there is no folder {path.parent}"
    if not os.access(path.parent, os.W_OK | os.X_OK):
        return "its folder is read-only"
    return None
