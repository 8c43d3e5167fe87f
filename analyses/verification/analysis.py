"""Deciding whether a network is a Lyapunov function of a problem, and saying what that means."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lyapcert.analyses.system.centring import Centred, centre
from lyapcert.analyses.system.coverage import covered
from lyapcert.analyses.verification import guarantees
from lyapcert.analyses.verification.counterexamples import Counterexample
from lyapcert.analyses.verification.obligations import (
    Claim,
    Obligation,
    exit_conditions,
    searched_box,
    wall_conditions,
)
from lyapcert.analyses.verification.sampling import set_extent
from lyapcert.analyses.verification.trials import Engine, Observer, Trial, Trials
from lyapcert.core.balls import Undefined
from lyapcert.core.budget import Budget
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.result import HIDDEN, Bracket, Result, Verdict
from lyapcert.core.rounding import shortened
from lyapcert.core.sets import Box
from lyapcert.encoders.conditions.lyapunov import Condition
from lyapcert.encoders.dynamics import with_names
from lyapcert.engines import search
from lyapcert.engines.exact import OutOfReach

_LEVEL_SECONDS, _LEVEL_SECONDS_PER_NODE = 3.0, 1e-5
"""The level is a by-product, so it may take a moment and about as long again as the proof."""
_EXTENT_SECONDS = 3.0
_TINY_SET = 1e-6
"""If x* itself may be pushed out, the level at which that is shown, as a share of the highest."""
_ADVICE = (
    "Allow more time (--checkpoint FILE keeps the work of a stopped run) or threads, or leave "
    "more margin with a smaller eps1 or eps2."
)
_ROUNDING_ADVICE = "Store the networks in float64, or shift the states so that x* is the origin."


@dataclass(frozen=True, kw_only=True, eq=False)
class Verification(Result):
    """The answer of `verify`. V is the stored network, less its value at x*.

    Attributes:
        eps1, eps2, degree: The constants that were proved, and the power of |x - x*|_1.
        rate: An eps2 that is proved, and one that fails.
        level, box: The states of `box` with V(x) <= level stay in it and converge. Unless a level
            was asked for, this may take more work, which `conclude` does.
        extent: How far that set reaches in each state, by sampling.
        floor, floor_extent: With a disturbance, trajectories end in V(x) <= floor instead, and so
            within these proved bounds on each state.
        residual, radius: If rounding makes the stored numbers miss x*, the largest miss, and the
            1-norm radius of the ball about x* that trajectories end in.
        reason, bounds: If unknown, why, and what is known of the open condition's worst violation.
        nodes: The number of nodes that the search bounded.
        certificate: The file that the proof was written to.
        claim: If proved, the theorem.
        proofs: The claim's obligations whose proofs the engine kept, each with its proof.
    """

    counterexample: Counterexample | None = None
    eps1: float | None = None
    eps2: float | None = None
    degree: int | None = None
    rate: Bracket | None = None
    level: float | None = None
    box: Box | None = None
    extent: dict[str, Bracket] | None = None
    floor: float | None = None
    floor_extent: dict[str, Bracket] | None = None
    residual: float | None = None
    radius: float | None = None
    reason: str | None = None
    bounds: Bracket | None = None
    nodes: int = 0
    certificate: Path | None = None
    claim: Claim | None = field(default=None, metadata=HIDDEN, repr=False)
    proofs: tuple[tuple[Obligation, Any], ...] = field(default=(), metadata=HIDDEN, repr=False)


def verify(
    problem: Problem,
    network: Network,
    budget: Budget,
    *,
    level: float | None = None,
    best_rate: bool = False,
    engine: Engine = search.decide,
    observe: Observer = lambda *_: None,
) -> Verification:
    """Prove or refute both conditions on the region, or the whole `Claim` at `level`.

    Args:
        best_rate: Also bracket the largest eps2.
        observe: It is told of each decision, with its condition and its eps.
    """
    try:
        loop = covered(centre(problem, network), budget)
    except OutOfReach as limit:
        summary = f"Whether the modes cover the states is undecided: {limit}."
        return Verification(
            verdict=Verdict.UNKNOWN, summary=summary, reason=str(limit), advice=_ADVICE
        )
    try:
        return _verified(loop, budget, level, best_rate, engine, observe)
    except Undefined as error:
        raise with_names(error, problem) from None


def _verified(
    loop: Centred,
    budget: Budget,
    level: float | None,
    best_rate: bool,
    engine: Engine,
    observe: Observer,
) -> Verification:
    box = loop.problem.region
    if loop.stored:
        searched_box(loop, box)
    within = highest = math.inf
    exits = (
        [] if box is None or (level is None and not loop.disturbed) else exit_conditions(loop, box)
    )
    if box is not None and level is not None:
        within = highest = guarantees.recentred_level(loop, level)
    elif box is not None and loop.disturbed:
        # The floor must lie under the level, so here the level comes first.
        if (highest := guarantees.invariant_level(loop, box, exits, budget)) > 0:
            exits = []
        else:
            within = highest = _TINY_SET * abs(guarantees.invariant_level(loop, box, [], budget))
    trials = Trials(loop, box, budget, within, engine=engine, observe=observe)
    trial = trials.establish(highest, exits, best_rate=best_rate)
    if trial.failure is not None and trial.failure.along_wall:
        trial = _other_failure(trials, highest, exits) or trial
    elif trial.failure is not None and box is None and level is not None:
        trial = replace(trial, failure=trial.failure.drawn_in(level))
    facts: dict[str, Any] = {"rate": trial.rate, "nodes": trials.nodes}
    if trial.claim is None:
        return not_proved(loop, trial, box, level or math.inf, budget, **facts)
    if box is not None and level is None and loop.disturbed:
        level = guarantees.stored_level(loop, highest)
    result = proved(trial.claim, level, proofs=trial.proofs, **facts)
    if box is None or level is not None:
        return with_guarantees(result, budget)
    # Rounding can still overturn the verdict, so then the conclusion cannot wait.
    return conclude(result, budget) if loop.stored or loop.misses else result


def _other_failure(trials: Trials, level: float, exits: Sequence[Condition]) -> Trial | None:
    """Look for a velocity that points outwards, or a state that breaks one of the inequalities."""
    trial = trials.decide([replace(condition, strict=False) for condition in exits])
    trial = trial if trial.failure else trials.establish(level)
    return trial if trial.failure else None


def proved(claim: Claim, level: float | None, **facts: Any) -> Verification:
    """Return the result that states the inequalities of `claim`, at the stored `level`."""
    loop, problem = claim.loop, claim.loop.problem
    eps1, eps2 = problem.eps1 or claim.eps1, problem.eps2 or claim.eps2
    distance = "|x - x*|_1" if problem.equilibrium.any() else "|x|_1"
    parts = [f"V(x) >= {eps1} {distance}{'^2' if claim.degree == 2 else ''}"] if eps1 else []
    parts.append(f"dV(x) <= -{eps2} V(x)")
    where = "" if claim.box is None else f" of {_place(claim)}"
    where += "" if claim.throughout else f" with V(x) <= {level}"
    exception = "; V need not fall once it is under the floor" if loop.disturbed else ""
    if loop.handover:
        exception = f", down to the inner level {loop.handover}"
    lines = [f"{' and '.join(parts)} at every state{where}{exception}.", *_rate_remark(facts)]
    return Verification(
        verdict=Verdict.PROVED,
        summary="\n".join(lines),
        eps1=eps1,
        eps2=eps2,
        degree=claim.degree,
        level=level,
        residual=loop.residual or None,
        claim=claim,
        **facts,
    )


def not_proved(
    loop: Centred, trial: Trial, box: Box | None, level: float, budget: Budget, **facts: Any
) -> Verification:
    """Return the result of a `trial` that failed, or was left open, under the stored `level`."""
    decision, statement = trial.decision, trial.condition.statement
    facts |= {"degree": loop.degree, "residual": loop.residual or None}
    failure = trial.failure and trial.failure.as_stored(box, level, guarantees.with_grace(budget))
    if failure is not None:
        found = failure.counterexample()
        summary = "\n".join([str(found), *_rate_remark(facts)])
        return Verification(verdict=Verdict.REFUTED, summary=summary, counterexample=found, **facts)
    reason, advice, detail = decision.reason, _ADVICE, ""
    if trial.failure is not None and trial.failure.along_wall:
        reason = f"at {trial.failure.counterexample().place} the velocity runs along that face"
        advice = "Lower the level, or move that face of the region a little."
    elif trial.failure is not None:
        reason = "it fails once the rounding about x* is taken out, but not by more than that"
        advice = "Leave more margin with a smaller eps1 or eps2."
    elif trial.nearby and not budget.expired:
        advice = "More time will not help. Change V, the controller, or eps1 and eps2."
    elif not trial.nearby:
        facts["bounds"] = Bracket(decision.lower, decision.upper)
        detail = (
            f" Its worst violation lies in [{decision.lower:.3g}, {decision.upper:.3g}]; it holds "
            "below 0."
        )
    summary = "\n".join([f"{statement} is undecided: {reason}.{detail}", *_rate_remark(facts)])
    return Verification(
        verdict=Verdict.UNKNOWN, summary=summary, advice=advice, reason=reason, **facts
    )


def conclude_inside(result: Verification, budget: Budget) -> Verification:
    """Like `conclude`, but a proof on a whole region gets a set that touches none of its walls.

    A V that was made for the region may mislead beyond it, and such a set depends on none of that.
    """
    claim = result.claim
    if claim is None or claim.box is None or not claim.throughout or claim.loop.disturbed:
        return conclude(result, budget)
    facts = {"rate": result.rate, "nodes": result.nodes, "proofs": result.proofs}
    inside = conclude(proved(claim, None, **facts), budget, wall_conditions(claim.box))
    # The smaller set may be too small beside the radius of rounding.
    return inside if inside.verdict == Verdict.PROVED else conclude(result, budget)


def conclude[Answer: Verification](
    result: Answer, budget: Budget, limits: Sequence[Condition] = ()
) -> Answer:
    """Add the `level` to a proof on a whole region that has none yet. Any other result stays.

    Under that level no state leaves, and none breaks one of the `limits`.
    """
    claim = result.claim
    if claim is None or claim.box is None or result.level is not None:
        return result
    loop, box, budget = claim.loop, claim.box, guarantees.with_grace(budget)
    exits, seconds = (
        exit_conditions(loop, box),
        _LEVEL_SECONDS + _LEVEL_SECONDS_PER_NODE * result.nodes,
    )
    level = guarantees.invariant_level(
        loop, box, [*exits, *limits], share := budget.within(seconds)
    )
    if stopped := share.expired:
        trials = Trials(loop, box, budget.within(seconds / 3))
        steeper, _ = trials.search(trials.positivity, 0.1)
        eps1 = max(claim.eps1 or 0.0, steeper.proved * (steeper.eps or 0.0))
        sure = guarantees.sure_level(replace(claim, eps1=eps1), box, exits)
        level = max(level, shortened(sure, 3, up=False))
    claim = replace(claim, level=max(level, 0.0))
    level = max(guarantees.stored_level(loop, claim.level), 0.0)
    result = with_guarantees(replace(result, claim=claim, level=level), budget)
    if not stopped:
        return result
    remark = "The search for the level was cut short; `attraction` looks for longer."
    return replace(result, summary=f"{result.summary}\n{remark}")


def with_guarantees[Answer: Verification](result: Answer, budget: Budget) -> Answer:
    """Add where the stored loop's trajectories end. If that is not close to x*, it is unknown."""
    if (claim := result.claim) is None:
        return result
    loop, box, level = claim.loop, claim.box, result.level
    budget, x = guarantees.with_grace(budget), loop.problem.equilibrium
    extent = None if box is None else Box(x, x)
    if box is not None and level:
        extent = set_extent(loop.as_stored.lyapunov, x, box, level)
    final = guarantees.with_radius(claim, extent, budget)
    if not guarantees.small(final, extent) or _blurred(result):
        return _lost_to_rounding(result, final)
    lines = [result.summary, *_rounding_remarks(final), _fate(final, level)]
    facts: dict[str, Any] = {}
    if extent is not None and level:
        facts["extent"] = _by_name(loop.problem, extent)
        lines.append(f"That set reaches about {_spans(facts['extent'], outwards=False)}.")
    if box is not None and loop.disturbed and not loop.handover:
        ends = guarantees.floor_extent(final, box, budget.within(_EXTENT_SECONDS))
        facts |= {"floor": final.floor, "floor_extent": _by_name(loop.problem, ends)}
        lines.append(f"Under the floor, {_spans(facts['floor_extent'], outwards=True)}.")
    if (final.eps1, final.eps2) != (claim.eps1, claim.eps2):
        facts["proofs"] = ()
    radius = final.radius if final.radius or loop.residual else None
    return replace(result, summary="\n".join(lines), claim=final, box=box, radius=radius, **facts)


def _blurred(result: Verification) -> bool:
    """Whether the recentred V is too far from the stored one to speak for it."""
    if result.claim is None or result.level is None:
        return False
    return result.claim.loop.shift > guarantees.LARGEST_BALL * result.level


def _lost_to_rounding[Answer: Verification](result: Answer, claim: Claim) -> Answer:
    if claim.radius == math.inf:
        effect = "no ball about x* was proved that the stored system ends in"
    elif _blurred(result):
        effect = f"that moves V by up to {claim.loop.shift:.3g}, which is too much of its level"
    else:
        effect = (
            f"the stored system may end {claim.radius:.3g} from x*, which is over "
            f"{guarantees.LARGEST_BALL:.0%} of the set on some axis"
        )
    amount = f" by up to {result.residual:.3g}" if result.residual else ""
    reason = f"rounding misses x*{amount}, and {effect}"
    unproved: dict[str, Any] = dict.fromkeys(("eps1", "eps2", "rate", "level", "claim"))
    return replace(
        result,
        verdict=Verdict.UNKNOWN,
        summary=f"The conditions hold but for rounding: {reason}.",
        reason=reason,
        advice=_ROUNDING_ADVICE,
        proofs=(),
        **unproved,
    )


def _rounding_remarks(claim: Claim) -> list[str]:
    loop, remarks = claim.loop, []
    if loop.widening:
        remarks.append("The modes were widened by a rounding, to close the gaps between them.")
    if loop.misses and not loop.stored:
        remarks.append(
            f"This is about the recentred problem: rounding misses x* by up to {loop.residual:.3g}."
        )
    elif core := max((found.radius for found in claim.neighbourhoods.values()), default=0.0):
        remarks.append(
            f"That leaves out the states within {shortened(core, 3, up=True)} of x*, which the "
            "stored numbers miss by rounding."
        )
    return remarks


def _fate(claim: Claim, level: float | None) -> str:
    """Say where the trajectories of the stored loop stay, and where they end."""
    loop, end = claim.loop, "converges to x*"
    if loop.handover:
        end = "falls to the inner level"
    elif loop.disturbed:
        end = f"ends in V(x) <= {claim.floor}, the floor, which it never leaves"
    elif claim.radius:
        end = f"ends within {shortened(claim.radius, 3, up=True)} of x*, in the 1-norm"
    causes = [*loop.problem.range_names, *["the disturbance"][: bool(loop.problem.disturbance)]]
    however = f", however {' and '.join(causes)} may vary" if causes else ""
    end += however
    subject = "As stored," if loop.misses and not loop.stored else "So"
    if claim.box is None and claim.radius:
        return f"{subject} every state {end}."
    if claim.box is None:
        return f"The equilibrium is globally exponentially stable{however}."
    if not level:
        return "The states close enough to x* converge, but no level was proved."
    # Where V itself was recentred, the invariant set is that of the recentred V.
    home = _place(claim) if loop.shift else "that set"
    return (
        f"{subject} every state of {_place(claim)} with V(x) <= {level} stays in {home} and {end}."
    )


def _place(claim: Claim) -> str:
    if (box := claim.box) is None or box is claim.loop.problem.region:
        return "the region"
    return f"the box from {box.lower.tolist()} to {box.upper.tolist()}"


def _by_name(problem: Problem, box: Box) -> dict[str, Bracket]:
    ends = zip(box.lower.tolist(), box.upper.tolist(), strict=True)
    return {name: Bracket(*pair) for name, pair in zip(problem.state_names, ends, strict=True)}


def _spans(extent: dict[str, Bracket], outwards: bool) -> str:
    """List the ranges to about a hundredth of their widths. Proved ones are rounded `outwards`."""
    parts = []
    for name, span in extent.items():
        lower, upper = span.lower, span.upper
        ratio = max(abs(lower), abs(upper)) / max(upper - lower, 1e-300)
        digits = 3 + round(math.log10(min(max(ratio, 1), 1e14)))
        if outwards:
            lower, upper = shortened(lower, digits, up=False), shortened(upper, digits, up=True)
        parts.append(f"{name} in [{lower:.{digits}g}, {upper:.{digits}g}]")
    return ", ".join(parts)


def _rate_remark(facts: dict[str, Any]) -> list[str]:
    if (rate := facts.get("rate")) is None:
        return []
    bracket = f"The best eps2 lies in [{rate.lower:.6g}, {rate.upper:.6g}]."
    return [bracket if rate.upper else "No positive eps2 works."]
