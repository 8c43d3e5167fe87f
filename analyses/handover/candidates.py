"""Constructing a function W whose region of attraction holds a low sublevel set of V.

Each attempt takes two sublevel sets of V, the inner one to be covered and an outer one, and asks
for a W that falls throughout the outer set, is at most 1 on the inner one, and is well above 1 on
the outer one's edge. On samples, these are linear inequalities in the coefficients of a polynomial.
Nothing here proves.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import combinations_with_replacement
from math import comb, sqrt

import numpy as np

from lyapcert.analyses.system.centring import Centred
from lyapcert.analyses.training.growth.linear import LinearLoop
from lyapcert.analyses.verification.sampling import Outline, draw
from lyapcert.core.arrays import Floats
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
_LEAST_GAP = 1.3
"""How high W must be on the outer edge, to leave room for what the samples miss."""
_RATE_SHARE = 0.2
"""W must fall at this share of the rate of the linearised loop's slowest mode."""
_SAMPLES_PER_STATE, _NEAREST = 256, 1e-3
_MOST_TERMS = 210
"""Quartics are fitted in up to six states."""


@dataclass(frozen=True, eq=False)
class Candidate:
    """A W that seems to fall wherever it is at most `level`, which includes V <= `inner_level`."""

    graph: Graph
    level: float
    inner_level: float
    description: str


class Fit:
    """The polynomials of degrees 2 to `degree` in x - x*, for one pair of sublevel sets."""

    def __init__(
        self, loop: Centred, inner: Outline, outer: Outline, level: float, rate: float, degree: int
    ) -> None:
        self._loop, self._level, self._degree = loop, level, degree
        self._inner, self._outer = inner.edge, outer.edge
        self._whitening = np.linalg.inv(inner.shape)
        self._terms = _monomials(loop.problem.equilibrium, self._whitening, degree)
        discrete, rng = loop.problem.discrete, np.random.default_rng(0)
        self._changes = [decrease(self._terms, flow, discrete, rate) for flow in loop.flows]
        self._rows = np.empty((0, len(self._terms.outputs)))
        count = _SAMPLES_PER_STATE * loop.problem.states
        states = np.vstack([outer.edge, outer.sample(rng, count, _NEAREST)])
        self._add(np.hstack([states, draw(loop.flows[0].uncertainty, rng, len(states))]))

    def learn(self, point: Floats) -> None:
        """Require the conditions at a point (x, w) where they failed, and on its way to x*."""
        x, uncertainty = self._loop.problem.equilibrium, self._loop.flows[0].uncertainty
        w = point[len(x) :] if len(point) > len(x) else uncertainty.centre
        states = x + np.outer([1.05, 1.0, 0.5, 0.1], point[: len(x)] - x)
        self._add(np.hstack([states, np.tile(w, (len(states), 1))]))

    @np.errstate(all="ignore")
    def _add(self, points: Floats) -> None:
        """Add the rows of W >= 0, and of dW + rate W <= 0 under each mode that acts."""
        rows = [-self._terms(points[:, : self._terms.inputs])] * (self._degree > 2)
        for change in self._changes:
            values, guard = np.split(change(points), [self._rows.shape[1]], 1)
            rows.append(values[(guard <= 0).all(1)])
        scaled = np.vstack([part / np.linalg.norm(part, axis=1, keepdims=True) for part in rows])
        self._rows = np.vstack([self._rows, scaled[np.isfinite(scaled).all(1)]])

    def given(self, matrix: Floats) -> Candidate | None:
        """Return the quadratic with this matrix, if the samples allow it."""
        back = np.linalg.inv(self._whitening)
        whitened = back.T @ matrix @ back
        coefficients = (2 * whitened - np.diag(whitened.diagonal()))[np.triu_indices(len(matrix))]
        if (self._rows @ coefficients > 0).any():
            return None
        return self._candidate(coefficients, "the quadratic of the linearised loop")

    def best(self) -> Candidate | None:
        """Return the polynomial that is highest on the outer edge, by a linear program."""
        from scipy.optimize import linprog

        inner, outer = self._terms(self._inner), self._terms(self._outer)
        rows = np.vstack([inner, -outer, self._rows])
        kinds = np.repeat([0, 1, 2], [len(inner), len(outer), len(self._rows)])
        objective = np.append(np.zeros(rows.shape[1]), -1.0)
        # With few variables, presolving takes longer than solving.
        answer = linprog(
            objective,
            np.column_stack([rows, kinds == 1]),
            kinds == 0,
            bounds=(None, None),
            options={"presolve": False},
        )
        shape = "quadratic" if self._degree == 2 else "quartic"
        return self._candidate(answer.x[:-1], f"a fitted {shape}") if answer.success else None

    @np.errstate(all="ignore")
    def _candidate(self, coefficients: Floats, description: str) -> Candidate | None:
        coefficients = coefficients / (self._terms(self._inner) @ coefficients).max()
        gap = (self._terms(self._outer) @ coefficients).min()
        if not gap >= _LEAST_GAP:
            return None
        graph = compose(self._terms, affine_graph(coefficients[None]))
        if self._degree == 2:
            upper = np.zeros(self._whitening.shape)
            upper[np.triu_indices(len(upper))] = coefficients
            values, vectors = np.linalg.eigh((upper + upper.T) / 2)
            if not values[0] > 0:
                return None
            rows = (vectors * np.sqrt(values)).T @ self._whitening
            graph = _sum_of_squares(self._loop.problem.equilibrium, rows)
        return Candidate(graph, float(f"{sqrt(min(gap, 4.0)):.3g}"), self._level, description)


def fits(
    loop: Centred, box: Box, linear: LinearLoop, low: float, high: float
) -> Iterator[tuple[Fit, list[Floats]]]:
    """Yield the fits to try, the cheap and the far-reaching first, each with matrices to try on it.

    V seems to fall wherever it lies between `low` and `high`.
    """
    x, states = loop.problem.equilibrium, loop.problem.states
    outline = cache(lambda level: Outline.of(loop.lyapunov, x, box, level))
    rate = _RATE_SHARE * max(linear.slowest_rate, 0.0) or 0.01 * linear.typical_rate
    matrices = list(linear.ellipsoids()) if linear.slowest_rate > 0 else []
    least = _HEADROOM * low
    outers = [
        outer for outer in high / _STEP ** np.arange(_MOST_STEPS) if outer > _HEADROOM * least
    ]
    pairs = [(max(outer / _SPAN, least), outer) for outer in outers]
    pairs += [(least, outer) for outer in outers[:4] if _SPAN < outer / least < _SPAN**4]
    for degree in (2, 4)[: 1 + (comb(states + 4, 4) <= _MOST_TERMS)]:
        for inner, outer in pairs:
            inner = float(f"{inner:.2g}")
            fit = Fit(loop, outline(inner), outline(outer), inner, rate, degree)
            yield fit, matrices * (degree == 2)


def _coordinates(builder: Builder, centre: Floats, rows: Floats) -> np.ndarray:
    """Add rows @ (x - centre), in two steps so that it is exactly zero at the centre."""
    return builder.affine(builder.combine((1.0, builder.input), bias=-centre), rows)


def _monomials(centre: Floats, whitening: Floats, degree: int) -> Graph:
    """Return the monomials of degrees 2 to `degree` in whitening @ (x - centre)."""
    builder = Builder(len(centre))
    y, outputs = _coordinates(builder, centre, whitening), []
    signals = {(axis,): signal for axis, signal in enumerate(y)}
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
