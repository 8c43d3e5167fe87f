"""The networks that growth trains: its own V and controller, or the user's with their graphs kept.

Its own read y, the offset from x* in coordinates that make the basin round:

    V = |M y|^2 + |phi(y) - phi(0)|^2        u = u* + K y + psi(y) - psi(0)

phi and psi are small tanh networks. Whatever the weights, V is positive and x* stays at rest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import DTypeLike

from lyapcert.adapters.onnx.writer import as_written
from lyapcert.analyses.training.constraints import (
    EquilibriumConstraints,
    kinks_through,
    stationary_at,
)
from lyapcert.analyses.training.design import tensor_scales
from lyapcert.core.arrays import Floats, Ints
from lyapcert.core.builder import Builder, affine_graph, compose
from lyapcert.core.derivatives import output_gradients
from lyapcert.core.functions import FUNCTIONS
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.network import Network, Tensor
from lyapcert.core.problem import Problem
from lyapcert.core.units import Smooth, TwoSlope, Unit

_FEATURES = 8
"""The outputs of phi."""
_POLICY_WIDTH = 16
_NEWTON_STEPS = 4
_HEADROOM = 10.0
"""How far above a stated eps1 the samples of V are put."""


@dataclass(frozen=True, eq=False)
class Model:
    """A `network` of y = `frame @ (x - centre)`, or with no frame of x itself.

    Attributes:
        scales: How far a step of size 1 moves each parameter.
        constraints: For a V, what keeps its kinks on x*, or its gradient there at zero.
        degree: The power of the distance from x* as which a V grows.
    """

    network: Network
    scales: Floats
    centre: Floats
    frame: Floats | None = None
    constraints: EquilibriumConstraints | None = None
    degree: int = 2

    @classmethod
    def given_lyapunov(cls, network: Network, centre: Floats) -> Model:
        scales = tensor_scales(network)
        if len(through := kinks_through(network, centre)):
            kinks = EquilibriumConstraints.of(network, centre, scales, np.empty(0), through)
            degree = 1 if len(through) >= len(centre) else 2
            return cls(network, scales, centre, constraints=kinks.by_biases(), degree=degree)
        flat = stationary_at(network, centre, scales) if network.graph.smooth else None
        return cls(network, scales, centre, constraints=flat)

    @property
    def dtype(self) -> DTypeLike:
        """The type in which it is trained. x itself may be too large for float32."""
        return np.float64 if self.frame is None else np.float32

    def reduced_gradient(self, gradient: Floats, parameters: Floats) -> Floats:
        held = self.constraints
        return held.reduced_gradient(gradient, parameters) if held else gradient

    def restored(self, parameters: Floats) -> Floats:
        return self.constraints.restore(parameters) if self.constraints else parameters

    def inputs(self, x: Floats) -> Floats:
        """Return what the network reads for the columns `x`."""
        return x if self.frame is None else self.frame @ (x - self.centre[:, None])

    def with_parameters(self, parameters: Floats) -> Model:
        stored = self.constraints.stored if self.constraints else self.network.with_parameters
        return replace(self, network=stored(parameters))

    @property
    def of_states(self) -> Network:
        """The network as a function of x."""
        if self.frame is None:
            return self.network
        shift = [affine_graph(np.eye(len(self.centre)), -self.centre)] if self.centre.any() else []
        graph = compose(*shift, affine_graph(self.frame), self.network.graph)
        return replace(self.network, graph=graph)


class _Layers:
    """A builder whose weights are parameters. A layer's bias is the last column of its tensor."""

    def __init__(self, inputs: int) -> None:
        self.builder = Builder(inputs)
        self._values: list[Floats] = []
        self._tensors: list[Tensor] = []

    def parameter(self, matrix: Floats) -> Ints:
        """Register a trainable matrix, and return the positions of its entries."""
        start = sum(map(len, self._values))
        span = slice(start, start + matrix.size)
        self._values.append(matrix.ravel())
        self._tensors.append(Tensor(f"layer{len(self._tensors)}", matrix.shape, matrix.dtype, span))
        return np.arange(span.start, span.stop).reshape(matrix.shape)

    def layer(self, reads: Ints, positions: Ints, unit: Unit | None = None) -> Ints:
        size, values = len(positions), np.concatenate(self._values)
        weight, bias = positions[:, : len(reads)], positions[:, len(reads) :].ravel()
        origin = {"weight": weight.ravel()} | ({"bias": bias} if len(bias) else {})
        offset = values[bias] if len(bias) else np.zeros(size)
        unit = unit or TwoSlope.identity(size)
        return self.builder.add(Stage(reads, values[weight], offset, unit, origin=origin))

    def centred_perceptron(self, widths: Sequence[int], rng: np.random.Generator) -> Ints:
        """Add h(y) - h(0), where h has random tanh layers."""
        builder = self.builder
        branches = [builder.input, builder.constant(np.zeros(len(builder.input)))]
        for width in widths:
            inputs = len(branches[0])
            matrix = rng.normal(size=(width, inputs + 1)) * np.append([inputs**-0.5] * inputs, 0.5)
            positions = self.parameter(matrix)
            branches = [self.layer(b, positions, Smooth(FUNCTIONS["tanh"])) for b in branches]
        return builder.combine((1.0, branches[0]), (-1.0, branches[1]))

    def finish(self, output: Ints, name: str) -> Network:
        parameters, tensors = np.concatenate(self._values), tuple(self._tensors)
        return Network(self.builder.finish(output), name, parameters=parameters, tensors=tensors)


def lyapunov_model(
    P: Floats, centre: Floats, frame: Floats, widths: Sequence[int], rng: np.random.Generator
) -> Model:
    """Return a V that starts close to the quadratic of `P`. Without `widths` it has no phi."""
    layers, square = _Layers(len(centre)), Smooth(FUNCTIONS["square"])
    root = np.linalg.cholesky(P).T @ np.linalg.inv(frame)
    squares = [layers.layer(layers.builder.input, layers.parameter(root), square)]
    if widths:
        hidden = layers.centred_perceptron(widths, rng)
        last = 0.1 * rng.normal(size=(_FEATURES, len(hidden))) / len(hidden) ** 0.5
        squares.append(layers.layer(hidden, layers.parameter(last), square))
    terms = np.concatenate(squares)
    network = layers.finish(layers.builder.affine(terms, np.ones((1, len(terms)))), "V")
    return Model(network, np.ones(len(network.parameters)), centre, frame)


def controller_model(
    K: Floats,
    resting: Floats,
    room: Floats,
    centre: Floats,
    frame: Floats,
    rng: np.random.Generator,
) -> Model:
    """Return a controller that starts as u* - K (x - x*). Its inputs are about `room` in size."""
    layers = _Layers(len(centre))
    hidden = layers.centred_perceptron([_POLICY_WIDTH], rng)
    gain = -K @ np.linalg.inv(frame) / room[:, None]
    last = layers.parameter(np.hstack([gain, np.zeros((len(K), _POLICY_WIDTH))]))
    shares = layers.layer(np.append(layers.builder.input, hidden), last)
    output = layers.builder.combine((room, shares), bias=resting)
    network = layers.finish(output, "the controller")
    return Model(network, np.ones(len(network.parameters)), centre, frame)


def round_frame(states: Floats, centre: Floats) -> Floats:
    """Return a matrix that maps the offsets of uniform `states` of a set to about a unit ball."""
    offsets = states - centre
    moments = offsets.T @ offsets * (len(centre) + 2) / len(states)
    return np.linalg.inv(np.linalg.cholesky(moments))


def written_lyapunov(problem: Problem, model: Model, states: Floats) -> tuple[Network, float]:
    """Return V as written, and the factor that lifts growth's own above eps1 at the `states`."""
    network, factor = model.of_states, 1.0
    if model.frame is not None and problem.eps1:
        least = network.graph(states)[:, 0] / np.abs(states - problem.equilibrium).sum(1) ** 2
        factor = 2.0 ** max(0, math.ceil(math.log2(_HEADROOM * problem.eps1 / least.min())))
        network = replace(network, graph=compose(network.graph, affine_graph(factor * np.eye(1))))
    return as_written(network), factor


def written_controller(problem: Problem, model: Model) -> Network:
    """Return the controller as written, with the output at x* that the problem's own has."""
    network, x = model.of_states, problem.equilibrium
    if model.frame is None and problem.controller is not None:
        network = corrected(network, x, problem.controller.network.graph(x))
    return as_written(network)


def with_output_at(graph: Graph, x: Floats, output: Floats) -> Graph:
    """Return graph(.) - graph(x) + output. Both terms keep the origins of their weights."""
    builder = Builder(graph.inputs)
    terms = builder.call(graph, builder.input), builder.call(graph, builder.constant(x))
    return builder.finish(builder.combine((1.0, terms[0]), (-1.0, terms[1]), bias=output))


def corrected(network: Network, x: Floats, output: Floats) -> Network:
    """Return `network` with its last biases moved so that it gives `output` at `x`."""
    free = np.append(tensor_scales(network) > 0, False)
    layers = [
        stage.origin["bias"] for stage in network.graph.stages[::-1] if "bias" in stage.origin
    ]
    biases = next((at[free[at]] for at in layers if np.any(free[at])), np.empty(0, np.int64))
    for _ in range(_NEWTON_STEPS):
        if np.allclose(network.graph(x), output, rtol=1e-14, atol=1e-15):
            break
        rows = output_gradients(network.graph, x, len(network.parameters))
        parameters = network.parameters.copy()
        parameters[biases] -= np.linalg.lstsq(rows[:, biases], network.graph(x) - output)[0]
        network = network.with_parameters(parameters)
    return network
