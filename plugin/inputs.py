"""Turning the arguments of a verb into problems and networks, and protecting their files."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

# Imported here, and not on first use, to keep the import out of the `seconds` of a verb.
import lyapcert.adapters.onnx  # noqa: F401
from lyapcert.adapters.files import PathLike
from lyapcert.adapters.networks import NetworkLike, load_network
from lyapcert.adapters.problem_file import build_problem, read_problem
from lyapcert.adapters.problem_file.assembly import FORMULAS
from lyapcert.adapters.problem_file.document import parse_document, read_document
from lyapcert.adapters.problem_file.schema import NEAREST, MatrixKeys, validate
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import applied_budget, checkpoint
from lyapcert.core.builder import Builder
from lyapcert.core.errors import InputError
from lyapcert.core.network import Network
from lyapcert.core.problem import EquilibriumOutside, Problem
from lyapcert.core.sets import Box, Polytope
from lyapcert.session import current_call

__all__ = [
    "STABILITY",
    "BoxLike",
    "LyapunovLike",
    "NetworkLike",
    "PathLike",
    "ProblemLike",
    "SetLike",
    "check_outputs",
    "load_box",
    "load_lyapunov",
    "load_network",
    "load_numbers",
    "load_problem",
    "refuse_network",
    "require_path",
]

type ProblemLike = PathLike | Problem
type BoxLike = Mapping[str, ArrayLike] | tuple[ArrayLike, ArrayLike] | Box
type SetLike = BoxLike | Polytope
type LyapunovLike = NetworkLike | ArrayLike

_MATRIX_SUFFIXES = (".yaml", ".yml", ".json")
STABILITY = frozenset({"equilibrium", "region", "eps1", "eps2"})
"""The keys of the question that a verb uses by default."""
_QUESTION = ("equilibrium", "region", "eps1", "eps2", "initial", "steps", "avoid", "goal")
_SEARCH_SECONDS = 60.0
"""How long `equilibrium: nearest` may take."""


def load_problem(source: ProblemLike, uses: Collection[str] = STABILITY) -> Problem:
    """Return the problem in a file, or a `lyapcert.Problem` as the plain record it extends.

    Args:
        uses: The keys of the question that the caller uses; its verb's result names the others.
            And which of "disturbance", "ranges" and "open_loop" it obeys. These change the system,
            so a problem that has another is refused.
    """
    if isinstance(source, Problem):
        problem = source.plain
    elif isinstance(source, str | os.PathLike):
        refuse_network(source, "the problem file")
        try:
            problem = with_equilibrium(read_problem(source))
        except EquilibriumOutside as error:
            raise _with_suggestion(error) from None
    else:
        raise InputError(
            "A problem is the path of a YAML or JSON file, or a lyapcert.Problem, "
            f"not {type(source).__name__}."
        )
    _refuse_unless_obeyed(problem, uses)
    call, keys = current_call(), problem.keys
    is_gain = problem.controller is not None and problem.controller.offset is not None
    used = {*uses, "equilibrium"} if is_gain else uses
    call.unused_keys = [key for key in _QUESTION if key in keys and key not in used]
    if "parameters" in keys and not any(net.name == FORMULAS for net in problem.networks):
        call.unused_keys.append("parameters")
    if keys.get("equilibrium") == NEAREST and "equilibrium" in used:
        call.found_equilibrium = problem.equilibrium.tolist()
    return problem


def _refuse_unless_obeyed(problem: Problem, uses: Collection[str]) -> None:
    if problem.disturbance is not None and "disturbance" not in uses:
        fault = "disturbance: this command does not take one into account. Remove the key"
    elif problem.range_names and "ranges" not in uses:
        key = f"parameters.{problem.range_names[0]}"
        fault = f"{key}: this command does not take a range into account. Give one value"
    elif problem.control_limits is not None and "open_loop" not in uses:
        fault = (
            "controller: it has limits alone. Add 'onnx' or 'gain', or design one with "
            "`lyapcert attraction -o V.onnx --controller-out policy.onnx`"
        )
    else:
        return
    raise InputError(f"{problem.name}: {fault}.")


def with_equilibrium(problem: Problem) -> Problem:
    """Return a freshly built `problem`, with x* found if its keys say `equilibrium: nearest`."""
    if problem.keys.get("equilibrium") != NEAREST:
        return problem
    # Not at the top: `check` must reach its verdict without the analyses, where it can.
    from lyapcert.analyses.system.equilibria import describe, nearest_equilibrium

    budget = applied_budget().within(_SEARCH_SECONDS)
    rest = nearest_equilibrium(problem.nominal.without_gain, budget)
    if rest is None:
        checkpoint("looking for the equilibrium")
        cause = f"None was found: {budget.reason}." if budget.expired else describe(problem, None)
        raise EquilibriumOutside(f"{problem.name}: equilibrium: {cause}", problem)
    found = build_problem({**problem.keys, "equilibrium": rest.x}, problem.name, Path())
    return replace(found, keys=problem.keys)


def _with_suggestion(error: EquilibriumOutside) -> EquilibriumOutside:
    problem = error.problem
    if problem.keys.get("equilibrium") == NEAREST or problem.control_limits is not None:
        return error
    from lyapcert.analyses.system.equilibria import suggestion

    return EquilibriumOutside(f"{error} {suggestion(problem.nominal.without_gain)}", problem)


def load_lyapunov(source: LyapunovLike, problem: Problem) -> Network:
    """Return V, given as a network, as the matrix P of (x - x*)' P (x - x*), or as a formula.

    Text is a path if it ends like one or names a file, a matrix if it starts with a bracket, and
    otherwise a formula of the states and the constant parameters.
    """
    if isinstance(source, str) and not _is_path(source):
        if source.lstrip().startswith("["):
            return _quadratic(parse_document(source.encode(errors="replace"), "V"), "V", problem)
        return _formula(source, problem)
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in _MATRIX_SUFFIXES:
        return _quadratic(read_document(Path(source)), str(source), problem)
    if isinstance(source, list | tuple) or hasattr(source, "tolist"):
        return _quadratic(source, "V", problem)
    return load_network(cast("NetworkLike", source), problem.states)


def _is_path(text: str) -> bool:
    return bool(re.search(r"\.[A-Za-z][A-Za-z]+\w*$", text)) or os.path.lexists(text)


def _quadratic(matrix: object, name: str, problem: Problem) -> Network:
    from lyapcert.adapters.formulas import quadratic_form

    try:
        rows = validate(MatrixKeys, matrix if isinstance(matrix, dict) else {"P": matrix}).P
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    size = problem.states
    if np.shape(rows) != (size, size):
        found = " x ".join(map(str, np.shape(rows)))
        raise InputError(f"{name}: P is {found}, but must be {size} x {size} (states x states).")
    return Network(quadratic_form(np.array(rows), problem.equilibrium), name)


def _formula(text: str, problem: Problem) -> Network:
    from lyapcert.adapters.formulas import Scope

    inputs, ranged = problem.keys.get("inputs", []), problem.range_names
    scope = Scope(problem.state_names, inputs, ranged, problem.keys.get("parameters", {}))
    graph = scope.lower({"V": text})
    read = graph.needed(graph.outputs)[problem.states : graph.inputs]
    if read.any():
        name = [*inputs, *ranged][read.argmax()]
        raise InputError(f"V reads {name}, but may read only states and constant parameters.")
    call = current_call()
    call.unused_keys = [key for key in call.unused_keys if key != "parameters"]
    builder = Builder(problem.states)
    unread = np.zeros(len(read), np.int64)
    return Network(builder.finish(builder.call(graph, np.append(builder.input, unread))), "V")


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
    if isinstance(source, Network):
        yield from source.files
    if isinstance(source, Problem):
        for network in source.networks:
            yield from _files(network)


def _obstacle(path: Path) -> str | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        path.stat()  # Unlike `exists`, this reports a name that is too long.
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
