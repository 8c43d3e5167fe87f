"""Reverse-mode differentiation of a graph in its parameters, built for many steps on small batches.

`core.propagate` holds all signals in one float64 array. Training is several times faster with one
array for each stage, float32 and a polynomial tanh. Nothing here is accurate enough to prove with.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import DTypeLike

from lyapcert.core.arrays import Floats, Ints, entries, entry_columns, entry_rows
from lyapcert.core.functions import FUNCTIONS
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.units import Product, Smooth, TwoSlope, Unit

type Array = np.ndarray[Any, Any]
"""(signals, batch), or (signals, 1) for signals that do not depend on the input."""


@dataclass(frozen=True, eq=False)
class Activations:
    """One forward pass: the `outputs`, and what the backward pass needs of each stage."""

    outputs: Array
    inputs: list[Array]
    values: list[Array]


class _Affine:
    """An affine map of signals, as one dense matrix for each stage that it reads.

    `numbers` holds the matrices and then the bias, and the arrays in `blocks` are views of it.
    """

    def __init__(self, stage: Stage, starts: Ints, dtype: DTypeLike) -> None:
        rows, signals = entry_rows(stage.weight), stage.reads[entry_columns(stage.weight)]
        owners, widths = np.searchsorted(starts, signals, "right") - 1, np.diff(starts)
        self.sources: list[int] = np.unique(owners).tolist()
        ends = np.cumsum(stage.size * np.append(widths[self.sources], 1))
        first = np.append(0, ends)[np.searchsorted(self.sources, owners)]
        places = first + rows * widths[owners] + signals - starts[owners]
        places = np.append(places, np.arange(ends[-1] - stage.size, ends[-1]))
        values = np.append(entries(stage.weight), stage.bias)
        frozen = {"weight": np.full(len(rows), -1), "bias": np.full(stage.size, -1)}
        origins = np.concatenate([stage.origin.get(name, frozen[name]) for name in frozen])
        free = origins >= 0
        self.places, self.origins = places[free], origins[free]
        self._frozen = np.bincount(places[~free], values[~free], ends[-1])
        self.numbers = np.bincount(places, values, ends[-1]).astype(dtype)
        *self.blocks, self.bias = (
            a.reshape(stage.size, -1) for a in np.split(self.numbers, ends[:-1])
        )
        self._biased = stage.bias.any() or "bias" in stage.origin

    def load(self, parameters: Floats) -> None:
        moving = np.bincount(self.places, parameters[self.origins], len(self.numbers))
        np.add(self._frozen, moving, self.numbers, casting="same_kind")

    def __call__(self, values: list[Array]) -> Array:
        terms = [
            # BLAS is slow at an outer product.
            block * values[source] if block.shape[1] == 1 else block @ values[source]
            for source, block in zip(self.sources, self.blocks, strict=True)
        ]
        z = terms[0] if terms else self.bias
        for term in terms[1:] + [self.bias] * (self._biased and bool(terms)):
            z = np.add(z, term, z if term.shape[1] in (1, z.shape[1]) else None)
        return z

    def pull_back(
        self, on_z: Array, values: list[Array], on_values: list[Array | None], gradient: Floats
    ) -> None:
        """Add to `on_values` and to `gradient` what the weights `on_z` on this map give them."""
        parts = []
        for source, block in zip(self.sources, self.blocks, strict=True):
            weights = _summed_like(on_z, values[source])
            pulled = block.T * weights if len(block) == 1 else block.T @ weights
            earlier = on_values[source]
            on_values[source] = pulled if earlier is None else earlier + pulled
            if len(self.origins):
                parts.append((weights @ values[source].T).ravel())
        if len(self.origins):
            on_numbers = np.concatenate([*parts, on_z.sum(1)])
            gradient += np.bincount(self.origins, on_numbers[self.places], len(gradient))


class Differentiable:
    """A graph of two-slope units, smooth units and products, whose origins name its parameters."""

    def __init__(self, graph: Graph, dtype: DTypeLike = np.float64) -> None:
        starts = np.array([0, *(span.start for span in graph.spans), graph.signals])

        def selection(signals: Ints) -> _Affine:
            size = len(signals)
            stage = Stage(signals, np.eye(size), np.zeros(size), TwoSlope.identity(size))
            return _Affine(stage, starts, dtype)

        self._dtype = dtype
        self._units = [stage.unit for stage in graph.stages]
        self._maps = [_Affine(stage, starts, dtype) for stage in graph.stages]
        self._factors = {
            index: selection(unit.factors)
            for index, unit in enumerate(self._units)
            if isinstance(unit, Product)
        }
        self._outputs = selection(graph.outputs)

    def load(self, parameters: Floats) -> None:
        """Read every weight and bias that has an origin again from `parameters`."""
        for affine in self._maps:
            if len(affine.origins):
                affine.load(parameters)

    def __call__(self, x: Array) -> Activations:
        """Evaluate at the columns of `x`."""
        inputs, values = [], [np.ascontiguousarray(x, self._dtype)]
        for index, (affine, unit) in enumerate(zip(self._maps, self._units, strict=True)):
            inputs.append(z := affine(values))
            product = isinstance(unit, Product)
            values.append(z * self._factors[index](values) if product else _value(unit, z))
        outputs = self._outputs(values)
        return Activations(np.broadcast_to(outputs, (len(outputs), x.shape[1])), inputs, values)

    def backward(self, activations: Activations, on_outputs: Array, gradient: Floats) -> Array:
        """Add to `gradient` that of sum(on_outputs * outputs), and return its gradient in x."""
        values = activations.values
        on_values: list[Array | None] = [np.zeros_like(values[0]), *[None] * len(self._maps)]
        self._outputs.pull_back(on_outputs.astype(self._dtype), values, on_values, gradient)
        for index in reversed(range(len(self._maps))):
            if (on_value := on_values[index + 1]) is None:
                continue
            unit, z = self._units[index], activations.inputs[index]
            if isinstance(unit, Product):
                factor = self._factors[index]
                factor.pull_back(on_value * z, values, on_values, gradient)
                on_z = on_value * factor(values)
            else:
                on_z = _times_slope(unit, z, values[index + 1], on_value)
            self._maps[index].pull_back(on_z, values, on_values, gradient)
        return np.asarray(on_values[0])


def _summed_like(weights: Array, signals: Array) -> Array:
    return weights.sum(1, keepdims=True) if signals.shape[1] != weights.shape[1] else weights


def _value(unit: Unit, z: Array) -> Array:
    if not isinstance(unit, Smooth):
        return _times_slope(unit, z, z, z)
    if unit.function is FUNCTIONS["tanh"] and z.dtype == np.float32:
        return _tanh(z.ravel()).reshape(z.shape)
    return unit.function(z)


def _times_slope(unit: Unit, z: Array, value: Array, factor: Array) -> Array:
    """Return `factor` times the unit's derivative at `z`."""
    if isinstance(unit, Smooth):
        return factor * unit.function.slope(z, value)
    if not isinstance(unit, TwoSlope):
        raise TypeError("A graph that carries a change cannot be trained.")
    if unit.is_identity:
        return factor
    left, right = unit.left[:, None].astype(z.dtype), unit.right[:, None].astype(z.dtype)
    return factor * (left + (right - left) * (z > 0))


@njit(error_model="numpy", fastmath={"contract"})
def _tanh(z: Array) -> Array:
    """Lambert's continued fraction, to 1e-5. NumPy's tanh takes several times as long."""
    f, y = np.float32, np.empty_like(z)
    for i in range(len(z)):
        x = min(max(z[i], f(-6.3)), f(6.3))
        s = x * x
        above = f(34459425) + s * (f(4729725) + s * (f(135135) + s * (f(990) + s)))
        below = f(34459425) + s * (f(16216200) + s * (f(945945) + s * (f(13860) + s * f(45))))
        y[i] = x * above / below
    return y
