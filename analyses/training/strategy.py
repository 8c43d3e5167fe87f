"""Choosing between construction and training, for what the caller asked."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from lyapcert.analyses.instability.orbits import Evidence
from lyapcert.analyses.instability.slowest import Slowest
from lyapcert.analyses.synthesis.construction import Construction, construct
from lyapcert.analyses.system.centring import require_equilibrium
from lyapcert.analyses.system.equilibria import other_equilibrium
from lyapcert.analyses.system.linearised import LinearLoop
from lyapcert.analyses.training.cegis import Trained
from lyapcert.analyses.training.fitting import fit
from lyapcert.analyses.training.growth.repair import needs_descent, train_to_proof
from lyapcert.analyses.training.published import train_as_published
from lyapcert.analyses.verification.analysis import verify
from lyapcert.analyses.verification.obligations import required_region
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.problem import Problem
from lyapcert.core.result import Bracket, Verdict

_MOST_STARTS = 30
_UNSTABLE = 1e-6
"""An exponent of the linearised loop is beyond rounding at this share of its typical rate."""
_GROWTH = (4, 8, 16)
"""The first hidden layer's units for each state, when training picks the widths."""


@dataclass(frozen=True, eq=False)
class SynthesisOutcome:
    """The best networks and what is known of the system.

    Attributes:
        best: None if the system ruled out every network before any was tried.
        slowest: The least stable motion found under the controller as given.
        reached: If nothing is proved for the problem's eps2, the rate that `best` does have.
        hopeless: Checked motion that rules out every network, for the problem's eps2.
        other_rest: Another equilibrium in the region, which rules them out too.
        linear_growth: The exponent of a growing mode of the linearised loop, if that is the reason.
    """

    best: Trained | None
    slowest: Slowest
    reached: Bracket | None = None
    hopeless: Evidence | None = None
    other_rest: Floats | None = None
    linear_growth: float | None = None


def synthesize(
    problem: Problem,
    budget: Budget,
    *,
    widths: Sequence[int] | None = None,
    published: bool = False,
    best_rate: bool = False,
    tune_controller: bool = False,
    level: float | None = None,
    seed: int = 0,
) -> SynthesisOutcome:
    """Construct a V, and train one where that fails or where a shape or method is prescribed.

    A constructed V that has the wrong shape still serves as the teacher of the trained one.
    """
    if needs_descent(problem, level):
        if published:
            raise InputError(
                "--method paper covers only linear modes, with no level or uncertainty. Use the "
                "default method."
            )
        return _by_descent(problem, budget, widths, best_rate, tune_controller, level, seed)
    prescribed = published or widths is not None
    built = construct(problem, budget, seed, best_rate and not prescribed)
    outcome = _from_construction(problem, built, tune_controller)
    settled = built.proved and not (best_rate and _improvable(problem, built))
    impossible = outcome.hopeless is not None or outcome.other_rest is not None
    if impossible or (not prescribed and (settled or budget.expired)):
        return outcome
    if published:
        return SynthesisOutcome(
            train_as_published(problem, widths, budget, seed=seed), built.slowest
        )
    teacher = built.network.graph
    train = partial(
        fit, problem, budget=budget, seed=seed, tune_controller=tune_controller, best_rate=best_rate
    )
    if widths is not None:
        attempts = None if budget.deadline < math.inf else _MOST_STARTS
        return SynthesisOutcome(train(widths, teacher=teacher, attempts=attempts), built.slowest)
    # A teacher that failed may have a misleading shape, so each size also starts without it.
    schedule = [((k * problem.states, k), start) for k in _GROWTH for start in (teacher, None)]
    for shape, start in schedule[:1] if built.proved else schedule:
        trained = train(shape, teacher=start, attempts=2)
        if _standing(trained) > _standing(outcome.best) and (trained.proved or not outcome.reached):
            outcome = SynthesisOutcome(trained, built.slowest)
        if _standing(outcome.best)[0] or budget.expired:
            break
    return outcome


def _by_descent(
    problem: Problem,
    budget: Budget,
    widths: Sequence[int] | None,
    best_rate: bool,
    tune_controller: bool,
    level: float | None,
    seed: int,
) -> SynthesisOutcome:
    """Train a tanh network, unless the nominal loop plainly has no V."""
    region, unseen = required_region(problem, problem.region), Slowest(None, None)
    require_equilibrium(problem)
    if not tune_controller:
        linear, other = LinearLoop.of(problem, region), None
        if level is None and not problem.uncertain:
            other = other_equilibrium(problem, budget)
        if other is not None:
            return SynthesisOutcome(None, unseen, other_rest=other.x)
        if len(problem.plants) == 1 and linear.slowest_rate < -_UNSTABLE * linear.typical_rate:
            return SynthesisOutcome(None, unseen, linear_growth=-linear.slowest_rate)
    best = train_to_proof(
        problem,
        None,
        budget,
        level=level,
        seed=seed,
        tune_controller=tune_controller,
        widths=widths,
    )
    if best.proved and best_rate:
        loop = problem.with_controller(best.controller)
        answer = verify(loop, best.network, budget, level=level, best_rate=True)
        best = replace(best, verification=answer) if answer.verdict == Verdict.PROVED else best
    return SynthesisOutcome(best, unseen)


def _improvable(problem: Problem, built: Construction) -> bool:
    """Whether training may raise the rate: a fan on cones already has the best of any shape."""
    motion = built.slowest.checked or built.slowest.simulated
    general = problem.states > 2 or problem.region is not None
    return general and motion is not None and built.estimate < 0.9 * motion.rate(problem.discrete)


def _standing(trained: Trained | None) -> tuple[bool, float]:
    """Rank proved networks by their rate, above the others by their violation."""
    if trained is None:
        return False, -math.inf
    if (answer := trained.verification) is None:
        return False, -trained.violation
    return True, answer.rate.lower if answer.rate else 0.0


def _from_construction(
    problem: Problem, built: Construction, tune_controller: bool
) -> SynthesisOutcome:
    needed = problem.eps2 or 0.0
    answer = None if built.proof is None else built.proof.verification
    controller = problem.controller.network if problem.controller and tune_controller else None
    best = Trained(built.network, controller, None, needed - built.estimate)
    if answer is not None and built.proved:
        return SynthesisOutcome(replace(best, verification=answer), built.slowest)
    reached = None if answer is None else answer.rate
    if tune_controller:
        return SynthesisOutcome(best, built.slowest, reached)
    motion = built.slowest.checked if built.hopeless else None
    return SynthesisOutcome(best, built.slowest, reached, motion, built.other_rest)
