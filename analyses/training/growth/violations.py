"""How states violate the conditions on a sublevel set, and how that changes with the parameters.

A *point* is a column (x, w, c): a state, a value of the uncertainty, and a number in [0, 1) that
chooses among the modes that hold the state. Decrease compares V at two states: x and its successor
or, in continuous time, two states just before and after x.
"""

from dataclasses import dataclass, replace

import numpy as np

from lyapcert.analyses.training.growth.backpropagation import Activations, Array, Differentiable
from lyapcert.analyses.training.growth.networks import Model, with_output_at
from lyapcert.core.arrays import Bools, Floats, Ints
from lyapcert.core.builder import affine_graph, compose
from lyapcert.core.graph import Graph
from lyapcert.core.problem import Controller, Problem
from lyapcert.core.sets import Box
from lyapcert.encoders.conditions.lyapunov import vanishing_at
from lyapcert.encoders.dynamics import control_law, open_loop

_DIFFERENCE_STEP = 0.005
"""Half the central difference in continuous time, as a share of the distance from x*."""
_GRAZING = 0.01
"""A motion that stays in the region by less than this share of its length counts as leaving. No
bound can decide one that runs along a face, as it does where saturated inputs cancel."""
_TINY = 1e-30


@dataclass(frozen=True, eq=False)
class Motion:
    """Where the states `x` go: V is compared at `before` and `after`, which lie `duration` apart.

    Attributes:
        barred: Whether a point must lie outside the set whatever V does there, since it leaves the
            region, lies in `avoid`, or has no successor.
        control, fields: The forward passes of the controller, and of each mode on its columns.
    """

    x: Floats
    before: Floats
    after: Floats
    duration: Floats
    barred: Bools
    control: Activations | None
    fields: list[tuple[Differentiable, Ints, Activations]]

    @property
    def discrete(self) -> bool:
        return self.before is self.x


class BatchedLoop:
    """The closed loop on batches of points. A `controller` that is trained replaces the problem's.

    Args:
        frame: Maps offsets from x* to coordinates in which the set is about a unit ball.
    """

    def __init__(
        self, problem: Problem, region: Box, frame: Floats, controller: Model | None
    ) -> None:
        self.problem, self.region, self.frame = problem, region, frame
        flows = open_loop(problem)
        self._guards = [flow.guard for flow in flows]
        self._plants = [Differentiable(_frozen(flow.field)) for flow in flows]
        self.points = region.times(flows[0].uncertainty).times(Box(np.zeros(1), np.ones(1) - 1e-9))
        self._model, self.law = controller, None
        if (limits := problem.controller) is not None and controller is None:
            self.law = Differentiable(_frozen(control_law(limits)))
        elif limits is not None and controller is not None:
            network, x = controller.network, problem.equilibrium
            if controller.frame is None:
                network = replace(network, graph=with_output_at(network.graph, x, network.graph(x)))
            self.law = Differentiable(control_law(Controller(network, limits.lower, limits.upper)))

    def __call__(self, points: Floats) -> Motion:
        problem, size = self.problem, self.problem.states
        x, w, choice = points[:size], points[size:-1], points[-1]
        control = self.law(self._model.inputs(x) if self._model else x) if self.law else None
        arguments = np.vstack([x, *([control.outputs] if control else []), w])
        field, fields = np.full_like(x, np.nan), []
        for plant, columns in zip(self._plants, self._columns(x, choice), strict=True):
            if len(columns):
                whole = len(columns) == len(choice)
                fields.append(
                    (plant, columns, plant(arguments if whole else arguments[:, columns]))
                )
                field[:, slice(None) if whole else columns] = fields[-1][2].outputs
        barred = ~np.isfinite(field).all(0)
        field[:, barred] = x[:, barred]
        for obstacle in problem.avoid:
            barred |= obstacle.contains(x.T)
        lower, upper = self.region.lower[:, None], self.region.upper[:, None]
        if problem.discrete:
            radius = self.region.radius[:, None]
            beyond = (np.maximum(lower - field, field - upper) / radius).max(0)
            barred |= beyond > -_GRAZING * np.linalg.norm((field - x) / radius, axis=0).clip(
                max=0.1
            )
            return Motion(x, x, field, np.ones(len(choice)), barred, control, fields)
        relative = field / self.region.radius[:, None]
        outward = np.where(x >= upper, relative, np.where(x <= lower, -relative, -np.inf))
        barred |= outward.max(0) > -_GRAZING * np.linalg.norm(relative, axis=0)
        distance = np.linalg.norm(self.frame @ (x - problem.equilibrium[:, None]), axis=0)
        half = _DIFFERENCE_STEP * distance / (np.linalg.norm(self.frame @ field, axis=0) + _TINY)
        return Motion(x, x - half * field, x + half * field, 2 * half, barred, control, fields)

    def backward(
        self, motion: Motion, on_before: Floats, on_after: Floats, gradient: Floats
    ) -> None:
        """Add to the controller's `gradient` what weights on both ends of the motion give it."""
        if self.law is None or motion.control is None:
            return
        on_field = (
            on_after if self.problem.discrete else motion.duration / 2 * (on_after - on_before)
        )
        on_control, size = np.zeros(motion.control.outputs.shape), self.problem.states
        for plant, columns, activations in motion.fields:
            on_arguments = plant.backward(activations, on_field[:, columns], gradient[:0])
            on_control[:, columns] = on_arguments[size : size + len(on_control)]
        self.law.backward(motion.control, np.nan_to_num(on_control), gradient)

    def _columns(self, x: Floats, choice: Floats) -> list[Ints]:
        """Return the columns on which each mode acts."""
        if len(self._guards) == 1:
            return [np.arange(len(choice))]
        holds = np.array([(guard(x.T) <= 0).all(1) for guard in self._guards])
        chosen = holds & (holds.cumsum(0) == 1 + np.floor(choice * holds.sum(0)))
        return [np.flatnonzero(row) for row in chosen]


class BatchedLyapunov:
    """V on batches of states, less its value at x* and in units of `level`."""

    def __init__(self, model: Model, level: float) -> None:
        graph = model.network.graph
        graph = vanishing_at(graph, model.centre) if model.frame is None else graph
        self.function = Differentiable(compose(graph, affine_graph(np.eye(1) / level)), model.dtype)
        self._model = model

    def __call__(self, x: Floats) -> Floats:
        return self.function(self._model.inputs(x)).outputs[0].astype(float)

    def along(self, motion: Motion, *others: Floats) -> tuple[Change, Floats, Activations]:
        """Return V at both ends of `motion` and at `others`, and the pass that gave them."""
        states = np.hstack([motion.before, motion.after, *others])
        activations, count = self.function(self._model.inputs(states)), len(motion.barred)
        before, after, rest = np.split(activations.outputs[0].astype(float), [count, 2 * count])
        return Change(motion, before, after), rest, activations

    def backward(self, activations: Activations, weights: Floats, gradient: Floats) -> Array:
        """Add to `gradient` that of `weights @ V`, and return its gradient in the states."""
        on_inputs = self.function.backward(activations, weights[None], gradient)
        return on_inputs if self._model.frame is None else self._model.frame.T @ on_inputs


@dataclass(frozen=True, eq=False)
class Change:
    """V at both ends of a `motion`."""

    motion: Motion
    before: Floats
    after: Floats

    @property
    def value(self) -> Floats:
        """V at the points themselves."""
        return self.before if self.motion.discrete else (self.before + self.after) / 2

    @property
    def height(self) -> Floats:
        """log V, which is zero on the edge of the set."""
        return np.log(np.maximum(self.value, _TINY))

    @property
    def rate(self) -> Floats:
        """About d log V / dt, but bounded, and defined where V is not positive."""
        return 2 * (self.after - self.before) / self._size / self.motion.duration

    def pulled_back(self, on_value: Floats, on_rate: Floats) -> tuple[Floats, Floats]:
        """Turn weights on `value` and on `rate` into weights on V `before` and `after`."""
        common = 2 * on_rate / self._size / self.motion.duration
        ratio = (self.after - self.before) / self._size
        share = 1.0 if self.motion.discrete else 0.5
        return (
            share * on_value - common * (1 + ratio * np.sign(self.before)),
            (1 - share) * on_value + common * (1 - ratio * np.sign(self.after)),
        )

    @property
    def _size(self) -> Floats:
        return np.abs(self.before) + np.abs(self.after) + _TINY


def required_rate(problem: Problem) -> float:
    """Return the problem's eps2 in the terms of `Change.rate`."""
    eps2 = problem.eps2 or 0.0
    return 2 * eps2 / (2 - eps2) if problem.discrete else eps2


def _frozen(graph: Graph) -> Graph:
    return replace(graph, stages=tuple(replace(stage, origin={}) for stage in graph.stages))
