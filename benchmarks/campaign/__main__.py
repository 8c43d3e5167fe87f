"""python -m benchmarks.campaign {loops,exact} [--count N]: exits with 1 if any answer is wrong."""

import argparse
import sys
import time
from collections import Counter, defaultdict
from importlib import import_module

from benchmarks.campaign.runs import OUTCOMES


def _table(heading: str, counts: dict[str, Counter[str]]) -> str:
    lines = [f"| {heading} | Runs | {' | '.join(OUTCOMES)} |", "|---" * (len(OUTCOMES) + 2) + "|"]
    for name, count in sorted(counts.items()):
        cells = " | ".join(f"{count[outcome]:,}" for outcome in OUTCOMES)
        lines.append(f"| {name} | {count.total():,} | {cells} |")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=("loops", "exact"))
    parser.add_argument("--count", type=int, default=1000, help="how many problems")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--start", type=int, default=0, help="the number of the first problem")
    parser.add_argument("--timeout", type=float, default=1.0, help="CPU seconds for each run")
    parser.add_argument("--stop-after", type=float, default=float("inf"), help="CPU seconds in all")
    options = parser.parse_args()
    family = import_module(f"benchmarks.campaign.{options.family}.routes")
    routes: dict[str, Counter[str]] = defaultdict(Counter)
    features: dict[str, Counter[str]] = defaultdict(Counter)
    done = 0
    while done < options.count and time.process_time() < options.stop_after:
        index, done = options.start + done, done + 1
        for run in family.runs(options.seed, index, options.timeout):
            routes[run.route][run.outcome] += 1
            for feature in run.features:
                features[feature][run.outcome] += 1
            if run.detail:
                print(f"Problem {index}, {run.route}: {run.outcome}: {run.detail}", file=sys.stderr)
    print(_table("Route", routes), _table("Feature", features), sep="\n\n")
    print(f"\n{done:,} problems in {time.process_time():.0f} CPU seconds.")
    return int(any(count["wrong"] or count["crashed"] for count in routes.values()))


if __name__ == "__main__":
    sys.exit(main())
