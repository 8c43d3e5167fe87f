"""Every verb through Python and the command line, small and large, piecewise linear and smooth.

python -m benchmarks [VERB ...]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.linalg import solve_discrete_are
from torch import nn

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


def pendulums(count: int) -> tuple[dict[str, Any], np.ndarray]:
    """Return the keys of upright pendulums joined by springs, under LQR, and its Riccati matrix."""
    step, dynamics = 0.05, {}
    springs = 0.5 * (np.eye(count, k=1) + np.eye(count, k=-1))
    for i, row in enumerate(springs):
        pull = "".join(f" + {k}*sin(a{j} - a{i})" for j, k in enumerate(row) if k)
        dynamics[f"a{i}"] = f"a{i} + {step}*w{i}"
        dynamics[f"w{i}"] = f"w{i} + {step}*(4*sin(a{i}){pull} + u{i})"
    stiffness = 4 * np.eye(count) + springs - np.diag(springs.sum(1))
    rates = np.kron(np.eye(count), [[0, 1], [0, 0]]) + np.kron(stiffness, [[0, 0], [1, 0]])
    A, B = np.eye(2 * count) + step * rates, step * np.kron(np.eye(count), [[0], [1]])
    P = step * solve_discrete_are(A, B, np.eye(2 * count), np.eye(count))
    gain = np.linalg.solve(step * np.eye(count) + B.T @ P @ B, B.T @ P @ A)
    keys = {"time": "discrete", "inputs": [f"u{i}" for i in range(count)], "dynamics": dynamics}
    keys |= {"state_names": list(dynamics), "region": {"lower": -3, "upper": 3}}
    return keys | {"controller": {"gain": gain.tolist(), "lower": -3, "upper": 3}}, P


def smooth_jobs(folder: Path, large: bool) -> Iterator[Job]:
    keys, P = pendulums(3 if large else 1)
    paths = saved_problem(folder / "loop.yaml", keys), folder / "P.json"
    paths[1].write_text(json.dumps(((P + P.T) / 2).tolist()))
    level = {"level": 0.9 * lyapcert.attraction(*paths).level}
    verify = proves(lyapcert.verify, *paths, **level)
    yield Job("verify", paths, "attraction", proves(lyapcert.attraction, *paths), level)
    lyapcert.verify(*paths, **level, certificate=folder / "proof")
    yield Job("check", (*paths, folder / "proof"), "verify", verify)
    yield Job(
        "export",
        paths,
        "verify",
        verify,
        level | {"output": folder / "instances", "format": "vnnlib"},
    )
    yield Job("equilibrium", paths[:1], "verify", verify)
    start = {"initial": {"lower": 0.1, "upper": 0.2}, "steps": 20}
    yield Job("reach", (saved_problem(folder / "run.yaml", keys | start),), "verify", verify)
    if not large:
        found = {"level": 1.0, "output": folder / "V.onnx"}
        yield Job("synthesize", paths[:1], "verify", verify, found)
    size = (4, 48) if large else (2, 16)
    torch.manual_seed(0)
    layers = nn.Linear(*size), nn.Tanh(), nn.Linear(size[1], size[1]), nn.Tanh()
    network = saved_network(folder / "tanh.onnx", nn.Sequential(*layers, nn.Linear(size[1], 1)))
    found = lyapcert.bound(network, -np.ones(size[0]), np.ones(size[0]), method="search")
    claim = written(folder, (size[0], 1), 1.0, 1.01 * found.upper[0] - 0.01 * found.lower[0])
    crown = proves(lyapcert.bound, network, -np.ones(size[0]), np.ones(size[0]), method="crown")
    yield Job("vnnlib", (network, claim.property), "the looser CROWN", crown)
    closed = proves(lyapcert.lipschitz, network, method="closed-form")
    yield Job("lipschitz", (network,), "the looser closed form", closed)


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
            folder, large = Path(name), size == "large"
            sloped = chain(lyapunov_jobs(folder, widths), network_jobs(folder, large))
            for kind, jobs in (("", sloped), (", smooth", smooth_jobs(folder, large))):
                for job in jobs:
                    if job.verb in chosen or not chosen:
                        print(row(size + kind, job), flush=True)


if __name__ == "__main__":
    main()
