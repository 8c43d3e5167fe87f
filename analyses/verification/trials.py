"""Deciding one condition at one eps, or searching for an eps that holds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from lyapcert.analyses.system.centring import Centred
from lyapcert.analyses.verification.constants import Range, Trial, find_eps
from lyapcert.analyses.verification.obligations import (
    Condition,
    Obligation,
    Requirement,
    below,
    decrease_obligations,
    positivity_obligations,
)
from lyapcert.core.arrays import Floats, Rationals
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.query import Decision, Query
from lyapcert.core.rational import evaluate_exactly, rationals
from lyapcert.core.sets import Directions
from lyapcert.encoders.conditions.lyapunov import decrease
from lyapcert.engines import search

type Engine = Callable[[Sequence[Query], Budget], Decision]
type Observer = Callable[[Condition, float | None, Decision], None]

_SAMPLES = 2048


@dataclass(frozen=True, eq=False)
class Counterexample:
    """A state at which a condition fails in exact arithmetic.

    Attributes:
        x: The nearest float64 to `x_exact`.
        mode: The mode under which V does not decrease enough; None for positivity.
        violation: eps1 |x - x*|_1 - V(x), or dV(x) + eps2 V(x); an omitted eps counts as 0.
    """

    x: Floats
    x_exact: Rationals
    condition: Condition
    mode: int | None
    violation: float

    def __str__(self) -> str:
        return (
            f"{subject(self.condition, self.mode)} fails at x = {self.x.tolist()}, "
            f"by {self.violation:.3g}."
        )


@dataclass(frozen=True, eq=False)
class Evidence:
    """The obligations of one trial, and what became of them."""

    obligations: list[Obligation]
    decision: Decision
    counterexample: Counterexample | None


class Trials:
    """Decides one condition at a time, and counts the nodes.

    Only the states with V <= `level` count.
    """

    def __init__(
        self,
        centred: Centred,
        budget: Budget,
        engine: Engine = search.decide,
        observe: Observer = lambda *_: None,
        level: float = math.inf,
    ) -> None:
        self.centred, self.budget, self.engine, self.nodes = centred, budget, engine, 0
        self.observe, self.level = observe, level

    def decide(self, condition: Condition, eps: float | None) -> tuple[list[Obligation], Decision]:
        build = positivity_obligations if condition == "positivity" else decrease_obligations
        obligations = below(build(self.centred, eps), self.centred.lyapunov, self.level)
        decision = self.engine([obligation.query for obligation in obligations], self.budget)
        self.nodes += decision.nodes
        self.observe(condition, eps, decision)
        return obligations, decision

    def attempt(self, condition: Condition, eps: float | None) -> Trial[Evidence]:
        obligations, decision = self.decide(condition, eps)
        if decision.witness is None or decision.index is None:
            return Trial(eps, decision.verdict, Evidence(obligations, decision, None))
        obligation = obligations[decision.index]
        witness = obligation.locate(decision.witness)
        if condition == "positivity":
            size = abs(witness.x - rationals(self.centred.problem.equilibrium)).sum()
        else:
            size = evaluate_exactly(self.centred.lyapunov, witness.x)[0]
        ratio = Fraction(eps or 0) - witness.value / size
        stated = (
            self.centred.problem.eps1 if condition == "positivity" else self.centred.problem.eps2
        )
        violation = float((Fraction(stated or 0) - ratio) * size)
        found = Counterexample(
            witness.x.astype(float), witness.x, condition, obligation.mode, violation
        )
        return Trial(eps, decision.verdict, Evidence(obligations, decision, found), ratio)

    def search(self, condition: Condition, tolerance: float = math.inf) -> Range[Evidence]:
        estimate = _sampled_eps(self.centred, condition, self.level)

        def attempt(eps: float | None) -> Trial[Evidence]:
            if eps == 0:
                raise InputError(
                    f"The {condition} condition allows no eps as large as 5e-324, the least that "
                    "float64 holds. Rescale the network or the states."
                )
            return self.attempt(condition, eps)

        return find_eps(attempt, estimate, tolerance)

    def settle(self, condition: Condition, eps: float | None) -> Trial[Evidence]:
        return self.search(condition).trial if eps is None else self.attempt(condition, eps)


def subject(condition: Requirement, mode: int | None) -> str:
    """Name a condition at the start of a sentence."""
    if condition == "positivity":
        return "Positivity, V(x) >= eps1 |x - x*|_1,"
    if condition == "decrease":
        return f"The decrease condition of mode {mode}, dV(x) <= -eps2 V(x),"
    return "Invariance"


def _sampled_eps(centred: Centred, condition: Condition, level: float) -> float:
    """Return the largest eps that some random states allow."""
    problem, rng = centred.problem, np.random.default_rng(0)
    if problem.region is None:
        offsets = Directions(problem.states).sample(rng, _SAMPLES)
    else:
        offsets = problem.region.sample(rng, _SAMPLES) - problem.equilibrium
        offsets *= rng.choice([1, 1, 1e-1, 1e-3], (_SAMPLES, 1))
    x = problem.equilibrium + offsets
    with np.errstate(all="ignore"):
        value = centred.lyapunov(x)[:, 0]
        offsets, x, value = (array[~(value > level)] for array in (offsets, x, value))
        if condition == "positivity":
            return float((value / np.abs(offsets).sum(1)).min(initial=math.inf))
        changes = (decrease(centred.lyapunov, f, problem.discrete, 0.0)(x) for f in centred.flows)
        ratios = [(-rows[:, 0] / value)[(rows[:, 1:] <= 0).all(1)] for rows in changes]
    return float(np.concatenate(ratios).min(initial=math.inf))
