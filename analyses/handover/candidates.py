"""Constructing a function W whose region of attraction holds a low sublevel set of V.

Each attempt takes two sublevel sets of V, the inner one to be covered and an outer one, and asks
for a W that falls throughout the outer set, is at most 1 on the inner one, and is well above 1 on
the outer one's edge. On samples, these are linear inequalities in the coefficients of a polynomial.
Nothing here proves.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations_with_replacement

import numpy as np

from lyapcert.analyses.system.centring import Centred
from lyapcert.analyses.system.linearised import LinearLoop
from lyapcert.analyses.verification.sampling import Outline, draw
from lyapcert.core.arrays import Floats, Ints
from lyapcert.core.budget import Budget
from lyapcert.core.builder import Builder, affine_graph, compose
from lyapcert.core.expressions import Expression
from lyapcert.core.graph import Graph
from lyapcert.core.sets import Box
from lyapcert.encoders.conditions.lyapunov import decrease

_SPAN = 10.0
"""The ratio of the outer level to the inner one, at first."""
_STEP = 4.0
"""The ratio of one outer level to the next."""
_MOST_STEPS = 8
_HEADROOM = 1.3
"""The least ratio of the inner level to the highest V at which a failure was sampled."""
_GAP, _LEVEL = 1.6, 1.25
"""W is at least the first on the outer edge, and is proved up to the second. The room on both sides
is for what the samples miss."""
_EDGE_SLACK = 0.02
"""By how much a sample of either edge may miss its bound."""
_LEAST_GROWTH = 0.01
"""A quartic must be at least this times the square of a state's size."""
_DILATION = 3.0
"""The last outer set is a ball so many times as large as the inner set."""
_SAMPLES_PER_STATE, _NEAREST = 512, 1e-3
_SETTLING_STEPS = 4
_NEIGHBOURS = 64
"""How many states about a counterexample join the samples."""
_ROWS_PER_TERM, _MOST_ROUNDS = 8, 20
"""How many of the most violated inequalities join the linear program in each round."""
_SLACK, _LARGEST = 1e-6, 1e4
"""The least margin, and the largest coefficient, in coordinates in which the inner set is round."""
_MOST_QUARTIC_STATES = 6


@dataclass(frozen=True, eq=False)
class InnerCandidate:
    """A W that seems to fall wherever it is at most `level`, which includes V <= `inner_level`."""

    graph: Graph
    level: float
    inner_level: float
    description: str


class Fit:
    """The polynomials of degrees 2 to `degree` in x - x*, for one pair of sublevel sets.

    Each inequality is a row r with r @ (coefficients, margin, 1) <= 0. The margin is the rate at
    which W falls, relative to the square of a state's size.
    """

    @np.errstate(all="ignore")
    def __init__(
        self,
        loop: Centred,
        linear: LinearLoop,
        inner: Outline,
        outer: Outline,
        level: float,
        degree: int,
    ) -> None:
        self._loop, self._level, self._degree, self._inner = loop, level, degree, inner
        self._rng, self._whitening = np.random.default_rng(0), np.linalg.inv(inner.shape)
        self._terms = _monomials(loop.problem.equilibrium, self._whitening, degree)
        self._changes = [decrease(self._terms, f, loop.problem.discrete, 0.0) for f in loop.flows]
        self._pace = linear.typical_rate
        below, above = self._terms(inner.edge), self._terms(outer.edge)
        self._rows = np.vstack([_rows(below, 0.0, -1.0), _rows(-above, 0.0, _GAP)])
        self._active = np.arange(0, len(self._rows), 4)
        states = outer.sample(self._rng, _SAMPLES_PER_STATE * loop.problem.states, _NEAREST)
        settled = _settled(loop, linear, states[::2], self._rng)
        closer = outer.sizes(settled) <= outer.sizes(states[::2])
        states[::2][closer] = settled[closer]
        self._add(np.vstack([outer.edge, states]))

    def cover(self, state: Floats) -> None:
        """Require W <= 1 at a state of the inner set that the rays from x* missed."""
        self._rows = np.vstack([self._rows, _rows(self._terms(state[None]), 0.0, -1.0)])

    def learn(self, point: Floats) -> None:
        """Require the conditions at a point (x, w) where they failed, and about it."""
        centre, shape = self._inner.centre, self._inner.shape
        x, w = np.split(point, [len(centre)])
        lengths = self._inner.sizes(x) * np.append(0.0, np.geomspace(1e-3, 0.3, _NEIGHBOURS))
        states = x + lengths[:, None] * self._rng.normal(size=(len(lengths), len(x))) @ shape.T
        self._add(np.vstack([states, (states + centre) / 2]), w if len(w) else None)

    @np.errstate(all="ignore")
    def _add(self, states: Floats, w: Floats | None = None) -> None:
        """Add the rows of W >= 0, and of dW + margin <= 0 under each mode that acts."""
        values = draw(self._loop.flows[0].uncertainty, self._rng, len(states))
        points = np.hstack([states, values if w is None else np.tile(w, (len(states), 1))])
        squares = self._inner.sizes(states)[:, None] ** 2
        rows = [_rows(-self._terms(states) / squares, 0.0, _LEAST_GROWTH)] * (self._degree > 2)
        for change in self._changes:
            terms, guard = np.split(change(points), [len(self._terms.outputs)], 1)
            rows.append(_rows(terms / (self._pace * squares), 1.0, 0.0)[(guard <= 0).all(1)])
        self._rows = np.vstack([self._rows, *(r[np.isfinite(r).all(1)] for r in rows)])

    def given(self, matrix: Floats) -> InnerCandidate | None:
        """Return the quadratic with this matrix, if the samples allow it."""
        whitened = self._inner.shape.T @ matrix @ self._inner.shape
        coefficients = (2 * whitened - np.diag(whitened.diagonal()))[np.triu_indices(len(matrix))]
        coefficients /= (self._terms(self._inner.edge) @ coefficients).max()
        if (self._rows @ np.append(coefficients, [0.0, 1.0]) > _SLACK).any():
            return None
        return self._candidate(coefficients, "the quadratic of the linearised loop")

    def best(self, budget: Budget) -> InnerCandidate | None:
        """Return the polynomial with the largest margin, by linear programs on ever more rows."""
        from scipy.optimize import linprog

        size = len(self._terms.outputs)
        objective, bounds = -np.eye(size + 1)[-1], [(-_LARGEST, _LARGEST)] * size + [(_SLACK, 1.0)]
        for _ in range(_MOST_ROUNDS):
            rows, limit = self._rows[self._active], {"time_limit": budget.remaining}
            answer = linprog(objective, rows[:, :-1], -rows[:, -1], bounds=bounds, options=limit)
            if budget.expired or not answer.success:
                return None
            # Three quarters of the margin will do, and save most of the rounds.
            excess = self._rows @ np.append(answer.x[:-1], [0.75 * answer.x[-1], 1.0])
            excess -= _EDGE_SLACK * np.abs(self._rows[:, -1])
            if excess.max() <= _SLACK:
                shape = "quadratic" if self._degree == 2 else "quartic"
                return self._candidate(answer.x[:-1], f"a fitted {shape}")
            worst = np.argsort(-excess)[: _ROWS_PER_TERM * size]
            self._active = np.union1d(self._active, worst)
        return None

    def _candidate(self, coefficients: Floats, description: str) -> InnerCandidate | None:
        graph = compose(self._terms, affine_graph(coefficients[None]))
        if self._degree == 2:
            upper = np.zeros(self._whitening.shape)
            upper[np.triu_indices(len(upper))] = coefficients
            values, vectors = np.linalg.eigh((upper + upper.T) / 2)
            if not values[0] > 0:
                return None
            rows = (vectors * np.sqrt(values)).T @ self._whitening
            graph = _sum_of_squares(self._inner.centre, rows)
        return InnerCandidate(graph, _LEVEL, self._level, description)


def _rows(terms: Floats, margin: float, constant: float) -> Floats:
    return np.hstack([terms, np.tile([margin, constant], (len(terms), 1))])


@np.errstate(all="ignore")
def _settled(loop: Centred, linear: LinearLoop, states: Floats, rng: np.random.Generator) -> Floats:
    """Move states towards the slow manifold, by linearly implicit Euler steps of random lengths.

    In a stiff loop W fails first in a thin layer about it, which random states would miss.
    """
    identity, speeds = np.eye(len(linear.A)), np.abs(linear.exponents).clip(1e-12)
    steps = 0.1 / speeds.max() * (speeds.max() / speeds.min()) ** rng.random((len(states), 1, 1))
    drift = linear.A - linear.discrete * identity
    damping = steps * np.linalg.inv(identity - steps * drift)
    flows = [flow.at(flow.uncertainty.centre) for flow in loop.flows]
    for _ in range(_SETTLING_STEPS):
        acting = [(flow.guard(states) <= 0).all(1, keepdims=True) for flow in flows]
        motions = np.select(acting, [f.field(states) - linear.discrete * states for f in flows])
        states = states + (damping @ motions[..., None])[..., 0]
    return states


def fits(
    loop: Centred, box: Box, linear: LinearLoop, low: float, high: float
) -> Iterator[tuple[Fit, list[Floats]]]:
    """Yield the fits to try, the cheap and the far-reaching first, each with matrices to try on it.

    V seems to fall wherever it lies between `low` and `high`.
    """
    x, states = loop.problem.equilibrium, loop.problem.states
    outline = cache(lambda level: Outline.of(loop.lyapunov, x, box, level))
    matrices = list(linear.ellipsoids()) if linear.slowest_rate > 0 else []
    least = _HEADROOM * low
    outers = high / _STEP ** np.arange(_MOST_STEPS)
    outers = outers[outers > _HEADROOM * least]
    pairs: list[tuple[float, float | None]] = [(max(o / _SPAN, least), o) for o in outers]
    pairs += [(least, outer) for outer in outers[:4] if _SPAN < outer / least < _SPAN**4]
    pairs.append((max(least, high / _SPAN**3), None))
    for degree in (2, 4) if states <= _MOST_QUARTIC_STATES else (2,):
        for level, outer in pairs:
            inner = outline(level := float(f"{level:.2g}"))
            around = _dilated(inner) if outer is None else outline(outer)
            yield Fit(loop, linear, inner, around, level, degree), matrices * (degree == 2)


def _dilated(inner: Outline) -> Outline:
    """Return an ellipsoid about `inner`, cut off at the walls. It serves if V's sets are bent."""
    centre, sizes = inner.centre, inner.sizes(inner.edge)
    scale, rng = _DILATION * sizes.max(), np.random.default_rng(0)
    rays = rng.normal(size=inner.edge.shape) @ inner.shape.T
    edge = centre + scale * rays / inner.sizes(centre + rays)[:, None]
    edge = edge.clip(inner.box.lower, inner.box.upper)
    return replace(inner, edge=edge, shape=scale * inner.shape)


def _coordinates(builder: Builder, centre: Floats, rows: Floats) -> Ints:
    """Add rows @ (x - centre), in two steps so that it is exactly zero at the centre."""
    return builder.affine(builder.combine((1.0, builder.input), bias=-centre), rows)


def _monomials(centre: Floats, whitening: Floats, degree: int) -> Graph:
    """Return the monomials of degrees 2 to `degree` in whitening @ (x - centre)."""
    builder = Builder(len(centre))
    y, outputs = _coordinates(builder, centre, whitening), []
    signals: dict[tuple[int, ...], int] = {(axis,): signal for axis, signal in enumerate(y)}
    for power in range(2, degree + 1):
        terms = list(combinations_with_replacement(range(len(y)), power))
        halves = [(signals[term[: power // 2]], signals[term[power // 2 :]]) for term in terms]
        first, second = (Expression.of(builder, side) for side in np.array(halves).T)
        outputs.append((first * second).signals)
        signals |= zip(terms, outputs[-1], strict=True)
    return builder.finish(*outputs)


def _sum_of_squares(centre: Floats, rows: Floats) -> Graph:
    builder = Builder(len(centre))
    squares = Expression.of(builder, _coordinates(builder, centre, rows)) ** 2
    return builder.finish(builder.affine(squares.signals, np.ones((1, len(rows)))))
