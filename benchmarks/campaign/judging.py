"""Running one case through the engines, and holding each answer against the truth."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import yaml
from onnx import helper, numpy_helper

import lyapcert
from benchmarks.campaign.disguises import Layers, perceptron, stored_layers, stored_problem
from benchmarks.campaign.generation import Case, generate
from benchmarks.campaign.truth import exact
from lyapcert.analyses.verification.analysis import Verification, verify
from lyapcert.analyses.verification.by_milp import verify_by_milp
from lyapcert.analyses.verification.certification import certify
from lyapcert.analyses.verification.counterexamples import Counterexample
from lyapcert.checker import OutOfTime, Rejected, check_proof
from lyapcert.core.budget import Budget
from lyapcert.core.problem import Problem

OUTCOMES = "proved", "refuted", "unknown", "wrong", "crashed"


class Wrong(Exception):
    """An answer contradicts the construction."""


@dataclass(frozen=True)
class _CpuBudget(Budget):
    """Ends on the CPU's clock, so that a busy machine does not add to the unknown verdicts."""

    cpu_deadline: float = math.inf

    @property
    def remaining(self) -> float:
        return min(super().remaining, max(0.0, self.cpu_deadline - time.process_time()))


@dataclass(frozen=True)
class Run:
    """What one route made of one case. `detail` says what was wrong, or what crashed."""

    route: str
    outcome: str
    detail: str = ""


@dataclass(frozen=True, eq=False)
class Trial:
    """A case as it is stored, and the CPU seconds that each route may take over it."""

    index: int
    case: Case
    problem: Problem
    layers: Layers
    seconds: float

    @classmethod
    def draw(cls, seed: int, index: int, seconds: float) -> Trial:
        rng = np.random.default_rng([seed, index])
        case = generate(rng)
        return cls(index, case, stored_problem(case), stored_layers(case, rng), seconds)

    @property
    def arguments(self) -> tuple:
        budget = _CpuBudget(cpu_deadline=time.process_time() + self.seconds)
        return self.problem, perceptron(self.layers), budget


def run_routes(trial: Trial, every_route: bool = False) -> Iterator[Run]:
    """Run the routes whose turn it is. One that has nothing to do with this case is left out."""
    for name, (route, period) in ROUTES.items():
        if trial.index % period and not every_route:
            continue
        try:
            if outcome := route(trial):
                yield Run(name, outcome)
        except Wrong as error:
            yield Run(name, "wrong", str(error))
        except Exception as error:  # A refusal of a valid problem counts as a crash too.
            yield Run(name, "crashed", repr(error))


def judge(case: Case, result: Verification) -> str:
    """Return the verdict of `result`, or raise `Wrong`."""
    if result.verdict == ("refuted" if case.holds else "proved"):
        raise Wrong(f"the verdict is {result.verdict}")
    if result.verdict == "proved" and not (
        0 < result.eps1 <= case.best_eps1 and 0 < result.eps2 <= case.best_eps2
    ):
        raise Wrong(f"eps1 = {result.eps1} and eps2 = {result.eps2} do not hold")
    if result.verdict == "refuted" and not refutes(case, result.counterexample):
        raise Wrong(f"no violation at {result.counterexample.x_exact}")
    if result.rate and not result.rate.lower <= max(case.best_eps2, 0) <= result.rate.upper:
        raise Wrong(f"the best eps2 is not in {result.rate}")
    return str(result.verdict)


def refutes(case: Case, found: Counterexample) -> bool:
    """Evaluate a counterexample again, in fractions."""
    x = exact(found.x_exact)
    d = x - exact(case.equilibrium)
    if case.region is not None and ((x < case.region[0]) | (x > case.region[1])).any():
        return False
    if not d.any():
        return False
    if found.condition == "positivity":
        eps, allowed = case.eps1, case.V(d) / abs(d).sum()
    else:
        law = case.laws[found.mode]
        if (law.P @ d > law.q).any():
            return False
        eps, allowed = case.eps2, law.rate(case.V, d, case.discrete)
    return allowed <= 0 if eps is None else allowed < Fraction(eps)


def _through_files(trial: Trial) -> str:
    """Write the files that a user would bring, and call the public function."""
    problem = trial.problem
    # A problem file is rightly refused if it asks a step to remove more than all of V.
    if problem.dynamics is not None or (problem.discrete and (problem.eps2 or 0) > 1):
        return ""
    modes = [
        {"A": mode.A.tolist(), "c": mode.c.tolist()}
        | ({"P": mode.domain.P.tolist(), "q": mode.domain.q.tolist()} if len(mode.domain.q) else {})
        for mode in problem.modes
    ]
    keys = {"time": problem.time, "modes": modes, "equilibrium": problem.equilibrium.tolist()}
    keys |= {name: float(eps) for name in ("eps1", "eps2") if (eps := getattr(problem, name))}
    if region := problem.region:
        keys["region"] = {"lower": region.lower.tolist(), "upper": region.upper.tolist()}
    with TemporaryDirectory() as folder:
        system, network = Path(folder, "system.yaml"), Path(folder, "V.onnx")
        system.write_text(yaml.safe_dump(keys))
        onnx.save(_model(trial.layers), network)
        return judge(trial.case, lyapcert.verify(system, network, timeout=60, threads=1))


def _model(layers: Layers) -> onnx.ModelProto:
    nodes, tensors = [], []
    for i, (weight, bias) in enumerate(zip(*layers, strict=True)):
        tensors += map(numpy_helper.from_array, (weight, bias), (f"W{i}", f"b{i}"), strict=True)
        nodes.append(helper.make_node("Gemm", [f"x{i}", f"W{i}", f"b{i}"], [f"z{i}"], transB=1))
        nodes.append(helper.make_node("Relu", [f"z{i}"], [f"x{i + 1}"]))
    x = helper.make_tensor_value_info("x0", onnx.TensorProto.DOUBLE, [1, layers[0][0].shape[1]])
    value = helper.make_tensor_value_info(f"z{i}", onnx.TensorProto.DOUBLE, [1, 1])
    graph = helper.make_graph(nodes[:-1], "V", [x], [value], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def _checked(trial: Trial, overstated: bool) -> str:
    """Check the proof of a true case, as it is or with eps2 just above the best."""
    problem, network, budget = trial.arguments
    if not trial.case.holds or (result := verify(problem, network, budget)).verdict != "proved":
        return ""
    certificate = certify(problem, network, result, Budget())
    if overstated:
        eps2 = math.nextafter(float(trial.case.best_eps2), math.inf)
        problem, certificate = replace(problem, eps2=eps2), replace(certificate, eps2=eps2)
    try:
        check_proof(problem, network, certificate, budget)
    except OutOfTime:
        return "unknown"
    except Rejected as rejection:
        if overstated:
            return "refuted"
        raise Wrong(f"a true proof was rejected: {rejection}") from None
    if overstated:
        raise Wrong("a false claim was accepted")
    return "proved"


ROUTES: dict[str, tuple[Callable[[Trial], str], int]] = {
    "search": (lambda trial: judge(trial.case, verify(*trial.arguments)), 1),
    "search, best rate": (lambda t: judge(t.case, verify(*t.arguments, best_rate=True)), 101),
    "search, from files": (_through_files, 103),
    "MILP": (lambda trial: judge(trial.case, verify_by_milp(*trial.arguments)), 53),
    "checker": (lambda trial: _checked(trial, overstated=False), 47),
    "checker, false claim": (lambda trial: _checked(trial, overstated=True), 97),
}
"""Each route, and the period of the problems that take it."""
