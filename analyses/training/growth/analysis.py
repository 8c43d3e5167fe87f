"""From a loop to the largest proved region of attraction: rounds of training, each with its proof.

The best ellipsoid is proved first. Then networks of growing size train for longer and longer, until
the proved volume stalls or the time is up. Every proof is of the networks as their files hold them,
and the best so far is always kept.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from lyapcert.adapters.onnx.writer import as_written
from lyapcert.analyses.attraction.analysis import Attraction, with_basin
from lyapcert.analyses.synthesis.construction import construct
from lyapcert.analyses.system.basin import Basin, Membership, simulated_basin
from lyapcert.analyses.system.centring import require_equilibrium
from lyapcert.analyses.training.design import tensor_scales
from lyapcert.analyses.training.growth.networks import (
    Model,
    lyapunov_model,
    round_frame,
    written_controller,
    written_lyapunov,
)
from lyapcert.analyses.training.growth.start import (
    Start,
    starting_loop,
)
from lyapcert.analyses.training.growth.trainer import Schedule, Trainer
from lyapcert.analyses.verification.sampling import set_volume
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.builder import Builder
from lyapcert.core.errors import InputError
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.query import Query
from lyapcert.core.result import Bracket, Verdict
from lyapcert.core.rounding import shortened
from lyapcert.encoders.conditions.lyapunov import vanishing_at
from lyapcert.encoders.conditions.sublevel import confined
from lyapcert.encoders.dynamics import control_law
from lyapcert.engines import search

type Prover = Callable[[Problem, Network, Budget, float | None, float], Attraction]
"""Proves a level of a V: the first that holds from the given one downwards, or else the highest.
It may give up once a level under the last argument fails."""

_SMALL, _LARGE = (24,), (32, 32)
"""The hidden layers of the two networks."""
_QUADRATIC = Schedule(400, pace=0.02, margin=0.01, decay=0.0)
_FIRST_ROUND = Schedule(1500)
_LATER_WEIGHTS = (10.0, 100.0)
"""Later rounds go on from a V that nearly holds, so they start with a stiffer hinge."""
_MOST_MENDINGS, _MENDING_STEPS, _MENDING_WEIGHTS = 4, 700, (100.0, 400.0)
"""Short, slow runs after a round whose V still fails inside the set that it was trained on."""
_MOST_ROUNDS = 5
"""For one network. Each has twice the steps of the last."""
_WORTHWHILE = 1.01
"""A round that multiplies the volume by less has stalled."""
_UNDER = 0.99
"""The proof starts at this share of the lowest level that is seen to fail."""
_SURPRISE = 0.9
"""A proof that fails under this share of its first level has found what the falsifier missed."""
_MOST_SURPRISES = 4
"""So many times in a round, V is then mended, before a lower level is proved."""
_SIMULATED = 20_000
_GENERATIONS = 75
"""Of the falsifier before a proof, for each state."""
_INPUT_SCALE = 1.5
"""The networks see the basin as a ball of about this radius, on which tanh bends."""
_LONGEST_PROOF = 600.0
"""Seconds, if there is no timeout."""
_NEAR, _CONSTRUCTION_SECONDS = 1e-3, 30.0
_CHEAP = 0.05
"""A proof that takes less than this share of the time leaves room for a harder one."""


@dataclass(frozen=True, eq=False)
class Grown:
    """A V, the `problem` with the controller that goes with it, and what was proved of them."""

    problem: Problem
    network: Network | None
    result: Attraction

    @property
    def rank(self) -> tuple[bool, bool, float]:
        result = self.result
        return result.verdict == Verdict.PROVED, bool(result.covers_initial), result.volume or 0.0


def grow(
    problem: Problem,
    given: Network | None,
    prove: Prover,
    budget: Budget,
    *,
    seed: int = 0,
    tune_controller: bool = False,
) -> Grown:
    """Return the V with the largest proved set: of the graph of `given`, or of growth's own."""
    if (region := problem.region) is None:
        raise InputError(
            f"{problem.name} has no `region`. Give the box of states in which the set should be as "
            "large as possible; a generous one does no harm."
        )
    if given is not None and not tensor_scales(given).any():
        raise InputError(
            f"{given.name} has no layer whose weights can change. Leave it out, and a V is found."
        )
    if not tune_controller:
        require_equilibrium(problem)
    start = starting_loop(problem, region, budget, tune_controller)
    growth = _Growth(start, prove, budget, np.random.default_rng(seed), tune_controller)
    if given is not None:
        growth.enlarge(given)
    elif start.P is not None:
        growth.from_ellipsoid(start.P)
    if given is None and not growth.best.rank[0] and _needs_corners(start) and not budget.expired:
        # The construction need only hold next to x*: the proof finds how far out it does.
        near = region.scaled(_NEAR, problem.equilibrium)
        share = budget.within(min(budget.remaining / 3, _CONSTRUCTION_SECONDS))
        growth.enlarge(
            as_written(construct(replace(start.problem, region=near), share, seed, False).network)
        )
    return growth.concluded()


def control_change(before: Problem, grown: Grown, budget: Budget) -> list[Bracket]:
    """Bracket, for each input, the largest change of the control in the proved set."""
    claim, result = grown.result.claim, grown.result
    if claim is None or result.box is None or result.level is None:
        return []
    builder = Builder(before.states)
    old, new = (
        builder.call(control_law(loop.controller), builder.input)
        for loop in (before, grown.problem)
        if loop.controller
    )
    brackets = []
    for index in range(len(old)):
        changes = (builder.combine((sign, new[[index]]), (-sign, old[[index]])) for sign in (1, -1))
        graphs = [
            confined(builder.finish(c), claim.loop.as_stored.lyapunov, result.level)
            for c in changes
        ]
        share = budget.within(budget.remaining / (len(old) - index))
        found = search.maximize([Query(g, result.box) for g in graphs], share, 1e-9, 0.01)
        brackets.append(Bracket(max(found.lower, 0.0), found.upper))
    return brackets


def _needs_corners(start: Start) -> bool:
    """Whether linear pieces meet at x*, so that a polytope may hold where no ellipsoid does."""
    smooth = any(network.graph.smooth for network in start.problem.networks)
    return not (start.linear.differentiable or smooth or start.problem.uncertain)


@dataclass(frozen=True)
class _Round:
    """The volume that the falsifier `allowed`, what was `proved` of it, and if time sufficed.

    `missed` says that the proof gave up at a counterexample well inside the set.
    """

    allowed: float = 0.0
    proved: float = 0.0
    in_time: bool = True
    missed: bool = False


class _Growth:
    def __init__(
        self, start: Start, prove: Prover, budget: Budget, rng: np.random.Generator, tune: bool
    ) -> None:
        self.best = Grown(start.problem, None, _not_stable(start, tune))
        self._start, self._prover, self._rng, self._tune = start, prove, rng, tune
        self._report, self._budget = budget.progress, replace(budget, progress=self._progress)
        self._basin: Basin | None = None
        self._basin_of_best: float | None = None
        self._controller: Model | None = None
        self._proof_seconds, self._nodes = 0.0, 0

    def from_ellipsoid(self, P: Floats) -> None:
        """Prove the ellipsoid of `P`, then the best quadratic, and then networks."""
        start, x = self._start, self._start.problem.equilibrium
        for shape in (P, *start.runners_up):
            root = np.linalg.cholesky(shape).T
            states = x + np.linalg.solve(root, self._rng.normal(size=(len(x), 1000))).T
            model = lyapunov_model(shape, x, root, (), self._rng)
            plain, factor = written_lyapunov(start.problem, model, states)
            result, in_time = self._prove(start.problem, plain, None, 0.5)
            # Samples put the level at 1. If they were far off, another ellipsoid may be larger.
            if not in_time or (result.level or 0.0) > factor / 2:
                break
        if (basin := self._simulated()) is None:
            return
        frame = _INPUT_SCALE * round_frame(basin.inside, x)
        quadratic = self._trainer(lyapunov_model(P, x, frame, (), self._rng), 1.0, basin, False)
        self._round(quadratic, _QUADRATIC, "a quadratic", 0.5)
        if not self.best.rank[0] and _needs_corners(start):
            return  # Next to x* a smooth network is a quadratic too.
        for widths in (_SMALL, _LARGE):
            if self._finished or (basin := self._simulated()) is None:
                return
            offsets, frame = basin.inside - x, _INPUT_SCALE * round_frame(basin.inside, x)
            # A network starts with half of the basin in its set.
            half = P / np.median((offsets @ P * offsets).sum(1))
            model = lyapunov_model(half, x, frame, widths, self._rng)
            trainer = self._trainer(model, 1.0, basin, self._tune)
            if not self._rounds(trainer, _FIRST_ROUND, "a network", until_cheap=widths == _SMALL):
                return

    def enlarge(self, network: Network) -> None:
        """Prove `network` as it is, and then train its weights."""
        problem = self._start.problem
        self._prove(problem, network, None, 0.3)
        if (basin := self._simulated()) is not None and tensor_scales(network).any():
            x = problem.equilibrium
            level = float(np.median(np.abs(network.graph(basin.inside) - network.graph(x)))) or 1.0
            trainer = self._trainer(Model.given_lyapunov(network, x), level, basin, self._tune)
            self._rounds(trainer, replace(_FIRST_ROUND, pace=0.005, decay=0.01), network.name)

    def concluded(self) -> Grown:
        best, result = self.best, replace(self.best.result, nodes=self._nodes)
        if result.verdict == Verdict.PROVED and self._basin_of_best:
            result = with_basin(result, self._basin_of_best)
        if result.verdict == Verdict.PROVED and self._budget.expired:
            remark = f"The set may grow further: {self._budget.reason}."
            result = replace(result, summary=f"{result.summary}\n{remark}")
        elif result.verdict == Verdict.REFUTED:
            # That refutes one candidate, and says nothing of the loop.
            cause = self._budget.reason if self._budget.expired else "training stalled"
            summary = f"No V was found: {cause}. The last that was tried fails. {result.summary}"
            result = Attraction(verdict=Verdict.UNKNOWN, summary=summary, nodes=self._nodes)
        return replace(best, result=result)

    def _trainer(self, model: Model, level: float, basin: Basin, tune: bool) -> Trainer:
        start = self._start
        frame = _INPUT_SCALE * round_frame(basin.inside, start.problem.equilibrium)
        controller = (self._controller or start.controller(frame, self._rng)) if tune else None
        return Trainer(
            start.problem,
            start.linear,
            basin,
            model,
            self._rng,
            level=level,
            controller=controller,
            floor=start.floor,
        )

    @property
    def _finished(self) -> bool:
        """Whether the time is up, or no V could gain enough."""
        most = self._start.region.volume if self._tune else self._basin_of_best or math.inf
        return self._budget.expired or _WORTHWHILE * self.best.rank[2] > most

    def _rounds(
        self, trainer: Trainer, schedule: Schedule, subject: str, until_cheap: bool = False
    ) -> bool:
        """Train and prove one network, for longer each time, until its volume stalls.

        Return True if it ended early since a proof was cheap, and `until_cheap` asks for that.
        """
        highest, stalls = 0.0, 0
        # Proofs grow so fast with the states that more of them are worth more training first.
        doublings = min(max(self._start.problem.states - 3, 0), 2)
        schedule = replace(schedule, steps=schedule.steps * 2**doublings)
        # With a timeout the user has said how long to go on, so one unlucky round does not end it.
        patience = 1 if self._budget.deadline == math.inf else 2
        for number in range(_MOST_ROUNDS):
            outcome = self._round(trainer, schedule, subject, 1.0 if number else 0.5)
            cheap = self._proof_seconds < _CHEAP * min(self._budget.remaining, _LONGEST_PROOF)
            # A counterexample that only the proof found is something new to train on.
            surprised = _SURPRISE * outcome.allowed > outcome.proved > 0
            stalls += outcome.in_time and not surprised and outcome.proved <= _WORTHWHILE * highest
            highest = max(highest, outcome.proved)
            if self._finished or stalls >= (patience if highest else 2):
                break
            if cheap and outcome.in_time and until_cheap:
                return True
            # More margin and smaller weights make the set smaller, and its proof shorter.
            ease = 2.0 if not outcome.in_time else 0.5 if cheap else 1.0
            schedule = replace(
                schedule,
                steps=2 * schedule.steps,
                weights=_LATER_WEIGHTS,
                margin=ease * schedule.margin,
                decay=ease * schedule.decay,
            )
            self._proof_seconds /= 1 if outcome.in_time else ease**2
        return False

    def _round(self, trainer: Trainer, schedule: Schedule, subject: str, share: float) -> _Round:
        """Train, and if the set seems larger, prove it in a `share` of the time that is left."""
        for left in range(_MOST_SURPRISES, -1, -1):
            # Leave the proof twice as long as the last one took.
            remaining = self._budget.remaining
            spare = max(remaining - 2 * self._proof_seconds, 0.3 * remaining)
            level = self._train(trainer, schedule, subject, self._budget.within(0.7 * spare))
            if self._budget.expired:
                return _Round(in_time=False)
            outcome = self._attempt(trainer, level, share, _SURPRISE if left else 0.0)
            if not (outcome.missed and outcome.in_time):
                break
            schedule = _mending(schedule)
        return outcome

    def _attempt(self, trainer: Trainer, level: float, share: float, least: float) -> _Round:
        """Write the networks and prove them, unless V fails under the share `least` of `level`."""
        start = self._start
        model, controller = trainer.models
        problem, basin, basin_volume = start.problem, self._basin, self._basin_of_best
        if controller is not None:
            problem = problem.with_controller(written_controller(problem, controller))
            inner = min(level / trainer.unit, 1.0) / 2
            basin, basin_volume = self._simulate(
                problem, lambda x: start.core(x) | (trainer.lyapunov(x.T) < inner)
            )
            if basin is not None:
                trainer.aim_at(basin)
        network, factor = written_lyapunov(problem, model, trainer.samples)
        x, level = problem.equilibrium, factor * level
        allowed = set_volume(vanishing_at(network.graph, x), x, start.region, level)
        uncovered = problem.initial is not None and not self.best.result.covers_initial
        if self.best.rank[0] and allowed <= self.best.rank[2] and not uncovered:
            return _Round(allowed, allowed)
        first = shortened(_UNDER * level, 4, up=False) if 0 < level < math.inf else None
        result, in_time = self._prove(problem, network, first, share, least * (first or 0.0))
        if self.best.result is result:
            # The next network goes on from this controller, and from its basin.
            self._controller, self._basin = controller, basin or self._basin
            self._basin_of_best = basin_volume
        if (found := result.obstacle or result.counterexample) is not None:
            trainer.add(found)
        missed = found is not None and (result.level or 0.0) < least**2 * (first or 0.0)
        return _Round(allowed, result.volume or 0.0, in_time, missed)

    def _train(self, trainer: Trainer, schedule: Schedule, subject: str, budget: Budget) -> float:
        """Follow `schedule`, mend what an attack still finds, and return the level it allows."""
        generations = _GENERATIONS * self._start.problem.states
        for run in (schedule, *[_mending(schedule)] * _MOST_MENDINGS):
            trainer.run(
                run,
                budget.within(0.8 * budget.remaining),
                lambda done: self._progress(f"training {subject}, {done:.0%} of this run"),
            )
            level = trainer.attacked_level(generations, self._budget)
            if level > _UNDER * trainer.unit or budget.expired:
                break
        return level

    def _prove(
        self,
        problem: Problem,
        network: Network,
        level: float | None,
        share: float,
        least: float = 0.0,
    ) -> tuple[Attraction, bool]:
        """Prove with a `share` of the time that is left, and keep the result if it is the best."""
        began, left = time.monotonic(), self._budget.remaining
        budget = self._budget.within(share * left if left < math.inf else _LONGEST_PROOF)
        grown = Grown(problem, network, self._prover(problem, network, budget, level, least))
        self._proof_seconds = time.monotonic() - began
        self._nodes += grown.result.nodes
        if grown.rank > self.best.rank or not self.best.rank[0]:
            self.best = grown
        return grown.result, not budget.expired

    def _simulated(self) -> Basin | None:
        """Return the basin of the best loop so far, unless none is seen in time."""
        if self._basin is None and not self._budget.expired:
            self._basin, self._basin_of_best = self._simulate(self._start.problem, self._start.core)
        return None if self._budget.expired else self._basin

    def _simulate(self, problem: Problem, arrived: Membership) -> tuple[Basin | None, float | None]:
        """Return the basin if it has states to train on, and its volume if time sufficed."""
        self._progress("simulating the basin")
        budget = self._budget.within(self._budget.remaining / 3)
        basin = simulated_basin(problem, self._start.region, arrived, _SIMULATED, budget)
        usable = len(basin.inside) > 10 * problem.states
        return basin if usable else None, None if budget.expired else basin.volume

    def _progress(self, activity: str) -> None:
        proved, _, volume = self.best.rank
        status = f"volume {volume:.4g} is proved" if proved else "nothing is proved yet"
        if proved and self._basin_of_best:
            status += f", about {min(1.0, volume / self._basin_of_best):.1%} of the basin"
        self._report(f"{status}; {activity}")


def _mending(schedule: Schedule) -> Schedule:
    """Return the short, slow run that follows `schedule`. Mending again stays as it is."""
    if schedule.weights == _MENDING_WEIGHTS:
        return schedule
    steps = min(schedule.steps // 4, _MENDING_STEPS)
    return replace(schedule, steps=steps, pace=schedule.pace / 6, weights=_MENDING_WEIGHTS)


def _not_stable(start: Start, tuned: bool) -> Attraction:
    """Return the answer if no V is even tried."""
    linear = start.linear
    values = np.linalg.eigvals(linear.A)
    worst = values[linear.exponents.real.argmax()]
    reason = f"the loop linearised at x* is not stable: it has the eigenvalue {worst:.4g}"
    advice = "Check the dynamics and `equilibrium`."
    if start.problem.controller is not None and not tuned:
        advice = "Add --controller-out FILE, which improves the controller too."
    summary = f"No V was found: {reason.replace('+0j', '')}."
    return Attraction(verdict=Verdict.UNKNOWN, summary=summary, reason=reason, advice=advice)
