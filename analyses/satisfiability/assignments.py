"""Turning a witness into an assignment that holds over the reals and as the model runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from lyapcert.adapters.onnx import Source, runner
from lyapcert.core.arrays import Floats, Rationals
from lyapcert.core.errors import InputError
from lyapcert.core.network import Network
from lyapcert.core.properties import Case, Inequality, Limit, Property
from lyapcert.core.rational import evaluate_exactly, rationals, round_down, round_up
from lyapcert.core.sets import Box


@dataclass(frozen=True, eq=False)
class Assignment:
    """An input that meets the property, and its outputs as onnxruntime computes them."""

    x: Floats
    y: Floats


class Ranges:
    """The exact range of each input in one case."""

    def __init__(self, asked: Property, limits: Mapping[tuple[int, int], Limit]) -> None:
        self._limits, size = limits, asked.sizes[0]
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
        touching = (self.lower == self.upper) & (self._open[0] | self._open[1])
        return bool((touching | (self.lower > self.upper)).any())

    @cached_property
    def box(self) -> Box:
        """The smallest float64 box that holds the ranges."""
        return Box(np.array([*map(round_down, self.lower)]), np.array([*map(round_up, self.upper)]))

    def rows(self) -> list[Inequality]:
        """Return the limits that `box` leaves looser than they are."""
        return [
            Inequality({index: Fraction(sign)}, -limit.value, limit.strict)
            for (index, sign), limit in self._limits.items()
            if limit.strict or float(limit.value) != limit.value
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


class Replayer:
    """Checks states on a network in exact arithmetic, and in onnxruntime where that can run it."""

    def __init__(self, network: Network) -> None:
        self._network = network
        ports = network.model.inputs if isinstance(network.model, Source) else ()
        self.dtype = min((port.dtype for port in ports), default=np.dtype(float))

    @cached_property
    def _run(self) -> Callable[[Floats], Floats] | None:
        return runner(self._network) if isinstance(self._network.model, Source) else None

    def exactly(self, case: Case, ranges: Ranges, x: Rationals) -> Rationals | None:
        """Return the exact outputs at `x`, if they meet `case`."""
        if np.logical_or(*ranges.outside(x)).any():
            return None
        y = evaluate_exactly(self._network.graph, x)
        return y if _meets(case, x, y) else None

    def assignment(self, case: Case, ranges: Ranges, near: Floats) -> Assignment | None:
        """Return an assignment next to the state `near`, if one there passes both checks."""
        x = ranges.stored(near, self.dtype)
        exact = self.exactly(case, ranges, x)
        if exact is None:
            return None
        y = exact.astype(float) if self._run is None else self._run(x.astype(float)).astype(float)
        runs = np.isfinite(y).all() and (self._run is None or _meets(case, x, rationals(y)))
        return Assignment(x.astype(float), y) if runs else None


def _meets(case: Case, x: Rationals, y: Rationals) -> bool:
    values = np.concatenate([x, y])
    return all(row.holds(values) for row in case.rows)
