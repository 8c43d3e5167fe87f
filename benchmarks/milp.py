"""Big-M methods under HiGHS, our formulation against the paper's, and the cost of building.

python -m benchmarks.milp [--full] [PROBLEM NETWORK]
"""

import argparse
import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import lyapcert
from lyapcert.analyses.centring import centre
from lyapcert.analyses.obligations import decrease_obligations
from lyapcert.core.budget import Budget
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.query import Query
from lyapcert.encoders.milp.program import Status
from lyapcert.engines.milp import maximize
from lyapcert.engines.milp.big_m import big_m
from lyapcert.engines.milp.optimum import parts
from lyapcert.engines.milp.solvers import solve
from lyapcert.inputs import load_network, load_problem

QUICK = ("interval", "crown", "lp")
FULL = ("interval", "ibp", "crown", "alpha-crown", "lp", "crown+lp", "alpha-crown+lp")
BASELINE_CAP = 15
"""The paper's formulation is stopped after this many times our own time."""
SHAPE = np.array([[1.0, 0.4, 0.0], [0.0, 1.5, -0.5], [0.3, 0.0, 0.8]])


def system(time_domain: Any) -> Problem:
    """Four modes, one a quadrant of (x1, x2), each of which turns and shrinks SHAPE @ x."""
    rng, modes = np.random.default_rng(0), []
    for signs in itertools.product((1, -1), repeat=2):
        noise = rng.normal(size=(3, 3))
        inner = noise - noise.T - np.eye(3)
        if time_domain == "discrete":
            inner = 0.7 * np.linalg.qr(noise)[0]
        modes.append(
            {"A": np.linalg.solve(SHAPE, inner @ SHAPE), "P": np.eye(2, 3) * np.c_[[*signs]]}
        )
    return lyapcert.Problem(time=time_domain, modes=modes, eps1=0.01, eps2=0.05)


def perceptron(*widths: int) -> torch.nn.Module:
    torch.manual_seed(0)
    layers: list[torch.nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [torch.nn.Linear(inputs, outputs, bias=False), torch.nn.LeakyReLU(0.1)]
    return torch.nn.Sequential(*layers[:-1])


def fitted() -> Network:
    """A 3-16-8-1 network fitted to |SHAPE @ x|_2."""
    module = perceptron(3, 16, 8, 1)
    x = torch.nn.functional.normalize(torch.randn(1024, 3))
    target = (x @ torch.tensor(SHAPE.T).float()).norm(dim=1, keepdim=True)
    optimizer = torch.optim.Adam(module.parameters(), 0.01)
    for _ in range(1500):
        optimizer.zero_grad()
        (module(x) / target - 1).square().mean().backward()
        optimizer.step()
    return load_network(module, 3)


def timed(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> tuple[Any, float]:
    start = time.process_time()
    return function(*arguments, **keywords), time.process_time() - start


def constants(queries: list[Query], name: str) -> tuple[float, float]:
    """The mean binaries of a program that is not empty, and the mean width of a unit's bounds."""
    method, binaries, widths = big_m(name, 0, Budget()), [], []
    for part in parts(queries, method, Budget()):
        program, encoded = part.encode(method)
        if solve(program.relaxed(), "highs", Budget()).status != Status.INFEASIBLE:
            graph = encoded.graph
            bends = np.concatenate([stage.bends for stage in graph.stages])
            binaries.append(program.binaries)
            widths.append((program.upper - program.lower)[encoded.before[graph.inputs :][bends]])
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
        arguments = system(time_domain), network, condition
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
        cases = list(itertools.product(map(system, ("discrete", "continuous")), [fitted()]))
    for problem, network in cases:
        print(f"\n{problem.time.capitalize()} time, CPU seconds on one thread:\n")
        compare_methods(problem, network, FULL if options.full else QUICK)
        if options.full:
            compare_formulations(problem, network)
    building()


if __name__ == "__main__":
    main()
