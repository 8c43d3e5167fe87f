"""Running one case through the engines, and holding each answer against the truth."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import yaml

import lyapcert
from benchmarks.campaign.exact.disguises import (
    Layers,
    learned_dynamics,
    perceptron,
    stored_layers,
    stored_problem,
)
from benchmarks.campaign.exact.generation import Case, generate
from benchmarks.campaign.exact.truth import exact, forward
from benchmarks.campaign.loops.generation import Model
from benchmarks.campaign.runs import Routes, Run, Wrong, run_routes
from lyapcert.analyses.verification.analysis import Verification, verify
from lyapcert.analyses.verification.by_milp import verify_by_milp
from lyapcert.analyses.verification.certification import certify
from lyapcert.analyses.verification.counterexamples import Counterexample
from lyapcert.checker import Rejected, Unfinished, check_proof
from lyapcert.core.budget import Budget
from lyapcert.core.problem import Problem

_NUDGE = Fraction(1, 2**400)


@dataclass(frozen=True, eq=False)
class Trial:
    """A case as it is stored, and the CPU seconds that each route may take over it."""

    case: Case
    problem: Problem
    layers: Layers
    seconds: float

    @classmethod
    def draw(cls, seed: int, index: int, seconds: float) -> Trial:
        rng = np.random.default_rng([seed, index])
        case = generate(rng)
        return cls(case, stored_problem(case), stored_layers(case, rng), seconds)

    @property
    def arguments(self) -> tuple:
        budget = Budget().within(self.seconds)
        return self.problem, perceptron(self.layers), budget


def judge(trial: Trial, result: Verification) -> str:
    """Return the verdict of `result`, or raise `Wrong`."""
    case = trial.case
    if result.verdict == ("refuted" if case.holds else "proved"):
        raise Wrong(f"the verdict is {result.verdict}")
    if result.verdict == "proved" and not (
        0 < result.eps1 <= case.best_eps1 and 0 < result.eps2 <= case.best_eps2
    ):
        raise Wrong(f"eps1 = {result.eps1} and eps2 = {result.eps2} do not hold")
    if result.verdict == "refuted" and not refutes(trial, result.counterexample):
        raise Wrong(f"no violation at {result.counterexample.x_exact}")
    if result.rate and not result.rate.lower <= max(case.best_eps2, 0) <= result.rate.upper:
        raise Wrong(f"the best eps2 is not in {result.rate}")
    return str(result.verdict)


def refutes(trial: Trial, found: Counterexample) -> bool:
    """Evaluate a counterexample again, in fractions, on the numbers as they are stored."""
    case, x, centre = trial.case, exact(found.x_exact), exact(trial.case.equilibrium)
    if case.region is not None and ((x < case.region[0]) | (x > case.region[1])).any():
        return False

    def V(state: np.ndarray) -> Fraction:
        return forward(trial.layers, state)[0] - forward(trial.layers, centre)[0]

    def fails(eps: float | None, change: Fraction, scale: Fraction) -> bool:
        return (
            (x != centre).any() and change >= 0
            if eps is None
            else change + Fraction(eps) * scale > 0
        )

    if found.condition == "positivity":
        return fails(case.eps1, -V(x), abs(x - centre).sum())
    if trial.problem.dynamics is None:
        mode = trial.problem.modes[found.mode]
        if (exact(mode.domain.P) @ x > exact(mode.domain.q)).any():
            return False
        after = exact(mode.A) @ x + exact(mode.c)
    else:
        after = forward(learned_dynamics(case), x)
    if case.discrete:
        return fails(case.eps2, V(after) - V(x), V(x))
    # On a kink, the gradient of any piece that touches it counts.
    sides = exact(np.random.default_rng(0).normal(size=(200, len(case.V.rays))))
    states = (x + _NUDGE * side @ case.V.rays for side in sides)
    slopes = ((V(y + _NUDGE**2 * after) - V(y)) / _NUDGE**2 for y in states)
    return any(fails(case.eps2, slope, V(x)) for slope in slopes)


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
        model, signal = Model(problem.states, float), "x"
        for depth, (weight, bias) in enumerate(zip(*trial.layers, strict=True)):
            signal = model("Gemm", model("Relu", signal) if depth else signal, weight.T, bias)
        model.save(network, 1)
        return judge(trial, lyapcert.verify(system, network, timeout=60, threads=1))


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
    except Unfinished:
        return "unknown"
    except Rejected as rejection:
        if overstated:
            return "refuted"
        raise Wrong(f"a true proof was rejected: {rejection}") from None
    if overstated:
        raise Wrong("a false claim was accepted")
    return "proved"


ROUTES: Routes[Trial] = {
    "search": (lambda trial: judge(trial, verify(*trial.arguments)), 1),
    "search, best rate": (lambda t: judge(t, verify(*t.arguments, best_rate=True)), 101),
    "search, from files": (_through_files, 103),
    "MILP": (lambda trial: judge(trial, verify_by_milp(*trial.arguments)), 53),
    "checker": (lambda trial: _checked(trial, overstated=False), 47),
    "checker, false claim": (lambda trial: _checked(trial, overstated=True), 97),
}


def runs(seed: int, index: int, seconds: float, routes: Routes[Trial] = ROUTES) -> Iterator[Run]:
    """Draw a case, and run the routes whose turn it is."""
    trial = Trial.draw(seed, index, seconds)
    return run_routes(routes, trial, index, trial.case.features)
