"""python -m benchmarks.campaign [--count N] [--seed S]: exits with 1 if any answer is wrong."""

import argparse
import sys
import time
from collections import Counter, defaultdict

from benchmarks.campaign.judging import OUTCOMES, Trial, run_routes


def _table(heading: str, counts: dict[str, Counter[str]]) -> str:
    lines = [f"| {heading} | Runs | {' | '.join(OUTCOMES)} |", "|---" * (len(OUTCOMES) + 2) + "|"]
    for name, count in counts.items():
        cells = " | ".join(f"{count[outcome]:,}" for outcome in OUTCOMES)
        lines.append(f"| {name} | {count.total():,} | {cells} |")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="how many problems")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--start", type=int, default=0, help="the number of the first problem")
    parser.add_argument("--timeout", type=float, default=1.0, help="CPU seconds for each run")
    parser.add_argument("--stop-after", type=float, default=float("inf"), help="seconds in all")
    parser.add_argument("--every-route", action="store_true", help="for every problem")
    options = parser.parse_args()
    routes, features = defaultdict(Counter), defaultdict(Counter)
    deadline = time.monotonic() + options.stop_after
    for done, index in enumerate(range(options.start, options.start + options.count), 1):
        trial = Trial.draw(options.seed, index, options.timeout)
        for run in run_routes(trial, options.every_route):
            routes[run.route][run.outcome] += 1
            if run.outcome not in ("proved", "refuted"):
                print(f"Problem {index}, {run.route}: {run.outcome} {run.detail}", file=sys.stderr)
            for feature in trial.case.features if run.route == "search" else ():
                features[feature][run.outcome] += 1
        if done % 1000 == 0:
            print(f"{done:,} problems: {dict(routes['search'])}", file=sys.stderr)
        if time.monotonic() > deadline:
            break
    print(_table("Route", routes), _table("Feature", dict(sorted(features.items()))), sep="\n\n")
    print(f"\n{time.process_time():.0f} CPU seconds.")
    return int(any(count["wrong"] or count["crashed"] for count in routes.values()))


if __name__ == "__main__":
    sys.exit(main())
