"""What a certificate costs to write and to check, as ratios to the search in the same run.

python -m benchmarks.certificates [--long]
"""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.linalg import solve_continuous_lyapunov

import lyapcert
from benchmarks.paper_systems import SYSTEMS
from benchmarks.problems import fitted, saved_network, saved_problem, system
from benchmarks.timing import least_time
from lyapcert.inputs import LyapunovLike, ProblemLike

SIZES = (
    ("discrete", None, 3, 16, 8),
    ("discrete", None, 3, 128, 64),
    ("discrete", 0.001, 3, 16, 8),
    ("continuous", None, 3, 16, 8),
    ("discrete", None, 5, 32, 16),
)
LONG = (("continuous", None, 4, 32, 16), ("discrete", None, 6, 32, 16))
REPEATS = 3


def pendulums(count: int, **keys: Any) -> tuple[ProblemLike, LyapunovLike]:
    """A chain of damped pendulums joined by springs, and the quadratic V of its linearisation."""
    rates, gravity = {}, np.eye(count)
    for k in range(count):
        springs = "".join(f" + 0.5*(a{j} - a{k})" for j in (k - 1, k + 1) if 0 <= j < count)
        rates |= {f"a{k}": f"w{k}", f"w{k}": f"-sin(a{k}) - w{k}{springs}"}
    links = np.diff(gravity, axis=0)
    jacobian = np.kron(gravity, [[0, 1], [0, -1]])
    jacobian -= np.kron(gravity + 0.5 * links.T @ links, [[0, 0], [1, 0]])
    region = {"lower": -4, "upper": 4}
    problem = lyapcert.Problem(time="continuous", dynamics=rates, region=region, **keys)
    return problem, solve_continuous_lyapunov(jacobian.T, -np.eye(2 * count))


def cases(network: Path, long: bool) -> Iterator[tuple[str, ProblemLike, LyapunovLike, Any]]:
    """Yield each problem with its V, which may be in the file `network`, and the level to prove."""
    for number, problem in SYSTEMS.items():
        if long or number != 25:
            lyapcert.synthesize(problem, output=network, threads=1)
            yield f"Equation {number}, synthesized", problem, network, None
    for domain, step, *widths in SIZES + LONG * long:
        saved_network(network, fitted(*widths))
        name = f"{domain}, {'-'.join(map(str, widths))}-1" + (f", step {step}" if step else "")
        path = saved_problem(network.with_suffix(".yaml"), system(widths[0], domain, step=step))
        yield name, path, network, None
    gusts = {"disturbance": {"lower": -0.01, "upper": 0.01}}
    for count, keys in ((1, {}), (2, {}), (2, gusts), (3, {})) + ((4, {}),) * long:
        chain = pendulums(count, **keys)
        level = lyapcert.attraction(*chain, threads=1).level
        yield f"Pendulums, {2 * count} states{', disturbed' * bool(keys)}", *chain, level


def row(problem: ProblemLike, network: LyapunovLike, level: float | None, path: Path) -> str:
    plain = partial(lyapcert.verify, problem, network, level=level, threads=1)
    recording = partial(plain, certificate=path)
    if (verdict := recording().verdict) != "proved":
        return verdict + 6 * " | -"
    search, written = (least_time(work, REPEATS)[1] for work in (plain, recording))
    checked, checking = least_time(partial(lyapcert.check, problem, network, path, threads=1), 2)
    size = f"{checked.leaves:,} | {path.stat().st_size / 1e3:.1f}"
    writing = f"{1e3 * search:.0f} | {written / search - 1:.0%}"
    return f"{checked.verdict} | {size} | {writing} | {checking:.2f} | {checking / search:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--long", action="store_true", help="add proofs of 10,000 leaves or more")
    long = parser.parse_args().long
    torch.set_num_threads(1)
    print(
        "| Problem | Check | Leaves | kB | Verify, ms | Writing adds | Check, s | Check / verify |"
    )
    print("|---|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        network, certificate = Path(folder, "V.onnx"), Path(folder, "proof.cert")
        for name, *case in cases(network, long):
            print(f"| {name} | {row(*case, certificate)} |", flush=True)


if __name__ == "__main__":
    main()
