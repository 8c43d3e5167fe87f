"""`finetune` against Adam on the training loss, on damaged networks.

python -m benchmarks.repair [--large]
"""

import argparse
import copy
import itertools
import time

import torch
from torch.nn.utils import parameters_to_vector

import lyapcert
from benchmarks.problems import fitted, perceptron, system

CASES = [("continuous", 3, (16, 8)), ("discrete", 4, (16, 16))]
LARGE = [("continuous", 4, (32, 16)), ("discrete", 6, (32, 16))]
NOISES = (0.02, 0.3)
ADAM_SECONDS = 5.0


def damaged(problem: lyapcert.Problem, module: torch.nn.Module, noise: float) -> torch.nn.Module:
    """Return a copy to which `noise`, relative to each tensor, was added until it is refuted."""
    module, generator = copy.deepcopy(module), torch.Generator().manual_seed(0)
    while True:
        with torch.no_grad():
            for weight in module.parameters():
                weight += noise * weight.std() * torch.randn(weight.shape, generator=generator)
        if lyapcert.verify(problem, module, threads=1).verdict == "refuted":
            return module


def adam(problem: lyapcert.Problem, original: torch.nn.Module) -> tuple[bool, float, float]:
    """Return whether Adam reaches a proof, its CPU seconds, and how far the weights moved."""
    module, start = copy.deepcopy(original), time.process_time()
    loss = lyapcert.LyapunovLoss(problem, module, threads=1)
    optimizer = torch.optim.Adam(module.parameters(), 0.003)
    lyapcert.attach(optimizer, loss)
    while not loss.proved and time.process_time() - start < ADAM_SECONDS:
        optimizer.zero_grad()
        optimizer.step()
    before, after = (parameters_to_vector(m.parameters()).detach() for m in (original, module))
    return loss.proved, time.process_time() - start, float((after - before).norm() / before.norm())


def repairs(cases: list[tuple[str, int, tuple[int, ...]]]) -> None:
    print(
        "| Case | Noise | Verdict | CPU s | Weights | Outputs | Adam: weights | Adam: time / ours |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for (kind, states, widths), noise in itertools.product(cases, NOISES):
        problem = lyapcert.Problem(**system(states, kind))
        module = damaged(problem, fitted(states, *widths), noise)
        start = time.process_time()
        result = lyapcert.finetune(problem, module, threads=1, timeout=300)
        ours = time.process_time() - start
        proved, theirs, moved = adam(problem, module)
        print(
            f"| {kind}, {states} states, {widths} | {noise:.0%} | {result.verdict} | {ours:.2f} | "
            f"{result.moved.weights:.2%} | {result.moved.outputs:.2%} | "
            f"{'proved' if proved else 'stopped'}, {moved:.2%} | {theirs / ours:.1f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true", help="add wider networks and six states")
    options = parser.parse_args()
    torch.set_num_threads(1)
    # Importing and compiling are not timed.
    lyapcert.finetune(lyapcert.Problem(**system(2, "discrete")), perceptron(2, 16, 8, 1))
    repairs(CASES + LARGE * options.large)


if __name__ == "__main__":
    main()
