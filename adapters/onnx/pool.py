"""The floating-point constants of a model, and which of them may be tuned."""

from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lyapcert.adapters.onnx import limits
from lyapcert.core.arrays import Floats, Ints, Rationals
from lyapcert.core.errors import InputError
from lyapcert.core.network import Tensor

ZERO, ONE, MINUS_ONE, INFINITY, MINUS_INFINITY = ~0, ~1, ~2, ~3, ~4
"""References to the numbers that every pool starts with."""

_FROZEN, _TRAINABLE, _INEXACT, _IRRATIONAL = 1, 2, 4, 8


class Pool:
    """A growing list of numbers. A reference ~i names entry i.

    A stage records which entry each of its numbers is a copy of. Any other use of an entry
    *freezes* its tensor: changing it later would not change the graph as it changes the model.
    """

    def __init__(self) -> None:
        self._floats = np.array([0.0, 1.0, -1.0, np.inf, -np.inf])
        self._size = len(self._floats)
        self._flags = np.zeros(self._size, np.uint8)
        self._fractions: dict[int, Fraction] = {}
        self._tensors: list[Tensor] = []

    def add(self, numbers: ArrayLike) -> Ints:
        """Return references to new entries."""
        array = np.asarray(numbers)
        start, stop = self._size, self._size + array.size
        limits.require(stop, limits.WEIGHTS, "constants")
        if stop > len(self._floats):
            self._floats = np.concatenate([self._floats[:start], np.empty(stop + 1024)])
            self._flags = np.concatenate([self._flags[:start], np.zeros(stop + 1024, np.uint8)])
        self._floats[start:stop] = array.ravel()
        self._size = stop
        return np.arange(~start, ~stop, -1).reshape(array.shape)

    def add_tensor(self, name: str, array: NDArray[Any]) -> Ints:
        """Add a stored tensor, which becomes part of the parameters unless it is frozen."""
        span = slice(self._size, self._size + array.size)
        self._tensors.append(Tensor(name, array.shape, array.dtype, span))
        return self.add(array)

    def add_fractions(self, numbers: Rationals, irrational: ArrayLike = False) -> Ints:
        """Add numbers that float64 may not hold. `irrational` marks approximated square roots."""
        nearest = numbers.astype(float)
        refs = self.add(nearest)
        inexact = np.asarray((numbers != nearest) | irrational)
        self._fractions.update(zip((~refs[inexact]).tolist(), numbers[inexact], strict=True))
        self._flags[~refs] = _INEXACT * inexact + _IRRATIONAL * np.asarray(irrational)
        return refs

    def floats(self, refs: Ints) -> Floats:
        """Return the nearest float64 of each entry, which may be infinite."""
        return np.asarray(self._floats[~refs])

    def finite(self, refs: Ints) -> Floats:
        """Return the nearest float64 of each entry, and refuse NaN and infinity."""
        numbers = self.floats(refs)
        if np.isfinite(numbers).all():
            return numbers
        at = ~refs[~np.isfinite(numbers)][0]
        names = (f"tensor {t.name!r}" for t in self._tensors if t.span.start <= at < t.span.stop)
        found = "NaN" if np.isnan(self._floats[at]) else "an infinity"
        raise InputError(
            f"{next(names, 'a constant')} holds {found}; weights must be finite, "
            "so check whether training diverged"
        )

    def fractions(self, refs: Ints) -> Rationals:
        """Return the true value of each entry."""
        distinct, inverse = np.unique(refs, return_inverse=True)
        pairs = zip((~distinct).tolist(), self.finite(distinct).tolist(), strict=True)
        numbers = [self._fractions.get(at) or Fraction(nearest) for at, nearest in pairs]
        return np.array(numbers, object)[inverse.ravel()].reshape(refs.shape)

    def inexact(self, refs: Ints) -> bool:
        """Whether float64 fails to hold any of the entries."""
        return bool(self._fractions and (self._flags[~refs] & _INEXACT).any())

    def irrational(self, refs: Ints) -> bool:
        """Whether any of the entries stands for an irrational number."""
        return bool(self._fractions and (self._flags[~refs] & _IRRATIONAL).any())

    def freeze(self, refs: Ints) -> None:
        self._flags[~refs] |= _FROZEN

    def mark_trainable(self, refs: Ints) -> None:
        """Note that the stored entries among `refs` are a layer's weights or biases."""
        self._flags[~refs[refs < 0]] |= _TRAINABLE

    def parameters(self) -> tuple[Floats, tuple[Tensor, ...], Ints]:
        """Return the tunable numbers, their tensors, and each entry's place among them or -1."""
        positions = np.full(self._size, -1)
        tensors, count = [], 0
        for tensor in self._tensors:
            numbers = self._floats[tensor.span]
            flags = np.bitwise_or.reduce(self._flags[tensor.span])
            if not flags & _FROZEN and np.isfinite(numbers).all():
                span = slice(count, count + len(numbers))
                positions[tensor.span] = np.arange(span.start, span.stop)
                tensors.append(replace(tensor, span=span, trainable=bool(flags & _TRAINABLE)))
                count = span.stop
        return self._floats[: self._size][positions >= 0], tuple(tensors), positions
