"""The one normal form of every network, plant and condition: stages of two-slope units.

A graph numbers its *signals*: first the inputs, then the units of each stage in order. A unit
forms z, an affine function of earlier signals, and emits `left * z` where z < 0 and `right * z`
where z > 0. With equal slopes it is linear. Affine steps are never multiplied together here, since
that would round: a graph holds exactly the function that was stored.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from lyapcert.core.arrays import Bools, Floats, Ints, Matrix, Rationals, entries, with_entries


@dataclass(frozen=True, eq=False)
class Stage:
    """Units with inputs z = weight @ signals[reads] + bias.

    Attributes:
        reads: (k,) earlier signals. It may be empty, and may name a signal twice.
        weight: (units, k), dense, or CSR with each row's columns sorted and distinct.
        bias, left, right: (units,).
        gates: For a stage of the dV chain, the (units,) signals whose *inputs* choose the slopes,
            in place of the sign of z. Such a stage jumps where a gate's input is zero.
        smooth: The function that replaces the two slopes, which then only bound its derivative.
        exact: For "weight" or "bias", the true `entries` where float64 holds only the nearest
            numbers (a division by 3, say).
        irrational: `exact` is itself off, by a relative 2**-200 at most (a square root).
        origin: For "weight", "bias", "left" or "right", the position in `Network.parameters` that
            each of the `entries` is a copy of, or -1.
    """

    reads: Ints
    weight: Matrix
    bias: Floats
    left: Floats
    right: Floats
    gates: Ints | None = None
    smooth: Literal["tanh", "sigmoid"] | None = None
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
        return self.left != self.right

    @cached_property
    def reads_once(self) -> bool:
        """Whether `reads` names no signal twice."""
        return len(set(self.reads.tolist())) == len(self.reads)

    @property
    def steepest(self) -> Floats:
        """Each unit's Lipschitz constant."""
        return np.maximum(np.abs(self.left), np.abs(self.right))


@dataclass(frozen=True, eq=False)
class Graph:
    """A function from `inputs` numbers to the signals named by `outputs`."""

    inputs: int
    stages: tuple[Stage, ...]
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
        bends = [stage.bends & (stage.gates is None) for stage in self.stages]
        return np.flatnonzero(np.concatenate([np.zeros(self.inputs, bool), *bends]))

    @property
    def gated(self) -> bool:
        return any(stage.gates is not None for stage in self.stages)

    @cached_property
    def biased(self) -> bool:
        return any(stage.bias.any() or "bias" in stage.exact for stage in self.stages)

    @cached_property
    def irrational(self) -> bool:
        return any(stage.irrational for stage in self.stages)

    def __call__(self, x: ArrayLike) -> Floats:
        """Evaluate in float64, from (..., inputs) to (..., outputs)."""
        x = np.asarray(x, float)
        _, values = self.trace(x.reshape(-1, self.inputs))
        return values[self.outputs].T.reshape(*x.shape[:-1], len(self.outputs))

    def trace(self, x: Floats) -> tuple[Floats, Floats]:
        """Return every signal's input z and its value, each (signals, batch), for rows `x`."""
        before = np.empty((self.signals, len(x)))
        values = np.empty_like(before)
        before[: self.inputs] = values[: self.inputs] = x.T
        for stage, span in zip(self.stages, self.spans, strict=True):
            z = np.add(stage.weight @ values[stage.reads], stage.bias[:, None], out=before[span])
            left, right = stage.left[:, None], stage.right[:, None]
            if stage.smooth == "tanh":
                values[span] = np.tanh(z)
            elif stage.smooth == "sigmoid":
                values[span] = 0.5 + 0.5 * np.tanh(0.5 * z)
            elif stage.gates is not None:
                values[span] = z * np.where(before[stage.gates] < 0, left, right)
            elif stage.bends.any():  # One term is zero, and this is thrice as quick as `where`.
                np.add(np.minimum(z, 0.0) * left, np.maximum(z, 0.0) * right, out=values[span])
            else:
                np.multiply(z, right, out=values[span])
        return before, values

    def needed(self, wanted: Ints) -> Bools:
        """Mark `wanted`, and whatever a stage with a marked unit reads or is gated by."""
        needed = np.zeros(self.signals, bool)
        needed[wanted] = True
        for stage, span in zip(self.stages[::-1], self.spans[::-1], strict=True):
            if needed[span].any():
                needed[stage.reads] = True
                if stage.gates is not None:
                    needed[stage.gates] = True
        return needed

    def with_parameters(self, parameters: Floats) -> Graph:
        """Return the graph with each number that has an origin read again from `parameters`."""
        stages = []
        for stage in self.stages:
            if not stage.origin:
                stages.append(stage)
                continue
            changes = {}
            for name, origin in stage.origin.items():
                array = getattr(stage, name)
                values = np.where(origin < 0, entries(array), parameters[origin])
                changes[name] = with_entries(array, values)
            exact = {
                name: _refreshed(numbers, stage.origin.get(name), parameters)
                for name, numbers in stage.exact.items()
            }
            stages.append(replace(stage, exact=exact, **changes))  # type: ignore[arg-type]
        return replace(self, stages=tuple(stages))

    def with_origins(self, positions: Ints) -> Graph:
        """Return the graph with parameter i renumbered `positions[i]`; -1 freezes it."""
        lookup = np.append(positions, -1)
        stages = tuple(
            replace(stage, origin={name: lookup[at] for name, at in stage.origin.items()})
            for stage in self.stages
        )
        return replace(self, stages=stages)


def _refreshed(numbers: Rationals, origin: Ints | None, parameters: Floats) -> Rationals:
    if origin is None:
        return numbers
    numbers = numbers.copy()
    numbers[origin >= 0] = [Fraction(value) for value in parameters[origin[origin >= 0]]]
    return numbers
