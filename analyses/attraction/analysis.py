"""From a problem and a V to a proved region of attraction."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from lyapcert.analyses.attraction.levels import TOLERANCE, Levels
from lyapcert.analyses.system.basin import simulated_basin
from lyapcert.analyses.system.centring import Centred, centre
from lyapcert.analyses.system.coverage import covered
from lyapcert.analyses.verification.analysis import (
    Verification,
    not_proved,
    proved,
    verify,
    with_guarantees,
)
from lyapcert.analyses.verification.counterexamples import Counterexample, Failure
from lyapcert.analyses.verification.guarantees import recentred_level, stored_level, with_grace
from lyapcert.analyses.verification.obligations import (
    Claim,
    NeedsRegion,
    Obligation,
    exit_conditions,
    first_box,
    initial_condition,
)
from lyapcert.analyses.verification.sampling import set_volume
from lyapcert.analyses.verification.trials import Engine, Trial, Trials, refuted
from lyapcert.core.arrays import Bools, Floats
from lyapcert.core.budget import Budget
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.query import Query
from lyapcert.core.rational import round_up
from lyapcert.core.result import HIDDEN, Verdict
from lyapcert.core.rounding import shortened
from lyapcert.core.sets import Box
from lyapcert.engines import search
from lyapcert.engines.exact import OutOfReach

TOO_THIN = "its margin is too thin for a quick proof"
_GROWTH = 10.0
_MOST_BOXES = 7
_SIMULATED, _SIMULATION_SECONDS = 4000, 5.0
"""The states and the time from which the volume of the basin is estimated."""
_ADVICE = "Allow more time or threads, or try a smaller region, eps1 or eps2."
_FAULTS = {
    "positivity": "V is too small",
    "decrease": "V does not decrease enough",
    "invariance": "a trajectory leaves the box",
    "avoid": "the set meets `avoid`",
}


@dataclass(frozen=True, eq=False)
class Inner:
    """The proof that the states under `inner_level` converge, by a second function W.

    Attributes:
        claim, proofs: The theorem about W, as in a `Verification`.
        containment: The query that W is at most its level wherever V <= `inner_level`, in a box
            that lies in the claim's, and its proof if the engine kept one.
        description: What summaries call W.
    """

    claim: Claim
    proofs: tuple[tuple[Obligation, Any], ...]
    containment: tuple[Query, Any]
    description: str


@dataclass(frozen=True, kw_only=True, eq=False)
class Attraction(Verification):
    """The answer of `attraction`. It is refuted if V fails next to x* and nothing takes over.

    Attributes:
        level, box: The box is the region, unless there is none or V dips again within it. A global
            proof has an infinite level and no box.
        upper, obstacle: A level that fails in this box, and the state that makes it fail.
        volume, share: The set's volume, and its share of the region's, estimated by sampling.
        basin_volume, basin_share: The same of the basin in the region, estimated by simulation.
        covers_initial: Whether the set is proved to hold the problem's `initial`, if it has one.
        inner_level, defect, inner: If V fails next to x*, at the state `defect`, it is proved to
            fall only down to this level. With the verdict proved, `inner` takes over from there.
    """

    upper: float | None = None
    volume: float | None = None
    share: float | None = None
    basin_volume: float | None = None
    basin_share: float | None = None
    obstacle: Counterexample | None = None
    covers_initial: bool | None = None
    inner_level: float | None = None
    defect: Counterexample | None = None
    inner: Inner | None = field(default=None, metadata=HIDDEN, repr=False)


def attraction(
    problem: Problem,
    network: Network,
    budget: Budget,
    *,
    start: float | None = None,
    least: float = 0.0,
    engine: Engine = search.decide,
    patience: float = math.inf,
) -> Attraction:
    """Prove the `Claim` at the highest level, to 1%, or at the first from `start` downwards.

    It gives up as soon as a level under `least` fails.
    If the smooth proof next to x* takes more than `patience` nodes, the answer is `TOO_THIN`.
    """
    if problem.region is None and not problem.avoid:
        try:
            return _everywhere(problem, network, budget, engine)
        except NeedsRegion:
            pass
    try:
        loop = covered(centre(problem, network), budget)
    except OutOfReach as limit:
        return _unknown(str(limit))
    box = first_box(problem)
    nearby = Trials(loop, box, budget, engine=engine)
    if (trial := _failing_nearby(nearby)) is not None:
        return _not_proved(not_proved(loop, trial, box, math.inf, budget, nodes=nearby.nodes))
    if loop.stored and nearby.nodes > patience:
        return replace(_unknown(TOO_THIN), nodes=nearby.nodes)
    start = start and recentred_level(loop, start)
    result = highest_level(loop, box, budget, engine, start, least)
    return replace(result, nodes=result.nodes + nearby.nodes)


def highest_level(
    loop: Centred,
    box: Box,
    budget: Budget,
    engine: Engine,
    start: float | None = None,
    least: float = 0.0,
) -> Attraction:
    """Search for the level, given the conditions next to x*."""
    searches = _search_boxes(loop, box, budget, engine, start, least)
    best = max(searches[::-1], key=lambda levels: levels.lower)
    result = _result(best, with_grace(budget))
    return replace(result, nodes=sum(levels.nodes for levels in searches))


def _everywhere(problem: Problem, network: Network, budget: Budget, engine: Engine) -> Attraction:
    """With homogeneity, one sublevel set converges only if all do."""
    result = verify(problem, network, budget, engine=engine)
    if result.verdict != Verdict.PROVED:
        return _not_proved(result)
    covering = "" if problem.initial is None else ", which covers `initial`"
    summary = f"The region of attraction is the whole state space{covering}.\n{result.summary}"
    whole = replace(result, summary=summary, level=math.inf)
    return Attraction(**vars(whole), covers_initial=None if problem.initial is None else True)


def _failing_nearby(trials: Trials) -> Trial | None:
    """Return the trial of a condition that is not proved next to x*, so that no level can be."""
    loop, problem = trials.loop, trials.loop.problem
    asked = [] if loop.disturbed and problem.eps1 is None else [trials.positivity(problem.eps1)]
    asked += [] if loop.disturbed else [trials.decrease()(problem.eps2)]
    decided = (trials.decide(conditions, nearby=True) for conditions in asked)
    return _failing_at_rest(trials) or next((trial for trial in decided if not trial.proved), None)


def _failing_at_rest(trials: Trials) -> Trial | None:
    """Return the refutation by x* itself, if it is to be avoided or may leave the region."""
    loop, x = trials.loop, trials.loop.problem.equilibrium
    if trials.box is None or not (loop.problem.avoid or loop.disturbed):
        return None
    for condition in exit_conditions(loop, trials.box, loop.problem.avoid):
        if condition.name == "avoid" or condition.domain is loop.problem.region:
            points = Box(x, x).times(condition.uncertainty)
            query = Query(condition.graph, points, condition.strict)
            for point in (points.lower, points.upper):
                if witness := search.replay(query, point):
                    return refuted(Failure(loop, condition, witness), nearby=True)
    return None


def _search_boxes(
    loop: Centred, box: Box, budget: Budget, engine: Engine, start: float | None, least: float
) -> list[Levels]:
    """Shrink the box while V dips in it. Without a region, first grow it while it is the limit."""
    searches: list[Levels] = []
    x, cuts = loop.problem.equilibrium, 0
    growing = loop.problem.region is None and not loop.handover
    while True:
        levels = Levels(loop, box, budget, engine, may_cut=cuts < _MOST_BOXES)
        levels.search(start, least)
        searches.append(levels)
        limit = levels.obstacle and levels.obstacle.condition.name
        if budget.expired:
            return searches
        if levels.smaller is not None:
            box, growing, cuts = levels.smaller, False, cuts + 1
        elif growing and (levels.whole or limit == "invariance") and len(searches) < _MOST_BOXES:
            box = box.scaled(_GROWTH, x)
        else:
            return searches


def _result(levels: Levels, budget: Budget) -> Attraction:
    loop, box, claim, problem = levels.loop, levels.box, levels.claim, levels.loop.problem
    highest = (levels.upper + 2 * loop.shift) * (1 + TOLERANCE / 8)
    failure = levels.obstacle and levels.obstacle.as_stored(box, highest, budget)
    found = failure.counterexample() if failure else None
    if claim is None or levels.best is None:
        return _no_level(levels, found)
    level = max(stored_level(loop, claim.level), 0.0)
    claim, lines = _with_initial(replace(claim, avoid=problem.avoid), level, budget)
    result = with_guarantees(proved(claim, level, proofs=levels.best.proofs), budget)
    if result.verdict != Verdict.PROVED:
        return Attraction(**vars(result))
    volume = share = None
    if problem.avoid:
        lines.insert(0, "It meets no set of `avoid`, so these are avoided for all time.")
    if problem.region is not None:
        volume = set_volume(loop.as_stored.lyapunov, problem.equilibrium, box, level)
        share = volume / problem.region.volume if volume else 0.0
        lines.append(
            f"Its volume is about {volume:.4g}, {100 * share:.3g}% of the region (by sampling)."
        )
    upper = round_up(failure.height) if failure else None
    if upper and found:
        fault = _FAULTS[found.condition]
        if found.mode is not None and len(problem.modes) > 1:
            fault += f" under mode {found.mode}"
        lines.append(f"Level {shortened(upper, 6, up=True)} fails: {fault} at {found.place}.")
    elif levels.obstacle is not None and levels.obstacle.along_wall:
        place = levels.obstacle.counterexample().place
        lines.append(f"The set stops short of {place}, where the velocity runs along a face.")
    if levels.upper > levels.lower * (1 + TOLERANCE) and not (levels.whole or levels.settled):
        if levels.reason or levels.undefined is None:
            lines.append(f"A higher level may hold: {levels.reason or 'the search gave up'}.")
        else:
            lines.append(f"The set stops short of a state without dynamics. {levels.undefined}")
    return Attraction(
        **vars(replace(result, summary="\n".join([result.summary, *lines]))),
        upper=upper,
        volume=volume,
        share=share,
        obstacle=found,
        covers_initial=None if problem.initial is None else claim.initial is not None,
    )


def _no_level(levels: Levels, found: Counterexample | None) -> Attraction:
    if levels.undefined is not None and not levels.reason:
        raise levels.undefined
    if levels.reason or found is None:
        return _unknown(levels.reason or "V comes too close to zero away from x*")
    result = _unknown("a condition fails at every level that was tried")
    advice = "More time will not help. Change V or the controller"
    advice += ", or allow less disturbance." if levels.loop.disturbed else "."
    return replace(result, summary=f"{result.summary} {found}", obstacle=found, advice=advice)


def _with_initial(claim: Claim, level: float, budget: Budget) -> tuple[Claim, list[str]]:
    """Add the problem's `initial` to the claim if the set holds it, and say whether it does."""
    loop, box, initial = claim.loop.as_stored, claim.box, claim.loop.problem.initial
    if initial is None or box is None:
        return claim, []
    if not (box.contains(initial.lower) and box.contains(initial.upper)):
        return claim, ["It does not cover `initial`, which reaches beyond the box."]
    trials = Trials(loop, box, budget)
    trial = trials.decide([initial_condition(loop, initial, level)])
    if trial.proved:
        return replace(claim, initial=initial), ["It covers `initial`."]
    if trial.failure is None:
        return claim, [f"Whether it covers `initial` is undecided: {trial.decision.reason}."]
    state, height = trial.failure.point.tolist(), float(trial.failure.height)
    return claim, [f"It does not cover `initial`: V is {height:.6g} at x = {state}."]


def _not_proved(result: Verification) -> Attraction:
    """Explain a failure next to x*, which no level leaves out."""
    if result.counterexample is None:
        return Attraction(**vars(replace(result, summary=f"No level was proved. {result.summary}")))
    remark = "It fails however close to x*, so no level of V is proved."
    return Attraction(**vars(replace(result, summary=f"{result.summary} {remark}")))


def _unknown(reason: str) -> Attraction:
    summary = f"No level was proved: {reason}."
    return Attraction(verdict=Verdict.UNKNOWN, summary=summary, reason=reason, advice=_ADVICE)


def with_basin(result: Attraction, volume: float) -> Attraction:
    """Add the `volume` of the simulated basin. It is at least that of the proved set."""
    own = result.volume or 0.0
    volume = max(volume, own)
    remark = (
        f"The set is about {100 * own / volume:.3g}% of the basin, whose volume is estimated at "
        f"{volume:.4g} by simulation."
    )
    summary = f"{result.summary}\n{remark}"
    return replace(result, summary=summary, basin_volume=volume, basin_share=own / volume)


def with_simulated_basin(result: Attraction, budget: Budget) -> Attraction:
    """Add the basin to a proved result, if it can be simulated in a few seconds."""
    claim, level, box = result.claim, result.level, result.box
    if claim is None or level is None or box is None or not result.volume:
        return result
    problem, lyapunov = claim.loop.problem, claim.loop.as_stored.lyapunov
    if problem.region is None:
        return result

    def arrived(x: Floats) -> Bools:
        return (lyapunov(x)[:, 0] <= level) & box.contains(x)

    budget = budget.within(_SIMULATION_SECONDS)
    basin = simulated_basin(problem, problem.region, arrived, _SIMULATED, budget)
    return result if budget.expired else with_basin(result, basin.volume)
