"""Choosing between construction and training, for what the caller asked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lyapcert.analyses.instability import Slowest
from lyapcert.analyses.instability.orbit import Evidence
from lyapcert.analyses.repair.training import Trained, better
from lyapcert.analyses.synthesis.construction import Construction, construct
from lyapcert.core.budget import Budget
from lyapcert.core.problem import Problem
from lyapcert.core.result import Bracket

_GROWTH = (4, 8, 16)
"""The first hidden layer's units for each state, when training picks the widths."""


@dataclass(frozen=True, eq=False)
class Outcome:
    """The best networks and what is known of the system.

    Attributes:
        slowest: The least stable motion found under the controller as given.
        reached: If nothing is proved for the problem's eps2, the rate that `best` does have.
        hopeless: Checked motion that rules out every network, for the problem's eps2.
    """

    best: Trained
    slowest: Slowest
    reached: Bracket | None = None
    hopeless: Evidence | None = None


def synthesize(
    problem: Problem,
    budget: Budget,
    *,
    widths: Sequence[int] | None = None,
    published: bool = False,
    best_rate: bool = False,
    tune_controller: bool = False,
    seed: int = 0,
) -> Outcome:
    """Construct a V, and train one where that fails or where a shape or method is prescribed.

    A constructed V that has the wrong shape still serves as the teacher of the trained one.
    """
    prescribed = published or widths is not None
    built = construct(problem, budget, seed, best_rate and not prescribed)
    outcome = _from_construction(problem, built, tune_controller)
    if outcome.hopeless is not None or (built.proved and not prescribed):
        return outcome
    if budget.expired and not prescribed:
        return outcome
    if published:
        from lyapcert.analyses.descent.published import train_as_published

        return Outcome(train_as_published(problem, widths, budget, seed=seed), built.slowest)
    from lyapcert.analyses.repair.fitting import fit

    trained = None
    for shape in [widths] if widths else [(k * problem.states, k) for k in _GROWTH]:
        attempt = fit(
            problem,
            shape,
            budget,
            seed=seed,
            teacher=built.network.graph,
            tune_controller=tune_controller,
            best_rate=best_rate,
            attempts=_attempts(budget) if widths else 2,
        )
        trained = better(trained or attempt, attempt)
        if trained.proved or budget.expired:
            break
    if trained and (trained.proved or prescribed or _improves(trained, outcome)):
        return Outcome(trained, built.slowest)
    return outcome


def _attempts(budget: Budget) -> int | None:
    """Go on until the timeout if there is one."""
    return None if budget.deadline < float("inf") else 30


def _improves(trained: Trained, outcome: Outcome) -> bool:
    """A proved rate, however small, is worth more than a smaller violation."""
    return outcome.reached is None and trained.violation < outcome.best.violation


def _from_construction(problem: Problem, built: Construction, tune_controller: bool) -> Outcome:
    needed = problem.eps2 or 0.0
    answer = None if built.proof is None else built.proof.verification
    controller = problem.controller.network if problem.controller and tune_controller else None
    best = Trained(built.network, controller, None, needed - built.estimate)
    if answer is not None and built.proved:
        return Outcome(replace(best, verification=answer), built.slowest)
    motion = built.slowest.checked
    binding = motion is not None and not tune_controller and motion.rate(problem.discrete) < needed
    return Outcome(best, built.slowest, answer and answer.rate, motion if binding else None)
