"""One step of the training hook on a 2-8-8-1 network, against solving the paper's two MILPs.

python -m benchmarks.hook [--seeds N]
"""

import argparse
import statistics
import time

import torch
from torch import nn

import lyapcert
from benchmarks.paper_systems import SYSTEMS

LIMIT = 300


def perceptron(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    hidden = nn.Linear(2, 8, False), nn.LeakyReLU(0.1), nn.Linear(8, 8, False), nn.LeakyReLU(0.1)
    return nn.Sequential(*hidden, nn.Linear(8, 1, False))


def train(problem: lyapcert.Problem, module: nn.Module) -> tuple[list[float], bool]:
    """Return the CPU seconds of each optimizer step before the proof, and whether there was one."""
    loss, seconds = lyapcert.LyapunovLoss(problem, module, threads=1), []
    optimizer = torch.optim.Adam(module.parameters(), 0.01)
    lyapcert.attach(optimizer, loss)
    while len(seconds) < LIMIT and not loss.proved:
        start = time.process_time()
        optimizer.zero_grad()
        optimizer.step()
        seconds.append(time.process_time() - start)
    return seconds, loss.proved


def paper_step(problem: lyapcert.Problem, module: nn.Module) -> float:
    """Return the CPU seconds that HiGHS takes on the paper's MILPs, with no gradient."""
    conditions = "positivity", "decrease"
    programs = [lyapcert.encode(problem, module, name, bounds="interval") for name in conditions]
    start = time.process_time()
    for program in programs:
        program.solve(threads=1)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    torch.set_num_threads(1)
    print("Medians of CPU time on one thread; default settings, and Adam at 0.01:\n")
    print("| System | Hook step, ms | The paper's MILPs, ms | Ratio | Steps to a proof |")
    print("|---|---|---|---|---|")
    for number in (23, 24, 26, 27):
        modules = [perceptron(seed) for seed in seeds]
        runs = [train(SYSTEMS[number], module) for module in modules]
        ours = statistics.median(step for seconds, _ in runs for step in seconds)
        theirs = statistics.median(paper_step(SYSTEMS[number], module) for module in modules)
        steps = ", ".join(f"{'' if proved else 'over '}{len(taken)}" for taken, proved in runs)
        row = f"{1e3 * ours:.1f} | {1e3 * theirs:.0f} | {theirs / ours:.0f} | {steps}"
        print(f"| eq. {number} | {row} |", flush=True)


if __name__ == "__main__":
    main()
