"""One step of the training hook on a 2-8-8-1 network, with the search and with HiGHS.

python -m benchmarks.hook [--seeds N]
"""

import argparse
import statistics
import time
from typing import Any

import torch

import lyapcert
from benchmarks.paper_systems import SYSTEMS
from benchmarks.problems import perceptron

LIMIT = 300
MILP_STEPS = 3


def train(
    problem: lyapcert.Problem, seed: int, engine: Any, limit: int
) -> tuple[list[float], bool]:
    """Return the CPU seconds of each optimizer step before the proof, and whether there was one."""
    module, seconds = perceptron(2, 8, 8, 1, seed=seed), []
    loss = lyapcert.LyapunovLoss(problem, module, engine=engine, threads=1)
    optimizer = torch.optim.Adam(module.parameters(), 0.01)
    lyapcert.attach(optimizer, loss)
    while len(seconds) < limit and not loss.proved:
        start = time.process_time()
        optimizer.zero_grad()
        optimizer.step()
        seconds.append(time.process_time() - start)
    return seconds, loss.proved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    torch.set_num_threads(1)
    print("Medians of CPU time on one thread; default settings, and Adam at 0.01:\n")
    print("| System | Step, ms | Step with HiGHS, ms | Ratio | Steps to a proof |")
    print("|---|---|---|---|---|")
    for number in (23, 24, 26, 27):
        runs = [train(SYSTEMS[number], seed, "search", LIMIT) for seed in seeds]
        ours = statistics.median(step for seconds, _ in runs for step in seconds)
        theirs = statistics.median(train(SYSTEMS[number], 0, "milp", MILP_STEPS)[0])
        steps = ", ".join(f"{'' if proved else 'over '}{len(taken)}" for taken, proved in runs)
        row = f"{1e3 * ours:.1f} | {1e3 * theirs:.0f} | {theirs / ours:.0f} | {steps}"
        print(f"| eq. {number} | {row} |", flush=True)


if __name__ == "__main__":
    main()
