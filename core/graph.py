"""The one normal form of every network, plant and condition: stages of units.

A graph numbers its *signals*: first the inputs, then the units of each stage in order. A unit forms
z, an affine function of earlier signals, and emits a function of it: see `units`. Affine steps are
never multiplied together here, since that would round: a graph holds exactly what was stored.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from lyapcert.core.arrays import Bools, Floats, Ints, Matrix, Rationals, entries, with_entries
from lyapcert.core.errors import InputError
from lyapcert.core.propagate import FloatDomain, propagate
from lyapcert.core.units import Gated, Product, Secant, Sloped, Smooth, TwoSlope, Unit, partners

_OF_UNIT = ("left", "right")


@dataclass(frozen=True, eq=False)
class Stage[U: Unit = Unit]:
    """Units of one kind, with inputs z = weight @ signals[reads] + bias.

    Attributes:
        reads: (k,) earlier signals. It may be empty, and may name a signal twice.
        weight: (units, k), dense, or CSR with each row's columns sorted and distinct.
        bias: (units,).
        exact: For "weight" or "bias", the true `entries` where float64 holds only the nearest
            numbers (a division by 3, say).
        irrational: `exact` is itself off, by a relative 2**-200 at most (a square root).
        origin: For "weight", "bias", "left" or "right", the position in `Network.parameters` that
            each of the `entries` is a copy of, or -1.
    """

    reads: Ints
    weight: Matrix
    bias: Floats
    unit: U
    exact: Mapping[str, Rationals] = field(default_factory=dict)
    irrational: bool = False
    origin: Mapping[str, Ints] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # SciPy would sort such a matrix in place, and so detach it from `exact` and `origin`.
        if not isinstance(self.weight, np.ndarray) and not self.weight.has_canonical_format:
            if "weight" in self.exact or "weight" in self.origin:
                raise ValueError("A stage's sparse weight must be in canonical form.")
            object.__setattr__(self, "weight", self.weight.sorted_indices())

    @property
    def size(self) -> int:
        return len(self.bias)

    @cached_property
    def bends(self) -> Bools:
        """Which units are not linear."""
        unit: Unit = self.unit
        return np.ones(self.size, bool) if isinstance(unit, Smooth | Product) else unit.bends

    @cached_property
    def reads_once(self) -> bool:
        """Whether `reads` names no signal twice."""
        return len(set(self.reads.tolist())) == len(self.reads)

    @property
    def unbiased(self) -> Stage[U]:
        """The same stage with a bias of zero. It maps changes of what it reads to those of z."""
        exact = {name: array for name, array in self.exact.items() if name != "bias"}
        origin = {name: array for name, array in self.origin.items() if name != "bias"}
        return replace(self, bias=np.zeros(self.size), exact=exact, origin=origin)

    def numbers(self, name: str) -> Matrix:
        """Return the "weight" or "bias", or the units' slopes "left" or "right"."""
        return getattr(self.unit if name in _OF_UNIT else self, name)

    def with_numbers(self, **arrays: Any) -> Stage[U]:
        """Return the stage with other `numbers`, or other fields."""
        slopes = {name: arrays.pop(name) for name in _OF_UNIT if name in arrays}
        return replace(self, unit=replace(self.unit, **slopes) if slopes else self.unit, **arrays)


@dataclass(frozen=True, eq=False)
class Graph[U: Unit = Unit]:
    """A function from `inputs` numbers to the signals named by `outputs`."""

    inputs: int
    stages: tuple[Stage[U], ...]
    outputs: Ints

    @cached_property
    def spans(self) -> tuple[slice, ...]:
        """The signals of each stage."""
        spans, start = [], self.inputs
        for stage in self.stages:
            spans.append(slice(start, start + stage.size))
            start += stage.size
        return tuple(spans)

    @property
    def signals(self) -> int:
        return self.spans[-1].stop if self.stages else self.inputs

    @cached_property
    def weights(self) -> int:
        """The number of multiplications in one pass."""
        return sum(stage.weight.size for stage in self.stages)

    @cached_property
    def bends(self) -> Bools:
        """Which signals are units that are not linear."""
        return np.concatenate([np.zeros(self.inputs, bool), *(s.bends for s in self.stages)])

    @property
    def kinks(self) -> int:
        """The number of units that bend at their own input."""
        return len(self.kink_signals)

    @cached_property
    def kink_signals(self) -> Ints:
        """The units that bend at their own input."""
        bends = [stage.bends & isinstance(stage.unit, TwoSlope) for stage in self.stages]
        return np.flatnonzero(np.concatenate([np.zeros(self.inputs, bool), *bends]))

    @property
    def gated(self) -> bool:
        return any(isinstance(stage.unit, Gated | Secant) for stage in self.stages)

    @cached_property
    def smooth(self) -> bool:
        """Whether it has a smooth unit or a product, and so is not piecewise linear."""
        return any(isinstance(stage.unit, Smooth | Product) for stage in self.stages)

    @cached_property
    def biased(self) -> bool:
        return any(stage.bias.any() or "bias" in stage.exact for stage in self.stages)

    @cached_property
    def irrational(self) -> bool:
        return any(stage.irrational for stage in self.stages)

    def __call__(self, x: ArrayLike) -> Floats:
        """Evaluate in float64, from (..., inputs) to (..., outputs)."""
        x = np.asarray(x, float)
        _, values = (self._with_constants or self).trace(x.reshape(-1, self.inputs))
        return values[self.outputs].T.reshape(*x.shape[:-1], len(self.outputs))

    @cached_property
    def _with_constants(self) -> Graph | None:
        """The graph with smooth stages that read no input, as in V(x*), rounded to their values."""
        moving, fixed = np.arange(self.signals) < self.inputs, []
        for stage, span in zip(self.stages, self.spans, strict=True):
            moving[span] = moving[stage.reads].any() or moving[partners(stage.unit)].any()
            fixed.append(isinstance(stage.unit, Smooth) and not moving[span].any())
        if not any(fixed):
            return None
        with np.errstate(all="ignore"):
            values = self.trace(np.zeros((1, self.inputs)))[1][:, 0]
        stages = (
            Stage(s.reads[:0], np.empty((s.size, 0)), values[span], TwoSlope.identity(s.size))
            if constant
            else s
            for s, span, constant in zip(self.stages, self.spans, fixed, strict=True)
        )
        return Graph(self.inputs, tuple(stages), self.outputs)

    def trace(self, x: Floats) -> tuple[Floats, Floats]:
        """Return every signal's input z and its value, each (signals, batch), for rows `x`."""
        return propagate(self, FloatDomain(), x.T)

    def needed(self, wanted: Ints) -> Bools:
        """Mark `wanted`, and whatever a stage with a marked unit depends on."""
        needed = np.zeros(self.signals, bool)
        needed[wanted] = True
        for stage, span in zip(self.stages[::-1], self.spans[::-1], strict=True):
            if needed[span].any():
                needed[stage.reads] = needed[partners(stage.unit)] = True
        return needed

    def with_parameters(self, parameters: Floats) -> Graph[U]:
        """Return the graph with each number that has an origin read again from `parameters`."""
        stages = []
        for stage in self.stages:
            if not stage.origin:
                stages.append(stage)
                continue
            changes = {}
            for name, origin in stage.origin.items():
                array = stage.numbers(name)
                values = np.where(origin < 0, entries(array), parameters[origin])
                changes[name] = with_entries(array, values)
            exact = {
                name: _refreshed(numbers, stage.origin.get(name), parameters)
                for name, numbers in stage.exact.items()
            }
            stages.append(stage.with_numbers(exact=exact, **changes))
        return replace(self, stages=tuple(stages))

    def with_origins(self, positions: Ints) -> Graph[U]:
        """Return the graph with parameter i renumbered `positions[i]`; -1 freezes it."""
        lookup = np.append(positions, -1)
        stages = tuple(
            replace(stage, origin={name: lookup[at] for name, at in stage.origin.items()})
            for stage in self.stages
        )
        return replace(self, stages=stages)


def piecewise_linear(
    graph: Graph,
    method: str = "This method",
    remedy: str = "Use the default engine, the search, which takes smooth units.",
) -> Graph[Sloped]:
    """Return `graph` as a type that code for two-slope units accepts, or refuse it.

    This is the only way to such a type from a graph of any units.
    """
    for stage in graph.stages:
        if isinstance(unit := stage.unit, Secant):
            raise TypeError("A secant form is for the search alone.")
        if isinstance(unit, Smooth | Product):
            raise InputError(
                f"{method} needs a piecewise linear problem, but this one has {unit}. {remedy}"
            )
    return cast(Graph[Sloped], graph)


def _refreshed(numbers: Rationals, origin: Ints | None, parameters: Floats) -> Rationals:
    if origin is None:
        return numbers
    numbers = numbers.copy()
    numbers[origin >= 0] = [Fraction(value) for value in parameters[origin[origin >= 0]]]
    return numbers
