"""What training must leave as it is at the equilibrium.

A V is positive next to x* only through kinks that pass exactly through x*, and x* is an
equilibrium only while the controller's output there stays. Both are equations in the parameters.
"""

from dataclasses import dataclass, replace

import numpy as np

from lyapcert.analyses.system.centring import snapped_at
from lyapcert.core.arrays import Floats, Ints
from lyapcert.core.builder import Builder
from lyapcert.core.graph import Graph
from lyapcert.core.network import Network
from lyapcert.core.rational import exact_trace
from lyapcert.core.units import TwoSlope
from lyapcert.engines.pwl.pieces import linearise, output_gradients

_NEWTON_STEPS = 8
_NEGLIGIBLE = 1e-12


@dataclass(frozen=True, eq=False)
class Pins:
    """The outputs of `graph` at `x` must stay equal to `targets`.

    Attributes:
        scales: The size of a unit change of each parameter of `network`.
    """

    network: Network
    graph: Graph
    x: Floats
    targets: Floats
    scales: Floats

    def project(self, gradients: Floats, parameters: Floats) -> Floats:
        """Remove from rows of gradients, in units of `scales`, the parts that move a pin."""
        _, normals = self._linearised(parameters, self.scales)
        if not normals.any():
            return gradients
        inverse = np.linalg.pinv(normals, rtol=_NEGLIGIBLE)
        projected = gradients - gradients @ inverse @ normals
        projected[:, _determined(normals, inverse)] = 0.0
        return projected

    def restore(self, parameters: Floats, scales: Floats | None = None) -> Floats:
        """Return the nearest parameters that keep the pins, by Newton's method."""
        scales = self.scales if scales is None else scales
        for _ in range(_NEWTON_STEPS):
            misses, normals = self._linearised(parameters, scales)
            if not len(misses):
                break
            step = np.linalg.pinv(normals, rtol=_NEGLIGIBLE) @ misses
            moved = parameters - scales * step
            # At the origin a pin asks for a bias of exactly zero, which steps only approach.
            parameters = np.where(np.abs(moved) < _NEGLIGIBLE * scales, 0.0, moved)
            if np.abs(step).max(initial=0.0) < _NEGLIGIBLE:
                break
        return parameters

    def stored(self, parameters: Floats) -> Network:
        """Return the network as its file would hold it. Biases make up for the rounding."""
        rounded = self.network.with_parameters(parameters).parameters
        biases = np.zeros(len(rounded) + 1)
        for stage in self.network.graph.stages:
            biases[stage.origin.get("bias", -1)] = 1.0
        return self.network.with_parameters(self.restore(rounded, self.scales * biases[:-1]))

    def _linearised(self, parameters: Floats, scales: Floats) -> tuple[Floats, Floats]:
        movable_bias = any("bias" in stage.origin for stage in self.graph.stages)
        if not (self.x.any() or self.graph.biased or movable_bias):
            return np.empty(0), np.empty((0, len(parameters)))
        graph = self.graph.with_parameters(parameters)
        normals = output_gradients(graph, self.x, len(parameters)) * scales
        lengths = np.linalg.norm(normals, axis=1)
        movable = lengths > 0
        misses = (graph(self.x) - self.targets)[movable] / lengths[movable]
        return misses, normals[movable] / lengths[movable, None]


def pin(network: Network, x: Floats, scales: Floats | None = None) -> Pins:
    """Pin the outputs of `network` at `x`, and its kinks there. A scale of zero freezes."""
    scales = np.ones(len(network.parameters)) if scales is None else scales
    return pin_signals(network, x, scales, network.graph.outputs, kinks_through(network, x))


def drawn_in(network: Network, x: Floats, scales: Floats, count: int) -> Network:
    """Return `network` with up to `count` more kinks, the nearest, moved to pass through `x`."""
    through = kinks_through(network, x)
    others = np.setdiff1d(network.graph.kink_signals, through)
    forms = np.abs(linearise(network.graph, x[None])[0][others, 0])
    offsets, rates = forms[:, 0], forms[:, 1:].sum(1)
    nearest = others[rates > 0][np.argsort(offsets[rates > 0] / rates[rates > 0])[:count]]
    if not len(nearest):
        return network
    pins = pin_signals(
        network, x, scales, np.empty(0, np.int64), np.concatenate([through, nearest])
    )
    return pins.stored(pins.restore(network.parameters))


def pin_signals(network: Network, x: Floats, scales: Floats, outputs: Ints, units: Ints) -> Pins:
    """Hold the signals `outputs` at their values, and the inputs of `units` at zero."""
    graph = network.graph
    builder = Builder(graph.inputs)
    builder.inline(graph, builder.input)
    signals = [outputs]
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        rows = units[(span.start <= units) & (units < span.stop)] - span.start
        if len(rows):
            ones = np.ones(stage.size)
            origin = {name: at for name, at in stage.origin.items() if name in ("weight", "bias")}
            signals.append(
                builder.add(replace(stage, unit=TwoSlope(ones, ones), origin=origin))[rows]
            )
    targets = np.append(graph.trace(x[None])[1][outputs, 0], np.zeros(len(units)))
    return Pins(network, builder.finish(*signals), x, targets, scales)


def kinks_through(network: Network, x: Floats) -> Ints:
    units = network.graph.kink_signals
    if not x.any() and not network.graph.biased:
        return units
    return units[exact_trace(snapped_at(network, x), x)[0][units] == 0]


def _determined(normals: Floats, inverse: np.ndarray) -> np.ndarray:
    """Return which parameters the pins leave no freedom at all."""
    return np.einsum("pk,kp->p", inverse, normals) > 1 - _NEGLIGIBLE
