"""Turning a witness into an assignment that holds over the reals and as the model runs."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np
from flint import ctx

from lyapcert.adapters.onnx import Source, runner
from lyapcert.core.arrays import Floats, Rationals
from lyapcert.core.balls import PRECISION, evaluate_in_balls, lower_end
from lyapcert.core.budget import checkpoint
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph
from lyapcert.core.intervals import output_range
from lyapcert.core.network import Network
from lyapcert.core.properties import Case, Inequality, Limit, Property
from lyapcert.core.rational import evaluate_exactly, rationals, round_down, round_up
from lyapcert.core.sets import Box
from lyapcert.engines.attack import LONGEST_REPLAY, QUICK_REPLAY
from lyapcert.engines.bounds.propagation import enclosed_outputs

_GRID_BITS = (3, 6, 10, 14, 18, 24, 36)
"""The grids on which equations are met have about 2 to these powers points in each range."""


@dataclass(frozen=True, eq=False)
class Assignment:
    """An input that meets the property, and its outputs as the model computes them."""

    x: Floats
    y: Floats


class Ranges:
    """The exact range of each input in one case."""

    def __init__(self, asked: Property, size: int, limits: Mapping[tuple[int, int], Limit]) -> None:
        checkpoint("reading the boxes")
        self._limits = limits
        for key in ((index, sign) for index in range(size) for sign in (1, -1)):
            if key not in limits:
                raise InputError(
                    f"{asked.name}: input {key[0]} has no {'lower' if key[1] > 0 else 'upper'} "
                    "bound of its own. Bound every input on both sides, in every case."
                )
        self.lower = np.array([limits[index, 1].value for index in range(size)], object)
        self.upper = np.array([-limits[index, -1].value for index in range(size)], object)
        self._open = [np.array([limits[i, sign].strict for i in range(size)]) for sign in (1, -1)]

    @property
    def empty(self) -> bool:
        """Whether some range is seen to hold no number. One that `box` makes a point is not."""
        is_open = self._open[0] | self._open[1]
        doubtful = is_open | (self.box.lower != self.box.upper)
        lower, upper = self.lower[doubtful], self.upper[doubtful]
        return bool(((lower > upper) | ((lower == upper) & is_open[doubtful])).any())

    @cached_property
    def box(self) -> Box:
        """The smallest float64 box that holds the ranges."""
        return Box(np.array([*map(round_down, self.lower)]), np.array([*map(round_up, self.upper)]))

    def rows(self, inputs: Collection[int] = ()) -> list[Inequality]:
        """Return the limits of `inputs` or, without any, those that `box` leaves looser."""
        return [
            Inequality({index: Fraction(sign)}, -limit.value, limit.strict)
            for (index, sign), limit in self._limits.items()
            if (index in inputs if inputs else limit.strict or float(limit.value) != limit.value)
        ]

    def outside(self, x: Rationals) -> tuple[np.ndarray, np.ndarray]:
        """Return which coordinates are too low, and which too high."""
        low = (x < self.lower) | (self._open[0] & (x == self.lower))
        return low, (x > self.upper) | (self._open[1] & (x == self.upper))

    @np.errstate(over="ignore")
    def stored(self, x: Floats, dtype: np.dtype) -> Rationals:
        """Return a nearby state of the ranges that `dtype` holds.

        Where a range is too narrow for that, its middle is taken, which the model rounds itself.
        """
        top = np.finfo(dtype).max
        near = x.clip(self.box.lower, self.box.upper).clip(-top, top).astype(dtype)
        low, high = self.outside(rationals(near))
        state = rationals(np.nextafter(near, np.where(low, top, np.where(high, -top, near))))
        missed = np.logical_or(*self.outside(state))
        state[missed] = (self.lower[missed] + self.upper[missed]) / 2
        return state


class Equations:
    """The linear equations among a case's inputs, each solved for one input.

    No float lies on such a plane by chance, so the engines are given the other inputs alone.

    Attributes:
        solved: For each input that is eliminated, its value in terms of the others.
    """

    def __init__(self, case: Case, ranges: Ranges) -> None:
        self._ranges, size = ranges, len(ranges.lower)
        self.solved: dict[int, Inequality] = {}
        weak = [r for r in case.rows if not r.strict and r.terms and max(r.terms) < size]
        keys = {(frozenset(row.terms.items()), row.constant) for row in weak}
        for row in weak:
            if (frozenset((i, -factor) for i, factor in row.terms.items()), -row.constant) in keys:
                self._add(self.substituted(row))

    def _add(self, row: Inequality) -> None:
        varying = [i for i in row.terms if self._ranges.lower[i] < self._ranges.upper[i]]
        if varying:
            # Dividing by the smallest factor tends to leave whole numbers, which floats can follow.
            pivot = min(varying, key=lambda i: abs(row.terms[i]))
            scale = -1 / row.terms[pivot]
            terms = {i: scale * factor for i, factor in row.terms.items() if i != pivot}
            self.solved[pivot] = Inequality(terms, scale * row.constant)
            self.solved = {i: self.substituted(value) for i, value in self.solved.items()}

    def substituted(self, row: Inequality) -> Inequality:
        """Return `row` without the eliminated inputs."""
        terms: dict[int, Fraction] = defaultdict(Fraction)
        constant = row.constant
        for index, factor in row.terms.items():
            value = self.solved.get(index, Inequality({index: Fraction(1)}, Fraction(0)))
            constant += factor * value.constant
            for other, own in value.terms.items():
                terms[other] += factor * own
        return Inequality(
            {i: factor for i, factor in terms.items() if factor}, constant, row.strict
        )

    def completed(self, x: Rationals) -> Rationals:
        """Return `x` with each eliminated input at its value."""
        x = x.copy()
        for index, value in self.solved.items():
            x[index] = value.value(x)
        return x

    def states(self, near: Floats, dtype: np.dtype) -> Iterator[Rationals]:
        """Yield states close to `near` that meet the equations, and that can be written down.

        The inputs that others follow move to ever finer grids, on which the factors leave no
        remainder. Where `dtype` cannot hold the result, a short decimal is rounded by the model.
        """
        ranges = self._ranges
        x = ranges.stored(near, dtype)
        if not self.solved:
            yield x
            return
        steps: dict[int, int] = defaultdict(lambda: 1)
        for value in self.solved.values():
            for index, factor in value.terms.items():
                steps[index] = math.lcm(steps[index], factor.denominator)
        for bits in _GRID_BITS:
            state = x.copy()
            for index, step in steps.items():
                if width := ranges.upper[index] - ranges.lower[index]:
                    grid = step * Fraction(2) ** (math.floor(math.log2(width / step)) - bits)
                    state[index] = grid * round(x[index] / grid)
            state = self.completed(state)
            if all(v in (float(v), Fraction(repr(float(v)))) for v in state[list(self.solved)]):
                yield state


class Replayer:
    """Checks states on a network's `graph` over the reals, and as its model runs if it can."""

    def __init__(self, network: Network, graph: Graph) -> None:
        self._network, self._graph = network, graph
        ports = network.model.inputs if isinstance(network.model, Source) else ()
        self.dtype = min((port.dtype for port in ports), default=np.dtype(float))

    @cached_property
    def run(self) -> Callable[[Floats], Floats] | None:
        return runner(self._network) if isinstance(self._network.model, Source) else None

    def _enclosures(self, x: Rationals) -> Iterator[tuple[Rationals, Rationals]]:
        """Yield ever tighter bounds on the true outputs, as far as that is affordable."""
        graph, nearest = self._graph, x.astype(float)
        if graph.weights > QUICK_REPLAY:
            exact = (nearest == x).all()
            around = Box(*(np.array([*map(rounded, x)]) for rounded in (round_down, round_up)))
            box = enclosed_outputs(graph, nearest) if exact else output_range(graph, around)
            if np.isfinite(box.radius).all() and (exact or not graph.smooth):
                yield rationals(box.lower), rationals(box.upper)
        if graph.weights > LONGEST_REPLAY:
            return
        if graph.smooth or graph.irrational:
            balls = evaluate_in_balls(graph, x)
            if all(ball.is_finite() for ball in balls):
                with ctx.workprec(PRECISION):
                    ends = [[lower_end(ball), -lower_end(-ball)] for ball in balls]
                yield tuple(np.array(ends, object).T)
        else:
            yield (y := evaluate_exactly(graph, x)), y

    def unmet(self, rows: Sequence[Inequality], x: Rationals) -> list[Inequality]:
        """Return the `rows` that are not shown to hold at `x` over the reals, the worst first."""
        for lower, upper in self._enclosures(x):
            rows = _unmet(rows, np.concatenate([x, lower]), np.concatenate([x, upper]))
            if not rows:
                break
        return list(rows)

    def outputs(self, x: Rationals) -> Floats:
        """Return the outputs as the model gives them, or else in float64."""
        return (self.run or self._graph)(x.astype(float)).astype(float)

    def unmet_as_run(self, rows: Sequence[Inequality], x: Rationals) -> list[Inequality]:
        """Return the `rows` that fail at `x`, over the reals or else as the model runs."""
        if (unmet := self.unmet(rows, x)) or self.run is None:
            return unmet
        if not np.isfinite(y := self.outputs(x)).all():
            return [*rows, Inequality({}, Fraction(-1))]
        values = np.concatenate([x, rationals(y)])
        return _unmet(rows, values, values)


def _unmet(rows: Sequence[Inequality], lower: Rationals, upper: Rationals) -> list[Inequality]:
    """Return the rows that fail somewhere between `lower` and `upper`, the worst first."""
    failing: list[tuple[Fraction, int, Inequality]] = []
    for row in rows:
        terms = (factor * (lower if factor > 0 else upper)[i] for i, factor in row.terms.items())
        least = row.constant + sum(terms)
        if least < 0 or (row.strict and least == 0):
            failing.append((least, len(failing), row))
    return [row for *_, row in sorted(failing)]
