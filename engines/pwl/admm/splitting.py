"""The relaxation as two sets that are easy to project on: the units' hulls, and their equations.

A point is a tensor (inputs + 2 units, objectives): the inputs, the units' values, then their z.
Each coordinate is centred, and scaled by its range and by the root of its layer's width, which
makes the primal and dual variables of all layers comparable. Constant signals are left out.
"""

import warnings
from collections.abc import Callable

import numpy as np
import torch
from scipy.sparse import csr_array, diags_array, hstack, vstack
from torch import Tensor

from lyapcert.core.arrays import Floats, Matrix, dense
from lyapcert.encoders.relaxation import Layer, Layers

_MOST_FACTORED_UNITS = 4096
_MOST_DENSE_ENTRIES = 2**24
_CONJUGATE_STEPS = 2


class Splitting:
    """The scaled problem of `layers`, in float32 on `device`."""

    def __init__(self, layers: Layers, device: torch.device) -> None:
        self.device = device
        inner = layers[:-1]
        self._varying = np.concatenate([layer.values.lower < layer.values.upper for layer in inner])
        self._centre = np.concatenate([layer.values.centre for layer in inner])
        self._scale = np.concatenate([_scales(layer) for layer in inner])[self._varying]
        self._width = layers[0].size
        self.inputs = int(self._varying[: self._width].sum())
        self.signals = len(self._scale)
        units, unit_scale = self._varying[self._width :], self._scale[self.inputs :]

        weight = vstack([_joint_weight(layer, inner) for layer in layers[1:]], format="csr")
        self._last = weight[len(units) :]
        weight = weight[: len(units)][units]
        outline = np.hstack([_outline(layer) for layer in layers[1:-1]])[:, units]
        z_centre, bias, unstable, *corners = outline
        offset = (weight @ self._centre + bias - z_centre) / unit_scale
        weight = diags_array(1 / unit_scale) @ weight[:, self._varying] @ diags_array(self._scale)
        self._equations = _Equations(csr_array(weight), self.tensor)
        self._offset = self.tensor(offset[:, None])
        vertices = np.reshape(corners, (2, 3, -1, 1)) / unit_scale[:, None]
        self._hulls = _Triangles(self.tensor(vertices), self.tensor(unstable[:, None]))
        self._radius = 0.5 / max(self.inputs, 1) ** 0.5

    def tensor(self, array: Matrix) -> Tensor:
        """Move a dense or sparse matrix to the device."""
        if isinstance(array, np.ndarray):
            return torch.tensor(array, dtype=torch.float32, device=self.device)
        array = array.sorted_indices()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            return torch.sparse_csr_tensor(
                torch.from_numpy(array.indptr.astype(np.int32)),
                torch.from_numpy(array.indices.astype(np.int32)),
                torch.from_numpy(array.data),
                array.shape,
                dtype=torch.float32,
                device=self.device,
                check_invariants=True,
            )

    def cost(self, objective: Floats) -> Floats:
        """Return the gradient of each objective in the scaled inputs and values, one a column."""
        return ((objective @ self._last)[:, self._varying] * self._scale).T

    def onto_hulls(self, point: Tensor) -> Tensor:
        """Project on the box and on each unit's triangle."""
        x, values, z = point.tensor_split([self.inputs, self.signals])
        z, values = self._hulls.nearest(torch.stack([z, values]))
        return torch.cat([x.clamp(-self._radius, self._radius), values, z])

    def onto_equations(self, point: Tensor, guess: Tensor) -> tuple[Tensor, Tensor]:
        """Project on z = W v + b. Return the move in z too, which is the next call's `guess`."""
        values, z = point.tensor_split([self.signals])
        move = self._equations.solve(self._equations.weight @ values + self._offset - z, guess)
        return torch.cat([values - self._equations.transpose @ move, z + move]), move

    def values(self, point: Tensor) -> Floats:
        """Return the unscaled inputs and values of a point, (objectives, signals)."""
        values = np.tile(self._centre, (point.shape[1], 1))
        values[:, self._varying] += _array(point[: self.signals]).T * self._scale
        return values

    def multipliers(self, scaled: Tensor) -> Floats:
        """Return the unscaled multipliers of the equations, (objectives, hidden units)."""
        units = self._varying[self._width :]
        multipliers = np.zeros((scaled.shape[1], len(units)))
        multipliers[:, units] = _array(scaled).T / self._scale[self.inputs :]
        return multipliers


class _Equations:
    """Solves (I + W W') m = r, for all layers at once.

    Dense layers get a cached inverse. Convolutions stay sparse, and take a few conjugate gradient
    steps from the previous solution, which is close once the iteration settles.
    """

    def __init__(self, weight: csr_array, tensor: Callable[[Matrix], Tensor]) -> None:
        units, signals = weight.shape
        self._inverse = None
        if units <= _MOST_FACTORED_UNITS and units * signals <= _MOST_DENSE_ENTRIES:
            full = dense(weight)
            self.weight, self.transpose = tensor(full), tensor(np.ascontiguousarray(full.T))
            self._inverse = tensor(np.linalg.inv(np.eye(units) + full @ full.T))
        else:
            self.weight, self.transpose = tensor(weight), tensor(csr_array(weight.T))

    def solve(self, side: Tensor, guess: Tensor) -> Tensor:
        if self._inverse is not None:
            return self._inverse @ side
        direction = residual = side - self._apply(guess)
        size = residual.square().sum(0)
        for _ in range(_CONJUGATE_STEPS):
            image = self._apply(direction)
            length = size / (direction * image).sum(0).clamp_min(1e-30)
            guess, residual = guess + length * direction, residual - length * image
            previous, size = size, residual.square().sum(0)
            direction = residual + size / previous.clamp_min(1e-30) * direction
        return guess

    def _apply(self, m: Tensor) -> Tensor:
        return m + self.weight @ (self.transpose @ m)


class _Triangles:
    """One triangle for each unit, from `vertices` (z or value, 3, units, 1). Most are flat."""

    def __init__(self, vertices: Tensor, solid: Tensor) -> None:
        self._start, self._edge = vertices, vertices.roll(-1, 1) - vertices
        self._along = self._edge / self._edge.square().sum(0).clamp_min(1e-30)
        normal = torch.stack([-self._edge[1], self._edge[0]])
        self._inward = normal * (normal[:, 0] * self._edge[:, 1]).sum(0).sign() * solid

    def nearest(self, point: Tensor) -> Tensor:
        """Project (z or value, units, objectives): on the nearest edge, unless it is inside."""
        offset = point[:, None] - self._start
        miss = offset - _dot(offset, self._along).clamp(0, 1) * self._edge
        distance = _dot(miss, miss)
        best = torch.where(distance[0] <= distance[1], miss[:, 0], miss[:, 1])
        best = torch.where(torch.minimum(distance[0], distance[1]) <= distance[2], best, miss[:, 2])
        return point - best * (_dot(offset, self._inward).amin(0) <= 0)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return torch.addcmul(first[0] * second[0], first[1], second[1])


def _array(tensor: Tensor) -> Floats:
    return tensor.cpu().numpy().astype(float)


def _scales(layer: Layer) -> Floats:
    count = (layer.values.lower < layer.values.upper).sum()
    return (layer.z.upper - layer.z.lower) * np.sqrt(count)


def _outline(layer: Layer) -> Floats:
    """Return rows: the centre of z, the bias, instability, and the centred vertices."""
    z = np.array([layer.z.lower, np.clip(0.0, layer.z.lower, layer.z.upper), layer.z.upper])
    vertices = [z - layer.z.centre, layer.activation(z) - layer.values.centre]
    return np.vstack([layer.z.centre, layer.bias, layer.unstable, *vertices])


def _joint_weight(layer: Layer, sources: Layers) -> csr_array:
    """Return the weight of `layer` on all the values of `sources`."""
    shapes = [(layer.size, source.size) for source in sources]
    return hstack([csr_array(layer.links.get(i, shape)) for i, shape in enumerate(shapes)], "csr")
