"""The design variables, which are the parameters of V and of the controller as one vector.

Also how far a trained network is from its original.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lyapcert.analyses.training.constraints import EquilibriumConstraints, unchanged_at
from lyapcert.core.arrays import Floats
from lyapcert.core.builder import Builder
from lyapcert.core.graph import Graph
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.sets import Directions
from lyapcert.encoders.conditions.lyapunov import vanishing_at
from lyapcert.encoders.dynamics import Flow, closed_loop

_CONTROLLER_SHARE = 0.25
"""The controller drives the real system, so moving it costs more than moving V."""
_SAMPLES = 4096


@dataclass(frozen=True, eq=False)
class Design:
    """What training may change: V, and then the controller if it is tuned.

    A *step* is measured in `scales`, so that its length is a change relative to each tensor.
    """

    problem: Problem
    parts: tuple[EquilibriumConstraints, ...]

    @cached_property
    def start(self) -> Floats:
        return np.concatenate([part.network.parameters for part in self.parts])

    @cached_property
    def scales(self) -> Floats:
        return np.concatenate([part.scales for part in self.parts])

    @cached_property
    def lyapunov(self) -> Graph:
        """V less its value at x*, which is a constant if a constraint holds it."""
        own, x = self.parts[0], self.problem.equilibrium
        graph = own.network.graph
        if own.held_outputs == 0:
            biased = graph.biased or any("bias" in stage.origin for stage in graph.stages)
            return vanishing_at(graph, x) if x.any() or biased else graph
        if (offset := own.targets[0]) == 0:
            return graph
        builder = Builder(graph.inputs)
        value = builder.call(graph, builder.input)
        return builder.finish(builder.combine((1.0, value), bias=-offset))

    @cached_property
    def flows(self) -> tuple[Flow, ...]:
        problem = self.problem
        if problem.dynamics is not None:
            problem = replace(problem, dynamics=_renumbered(problem.dynamics, None))
        if problem.controller is not None:
            first = len(self.parts[0].scales) if len(self.parts) > 1 else None
            problem = problem.with_controller(_renumbered(problem.controller.network, first))
        return closed_loop(problem)

    def project(self, gradients: Floats, parameters: Floats) -> Floats:
        """Turn rows of gradients into gradients along the steps that keep the constraints."""
        pieces = zip(self.split(gradients * self.scales), self.split(parameters), strict=True)
        return np.hstack([p.project(*piece) for p, piece in zip(self.parts, pieces, strict=True)])

    def restore(self, parameters: Floats) -> Floats:
        """Return the nearest parameters that keep the constraints."""
        pieces = zip(self.parts, self.split(parameters), strict=True)
        return np.concatenate([part.restore(piece) for part, piece in pieces])

    def reduced_gradient(self, gradient: Floats, parameters: Floats) -> Floats:
        """Turn the gradient of f(parameters) into that of f(restore(parameters))."""
        pieces = zip(self.parts, self.split(gradient), self.split(parameters), strict=True)
        return np.concatenate([part.reduced_gradient(*piece) for part, *piece in pieces])

    def stored(self, parameters: Floats) -> tuple[Network, Network | None]:
        """Return V and the tuned controller, rounded as their files would hold them."""
        pieces = zip(self.parts, self.split(parameters), strict=True)
        network, *controller = (part.stored(piece) for part, piece in pieces)
        return network, controller[0] if controller else None

    @cached_property
    def size(self) -> float:
        """The length of a step that changes every tensor by about as much as it holds."""
        return math.sqrt(np.count_nonzero(self.scales) or 1)

    def displacement(self, parameters: Floats) -> Floats:
        """Return the step from the start to `parameters`."""
        change = parameters - self.start
        return np.divide(change, self.scales, out=np.zeros_like(change), where=self.scales > 0)

    def distance(self, parameters: Floats) -> float:
        """Return the length of the displacement, as a share of `size`."""
        return float(np.linalg.norm(self.displacement(parameters))) / self.size

    def split(self, array: Floats) -> list[Floats]:
        """Divide the last axis among the networks."""
        return np.split(array, [len(part.scales) for part in self.parts[:-1]], axis=-1)


def design(problem: Problem, network: Network, tune_controller: bool) -> Design:
    """Return the design of `network`, and of the problem's controller if that is to be tuned."""
    parts = [unchanged_at(network, problem.equilibrium, tensor_scales(network))]
    if tune_controller and problem.controller is not None:
        policy = problem.controller.network
        parts.append(
            unchanged_at(policy, problem.equilibrium, _CONTROLLER_SHARE * tensor_scales(policy))
        )
    return Design(problem, tuple(parts))


def sample(problem: Problem, rng: np.random.Generator, count: int, nearest: float = 1.0) -> Floats:
    """Return states of the region, half of them drawn in to as little as `nearest` of its size."""
    centre = problem.equilibrium
    if problem.region is None:
        return centre + Directions(problem.states).sample(rng, count)
    shrink = nearest ** (rng.uniform(-1, 1, (count, 1)).clip(0) ** 2)
    return centre + shrink * (problem.region.sample(rng, count) - centre)


def amplified(network: Network, factor: float) -> Network:
    """Return `network` with the weights of its last trainable layer multiplied by `factor`."""
    free = np.append(tensor_scales(network) > 0, False)
    parameters = network.parameters.copy()
    for stage in network.graph.stages[::-1]:
        origin = stage.origin.get("weight", np.empty(0, np.int64))
        if free[origin].any():
            parameters[origin[free[origin]]] *= factor
            break
    with np.errstate(over="ignore"):
        scaled = network.with_parameters(parameters)
    return scaled if np.isfinite(scaled.parameters).all() else network


def tensor_scales(network: Network) -> Floats:
    """Return the root mean square of each parameter's tensor, or of all where that is zero.

    A tensor that is no layer's weight or bias gets a scale of zero, which freezes it.
    """
    values = network.parameters
    scales = np.full(len(values), np.sqrt(np.mean(values**2)) if values.any() else 1.0)
    for tensor in network.tensors:
        if not tensor.trainable:
            scales[tensor.span] = 0.0
        elif values[tensor.span].any():
            scales[tensor.span] = np.sqrt(np.mean(values[tensor.span] ** 2))
    return scales * _crowding(network)


def _crowding(network: Network) -> Floats:
    """Return factors that slow the first layer's kinks to a few times the angle between them.

    A step is predicted well only while the kinks keep their order.
    """
    graph, factors = network.graph, np.ones(len(network.parameters) + 1)
    first = next((stage for stage in graph.stages if stage.bends.any()), None)
    if first is not None and graph.inputs > 1:
        spacing = min(1.0, 8 * first.size ** (-1 / (graph.inputs - 1)))
        for origin in first.origin.values():
            factors[origin] = spacing
    return factors[:-1]


def _renumbered(network: Network, first: int | None) -> Network:
    """Move the parameters of `network` to start at `first`, or freeze them."""
    count = len(network.parameters)
    positions = np.full(count, -1) if first is None else first + np.arange(count)
    return replace(network, graph=network.graph.with_origins(positions))


@dataclass(frozen=True)
class Movement:
    """The difference between a network and its tuned form.

    Attributes:
        weights: The 2-norm of the change of the trainable numbers, over that of the numbers.
        largest_weight: The largest change of any one of them; inf if the network was replaced.
        outputs: The 2-norm of the change of the outputs at sampled states, over that of the
            outputs' distance from their value at x*.
        largest_output: The largest change of an output at those states.
    """

    weights: float
    largest_weight: float
    outputs: float
    largest_output: float

    def describe(self, subject: str) -> str:
        """Return a sentence about `subject`."""
        if not self.largest_weight:
            return f"{subject} is unchanged."
        if self.largest_weight == np.inf:
            return (
                f"{subject} was replaced by a new network, whose outputs differ by at most "
                f"{self.largest_output:.2g} at sampled states."
            )
        return (
            f"{subject} moved by {100 * self.weights:.3g}% in its weights (at most "
            f"{self.largest_weight:.2g} each) and by {100 * self.outputs:.3g}% in its outputs (at "
            f"most {self.largest_output:.2g} at sampled states)."
        )


def movement(problem: Problem, before: Network, after: Network) -> Movement:
    """Compare two forms of one network, with outputs taken in the region or on the unit box."""
    x = sample(problem, np.random.default_rng(0), _SAMPLES)
    weights = before.parameters.copy()
    for tensor in before.tensors:
        weights[tensor.span] *= tensor.trainable
    outputs, same = before.graph(x), after.parameters.shape == before.parameters.shape
    return Movement(
        *(_sizes(after.parameters - before.parameters, weights) if same else (np.inf, np.inf)),
        *_sizes(after.graph(x) - outputs, outputs - before.graph(problem.equilibrium)),
    )


def _sizes(change: Floats, reference: Floats) -> tuple[float, float]:
    if not change.any():
        return 0.0, 0.0
    size = float(np.linalg.norm(reference))
    relative = float(np.linalg.norm(change)) / size if size else np.inf
    return relative, float(np.abs(change).max())
