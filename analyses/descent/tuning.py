"""V and a controller under an optimizer: what stays fixed at x*, and what stays close."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lyapcert.analyses.descent.anchors import Anchors, anchor
from lyapcert.analyses.descent.conditions import Conditions
from lyapcert.analyses.repair.design import Design, with_controller
from lyapcert.core.arrays import Bools, Floats, Ints
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.engines.pwl.pieces import held, parameter_gradients

_REFERENCE_STATES = 256


@dataclass(frozen=True, eq=False)
class Tuning:
    """The `networks` are V and, if it is tuned, the controller that replaces the problem's own.

    Attributes:
        kinks: For each network, the kinks that stay on x*.
        writable: For each network, the parameters that may be reset to keep them there.
    """

    problem: Problem
    networks: Sequence[Network]
    kinks: Sequence[Ints]
    writable: Sequence[Bools]

    @cached_property
    def conditions(self) -> Conditions:
        tuned = with_controller(self.problem, self.networks[1] if self._original else None)
        flows = Design(tuned, tuple(anchors.pins for anchors in self._anchors)).flows
        return Conditions(self.problem, self.networks[0].graph, flows)

    @property
    def resets_biases(self) -> bool:
        return any(len(anchors.biases) for anchors in self._anchors)

    def split(self, vector: Floats) -> list[Floats]:
        """Divide a joint vector among the networks."""
        return np.split(vector, [len(network.parameters) for network in self.networks[:-1]])

    def restore(self, parameters: Floats) -> Floats:
        """Return `parameters` with biases that keep the kinks, and the control, at x*."""
        parts = zip(self._anchors, self.split(parameters), strict=True)
        return np.concatenate([anchors.restore(part) for anchors, part in parts])

    def carry(self, gradient: Floats, parameters: Floats) -> Floats:
        """Turn the gradient of a function into that of the function after `restore`."""
        parts = zip(self._anchors, self.split(gradient), self.split(parameters), strict=True)
        return np.concatenate([anchors.carry(*part) for anchors, *part in parts])

    def change(self, parameters: Floats) -> tuple[float, Floats]:
        """Return the controller's squared change of output, and the gradient of that.

        It is relative to the original's own effort, |u - u*| squared, over sampled states.
        """
        gradient = np.zeros(len(parameters))
        if self._original is None:
            return 0.0, gradient
        states, controls, factors = self._reference
        own = self.split(parameters)[1]
        graph = self.networks[1].graph.with_parameters(own)
        errors = graph(states) - controls
        terms = held(graph, states, 2 * factors * errors)
        gradient[len(gradient) - len(own) :] = parameter_gradients(
            graph, terms, len(own), summed=True
        )
        return float((factors * errors**2).sum()), gradient

    @property
    def _original(self) -> Network | None:
        controller = self.problem.controller
        return controller.network if controller is not None and len(self.networks) > 1 else None

    @cached_property
    def _anchors(self) -> list[Anchors]:
        x = self.problem.equilibrium
        # V's output is free, since V is measured from its value at x*.
        outputs = [np.empty(0), *([self._original.graph(x)] if self._original else [])]
        parts = zip(self.networks, self.kinks, outputs, self.writable, strict=True)
        return [anchor(network, x, kinks, held_to, mask) for network, kinks, held_to, mask in parts]

    @cached_property
    def _reference(self) -> tuple[Floats, Floats, Floats]:
        original = (self._original or self.networks[1]).graph
        states = self.conditions.sample(np.random.default_rng(0), _REFERENCE_STATES)
        controls, factors = original(states), self.conditions.emphasis(states)[:, None] ** 2
        effort = (factors * (controls - original(self.problem.equilibrium)) ** 2).sum()
        return states, controls, factors / (effort or len(states))
