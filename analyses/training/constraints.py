"""Equality constraints that training must keep at the equilibrium, held by Newton's method.

A piecewise linear V is positive next to x* only through kinks that pass exactly through x*, and x*
is an equilibrium only while the controller's output there stays. Both are equations in the
parameters.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

import numpy as np

from lyapcert.analyses.system.centring import snapped_at
from lyapcert.core.arrays import Bools, Floats, Ints
from lyapcert.core.builder import Builder
from lyapcert.core.derivatives import output_gradients, weighted_gradient
from lyapcert.core.graph import Graph
from lyapcert.core.network import Network
from lyapcert.core.rational import exact_trace
from lyapcert.core.units import TwoSlope
from lyapcert.encoders.transforms.tangent import call_with_tangent
from lyapcert.engines.pwl.pieces import linearise

_NEWTON_STEPS = 8
_NEGLIGIBLE = 1e-12
_ROUNDINGS = 8
"""A smooth network's kink passes through x* if it misses by this many roundings of a signal."""


@dataclass(frozen=True, eq=False)
class EquilibriumConstraints:
    """The outputs of `graph` at `x` must equal `targets`, whatever the parameters of `network`.

    Attributes:
        graph: The first `held_outputs` outputs of the network, then some units' inputs.
        scales: The size of a unit change of each parameter. One of scale zero is never changed.
    """

    network: Network
    graph: Graph
    x: Floats
    targets: Floats
    held_outputs: int
    scales: Floats

    @classmethod
    def of(
        cls, network: Network, x: Floats, scales: Floats, outputs: Floats, kinks: Ints
    ) -> EquilibriumConstraints:
        """Hold the first outputs of `network` at `x` to `outputs`, and its `kinks` on `x`."""
        graph = network.graph
        builder = Builder(graph.inputs)
        builder.inline(graph, builder.input)
        signals = [graph.outputs[: len(outputs)]]
        for stage, span in zip(graph.stages, graph.spans, strict=True):
            if len(rows := kinks[(span.start <= kinks) & (kinks < span.stop)] - span.start):
                origin = {k: at for k, at in stage.origin.items() if k in ("weight", "bias")}
                unbent = replace(stage, unit=TwoSlope.identity(stage.size), origin=origin)
                signals.append(builder.add(unbent)[rows])
        targets = np.append(outputs, np.zeros(len(kinks)))
        return cls(network, builder.finish(*signals), x, targets, len(outputs), scales)

    @property
    def biases(self) -> Bools:
        """Which parameters are biases that the constraints depend on."""
        found = np.zeros(len(self.scales) + 1, bool)
        for stage in self.graph.stages:
            found[stage.origin.get("bias", -1)] = True
        return found[:-1]

    def by_biases(self) -> EquilibriumConstraints:
        """Return the same constraints, to be kept by changing nothing but biases."""
        return replace(self, scales=self.scales * self.biases)

    def project(self, gradients: Floats, parameters: Floats) -> Floats:
        """Remove from rows of gradients, in units of `scales`, what breaks a constraint."""
        _, normals, _ = self._linearised(parameters)
        if not normals.any():
            return gradients
        inverse = np.linalg.pinv(normals, rtol=_NEGLIGIBLE)
        free = gradients[:, self._free] - gradients[:, self._free] @ inverse @ normals
        determined = np.einsum("pk,kp->p", inverse, normals) > 1 - _NEGLIGIBLE
        projected = gradients.copy()
        projected[:, self._free] = np.where(determined, 0.0, free)
        return projected

    def restore(self, parameters: Floats) -> Floats:
        """Return the nearest parameters that meet the constraints."""
        parameters, scales = parameters.copy(), self.scales[self._free]
        for _ in range(_NEWTON_STEPS):
            errors, normals, _ = self._linearised(parameters)
            if not len(errors):
                break
            step = np.linalg.pinv(normals, rtol=_NEGLIGIBLE) @ errors
            moved = parameters[self._free] - scales * step
            # At the origin a constraint asks for a bias of exactly zero, which steps only approach.
            parameters[self._free] = np.where(np.abs(moved) < _NEGLIGIBLE * scales, 0.0, moved)
            if np.abs(step).max() < _NEGLIGIBLE:
                break
        return parameters

    def reduced_gradient(self, gradient: Floats, parameters: Floats) -> Floats:
        """Turn the gradient of f(parameters) into that of f(restore(parameters))."""
        _, normals, weights = self._linearised(parameters)
        if not normals.any():
            return gradient
        multipliers = weights @ np.linalg.lstsq(normals.T, (gradient * self.scales)[self._free])[0]
        graph = self.graph.with_parameters(parameters)
        reaction = weighted_gradient(graph, self.x[None], multipliers[None], len(gradient))
        # Adam would blow the rounding that is left in a determined bias up to a full step.
        rounding = np.abs(gradient - reaction) < _NEGLIGIBLE * np.abs(reaction).max()
        return np.where(rounding, 0.0, gradient - reaction)

    def stored(self, parameters: Floats) -> Network:
        """Return the network as its file would hold it. Biases make up for the rounding."""
        rounded = self.network.with_parameters(parameters).parameters
        return self.network.with_parameters(self.by_biases().restore(rounded))

    @cached_property
    def _free(self) -> Ints:
        return np.flatnonzero(self.scales)

    def _linearised(self, parameters: Floats) -> tuple[Floats, Floats, Floats]:
        """Return errors, their unit normals in the free parameters, and the scaling factors.

        Only constraints that the free parameters can move are kept. The factors are a matrix from
        those to all constraints.
        """
        free = self._free
        if not (len(free) and (self.x.any() or self.graph.biased or self.biases.any())):
            return np.empty(0), np.empty((0, len(free))), np.empty((len(self.targets), 0))
        positions = np.full(len(parameters), -1)
        positions[free] = np.arange(len(free))
        graph = self.graph.with_parameters(parameters).with_origins(positions)
        normals = output_gradients(graph, self.x, len(free)) * self.scales[free]
        lengths = np.linalg.norm(normals, axis=1)
        movable = lengths > 0
        errors = (graph(self.x) - self.targets)[movable] / lengths[movable]
        factors = np.eye(len(lengths))[:, movable] / lengths[movable]
        return errors, normals[movable] / lengths[movable, None], factors


def unchanged_at(network: Network, x: Floats, scales: Floats) -> EquilibriumConstraints:
    """Hold the outputs of `network` at `x`, and the kinks that it has there, as they are."""
    return EquilibriumConstraints.of(
        network, x, scales, network.graph(x), kinks_through(network, x)
    )


def stationary_at(network: Network, x: Floats, scales: Floats) -> EquilibriumConstraints | None:
    """Hold the gradient of a smooth V at `x` to zero, by the weights of its last layer.

    Return None if that layer is not linear, or if V is stationary whatever those weights are, as a
    weighted sum of squares is.
    """
    graph, free = network.graph, np.zeros(len(scales) + 1)
    for stage in takewhile(lambda stage: not stage.bends.any(), graph.stages[::-1]):
        free[stage.origin.get("weight", -1)] = 1.0
    scales = scales * free[:-1]
    builder = Builder(graph.inputs)
    slopes = builder.finish(
        *(
            call_with_tangent(builder, graph, builder.input, builder.constant(direction))[1]
            for direction in np.eye(graph.inputs)
        )
    )
    here, elsewhere = (
        np.abs(output_gradients(slopes, state, len(scales)) * scales).max(initial=0.0)
        for state in (x, x + 0.1 * (1 + np.abs(x)))
    )
    if not here > np.sqrt(network.roundoff) * elsewhere:
        return None
    return EquilibriumConstraints(network, slopes, x, np.zeros(len(x)), 0, scales)


def with_kinks_moved_to(network: Network, x: Floats, scales: Floats, count: int) -> Network:
    """Return `network` with up to `count` more kinks, the nearest, moved to pass through `x`."""
    through = kinks_through(network, x)
    others = np.setdiff1d(network.graph.kink_signals, through)
    forms = np.abs(linearise(network.graph, x[None])[0][others, 0])
    offsets, rates = forms[:, 0], forms[:, 1:].sum(1)
    nearest = others[rates > 0][np.argsort(offsets[rates > 0] / rates[rates > 0])[:count]]
    if not len(nearest):
        return network
    kinks = np.concatenate([through, nearest])
    constraints = EquilibriumConstraints.of(network, x, scales, np.empty(0), kinks)
    return constraints.stored(constraints.restore(network.parameters))


def kinks_through(network: Network, x: Floats) -> Ints:
    """Return the units that bend at `x`, to within the rounding of the stored numbers."""
    units = network.graph.kink_signals
    if not x.any() and not network.graph.biased:
        return units
    if network.graph.smooth:
        before, values = network.graph.trace(x[None])
        rounding = _ROUNDINGS * network.roundoff * np.abs(values).max()
        return units[np.abs(before[units, 0]) <= rounding]
    return units[exact_trace(snapped_at(network, x), x)[0][units] == 0]
