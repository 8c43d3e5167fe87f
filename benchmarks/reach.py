"""The three reachability methods, compared for tightness and time.

python -m benchmarks.reach [--timeout SECONDS] [PROBLEM ...]
"""

import argparse
from itertools import pairwise
from pathlib import Path

import numpy as np
from scipy.linalg import solve_discrete_are
from scipy.spatial import ConvexHull, HalfspaceIntersection

import lyapcert
from benchmarks.timing import timed
from lyapcert.analyses.reach.report import Reachability
from lyapcert.analyses.reach.system import ReachProblem, spread
from lyapcert.analyses.system.simulation import simulate
from lyapcert.core.builder import Builder
from lyapcert.core.network import Network

METHODS = ("search", "sdp", "lipschitz")
EXAMPLE = Path(__file__).parents[1] / "examples" / "reach.yaml"


def integrators(axes: int, widths: tuple[int, ...], radius: float, steps: int) -> lyapcert.Problem:
    """Double integrators side by side, under random ReLU features fitted to their LQR."""
    rng, size = np.random.default_rng(0), 2 * axes
    drift, gain = np.kron([[1, 0.2], [0, 1]], np.eye(axes)), np.kron([[0.02], [0.2]], np.eye(axes))
    cost = solve_discrete_are(drift, gain, np.eye(size), np.eye(axes))
    feedback = -np.linalg.solve(np.eye(axes) + gain.T @ cost @ gain, gain.T @ cost @ drift)
    builder = Builder(size)
    signals = builder.input
    for fan, width in pairwise((size, *widths)):
        weight = rng.normal(size=(width, fan)) / np.sqrt(fan)
        signals = builder.affine(signals, weight, rng.normal(size=width), left=0.0)
    x = rng.normal(size=(4000, size))
    fit = np.linalg.lstsq(builder.finish(signals)(x), x @ feedback.T, rcond=1e-2)[0]
    policy = Network(builder.finish(builder.affine(signals, fit.T)))
    centre = np.repeat([1.0, 0.0], axes)
    return lyapcert.Problem(
        time="discrete",
        modes=[{"A": drift, "B": gain}],
        controller={"onnx": policy, "lower": -1, "upper": 1},
        initial={"lower": centre - radius, "upper": centre + radius},
        steps=steps,
    )


def looseness(problem: lyapcert.Problem, result: Reachability) -> float:
    """The last set against 50,000 runs: area over their hull's in the plane, else box over box."""
    system = ReachProblem.of(problem)
    starts = spread(system.initial, np.random.default_rng(1), 50_000)
    x = simulate(system.flows, starts, system.steps).states[-1]
    last, box = result.sets[-1], result.boxes[-1]
    if system.states != 2:
        return float(np.prod((box.upper - box.lower) / np.ptp(x, axis=0)))
    corners = HalfspaceIntersection(np.column_stack([last.P, -last.q]), x.mean(0)).intersections
    return float(ConvexHull(corners).volume / ConvexHull(x).volume)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", help="problem files, in place of the generated ones")
    parser.add_argument("--timeout", type=float, default=60.0, help="for each run")
    options = parser.parse_args()
    problems = {path: lyapcert.Problem.load(path) for path in options.problems} or {
        "2 states, 16-12 units, 5 steps": lyapcert.Problem.load(EXAMPLE).replace(
            avoid=None, goal=None
        ),
        "4 states, 24-24 units, 8 steps": integrators(2, (24, 24), 0.1, 8),
        "6 states, 32-32 units, 12 steps": integrators(3, (32, 32), 0.02, 12),
    }
    print(
        "| System | Method | Volume ratio | CPU seconds | Time over `search` |\n" + "|---" * 5 + "|"
    )
    for name, problem in problems.items():
        seconds = {}
        for method in METHODS:
            result, spent = timed(
                lyapcert.reach, problem, method=method, timeout=options.timeout, threads=1
            )
            seconds[method] = spent
            finished = len(result.sets) == problem.steps
            ratio = f"{looseness(problem, result):.4g}" if finished else "timed out"
            print(
                f"| {name} | `{method}` | {ratio} | {spent:.2f} | {spent / seconds['search']:.1f} |"
            )


if __name__ == "__main__":
    main()
