"""Holding V's kinks and the controller's output at x* while an optimizer moves the weights.

The optimizer is the user's, so its steps cannot be constrained. The biases are reset after them
instead, which makes those biases functions of the other parameters.
"""

from dataclasses import dataclass, replace

import numpy as np

from lyapcert.analyses.repair.pins import Pins, kinks_through, pin_signals
from lyapcert.core.arrays import Bools, Floats, Ints
from lyapcert.core.graph import Graph
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.engines.pwl.pieces import held, output_gradients, parameter_gradients

_DUST = 1e-12


@dataclass(frozen=True, eq=False)
class Anchors:
    """The `pins` of one network, and the positions of the `biases` that may be reset for them."""

    pins: Pins
    biases: Ints

    def restore(self, parameters: Floats) -> Floats:
        """Return `parameters` with the least change of biases that keeps the pins."""
        if not len(self.biases):
            return parameters
        graph = self._of_biases(self.pins.graph.with_parameters(parameters), len(parameters))
        pins = replace(self.pins, graph=graph, scales=np.ones(len(self.biases)))
        restored, before = parameters.copy(), parameters[self.biases]
        after = pins.restore(before)
        # At the origin a pin asks for a bias of exactly zero.
        restored[self.biases] = _without_dust(after, after - before)
        return restored

    def carry(self, gradient: Floats, parameters: Floats) -> Floats:
        """Turn the gradient of a function into that of the function after `restore`."""
        if not len(self.biases):
            return gradient
        graph, x, count = self.pins.graph.with_parameters(parameters), self.pins.x, len(gradient)
        normals = output_gradients(self._of_biases(graph, count), x, len(self.biases))
        multipliers = np.linalg.lstsq(normals.T, gradient[self.biases])[0].astype(float)
        pull = parameter_gradients(graph, held(graph, x[None], multipliers[None]), count)[0]
        # Adam would blow the rounding that is left in a determined bias up to a full step.
        return _without_dust(gradient - pull, pull)

    def _of_biases(self, graph: Graph, count: int) -> Graph:
        positions = np.full(count, -1)
        positions[self.biases] = np.arange(len(self.biases))
        return graph.with_origins(positions)


def anchor(network: Network, x: Floats, kinks: Ints, outputs: Floats, writable: Bools) -> Anchors:
    """Hold the `kinks` of `network` on `x`, and its first outputs there to `outputs`."""
    signals = network.graph.outputs[: len(outputs)]
    pins = pin_signals(network, x, np.ones(len(writable)), signals, kinks)
    pins = replace(pins, targets=np.append(outputs, np.zeros(len(kinks))))
    return Anchors(pins, _biases(pins.graph, writable))


def kinks_to_hold(problem: Problem, lyapunov: Network) -> Ints:
    """Return the kinks that V has at x*, or all of its kinks if those cannot be enough.

    With fewer of them than states, V is linear along some line through x*, and so not positive.
    A claim without a region needs all of them in any case.
    """
    through = kinks_through(lyapunov, problem.equilibrium)
    enough = problem.region is not None and len(through) >= problem.states
    return through if enough else lyapunov.graph.kink_signals


def _without_dust(values: Floats, change: Floats) -> Floats:
    """Return `values` with zero for those that are only the rounding of a `change`."""
    return np.where(np.abs(values) < _DUST * np.abs(change).max(), 0.0, values)


def _biases(graph: Graph, writable: Bools) -> Ints:
    found = np.zeros(len(writable) + 1, bool)
    for stage in graph.stages:
        found[stage.origin.get("bias", -1)] = True
    return np.flatnonzero(found[:-1] & writable)
