"""States at which a condition fails: looking for them in float64, and confirming them exactly."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np

from lyapcert.analyses.system.centring import Centred
from lyapcert.analyses.verification.obligations import (
    decrease_conditions,
    exit_conditions,
    landing,
    positivity_conditions,
    stated_eps,
)
from lyapcert.analyses.verification.sampling import Outline, Score, climb, draw
from lyapcert.core.arrays import Floats, Rationals
from lyapcert.core.balls import evaluate_in_balls, lower_end
from lyapcert.core.budget import Budget
from lyapcert.core.graph import Graph
from lyapcert.core.intervals import intersection
from lyapcert.core.query import Query, Witness
from lyapcert.core.rational import evaluate_exactly, rationals
from lyapcert.core.result import HIDDEN
from lyapcert.core.sets import Box
from lyapcert.encoders.conditions.lyapunov import Condition, Name
from lyapcert.encoders.conditions.sublevel import confined
from lyapcert.encoders.dynamics import Flow, disturbed_states
from lyapcert.engines import search

_SAMPLES = 1024
_NEAREST, _NEAREST_DISTURBED = 5e-3, 1e-7
"""The share of the set that is left alone about x*, where rounding may move the equilibrium or
the minimum of V. The steps of a disturbed loop are followed further in, to find the floor."""
_CLIMBED = 2
"""Of how many modes the worst samples are improved."""
_CONFIRMING_SECONDS = 1.0


@dataclass(frozen=True, eq=False)
class Counterexample:
    """A state at which a condition fails, in exact or in ball arithmetic.

    Attributes:
        x: The nearest float64 to `x_exact`.
        mode: The mode under which it fails, if the condition has one.
        violation: By how much it fails, at least; an omitted eps counts as 0.
        parameters, disturbance: If the problem has any, the values with which it fails.
        w: Those values as a flow reads them.
    """

    x: Floats
    x_exact: Rationals
    condition: Name
    mode: int | None
    violation: float
    parameters: dict[str, float] | None = None
    disturbance: Floats | None = None
    w: Floats = field(default_factory=lambda: np.empty(0), metadata=HIDDEN)
    statement: str = field(default="The condition", metadata=HIDDEN)

    @property
    def place(self) -> str:
        """The state and the uncertain values, for a sentence."""
        values = [f"{name} = {value}" for name, value in (self.parameters or {}).items()]
        if self.disturbance is not None:
            values.append(f"the disturbance {self.disturbance.tolist()}")
        return f"x = {self.x.tolist()}" + (f" with {', '.join(values)}" if values else "")

    def __str__(self) -> str:
        return f"{self.statement} fails at {self.place}, by {self.violation:.3g}."


@dataclass(frozen=True, eq=False)
class Failure:
    """A point (x, w) at which a condition fails for the V and the flows that a proof reads."""

    loop: Centred
    condition: Condition
    witness: Witness

    @property
    def state(self) -> Rationals:
        return self.witness.x[: self.loop.problem.states]

    @property
    def point(self) -> Floats:
        return self.witness.x.astype(float)

    @property
    def height(self) -> Fraction:
        """V there, or just above."""
        return _at_most(self.loop.lyapunov, self.state)

    @property
    def allowed(self) -> Fraction:
        """An eps above which the condition fails here. It is not positive if every eps fails."""
        size = self._size
        return Fraction(self.condition.eps or 0) - self.witness.value / size if size else size

    @property
    def spare(self) -> float:
        """The eps that was tried if the problem states none, and else 0."""
        stated = stated_eps(self.loop.problem).get(self.condition.name)
        return 0.0 if stated else self.condition.eps or 0.0

    @property
    def along_wall(self) -> bool:
        """Whether the velocity only runs along a wall, which does not show that a state leaves."""
        return self.condition.name == "invariance" and self.witness.value <= 0

    @property
    def _size(self) -> Fraction:
        scale = self.condition.scale
        return Fraction(0) if scale is None else max(Fraction(0), _at_most(scale, self.state))

    def drawn_in(self, level: float) -> Failure:
        """Move a failure of a homogeneous condition towards x*, until V is under `level`."""
        x, failure = rationals(self.loop.problem.equilibrium), self
        while level < math.inf and failure.height > level:
            point, value = failure.witness.x.copy(), failure.witness.value
            point[: len(x)] = x + (failure.state - x) / 16
            failure = replace(failure, witness=Witness(point, value / 16**self.condition.degree))
        return failure

    def counterexample(self) -> Counterexample:
        """Describe it, with its violation at the eps that the problem states."""
        problem, condition = self.loop.problem, self.condition
        x, w = np.split(self.point, [problem.states])
        ranged, pushes = np.split(w, [len(problem.range_names)])
        disturbance = np.zeros(problem.states) if len(pushes) else None
        if disturbance is not None:
            disturbance[disturbed_states(problem)] = pushes
        return Counterexample(
            x,
            self.state,
            condition.name,
            condition.mode,
            float(self.witness.value - Fraction(self.spare) * self._size),
            dict(zip(problem.range_names, ranged.tolist(), strict=False)) or None,
            disturbance,
            w,
            condition.statement,
        )

    def as_stored(self, box: Box | None, level: float, budget: Budget) -> Failure | None:
        """Return a failure of the stored numbers with V <= `level`, here or nearby, if any."""
        stored, problem, failed = self.loop.as_stored, self.loop.problem, self.condition
        if stored is self.loop and not self.along_wall:
            return self
        conditions = positivity_conditions(stored, box, problem.eps1)
        conditions += decrease_conditions(stored, box, problem.eps2)
        conditions += [] if box is None else exit_conditions(stored, box, problem.avoid)
        place = failed.name, failed.mode, failed.wall
        condition = next(c for c in conditions if (c.name, c.mode, c.wall) == place)
        x = self.state.astype(float)
        reach = np.abs(x - problem.equilibrium).max() / 4
        nearby = Box(x - reach, x + reach)
        nearby = nearby if condition.domain is None else intersection(nearby, condition.domain)
        graph = confined(condition.graph, stored.lyapunov, level)
        strict = condition.strict and condition.name != "invariance"
        query = Query(graph, nearby.times(condition.uncertainty), strict)
        witness = search.replay(query, self.witness.x)
        if witness is None:
            witness = search.decide([query], budget.within(_CONFIRMING_SECONDS)).witness
        return Failure(stored, condition, witness) if witness else None


def _at_most(graph: Graph, x: Rationals) -> Fraction:
    """Return the output of `graph` if it is rational, and else a number just above it."""
    if graph.smooth:
        return -lower_end(-evaluate_in_balls(graph, x)[0])
    return evaluate_exactly(graph, x)[0]


class Attack:
    """Random searches for failures among the states of `box` with `above` <= V <= `level`."""

    def __init__(
        self, loop: Centred, box: Box, budget: Budget, level: float, above: float = 0.0
    ) -> None:
        self.loop, self.budget, self.level, self.above = loop, budget, level, above
        self.outline = Outline.of(loop.lyapunov, loop.problem.equilibrium, box, level)

    def worst(self, conditions: Sequence[Condition]) -> tuple[float, Failure | None]:
        """Return the largest violation found, over what eps multiplies, and any failure."""
        scores = {c: self._relative(c) for c in conditions}
        starts = {c: self.samples(c) for c in conditions}
        ranked = sorted(conditions, key=lambda c: -scores[c](starts[c]).max())
        found = [(*self._climb(c, scores[c], starts[c]), c) for c in ranked[:_CLIMBED]]
        point, worst, condition = max(found, key=lambda entry: entry[1])
        return worst, self._replayed(condition, point) if worst >= 0 else None

    def worsened(self, failure: Failure) -> Failure:
        """Return a failure near this one that is as bad as can be found."""
        condition = failure.condition
        point, worst = self._climb(condition, self._relative(condition), failure.point[None])
        return (worst > 0 and self._replayed(condition, point)) or failure

    def lowest(self, failure: Failure, ceiling: float = -math.inf) -> Failure:
        """Return the failure of the same condition with the lowest V above `ceiling`."""
        condition, spare = failure.condition, failure.spare

        def score(points: Floats) -> Floats:
            excess, values = self.survey(condition, points)
            return np.where((excess > spare + 1e-12) & (values > ceiling), -values, -np.inf)

        starts = np.vstack([failure.point, self.samples(condition)])
        point, best = self._climb(condition, score, starts)
        found = self._replayed(condition, point) if best > -float(failure.height) else None
        return found if found and (not spare or found.allowed <= 0) else failure

    def lowest_undefined(self, conditions: Sequence[Condition], point: Floats) -> float:
        """Estimate the lowest V at which a formula has no value, as at `point`."""

        def score(points: Floats) -> Floats:
            undefined = np.any([np.isnan(c.graph(points)[:, 0]) for c in conditions], 0)
            values = self.loop.lyapunov(points[:, : self.loop.problem.states])[:, 0]
            return np.where(undefined | (points == point).all(1), -values, -np.inf)

        starts = np.vstack([point, self.samples(conditions[0])])
        return -self._climb(conditions[0], score, starts)[1]

    def highest_landing(
        self, conditions: Sequence[Condition], ceiling: float, start: Failure | None = None
    ) -> float:
        """Estimate the floor: the highest V that follows a failure of decrease under `ceiling`."""

        def highest(condition: Condition, flow: Flow) -> float:
            after = landing(self.loop, flow)

            def score(points: Floats) -> Floats:
                excess, values = self.survey(condition, points)
                return np.where((excess >= 0) & (values <= ceiling), after(points)[:, 0], -np.inf)

            starts = self.samples(condition) if start is None else start.point[None]
            return self._climb(condition, score, starts)[1]

        return max(map(highest, conditions, self.loop.flows, strict=True))

    @np.errstate(all="ignore")
    def survey(self, condition: Condition, points: Floats) -> tuple[Floats, Floats]:
        """Return the violation over its scale, or -inf where a point does not count, and V."""
        rows, x = condition.graph(points), points[:, : self.loop.problem.states]
        values = self.loop.lyapunov(x)[:, 0]
        counts = (rows[:, 1:] <= 0).all(1) & (values <= self.level) & ~np.isnan(rows[:, 0])
        if self.above:
            counts &= values >= self.above
        if condition.degree:
            counts &= self.outline.sizes(x) >= self._nearest(condition)
        excess = rows[:, 0]
        if condition.scale is not None:
            scale = values if condition.scale is self.loop.lyapunov else condition.scale(x)[:, 0]
            excess = excess / scale.clip(1e-300)
        return np.where(counts, excess, -np.inf), values

    def samples(self, condition: Condition) -> Floats:
        """Return random points (x, w) of the set, or of its shadow on the condition's domain."""
        rng, domain = np.random.default_rng(0), self._domain(condition)
        x = self.outline.sample(rng, _SAMPLES, self._nearest(condition))
        x[: _SAMPLES // 8] = self.outline.box.sample(rng, _SAMPLES // 8)
        points = np.hstack([x, draw(condition.uncertainty, rng, _SAMPLES)])
        return points.clip(domain.lower, domain.upper)

    def _nearest(self, condition: Condition) -> float:
        pushed = self.loop.disturbed and condition.mode is not None
        return _NEAREST_DISTURBED if pushed else _NEAREST

    def _relative(self, condition: Condition) -> Score:
        return lambda points: self.survey(condition, points)[0]

    def _domain(self, condition: Condition) -> Box:
        return (condition.domain or self.outline.box).times(condition.uncertainty)

    def _climb(self, condition: Condition, score: Score, starts: Floats) -> tuple[Floats, float]:
        return climb(score, starts, self.outline, self._domain(condition), self.budget)

    def _replayed(self, condition: Condition, point: Floats) -> Failure | None:
        graph = confined(condition.graph, self.loop.lyapunov, self.level)
        witness = search.replay(Query(graph, self._domain(condition), condition.strict), point)
        return Failure(self.loop, condition, witness) if witness else None
