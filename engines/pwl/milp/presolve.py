"""Maximising nearly the same queries again and again, as training does: presolve and warm starts.

Each box is cut into cells, and one pass of affine arithmetic bounds them all. A cell that cannot
beat the best state so far is dropped, which is the *probing* of a MILP presolver. The solver gets
the hull of the other cells, with their bounds as big-M constants. The cells and the maximiser of
one call are where the next call starts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from lyapcert.core.arrays import Bools, Floats, Ints
from lyapcert.core.budget import Budget
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.intervals import intersection
from lyapcert.core.propagate import Domain, propagate
from lyapcert.core.query import Query
from lyapcert.core.sets import Box
from lyapcert.core.units import Gated, Secant, Sloped, Smooth, TwoSlope
from lyapcert.encoders.milp.graph import encodable
from lyapcert.engines.pwl.milp.big_m import big_m
from lyapcert.engines.pwl.milp.optimum import Optimum, Part, adapter, improved

_FIRST_CUTS = 5
"""A box starts as 2**5 cells."""
_CUTS, _ROUNDS = 2, 5
"""In each of at most five rounds, every cell that is left is cut in four."""
_MOST_CELLS = 4096
"""The most cells of one graph that are bounded in a round."""
_MOST_KEPT = 256
"""A box with more cells than this starts afresh at the next call."""
_FEW_BINARIES = 16
"""Up to this many, LPs for tighter constants cost more than they save."""
_LEEWAY = 1e-4
"""A floor any closer to a known value may be infeasible within the solver's tolerances."""
_PADDING = 1e-6
"""Widens each bound by this share of its size, since solvers mistake narrower ranges for empty."""


@dataclass(frozen=True, eq=False)
class _Cells:
    """Boxes, one a row, and the query that each belongs to."""

    lower: Floats
    upper: Floats
    owners: Ints

    def __getitem__(self, which: Bools) -> _Cells:
        return _Cells(self.lower[which], self.upper[which], self.owners[which])

    def bisected(self, times: int, sides: Floats) -> _Cells:
        """Halve every cell `times` times, across its longest side as a share of `sides`."""
        lower, upper, owners = self.lower, self.upper, self.owners
        for _ in range(times):
            longest = ((upper - lower) / sides).argmax(1)[:, None] == np.arange(len(sides))
            middle = np.where(longest, 0.5 * lower + 0.5 * upper, np.nan)
            lower = np.vstack([lower, np.fmax(lower, middle)])
            upper = np.vstack([np.fmin(upper, middle), upper])
            owners = np.tile(owners, 2)
        return _Cells(lower, upper, owners)


def _joined(parts: Sequence[_Cells]) -> _Cells:
    return _Cells(
        *(np.concatenate(column) for column in zip(*(vars(p).values() for p in parts), strict=True))
    )


@dataclass(frozen=True, eq=False)
class _Bounded:
    """Cells of one graph, with the range of each z, (signals, cells), and of the objective."""

    graph: Graph[Sloped]
    cells: _Cells
    least: Floats
    most: Floats
    ceilings: Floats


@dataclass
class WarmSolver:
    """Maximises a list of box queries whose weights change a little from call to call."""

    solver: str = "highs"
    bounds: str = "auto"
    _cells: dict[int, _Cells] = field(default_factory=dict)
    _maximiser: Floats | None = None

    def __post_init__(self) -> None:
        """Refuse a wrong name or a missing package now, and not at the first violation."""
        adapter(self.solver)
        big_m(self.bounds, 0, Budget())

    def maximize(
        self,
        queries: Sequence[Query],
        budget: Budget,
        absolute: float,
        relative: float,
        floor: float,
    ) -> Optimum:
        """Find the largest objective above `floor`, to within either tolerance."""

        def enough(value: float) -> float:
            return value + max(absolute, relative * abs(value)) if value > -math.inf else value

        graphs = list(dict.fromkeys(query.graph for query in queries))
        sides = np.array([_box(query).radius for query in queries], float).max(0)
        sides = np.where(sides > 0, sides, np.inf)
        batches = [self._start(queries, graph, sides) for graph in graphs]
        optimum, dropped = Optimum(self.solver, self.bounds, value=floor), []
        for remaining in range(_ROUNDS, -1, -1):
            bounded = [
                _bounded(encodable(g), cells) for g, cells in zip(graphs, batches, strict=True)
            ]
            optimum = reduce(self._with_best_state, bounded, optimum)
            best, leader = optimum.value, -1 if optimum.index is None else optimum.index
            # The leader's own cells stay, so that the solver has the last word on the maximum.
            alive = [
                found.ceilings >= np.where(found.cells.owners == leader, best, enough(best))
                for found in bounded
            ]
            left = [found.cells[mask] for found, mask in zip(bounded, alive, strict=True)]
            rivals = any((cells.owners != leader).any() for cells in left)
            crowded = max(len(cells.owners) for cells in left) << _CUTS > _MOST_CELLS
            if not (remaining and rivals) or crowded or budget.expired:
                break
            dropped += [found.cells[~mask] for found, mask in zip(bounded, alive, strict=True)]
            batches = [cells.bisected(_CUTS, sides) for cells in left]
        everything = _joined([*dropped, *batches])
        self._cells = {i: everything[everything.owners == i] for i in range(len(queries))}
        parts = [
            part for pair in zip(bounded, alive, strict=True) for part in _parts(queries, *pair)
        ]
        parts.sort(key=lambda part: (part[1].index != leader, -part[0]))
        for ceiling, part in parts:
            least = enough(optimum.value)
            if part.index == leader:
                least = best - _LEEWAY * max(abs(best), abs(ceiling))
            if ceiling >= least and not budget.expired:
                optimum = self._solved(optimum, part, least, relative, budget)
        self._maximiser = optimum.x
        return optimum

    def _start(self, queries: Sequence[Query], graph: Graph, sides: Floats) -> _Cells:
        """Return the cells of the last call, which are small where the objective was large."""
        found = []
        for index, query in enumerate(queries):
            if query.graph is graph:
                cells, box = self._cells.get(index), _box(query)
                if cells is None or len(cells.owners) > _MOST_KEPT:
                    whole = _Cells(box.lower[None], box.upper[None], np.array([index]))
                    cells = whole.bisected(_FIRST_CUTS, sides)
                found.append(cells)
        return _joined(found)

    def _with_best_state(self, best: Optimum, found: _Bounded) -> Optimum:
        """Return `best`, or what beats it among the cells' centres and the last maximiser."""
        cells = found.cells
        x = 0.5 * cells.lower + 0.5 * cells.upper
        if self._maximiser is not None:
            holds = Box(cells.lower, cells.upper).contains(self._maximiser)
            x[holds] += (1 - _PADDING) * (self._maximiser - x[holds])  # Just off its kinks.
        outputs = found.graph(x)
        values = np.where((outputs[:, 1:] <= 0).all(1), outputs[:, 0], -np.inf)
        if not values.max(initial=-np.inf) > best.value:
            return best
        row = values.argmax()
        return replace(best, value=float(values[row]), x=x[row], index=int(cells.owners[row]))

    def _solved(
        self, optimum: Optimum, part: Part, least: float, gap: float, budget: Budget
    ) -> Optimum:
        graph, known = encodable(part.query.graph), part.known
        assert known is not None
        kinks = graph.kink_signals
        binaries = int(((known.lower[kinks] < 0) & (known.upper[kinks] > 0)).sum())
        plain = self.bounds == "auto" and binaries <= _FEW_BINARIES
        method = big_m("interval" if plain else self.bounds, binaries, budget)
        if method.bounder is not None:
            part = replace(part, known=intersection(known, method.bounder(graph, [part.box])[0]))
        return improved(optimum, part, method, budget, least, gap)


def _box(query: Query) -> Box:
    assert isinstance(query.domain, Box)
    return query.domain


def _parts(queries: Sequence[Query], found: _Bounded, alive: Bools) -> list[tuple[float, Part]]:
    """Return for each query the hull of its cells that are `alive`, and its ceiling there."""
    parts = []
    for index in np.unique(found.cells.owners[alive]).tolist():
        own = alive & (found.cells.owners == index)
        box = Box(found.cells.lower[own].min(0), found.cells.upper[own].max(0))
        known = Box(found.least[:, own].min(1), found.most[:, own].max(1))
        parts.append((float(found.ceilings[own].max()), Part(index, queries[index], box, known)))
    return parts


def _bounded(graph: Graph[Sloped], cells: _Cells) -> _Bounded:
    """Bound every z on each cell. A cell that misses the constraints gets a ceiling of NaN."""
    size, radii = graph.inputs, (0.5 * cells.upper - 0.5 * cells.lower).T
    x = np.zeros((size, size + 2, len(cells.owners)))
    x[:, 0], x[:, 1:-1] = cells.lower.T + radii, np.eye(size)[:, :, None] * radii
    before, values = propagate(graph, _AffineForms(), x)
    lower, upper = _range(values[graph.outputs])
    return _Bounded(
        graph, cells, *_range(before), np.where((lower[1:] <= 0).all(0), upper[0], np.nan)
    )


def _range(forms: Floats) -> tuple[Floats, Floats]:
    radius = np.abs(forms[:, 1:]).sum(1)
    radius += _PADDING * (radius + np.abs(forms[:, 0]))
    return forms[:, 0] - radius, forms[:, 0] + radius


class _AffineForms(Domain[Floats]):
    """Arrays (signals, 2 + inputs, cells): a centre, its change along each input, and an error."""

    def allocate(self, signals: int, x: Floats) -> Floats:
        return np.empty((signals, *x.shape[1:]))

    def affine(self, stage: Stage, operand: Floats) -> Floats:
        count, width, cells = operand.shape
        z = (stage.weight @ operand.reshape(count, width * cells)).reshape(stage.size, width, cells)
        z[:, 0] += stage.bias[:, None]
        z[:, -1] = abs(stage.weight) @ operand[:, -1]
        return z

    def two_slope(self, unit: TwoSlope | Secant, z: Floats) -> Floats:
        if not unit.bends.any():
            return _line(z, unit.right[:, None], 0.0, 0.0)
        slope, height = unit.chord(*(end.T for end in _range(z)))
        return _line(z, slope.T, 0.5 * height.T, 0.5 * np.abs(height.T))

    def gated(self, unit: TwoSlope | Gated | Secant, z: Floats, gate: Floats) -> Floats:
        (lower, upper), left, right = _range(gate), unit.left[:, None], unit.right[:, None]
        first, second = np.where(lower > 0, right, left), np.where(upper < 0, left, right)
        error = 0.5 * np.abs(second - first) * np.abs(z).sum(1)
        return _line(z, 0.5 * (first + second), 0.0, error)

    def smooth(self, unit: Smooth, z: Floats) -> Floats:
        raise TypeError("A MILP has no smooth units.")


def _line(z: Floats, slope: Floats, shift: Floats | float, error: Floats | float) -> Floats:
    """Return slope z + shift, give or take `error`."""
    value = z * slope[:, None]
    value[:, 0] += shift
    value[:, -1] = np.abs(value[:, -1]) + error
    return value
