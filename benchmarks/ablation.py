"""Table I of Dai et al. (2020): iterations to converge, under each choice of the loss's terms.

python -m benchmarks.ablation [--seeds N] [--limit ITERATIONS]
"""

import argparse
import math
import statistics

import numpy as np

from benchmarks.paper_systems import SYSTEMS, WIDTHS
from lyapcert.analyses.training.published import WEIGHTS, descend, pre_train
from lyapcert.core.budget import Budget
from lyapcert.inputs import load_problem

LOSSES = {
    "Counterexamples only": WEIGHTS._replace(worst_positivity=0.0, worst_decrease=0.0),
    "MILP cost only": WEIGHTS._replace(positivity_pool=0.0, decrease_pool=0.0),
    "Both": WEIGHTS,
}
PUBLISHED = {23: (110, 119, 117), 24: (4156, 4027, 3074), 26: (3256, 2751, 1311), 27: (77, 60, 54)}


def cell(counts: list[float], limit: int, published: int) -> str:
    median = statistics.median(counts)
    ours = f"{median:g}" if median < math.inf else f"over {limit}"
    return f"{ours} ({sum(map(math.isfinite, counts))}/{len(counts)}) | {published}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--limit", type=int, default=300)
    options = parser.parse_args()
    print("Median iterations to a proof (runs proved / runs), beside the published count:\n")
    print(f"| System | {' | '.join(f'{name} | Published' for name in LOSSES)} |")
    print("|---" * (1 + 2 * len(LOSSES)) + "|")
    for number, published in PUBLISHED.items():
        problem, cells = load_problem(SYSTEMS[number]), []
        generators = map(np.random.default_rng, range(options.seeds))
        starts = [pre_train(problem, WIDTHS[number], rng, Budget()) for rng in generators]
        for weights, theirs in zip(LOSSES.values(), published, strict=True):
            runs = [descend(problem, start, Budget(), weights, options.limit) for start in starts]
            counts = [run.iterations if run.trained.proved else math.inf for run in runs]
            cells.append(cell(counts, options.limit, theirs))
        print(f"| eq. {number} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
