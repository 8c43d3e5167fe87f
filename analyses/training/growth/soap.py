"""The SOAP optimiser (Vyas et al., 2024): Adam in the eigenbasis of Shampoo's preconditioner.

The loss is badly conditioned, since V must fall by a small amount along the flow while it changes
much across it. For matrices as small as these, whitening the gradient costs next to nothing.
"""

from collections.abc import Sequence

import numpy as np

from lyapcert.core.arrays import Floats
from lyapcert.core.network import Tensor

_MOMENTUM, _MEMORY = 0.95, 0.99
"""The decay in one step of the mean gradient, and of the means of its squares."""
_STEPS_PER_BASIS = 20


class Soap:
    """Turns gradients into steps whose entries are about 1 in size, for the trainable `tensors`."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._blocks = [(t.span, _Block(t)) for t in tensors if t.trainable]
        self._steps = 0

    def direction(self, gradient: Floats) -> Floats:
        """Return what to subtract from the parameters, for a learning rate of 1."""
        renew = self._steps % _STEPS_PER_BASIS == 0 or self._steps < _STEPS_PER_BASIS
        self._steps += 1
        step = np.zeros_like(gradient)
        for span, block in self._blocks:
            step[span] = block.direction(gradient[span], renew)
        return step * (1 - _MEMORY**self._steps) ** 0.5 / (1 - _MOMENTUM**self._steps)


class _Block:
    """One matrix: its mean gradient, and for its rows and its columns a covariance and a basis."""

    def __init__(self, tensor: Tensor) -> None:
        size = tensor.span.stop - tensor.span.start
        self._mean = np.zeros(size).reshape(tensor.shape[0] if tensor.shape else 1, -1)
        self._squares = np.zeros_like(self._mean)
        self._covariances = [np.zeros((side, side)) for side in self._mean.shape]
        self._bases = [np.eye(side) for side in self._mean.shape]

    def direction(self, gradient: Floats, renew: bool) -> Floats:
        gradient = gradient.reshape(self._mean.shape)
        self._mean += (1 - _MOMENTUM) * (gradient - self._mean)
        rows, columns = self._bases
        self._squares += (1 - _MEMORY) * ((rows.T @ gradient @ columns) ** 2 - self._squares)
        size = np.sqrt(self._squares)
        scaled = rows.T @ self._mean @ columns / (size + 1e-6 * size.max() + 1e-30)
        for axis, matrix in enumerate((gradient, gradient.T)):
            covariance = self._covariances[axis]
            covariance += (1 - _MEMORY) * (matrix @ matrix.T - covariance)
            if renew:
                basis = np.linalg.eigh(covariance)[1]
                # The squares move to the new basis as if their entries were uncorrelated.
                overlap = (basis.T @ self._bases[axis]) ** 2
                self._squares = self._squares @ overlap.T if axis else overlap @ self._squares
                self._bases[axis] = basis
        return (rows @ scaled @ columns.T).ravel()
