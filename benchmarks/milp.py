"""Big-M methods under HiGHS, our formulation against the paper's, and the cost of building.

python -m benchmarks.milp [--full] [PROBLEM NETWORK]
"""

import argparse
import time

import numpy as np
import torch

import lyapcert
from benchmarks.problems import fitted, perceptron, system
from benchmarks.timing import timed
from lyapcert.analyses.system.centring import centre
from lyapcert.analyses.verification.obligations import decrease_obligations
from lyapcert.core.budget import Budget
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.query import Query
from lyapcert.encoders.milp.program import Status
from lyapcert.engines.pwl.milp import maximize
from lyapcert.engines.pwl.milp.big_m import big_m
from lyapcert.engines.pwl.milp.optimum import parts, solve
from lyapcert.inputs import load_network, load_problem

QUICK = ("interval", "crown", "lp")
FULL = ("interval", "ibp", "crown", "alpha-crown", "lp", "crown+lp", "alpha-crown+lp")
BASELINE_CAP = 15
"""The paper's formulation is stopped after this many times our own time."""


def constants(queries: list[Query], name: str) -> tuple[float, float]:
    """The mean binaries of a program that is not empty, and the mean width of a unit's bounds."""
    method, binaries, widths = big_m(name, 0, Budget()), [], []
    for part in parts(queries, method, Budget()):
        program, encoded = part.encode(method)
        if solve(program.relaxed(), "highs", Budget()).status != Status.INFEASIBLE:
            binaries.append(program.binaries)
            widths.append((program.upper - program.lower)[encoded.before[encoded.graph.bends]])
    return float(np.mean(binaries)), float(np.concatenate(widths).mean())


def compare_methods(problem: Problem, network: Network, methods: tuple[str, ...]) -> None:
    queries = [o.query for o in decrease_obligations(centre(problem, network), problem.eps2)]
    print("| Bounds | Binaries | Big-M width | Bounding, s | HiGHS, s | Optimum |")
    print("|---|---|---|---|---|---|")
    for name in methods:
        binaries, width = constants(queries, name)
        found, seconds = timed(maximize, queries, Budget(), bounds=name)
        solving = seconds * found.seconds / (found.seconds + found.bounding_seconds)
        row = f"{binaries:.1f} | {width:.2f} | {seconds - solving:.2f} | {solving:.2f}"
        print(f"| {name} | {row} | {found.value:.6f} |", flush=True)


def compare_formulations(problem: Problem, network: Network) -> None:
    """Ours is all of `verify`; the paper's is the decrease condition alone."""
    lyapcert.verify(problem, network, threads=1)
    start = time.perf_counter()
    result, ours = timed(lyapcert.verify, problem, network, engine="milp", threads=1)
    cap = BASELINE_CAP * (time.perf_counter() - start)
    paper = lyapcert.encode(problem, network, "decrease", bounds="interval")
    found, theirs = timed(paper.solve, timeout=cap, threads=1)
    ratio = f"{'' if found.status == Status.OPTIMAL else 'over '}{theirs / ours:.1f}"
    print("\n| Ours, s | Verdict | The paper's, s | Its status | Its bound | Ratio |")
    print("|---|---|---|---|---|---|")
    row = f"{theirs:.1f} | {found.status} | {found.bound:.3g} | {ratio}"
    print(f"| {ours:.2f} | {result.verdict} | {row} |", flush=True)


def building() -> None:
    network = load_network(perceptron(3, 250, 250, 250, 250, 1), 3)
    print("\n| Program of a 3-250-250-250-250-1 V | Binaries | Building, ms |\n|---|---|---|")
    cases = ("positivity", "discrete"), ("decrease", "discrete"), ("decrease", "continuous")
    for condition, time_domain in cases:
        arguments = lyapcert.Problem(**system(3, time_domain)), network, condition
        runs = [timed(lyapcert.encode, *arguments, bounds="interval", threads=1) for _ in range(5)]
        best = 1e3 * min(seconds for _, seconds in runs)
        print(f"| {condition}, {time_domain} | {runs[0][0].program.binaries} | {best:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="every method, and the paper's MILP")
    parser.add_argument("files", nargs="*", metavar="PROBLEM NETWORK")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.files:
        problem = load_problem(options.files[0])
        cases = [(problem, load_network(options.files[1], problem.states))]
    else:
        problems = [lyapcert.Problem(**system(3, domain)) for domain in ("discrete", "continuous")]
        cases = [(problem, load_network(fitted(3, 16, 8), 3)) for problem in problems]
    for problem, network in cases:
        print(f"\n{problem.time.capitalize()} time, CPU seconds on one thread:\n")
        compare_methods(problem, network, FULL if options.full else QUICK)
        if options.full:
            compare_formulations(problem, network)
    building()


if __name__ == "__main__":
    main()
