"""Every verb through Python and the command line, small and large, beside its baseline.

python -m benchmarks [VERB ...]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import lyapcert
from benchmarks.problems import fitted, perceptron, saved_network, saved_problem, system
from benchmarks.reach import integrators
from benchmarks.repair import adam, damaged
from benchmarks.vnnlib import written
from lyapcert.adapters.onnx import model_from_graph, write_model

CAP = 5.0
"""Seconds after which a baseline is stopped."""
SIZES = {"small": (2, 8, 4), "large": (5, 32, 16)}


@dataclass(frozen=True)
class Job:
    """A verb's arguments, and a baseline that returns whether it finished."""

    verb: str
    arguments: tuple[Path, ...]
    baseline: str
    run_baseline: Callable[[], bool]
    keywords: dict[str, Any] = field(default_factory=dict)


def proves(verb: Callable[..., Any], *arguments: Any, **keywords: Any) -> Callable[[], bool]:
    return lambda: verb(*arguments, **keywords, timeout=CAP, threads=1).verdict == "proved"


def lyapunov_jobs(folder: Path, widths: tuple[int, ...]) -> Iterator[Job]:
    keys, module, out = system(widths[0], "discrete"), fitted(*widths), folder / "out.onnx"
    paths = saved_problem(folder / "system.yaml", keys), saved_network(folder / "V.onnx", module)
    milp = lyapcert.encode(*paths, "decrease", bounds="interval")
    yield Job(
        "verify",
        paths,
        "the paper's MILP",
        lambda: milp.solve(timeout=CAP, threads=1).status == "optimal",
    )
    lyapcert.verify(*paths, certificate=folder / "proof")
    yield Job("check", (*paths, folder / "proof"), "verify", proves(lyapcert.verify, *paths))
    yield Job(
        "export", paths, "verify", proves(lyapcert.verify, *paths), {"output": folder / "milp"}
    )
    paper = proves(lyapcert.synthesize, paths[0], method="paper", widths=widths[1:])
    yield Job("synthesize", paths[:1], "the paper's training", paper, {"output": out})
    problem = lyapcert.Problem(**keys)
    broken = damaged(problem, module, 0.1)
    arguments = paths[0], saved_network(folder / "broken.onnx", broken)
    yield Job(
        "finetune", arguments, "Adam on the hook", lambda: adam(problem, broken)[0], {"output": out}
    )
    region = {"lower": [-1] * widths[0], "upper": [1] * widths[0]}
    local = saved_problem(folder / "region.yaml", keys | {"region": region}), paths[1]
    yield Job("attraction", local, "verify", proves(lyapcert.verify, *local))


def network_jobs(folder: Path, large: bool) -> Iterator[Job]:
    widths = (5, 50, 50, 50, 1) if large else (3, 30, 30, 1)
    box = -np.ones(widths[0]), np.ones(widths[0])
    found = lyapcert.bound(perceptron(*widths, bias=True), *box, method="search")
    instance = written(folder, widths, 1.0, 1.05 * found.upper[0] - 0.05 * found.lower[0])
    paths = instance.network, instance.property
    milp = proves(lyapcert.bound, instance.network, *box, method="milp")
    yield Job("vnnlib", paths, "the range by a MILP", milp)
    loop = integrators(2, (32, 32), 0.1, 10) if large else integrators(1, (10, 5), 0.25, 5)
    write_model(model_from_graph(loop.controller.network.graph), folder / "policy.onnx")
    keys = {
        "time": "discrete",
        "modes": [{"A": loop.modes[0].A.tolist(), "B": loop.modes[0].B.tolist()}],
        "controller": {"onnx": "policy.onnx", "lower": -1, "upper": 1},
        "initial": {end: np.asarray(x).tolist() for end, x in vars(loop.initial).items()},
        "steps": loop.steps,
    }
    path = saved_problem(folder / "reach.yaml", keys)
    yield Job("reach", (path,), "Reach-SDP", proves(lyapcert.reach, path, method="sdp"))
    wide = saved_network(
        folder / "wide.onnx", perceptron(*((100, 200, 200, 10) if large else widths))
    )
    closed = proves(lyapcert.lipschitz, wide, method="closed-form")
    yield Job("lipschitz", (wide,), "the looser closed form", closed)


def clocked(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def row(size: str, job: Job) -> str:
    call = partial(getattr(lyapcert, job.verb), *job.arguments, **job.keywords, threads=1)
    result, seconds = clocked(call)
    seconds = min(seconds, clocked(call)[1])
    flags = [f"--{name}={value}" for name, value in (job.keywords | {"threads": 1}).items()]
    command = [sys.executable, "-m", "lyapcert", job.verb, *job.arguments, *flags]
    _, shell = clocked(partial(subprocess.run, command, capture_output=True, check=True))
    finished, theirs = clocked(job.run_baseline)
    verdict, over = result.verdict, "" if finished else "over "
    baseline = f"{job.baseline} | {over}{theirs:.3f} | {over}{theirs / seconds:.3g}"
    return f"| {job.verb} | {size} | {verdict} | {seconds:.3f} | {shell:.2f} | {baseline} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("verbs", nargs="*")
    chosen = parser.parse_args().verbs
    torch.set_num_threads(1)
    print("| Verb | Input | Verdict | Python, s | Command, s | Baseline | Its time, s | Ratio |")
    print("|---|---|---|---|---|---|---|---|")
    for size, widths in SIZES.items():
        with tempfile.TemporaryDirectory() as name:
            for job in (
                *lyapunov_jobs(Path(name), widths),
                *network_jobs(Path(name), size == "large"),
            ):
                if job.verb in chosen or not chosen:
                    print(row(size, job), flush=True)


if __name__ == "__main__":
    main()
