"""The search against the paper's MILP, on small time steps, and on more threads and workers.

python -m benchmarks.verification [--long]
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from distributed import Client, LocalCluster

import lyapcert
from benchmarks.problems import fitted, saved_network, saved_problem, system
from lyapcert.encoders.milp.program import Status

SIZES = (
    ("discrete", 2, 8, 4),
    ("discrete", 3, 16, 8),
    ("discrete", 3, 128, 64),
    ("discrete", 4, 32, 16),
    ("discrete", 5, 32, 16),
    ("discrete", 6, 32, 16),
    ("continuous", 3, 16, 8),
    ("continuous", 4, 32, 16),
)
LONG = (8, 48, 16)
BASELINE_SECONDS = 3.0


def files(folder: Path, widths: tuple[int, ...], *arguments: Any, **keys: Any) -> tuple[Path, Path]:
    problem = saved_problem(folder / "system.yaml", system(widths[0], *arguments, **keys))
    return problem, saved_network(folder / "V.onnx", fitted(*widths))


def fastest(paths: tuple[Path, Path], repeats: int = 5, **keywords: Any) -> Any:
    runs = [lyapcert.verify(*paths, **keywords) for _ in range(repeats)]
    return min(runs, key=lambda run: run.seconds)


def name(widths: tuple[int, ...]) -> str:
    return "-".join(map(str, (*widths, 1)))


def against_the_milp(folder: Path) -> None:
    print("| Time | Network | Verdict | Nodes | Search, ms | The paper's MILP, s | Ratio |")
    print("|---|---|---|---|---|---|---|")
    for domain, *widths in SIZES:
        paths = files(folder, tuple(widths), domain)
        ours, start = fastest(paths, threads=1), time.perf_counter()
        milp = lyapcert.encode(*paths, "decrease", bounds="interval")
        solved = milp.solve(timeout=BASELINE_SECONDS, threads=1).status == Status.OPTIMAL
        theirs, over = time.perf_counter() - start, "" if solved else "over "
        found = f"{ours.verdict} | {ours.nodes:,} | {1e3 * ours.seconds:.0f}"
        baseline = f"{over}{theirs:.2f} | {over}{theirs / ours.seconds:.0f}"
        print(f"| {domain} | {name(tuple(widths))} | {found} | {baseline} |", flush=True)


def small_steps(folder: Path) -> None:
    print("\n| Network | Step | Verdict | Nodes | ms | Ratio to continuous time |")
    print("|---|---|---|---|---|---|")
    for widths in ((3, 16, 8), (4, 32, 16)):
        smooth = fastest(files(folder, widths, "continuous"), threads=1)
        for step in (0.01, 0.001):
            run = fastest(files(folder, widths, "discrete", step=step), threads=1)
            cost = f"{run.nodes:,} | {1e3 * run.seconds:.0f} | {run.seconds / smooth.seconds:.1f}"
            print(f"| {name(widths)} | {step} | {run.verdict} | {cost} |", flush=True)


def scaling(folder: Path, gain: float) -> None:
    paths, runs = files(folder, LONG, "discrete", gain), {}
    for count in (1, 2):
        runs["threads", count] = lyapcert.verify(*paths, threads=count)
    for count in (1, 2):
        options: dict[str, Any] = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        with (
            LocalCluster(n_workers=count, threads_per_worker=1, **options) as cluster,
            Client(cluster) as client,
        ):
            lyapcert.verify(*paths, scheduler=client, timeout=3)
            runs["workers", count] = lyapcert.verify(*paths, scheduler=client)
    print(f"\n| {name(LONG)} on | Verdict | Nodes | s | Speed-up |\n|---|---|---|---|---|")
    for (kind, count), run in runs.items():
        cost = f"{run.nodes:,} | {run.seconds:.1f} | {runs[kind, 1].seconds / run.seconds:.2f}"
        print(f"| {count} {kind} | {run.verdict} | {cost} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--long", action="store_true", help="threads and workers, for minutes")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        if parser.parse_args().long:
            scaling(Path(folder), 0.73)
        else:
            against_the_milp(Path(folder))
            small_steps(Path(folder))


if __name__ == "__main__":
    main()
