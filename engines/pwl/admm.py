"""DeepSplit (Chen et al., 2022): the linear relaxation solved by ADMM, in torch.

The relaxation is split into two sets that are easy to project on: the units' hulls, and their
equations. The iteration has Peaceman-Rachford form, with Halpern's anchoring and restarts.

A point is a tensor (inputs + 2 units, objectives): the inputs, the units' values, then their z.
Each coordinate is centred, and scaled by its range and by the root of its layer's width, which
makes the primal and dual variables of all layers comparable. Constant signals are left out.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from scipy.sparse import csr_array, diags_array, hstack, vstack
from torch import Tensor

from lyapcert.core.arrays import Floats, Matrix, dense
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.encoders.relaxation import Layers, RelaxedLayer, hidden_spans
from lyapcert.engines.bounds.crown import crown, dual_bound

_ROUND = 40
"""Iterations between restarts."""
_MOST_FACTORED_UNITS, _MOST_DENSE_ENTRIES = 4096, 2**24
"""Up to this size the equations get a dense inverse."""
_CONJUGATE_STEPS = 2


def usable_device(name: str) -> torch.device:
    """Return the torch device called `name`, or raise `InputError` if it cannot hold a tensor."""
    try:
        torch.zeros(1, device=name).cpu()
    except (AssertionError, ImportError, NotImplementedError, RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"device {name!r} cannot be used ({cause}). Try 'cpu'.") from None
    return torch.device(name)


@np.errstate(over="ignore", invalid="ignore")
def admm(
    layers: Layers,
    objective: Matrix,
    budget: Budget,
    *,
    device: str | torch.device = "cpu",
    tolerance: float = 5e-4,
    rounds: int = 100,
) -> Floats:
    """Bound each row of `objective` times the outputs, by the optimum of the linear relaxation.

    The iterates are float32 and prove nothing. After each round their multipliers go through
    `dual_bound`, so the result is valid whenever the iteration stops, and no looser than CROWN's.
    It stops once every bound is within a relative `tolerance` of a feasible point's objective.
    """
    objective = dense(objective)
    upper = crown(layers, objective, budget)
    if not np.isfinite(upper).all() or not any(layer.unstable.any() for layer in layers):
        return upper
    lower = np.full(len(upper), -np.inf)
    with _threads(budget.threads):
        iterates = _iterates(_Splitting(layers, torch.device(device)), objective, budget)
        for count, (values, multipliers) in zip(range(rounds), iterates, strict=False):
            upper = np.minimum(upper, _proved(layers, objective, multipliers))
            lower = np.fmax(lower, _attained(layers, objective, values))
            closed = upper - lower <= tolerance * np.abs(upper)
            budget.progress(
                f"ADMM round {count + 1}: {closed.sum()} of {len(upper)} bounds converged"
            )
            if closed.all():
                break
    return upper


@contextmanager
def _threads(most: int) -> Iterator[None]:
    """Limit torch, which may have been imported only after the caller limited other libraries."""
    before = torch.get_num_threads()
    torch.set_num_threads(min(before, most))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _iterates(
    splitting: _Splitting, objective: Floats, budget: Budget
) -> Iterator[tuple[Floats, Floats]]:
    """Yield the values and the multipliers after each round, until the budget ends."""
    cost = splitting.cost(objective)
    # With this scaling of the cost, and that of the variables, a penalty of 1 needs no tuning.
    sizes = np.linalg.norm(cost, axis=0) + np.finfo(float).tiny
    units = splitting.signals - splitting.inputs
    pull = splitting.tensor(np.vstack([cost / sizes, np.zeros((units, len(sizes)))]))
    anchor, move = torch.zeros_like(pull), torch.zeros_like(pull[:units])
    while not budget.expired:
        state = anchor
        for step in range(_ROUND):
            point = splitting.onto_hulls(state + pull)
            projected, move = splitting.onto_equations(2 * point - state, move)
            if step == _ROUND - 1 or budget.expired:
                break
            state = torch.lerp(state.add(projected - point, alpha=2), anchor, 1 / (step + 2))
        anchor = state + projected - point
        yield splitting.values(point), splitting.multipliers(-move) * sizes[:, None]


def _proved(layers: Layers, objective: Floats, multipliers: Floats) -> Floats:
    """Bound with the `multipliers`, each moved to the nearest that is best for its own unit."""
    spans = hidden_spans(layers)

    def rule(index: int, a: Matrix) -> Floats:
        layer = layers[index]
        free = (a * layer.bend < 0) & layer.unstable
        nearest = multipliers[:, spans[index]].clip(a * layer.right, a * layer.left)
        return np.where(free, nearest, a * layer.chord)

    return dual_bound(layers, objective, rule).upper


def _attained(layers: Layers, objective: Floats, iterate: Floats) -> Floats:
    """Return the objectives at feasible points of the relaxation, near the rows of `iterate`."""
    x, hidden = np.split(iterate, [layers[0].size], axis=1)
    values = [x.clip(layers[0].z.lower, layers[0].z.upper)]
    for index, span in hidden_spans(layers).items():
        layer = layers[index]
        z = layer.inputs(values)
        exact, chord = layer.activation(z), layer.chord * z + layer.intercept
        values.append(hidden[:, span].clip(np.minimum(exact, chord), np.maximum(exact, chord)))
    return (objective * layers[-1].inputs(values)).sum(1)


class _Splitting:
    """The scaled problem of `layers`, in float32 on `device`."""

    def __init__(self, layers: Layers, device: torch.device) -> None:
        self.device = device
        inner = layers[:-1]
        self._varying = np.concatenate([layer.values.free for layer in inner])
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


def _scales(layer: RelaxedLayer) -> Floats:
    count = layer.values.dimension
    return (layer.z.upper - layer.z.lower) * np.sqrt(count)


def _outline(layer: RelaxedLayer) -> Floats:
    """Return rows: the centre of z, the bias, instability, and the centred vertices."""
    z = np.array([layer.z.lower, np.clip(0.0, layer.z.lower, layer.z.upper), layer.z.upper])
    vertices = [z - layer.z.centre, layer.activation(z) - layer.values.centre]
    return np.vstack([layer.z.centre, layer.bias, layer.unstable, *vertices])


def _joint_weight(layer: RelaxedLayer, sources: Layers) -> csr_array:
    """Return the weight of `layer` on all the values of `sources`."""
    shapes = [(layer.size, source.size) for source in sources]
    return hstack([csr_array(layer.links.get(i, shape)) for i, shape in enumerate(shapes)], "csr")
