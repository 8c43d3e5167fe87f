"""`lyapcert.export`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lyapcert.adapters.files import write_atomically
from lyapcert.adapters.networks import cross_check_loop
from lyapcert.analyses.export.encoding import CONDITIONS, encode_condition
from lyapcert.analyses.export.instances import LISTS, vnnlib_instances
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.result import Result, Verdict
from lyapcert.inputs import (
    LyapunovLike,
    PathLike,
    ProblemLike,
    check_outputs,
    load_lyapunov,
    load_problem,
    require_path,
)
from lyapcert.milp import FORMATS, MILP
from lyapcert.session import Progress, session, verb
from lyapcert.verbs.verify import checked_level


@dataclass(frozen=True, kw_only=True, eq=False)
class Export(Result):
    """The files written. The verdict is `written`, since writing decides nothing."""

    files: tuple[Path, ...]

    def __str__(self) -> str:
        return "\n".join([*(f"wrote {path}" for path in self.files), self.summary])


@verb
def export(
    problem: ProblemLike,
    network: LyapunovLike,
    output: PathLike,
    *,
    format: str = "mps",
    level: float | None = None,
    domain: str | None = None,
    bounds: Any = "auto",
    timeout: float | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Export:
    """Write both conditions into the folder `output`, which is made if it is missing.

    Args:
        format: "mps" or "lp", for one MILP of each condition's worst violation, or
            "vnnlib", for ONNX networks and properties, whose meaning the summary states.
        level: For "vnnlib": ask only about V <= level, and that no such state leaves the region.
        domain: As in `encode`. By default the "boundary" for a global claim, and else the "box".
        bounds: As in `encode`.
    """
    if format not in (*FORMATS, "vnnlib"):
        raise InputError(f"format must be one of mps, lp, vnnlib, not {format!r}.")
    if format == "vnnlib" and (domain, bounds) != (None, "auto"):
        raise InputError("domain and bounds belong to a MILP. Drop them, or use --format mps.")
    if format != "vnnlib" and level is not None:
        raise InputError("level belongs to --format vnnlib. In a MILP, constrain the variable V.")
    require_path("output", output)
    with session(timeout, threads, progress) as budget:
        system = load_problem(problem)
        lyapunov = load_lyapunov(network, system)
        cross_check_loop(system, lyapunov)
        if format == "vnnlib":
            contents, summary = vnnlib_instances(system, lyapunov, budget, checked_level(level))
        else:
            contents, summary = _programs(format, system, lyapunov, budget, domain, bounds)
        files = {Path(output) / name: content for name, content in contents.items()}
        for other in (Path(output) / name for name in LISTS if name not in contents):
            if format == "vnnlib" and other.exists():
                raise InputError(
                    f"{other} is from another export, and would list a mixture of the two. Delete "
                    "it, or choose another folder."
                )
        try:
            Path(output).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"{output}: cannot be made a folder ({error.strerror}).") from error
        check_outputs(*files, inputs=(system, lyapunov))
        for path, content in files.items():
            write_atomically(path, content)
    return Export(verdict=Verdict.WRITTEN, summary=summary, files=tuple(files))


def _programs(
    format: str, problem: Problem, network: Network, budget: Budget, domain: str | None, bounds: Any
) -> tuple[dict[str, bytes], str]:
    domain = domain or ("boundary" if problem.region is None else "box")
    contents, methods = {}, set()
    for condition in CONDITIONS:
        milp = MILP(
            *encode_condition(problem, network, condition, budget, domain=domain, bounds=bounds)
        )
        contents[f"{condition}.{format}"] = milp.render(format)
        methods.add(milp.bounds)
    meaning = {
        "boundary": "on the boundary of the unit box about the equilibrium: an optimum below 0 "
        "means that it holds",
        "box": "on a box that holds the equilibrium, so its optimum is never below 0: an optimum "
        "above 0 points to a counterexample",
    }[domain]
    return contents, (
        f"Each file maximises the violation of one condition {meaning}, within the solver's "
        f"tolerances. Big-M constants: {' and '.join(sorted(methods))}."
    )
