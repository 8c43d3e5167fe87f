"""Synthesis by the default method, against the paper's training on the same system.

python -m benchmarks.synthesis [--seeds N] [--full]
"""

import argparse
import itertools
import statistics
from typing import Any

import numpy as np
from scipy.linalg import companion

import lyapcert
from benchmarks.paper_systems import SYSTEMS, WIDTHS
from benchmarks.timing import timed

BASELINE_SECONDS = 4
WIDTHS_SECONDS = 10


def synthesized(problem: lyapcert.Problem, **options: Any) -> tuple[Any, float]:
    return timed(lyapcert.synthesize, problem, threads=1, **{"timeout": 120} | options)


def switched(time: Any, matrices: Any, eps2: float, domains: Any = ()) -> lyapcert.Problem:
    modes = [{"A": A} for A in matrices]
    for mode, rows in zip(modes, domains, strict=False):
        mode["P"] = rows
    return lyapcert.Problem(time=time, modes=modes, eps1=0.01, eps2=eps2)


def quadrant_modes(states: int) -> lyapcert.Problem:
    """Four random maps, one on each quadrant of (x1, x2), that contract one skewed ellipsoid."""
    rng = np.random.default_rng(states)
    skew = np.eye(states) + 0.3 * rng.normal(size=(states, states))
    draws = rng.normal(size=(4, states, states))
    draws *= 0.8 / np.linalg.norm(draws, 2, axis=(1, 2), keepdims=True)
    signs = itertools.product((1, -1), repeat=2)
    domains = [np.diag(pair) @ np.eye(states)[:2] for pair in signs]
    return switched("discrete", np.linalg.inv(skew) @ draws @ skew, 0.1, domains)


def one_slow_direction(states: int) -> lyapcert.Problem:
    """Two symmetric modes on the sides of a random plane, with decay rates from 0.05 to 10."""
    slow, normal = np.linalg.qr(np.random.default_rng(states).normal(size=(states, 2)))[0].T
    matrices = [9 * np.outer(slow, slow) - rate * np.eye(states) for rate in (10, 9.05)]
    return switched("continuous", matrices, 0.005, [[normal + slow], [-normal - slow]])


def spring_chain(masses: int) -> lyapcert.Problem:
    """Masses in a row between two walls, lightly damped."""
    identity = np.eye(masses)
    stiffness = 2 * identity - np.eye(masses, k=1) - np.eye(masses, k=-1)
    flow = np.block([[0 * identity, identity], [-stiffness, -0.5 * identity]])
    return switched("continuous", [flow], 0.01)


def other_systems() -> dict[str, lyapcert.Problem]:
    springs = [[[0, 1], [-stiffness, -1]] for stiffness in (2, 8.87)]
    spirals = [[[-0.1, 4], [-1, -0.1]], [[-0.1, 1], [-4, -0.1]]]
    poles = -np.repeat([1, 2, 3, 4], 2)
    return {
        "a spring whose stiffness switches between 2 and 8.87": switched(
            "continuous", springs, 0.001
        ),
        "two stable spirals, switching freely": switched("continuous", spirals, 0.01),
        "four maps on quadrants": quadrant_modes(6),
        "a companion matrix with double poles": switched(
            "continuous", [companion(np.poly(poles))], 0.1
        ),
        "two modes with one slow direction": one_slow_direction(9),
        "a chain of 6 masses": spring_chain(6),
        "a chain of 16 masses": spring_chain(16),
    }


def against_the_paper() -> None:
    print(f"CPU time on one thread; `--method paper` is stopped after {BASELINE_SECONDS} s:\n")
    print("| System | Units | Default, s | `--method paper`, s | Ratio |\n|---|---|---|---|---|")
    for number, problem in SYSTEMS.items():
        result, ours = synthesized(problem)
        baseline, theirs = synthesized(
            problem, method="paper", widths=WIDTHS[number], timeout=BASELINE_SECONDS
        )
        over = "" if baseline.verdict == "proved" else "over "
        units = result.units if result.verdict == "proved" else result.verdict
        ratio = f"{over}{theirs / ours:.0f}"
        print(f"| eq. {number} | {units} | {ours:.2f} | {over}{theirs:.1f} | {ratio} |")


def best_rates(numbers: list[int]) -> None:
    print("\n| System | `--best-rate` | Ceiling | Units | CPU s |\n|---|---|---|---|---|")
    for number in numbers:
        result, seconds = synthesized(SYSTEMS[number], best_rate=True)
        ceiling = "none found" if result.ceiling is None else f"{result.ceiling:.4g}"
        rate = f"{result.rate.lower:.4g}" if result.rate else result.verdict
        print(f"| eq. {number} | {rate} | {ceiling} | {result.units} | {seconds:.1f} |")


def at_the_papers_widths(seeds: int) -> None:
    print(f"\n| System | Widths | Proved within {WIDTHS_SECONDS} CPU s | Median s | Longest s |")
    print("|---|---|---|---|---|")
    for number in (23, 24, 26, 27):
        runs = [
            synthesized(SYSTEMS[number], widths=WIDTHS[number], seed=seed) for seed in range(seeds)
        ]
        proved = sum(r.verdict == "proved" and seconds < WIDTHS_SECONDS for r, seconds in runs)
        times = [seconds for _, seconds in runs]
        figures = f"{proved} of {seeds} | {statistics.median(times):.2f} | {max(times):.2f}"
        print(f"| eq. {number} | {WIDTHS[number]} | {figures} |")


def harder_systems() -> None:
    print("\n| System | States | Verdict | Units | CPU s |\n|---|---|---|---|---|")
    for name, problem in other_systems().items():
        result, seconds = synthesized(problem)
        figures = f"{result.verdict} | {result.units or ''} | {seconds:.1f}"
        print(f"| {name} | {problem.states} | {figures} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--full", action="store_true", help="also the best rate of eq. 25")
    options = parser.parse_args()
    synthesized(SYSTEMS[27])  # Loads the compiled search.
    against_the_paper()
    best_rates([number for number in SYSTEMS if options.full or number != 25])
    at_the_papers_widths(options.seeds)
    harder_systems()


if __name__ == "__main__":
    main()
