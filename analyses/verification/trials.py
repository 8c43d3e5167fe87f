"""Proving a claim: deciding its conditions, and finding the eps and the floor that it needs.

Each unknown number is guessed from samples and then tried. A failed trial gives a counterexample,
which corrects the guess.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np

from lyapcert.analyses.local.neighbourhood import Neighbourhood
from lyapcert.analyses.system.centring import Centred
from lyapcert.analyses.verification.counterexamples import Attack, Failure
from lyapcert.analyses.verification.obligations import (
    Claim,
    Neighbourhoods,
    Obligation,
    cover,
    decrease_conditions,
    definedness_conditions,
    landing,
    needs_neighbourhood,
    positivity_conditions,
    searched_box,
)
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.query import Decision, Query
from lyapcert.core.rational import round_down
from lyapcert.core.result import Bracket, Verdict
from lyapcert.core.rounding import shortened
from lyapcert.core.sets import Box, Directions
from lyapcert.encoders.conditions.lyapunov import Condition, Name
from lyapcert.engines import search

type Engine = Callable[[Sequence[Query], Budget], Decision]
type Observer = Callable[[Name, float | None, Decision], None]
type Family = Callable[[float | None], list[Condition]]
"""The conditions at an eps. None stands for the strict inequality, which some eps then meets."""

RATE_TOLERANCE = 1e-3
FLOOR_TOLERANCE = 0.01
"""A floor is put this share above the highest V that is seen to need it, and under the level."""

_SAMPLES = 2048
_HALVINGS = 4
"""Refutations after which it is time to ask whether any positive eps works."""
_SMOOTH_SHARE = 0.25
"""Bounds on smooth units need a margin, so less of the estimated eps is claimed."""
_FASTEST = {True: 0.999, False: 1e9}
"""By whether time is discrete, where the search for eps2 ends if no step fails above the floor."""
_LOWEST_FLOOR, _HIGHEST_FLOOR = 1e-12, 1 - 1e-5
"""As shares of the level."""


@dataclass(frozen=True, eq=False)
class Trial:
    """What became of some conditions.

    Attributes:
        condition: The one that failed or was left open, and else the first.
        nearby: It fails, or is open, arbitrarily close to x*.
        proofs: If the engine kept them, each obligation with its proof.
        rate: If the largest eps was sought, one that is proved and one that fails.
        claim: What `Trials.establish` proved.
    """

    condition: Condition
    decision: Decision
    failure: Failure | None = None
    nearby: bool = False
    neighbourhoods: Neighbourhoods = field(default_factory=dict)
    proofs: tuple[tuple[Obligation, Any], ...] = ()
    rate: Bracket | None = None
    claim: Claim | None = None

    @property
    def proved(self) -> bool:
        return self.decision.verdict == Verdict.PROVED

    @property
    def eps(self) -> float | None:
        return self.condition.eps


def refuted(failure: Failure, nearby: bool = False) -> Trial:
    """Return the trial that `failure` settles."""
    return Trial(failure.condition, Decision(Verdict.REFUTED), failure, nearby)


@dataclass(eq=False)
class Trials:
    """Decides conditions at the states of `box` with V <= `level`, and counts the nodes.

    Attributes:
        inner: A claim at a lower level, whose states are left out.
        observe: It is told of each decision of the `engine`, with its condition and its eps.
    """

    loop: Centred
    box: Box | None
    budget: Budget
    level: float = math.inf
    inner: Claim | None = None
    engine: Engine = search.decide
    observe: Observer = lambda *_: None
    nodes: int = 0

    def __post_init__(self) -> None:
        self.positivity: Family = partial(positivity_conditions, self.loop, self.box)
        self._worst = cache(lambda family, eps: self.attack.worst(family(eps)))
        self.above = self.inner.level if self.inner else 0.0
        self._decreases: dict[float, Family] = {}
        self._attack: Attack | None = None

    def decrease(self, floor: float = 0.0) -> Family:
        """Return the decrease conditions of the steps that end above `floor`."""
        family = partial(decrease_conditions, self.loop, self.box, floor=floor)
        return self._decreases.setdefault(floor, family)

    @property
    def attack(self) -> Attack:
        if self._attack is None:
            box = searched_box(self.loop, self.box)
            self._attack = Attack(self.loop, box, self.budget, self.level, self.above)
        return self._attack

    @property
    def _costly(self) -> bool:
        """Whether a failed trial costs enough, or samples miss enough, for an attack to pay."""
        return self.loop.stored or self.level < math.inf

    def establish(
        self,
        level: float,
        exits: Sequence[Condition] = (),
        *,
        positive: bool = True,
        floor: float = 0.0,
        ceiling: float = math.inf,
        best_rate: bool = False,
    ) -> Trial:
        """Prove the `Claim` at `level`, at the stated eps or at any. Its radius is left for later.

        Args:
            exits: The conditions by which no state leaves S, unless that is known.
            positive: Whether to claim positivity.
            floor: With a disturbance, the least floor; see `lowest_floor` for it and `ceiling`.
            best_rate: Also bracket the largest eps2, and claim the best that is proved.
        """
        problem, steps = self.loop.problem, []
        if exits:
            steps.append(self.decide(exits))
        # Positivity comes first: an eps2 is a ratio to V.
        if positive and all(step.proved for step in steps):
            steps.append(self.settle(self.positivity, problem.eps1))
        if steps and not steps[-1].proved:
            return steps[-1]
        eps1 = steps[-1].eps if positive else None
        if self.loop.disturbed:
            partial_fields = definedness_conditions(self.loop, self.box)
            if partial_fields and not (defined := self.decide(partial_fields)).proved:
                return defined
            last, floor = self.lowest_floor(level, floor, ceiling)
            if best_rate and last.proved:
                last = self._with_rate(self.decrease(floor), last)
        elif best_rate:
            # An exact engine can go straight to the best eps2.
            settled = self.loop.stored or problem.eps2 is not None
            first = self.settle(self.decrease(), problem.eps2) if settled else None
            last = self._with_rate(self.decrease(), first)
        else:
            last = self.settle(self.decrease(), problem.eps2)
        if not last.proved or last.eps is None:
            return last
        steps.append(last)
        near = {key: found for step in steps for key, found in step.neighbourhoods.items()}
        # A step cannot take away more than all of V, though any eps2 holds if all end in the floor.
        eps2 = min(last.eps, 1.0) if problem.discrete else last.eps
        claim = Claim(self.loop, eps1, eps2, self.box, level, self.level == math.inf, floor)
        proofs = tuple(pair for step in steps for pair in step.proofs)
        return replace(last, claim=replace(claim, neighbourhoods=near), proofs=proofs)

    def decide(self, conditions: Sequence[Condition], nearby: bool = False) -> Trial:
        """Decide `conditions` as they are. With `nearby`, only the states next to x* count."""
        loop, asked, known = self.loop, [], []
        owners: list[Condition] = []
        near = dict(self.inner.neighbourhoods if self.inner else {})
        for condition in conditions:
            if self.inner is None and needs_neighbourhood(loop, condition):
                found = self._neighbourhood(condition)
                if found.witness is not None:
                    return refuted(Failure(loop, condition, found.witness), nearby=True)
                if found.verdict != Verdict.PROVED:
                    decision = Decision(Verdict.UNKNOWN, reason=found.reason)
                    return Trial(condition, decision, nearby=True)
                near[condition.name, condition.mode] = found
            for part in cover(loop, condition, self.level, near, self.above):
                if part.origin is not None and _key(condition) in loop.proved_nearby:
                    known.append((part, loop.proved_nearby[_key(condition)]))
                elif part.origin is not None or not nearby:
                    asked.append(part)
                    owners.append(condition)
        queries = [obligation.query for obligation in asked]
        decision = self.engine(queries, self.budget) if queries else Decision(Verdict.PROVED)
        self.nodes += decision.nodes
        self.observe(conditions[0].name, conditions[0].eps, decision)
        if decision.verdict == Verdict.PROVED:
            kept = decision.proofs or [None] * len(asked)
            for part, condition, proof in zip(asked, owners, kept, strict=True):
                if part.origin is not None:
                    loop.proved_nearby[_key(condition)] = proof
            pairs = (*known, *zip(asked, kept, strict=True))
            proofs = pairs if all(proof is not None for _, proof in pairs) else ()
            return Trial(conditions[0], decision, neighbourhoods=near, proofs=proofs)
        obligation, condition = asked[decision.index or 0], owners[decision.index or 0]
        if decision.witness is None:
            return Trial(condition, decision)
        failure = Failure(loop, condition, obligation.locate(decision.witness))
        if obligation.origin is not None:
            return refuted(failure.drawn_in(self.level), nearby=True)
        return refuted(self.attack.worsened(failure) if self._costly else failure)

    def _neighbourhood(self, condition: Condition) -> Neighbourhood:
        loop, key = self.loop, _key(condition)
        if key in loop.proved_nearby:
            return loop.proved_nearby[key]
        found = loop.near.prove(condition, searched_box(loop, self.box), self.budget, self.level)
        self.nodes += found.nodes
        if found.verdict == Verdict.PROVED:
            loop.proved_nearby[key] = found
        return found

    def suspect(self, family: Family, eps: float | None) -> Trial | None:
        """Return a refutation that needs no search, if the attack finds one."""
        failure = self._worst(family, eps)[1]
        return refuted(failure) if failure else None

    def settle(self, family: Family, eps: float | None) -> Trial:
        """Decide the conditions at `eps` or, if that is None, find an eps that works."""
        return self.search(family)[0] if eps is None else self.decide(family(eps))

    def search(self, family: Family, tolerance: float = math.inf) -> tuple[Trial, float]:
        """Prove an eps within a relative `tolerance` of the largest, or show that none is positive.

        An estimate from samples lies a little above the largest. Steps away from it start small and
        grow, until they are those of a bisection. An unknown verdict ends the search.

        Returns:
            The trial that answers the question, and an eps that fails (inf if none was seen to).
        """
        if self._costly and (refutation := self.suspect(family, None)):
            return refutation, 0.0
        estimate = -self._worst(family, None)[0] if self._costly else self._sampled_eps(family)
        # If any eps will do, a short number with plenty of margin is the cheapest to prove.
        step, digits = (0.5, 2) if tolerance == math.inf else (0.8 * tolerance, 6)
        share = _SMOOTH_SHARE if self.loop.stored and tolerance == math.inf else None
        eps = _short(estimate * (share or 1 - step), digits) if 0 < estimate < math.inf else None
        lower, upper, failures, proved = 0.0, math.inf, 0, None
        while True:
            trial = self._attempt(family, eps, first=not (failures or proved))
            if trial.failure is not None:
                if (allowed := trial.failure.allowed) <= 0:
                    return trial, 0.0
                upper, failures = math.nextafter(round_down(allowed), math.inf), failures + 1
            elif not trial.proved:
                return proved or trial, upper
            elif eps is not None:
                proved, lower = trial, eps
            endless = self.loop.disturbed and lower >= _FASTEST[self.loop.problem.discrete]
            if proved and (endless or tolerance == math.inf or upper <= lower * (1 + tolerance)):
                return proved, upper
            if upper == math.inf:
                eps = _short(lower * (1 + step), digits) if proved else 1.0
            elif failures == _HALVINGS and not proved and eps is not None:
                eps = None
            else:
                closer = max(upper * (1 - step), 0.5 * (lower + upper))
                eps = _short(upper * share if share else closer, digits)
            step = min(3 * step, 1.0)

    def _attempt(self, family: Family, eps: float | None, first: bool) -> Trial:
        """Decide one eps. If the `first` fails next to x*, ask there whether any eps works."""
        if eps == 0:
            raise InputError(
                f"The {family(None)[0].name} condition allows no eps as large as 5e-324, the least "
                "that float64 holds. Rescale the network or the states."
            )
        trial = self.decide(family(eps))
        if not (first and trial.nearby and self.loop.stored and eps):
            return trial
        strict = self.decide(family(None), nearby=True)
        settled = trial.failure is not None and trial.failure.allowed <= 0
        return trial if strict.proved or (settled and strict.failure is None) else strict

    def _with_rate(self, family: Family, first: Trial | None) -> Trial:
        """Return the best trial with its `rate`, or `first` if that was not proved."""
        best, upper = self.search(family, RATE_TOLERANCE)
        proved = [trial for trial in (first, best) if trial and trial.proved and trial.eps]
        rate = Bracket(max((trial.eps or 0.0 for trial in proved), default=0.0), upper)
        if first is not None and not first.proved:
            return replace(first, rate=rate)
        return replace(max(proved, key=lambda trial: trial.eps or 0, default=best), rate=rate)

    def lowest_floor(self, level: float, floor: float, ceiling: float) -> tuple[Trial, float]:
        """Prove the decrease above the lowest floor, from `floor` on, that lies under `level`.

        A failure raises the floor, unless its own V is above `ceiling`.
        """
        eps2, step = self.loop.problem.eps2, FLOOR_TOLERANCE
        if self.loop.handover:
            return self.settle(self.decrease(self.loop.handover), eps2), self.loop.handover
        most, plain = level * (1 - FLOOR_TOLERANCE), self.decrease()(eps2)
        needed = 0.0 if floor else self.attack.highest_landing(plain, ceiling)
        while True:
            raised = shortened(max(needed * (1 + step), level * _LOWEST_FLOOR), 4, up=True)
            floor = min(max(floor, raised), most)
            family = self.decrease(floor)
            trial = self.suspect(family, eps2) or self.settle(family, eps2)
            if trial.failure is None or trial.failure.height > ceiling:
                return trial, floor
            flow = self.loop.flows[trial.condition.mode or 0]
            landed = float(landing(self.loop, flow)(trial.failure.point)[0])
            needed = max(floor, landed, self.attack.highest_landing(plain, ceiling, trial.failure))
            if floor == most:
                # Giving up refutes a level that was asked for, so there the floor goes higher.
                if ceiling < math.inf or needed >= level * _HIGHEST_FLOOR:
                    return trial, floor
                most = shortened((needed + level) / 2, 8, up=False)
            step *= 1.5

    def _sampled_eps(self, family: Family) -> float:
        """Return the largest eps that some random states allow."""
        x, rng = self.loop.problem.equilibrium, np.random.default_rng(0)
        if self.box is None:
            offsets = Directions(len(x)).sample(rng, _SAMPLES)
        else:
            offsets = self.box.sample(rng, _SAMPLES) - x
            offsets *= rng.choice([1, 1, 1e-1, 1e-3], (_SAMPLES, 1))
        allowed = []
        with np.errstate(all="ignore"):
            for condition in family(None):
                rows = condition.graph(x + offsets)
                size = condition.scale(x + offsets)[:, 0] if condition.scale else 1.0
                allowed.append((-rows[:, 0] / size)[(rows[:, 1:] <= 0).all(1)])
        return float(np.concatenate(allowed).min(initial=math.inf))


def _key(condition: Condition) -> tuple[Name, int | None, float | None]:
    return condition.name, condition.mode, condition.eps


def _short(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")
