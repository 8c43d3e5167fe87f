"""Generated closed loops: the search against the MILP engine, and attraction against sampling.

python -m benchmarks.closed_loop
"""

from functools import partial

import numpy as np

import lyapcert
from benchmarks.timing import least_time, timed
from tests.support.loops import Loop, random_loop

SIZES = (
    ("discrete", 2, 8),
    ("discrete", 2, 64),
    ("discrete", 3, 32),
    ("discrete", 4, 32),
    ("discrete", 5, 16),
    ("continuous", 2, 64),
    ("continuous", 4, 32),
)
"""The time domain, the states, and the far kinks of each of the policy and V."""
MILP_SECONDS = 4.0
SAMPLES = 200_000


def sampled_level(loop: Loop) -> float:
    """Return the lowest V at a random state that leaves the region or fails a condition."""
    problem, rng = loop.problem, np.random.default_rng(0)
    x, (lower, upper) = problem.equilibrium, vars(problem.region).values()
    offsets = rng.uniform(lower - x, upper - x, (SAMPLES, len(x)))
    walls = (x + offsets / np.abs(offsets / (upper - x)).max(1, keepdims=True)).clip(lower, upper)
    states = np.vstack([walls, x + offsets * rng.uniform(0, 1, (SAMPLES, 1))])
    values, dt = loop.value(states), 1.0 if problem.discrete else 1e-6
    change = (loop.value(following := loop.step(states, dt)) - values) / dt
    fails = (change > -problem.eps2 * values) | (values < problem.eps1 * np.abs(states - x).sum(1))
    return float(values[fails | ~problem.region.contains(following)].min(initial=values.max()))


def largest_proved_region(domain: str, states: int, bends: int) -> Loop:
    for width in np.geomspace(2, 0.02, 21):
        loop = random_loop(0, states, domain, bends=bends, width=width)
        if lyapcert.verify(loop.problem, loop.model).verdict == "proved":
            return loop
    raise RuntimeError("The loop was not proved on any region.")


def engines() -> None:
    print("| Time | States | Kinks | Nodes | Search, ms | MILP engine, s | Ratio |")
    print("|---|---|---|---|---|---|---|")
    for domain, states, bends in SIZES:
        loop = largest_proved_region(domain, states, bends)
        verify = partial(lyapcert.verify, loop.problem, loop.model, threads=1)
        ours, seconds = least_time(verify, 3)
        milp, theirs = timed(verify, engine="milp", bounds="interval", timeout=MILP_SECONDS)
        over = "" if milp.verdict == "proved" else "over "
        times = f"{1e3 * seconds:.0f} | {over}{theirs:.2f} | {over}{theirs / seconds:.0f}"
        print(f"| {domain} | {states} | {2 * bends} | {ours.nodes:,} | {times} |", flush=True)


def regions() -> None:
    print("| Time | States | Kinks | Proved | Fails | Sampled level | Nodes | s | Sampling, s |")
    print("|---|---|---|---|---|---|---|---|---|")
    for domain, states, bends in SIZES:
        loop = random_loop(0, states, domain, bends=bends)
        ours, seconds = timed(lyapcert.attraction, loop.problem, loop.model, threads=1)
        sampled, theirs = timed(sampled_level, loop)
        levels = f"{ours.level:.4f} | {ours.upper or np.inf:.4f} | {sampled:.4f}"
        costs = f"{ours.nodes:,} | {seconds:.2f} | {theirs:.2f}"
        print(f"| {domain} | {states} | {2 * bends} | {levels} | {costs} |", flush=True)


if __name__ == "__main__":
    engines()
    print()
    regions()
