"""The live torch modules that a loss trains: V, and perhaps a controller.

The optimizer is the user's, so its steps cannot be constrained. Biases are reset after them,
which keeps V's kinks and the controller's output at x*.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from torch import Tensor, nn

from lyapcert.adapters.onnx.writer import as_written
from lyapcert.adapters.torch.reader import Mirror, Snapshot, differentiable
from lyapcert.analyses.system.centring import Centred, centre
from lyapcert.analyses.system.coverage import require_coverage
from lyapcert.analyses.training.conditions import Conditions, Target
from lyapcert.analyses.training.constraints import (
    EquilibriumConstraints,
    kinks_through,
    stationary_at,
)
from lyapcert.analyses.training.design import Design
from lyapcert.analyses.verification.analysis import Verification, verify
from lyapcert.analyses.verification.obligations import decrease_obligations
from lyapcert.core.arrays import Floats, Ints
from lyapcert.core.budget import Budget
from lyapcert.core.builder import affine_graph
from lyapcert.core.derivatives import weighted_gradient
from lyapcert.core.errors import InputError
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.engines.exact import OutOfReach

_REFERENCE_STATES = 256


class Tuning:
    """The design of `snapshots` of V and of a controller, which replaces the problem's own.

    Args:
        kinks: For each network, the kinks that stay on x*.
    """

    def __init__(
        self, problem: Problem, snapshots: list[Snapshot], kinks: list[Ints], target: Target | None
    ) -> None:
        self.networks = [snapshot.template for snapshot in snapshots]
        self.writable = [snapshot.writable for snapshot in snapshots]
        tuned = problem.controller if len(snapshots) > 1 else None
        self._original = tuned.network.graph if tuned else None
        x = problem.equilibrium
        # V's output is free, since V is measured from its value at x*.
        outputs = [np.empty(0), *([self._original(x)] if self._original else [])]
        parts = tuple(
            EquilibriumConstraints.of(network, x, writable.astype(float), values, units).by_biases()
            for network, writable, values, units in zip(
                self.networks, self.writable, outputs, kinks, strict=True
            )
        )
        if self.networks[0].graph.smooth and not len(kinks[0]):
            flat = stationary_at(self.networks[0], x, self.writable[0].astype(float))
            parts = flat or parts[0], *parts[1:]
        self.design = Design(problem.with_controller(self.networks[1] if tuned else None), parts)
        self.conditions = Conditions(self.design, target)

    def change(self, parameters: Floats) -> tuple[float, Floats]:
        """Return the controller's squared change of output, and the gradient of that.

        It is relative to the original's own effort, |u - u*| squared, over sampled states.
        """
        gradient = np.zeros(len(parameters))
        if self._original is None:
            return 0.0, gradient
        states, controls, factors = self._reference
        own = self.design.split(parameters)[1]
        graph = self.networks[1].graph.with_parameters(own)
        errors = graph(states) - controls
        gradient[len(gradient) - len(own) :] = weighted_gradient(
            graph, states, 2 * factors * errors, len(own)
        )
        return float((factors * errors**2).sum()), gradient

    @cached_property
    def _reference(self) -> tuple[Floats, Floats, Floats]:
        original = self._original or self.networks[1].graph
        states = self.conditions.sample(np.random.default_rng(0), _REFERENCE_STATES)
        controls, factors = original(states), self.conditions.emphasis(states)[:, None] ** 2
        effort = (factors * (controls - original(self.design.problem.equilibrium)) ** 2).sum()
        return states, controls, factors / (effort or len(states))


@dataclass(frozen=True, eq=False)
class Reading:
    """The modules at one moment, and their joined `parameters`."""

    tuning: Tuning
    snapshots: list[Snapshot]
    parameters: Floats

    @property
    def roundoff(self) -> float:
        return max(snapshot.template.roundoff for snapshot in self.snapshots)

    def equals(self, other: Reading) -> bool:
        """Whether both hold the same functions."""
        return self.tuning is other.tuning and np.array_equal(self.parameters, other.parameters)

    def differentiable(self, value: float, gradient: Floats) -> Tensor:
        """Return `value` as a tensor that sends `gradient` back into the modules."""
        return differentiable(value, self.snapshots, self.tuning.design.split(gradient))

    def verify(self, budget: Budget) -> Verification:
        """Verify the networks, imported afresh as they would be from files."""
        lyapunov, *tuned = (as_written(snapshot.network) for snapshot in self.snapshots)
        problem = self.tuning.design.problem.with_controller(tuned[0] if tuned else None)
        target = self.tuning.conditions.target
        level = None if target is None or target.throughout else target.level
        return verify(problem, lyapunov, budget, level=level)


class Trainee:
    """Reads the modules and, while `holding`, resets their biases to keep the `kinks` on x*."""

    def __init__(
        self,
        problem: Problem,
        module: nn.Module,
        controller: nn.Module | None,
        level: float | None = None,
        floor: float | None = None,
    ) -> None:
        modules = [module] if controller is None else [module, controller]
        for given in modules:
            if not isinstance(given, nn.Module):
                raise InputError(
                    f"The loss trains a torch.nn.Module, not a {type(given).__name__}. Turn an "
                    "ONNX file into one with lyapcert.to_module."
                )
        self.holding = False
        self._problem = problem
        self._mirrors = [Mirror(given, problem.states) for given in modules]
        self._tuning: Tuning | None = None
        lyapunov, *tuned = (mirror.read().network for mirror in self._mirrors)
        loop = _checked_loop(problem, lyapunov)
        for policy in tuned:
            _check_controller(problem, policy.name, policy.graph.inputs, len(policy.graph.outputs))
        self.kinks = [_kinks_to_hold(problem, lyapunov)]
        self.kinks += [kinks_through(policy, problem.equilibrium) for policy in tuned]
        if floor is not None and not loop.disturbed:
            raise InputError(f"floor belongs to a disturbed loop, which {problem.name} is not.")
        self._target = None
        if loop.stored or level is not None:
            degree = loop.degree if len(self.kinks[0]) else 2
            self._target = Target.of(loop, degree, level, floor)

    @property
    def holds_anything(self) -> bool:
        return self.holding and (self._tuning is None or bool(self._tuning.design.scales.any()))

    def resume(self, kinks: list[Ints], holding: bool) -> None:
        """Hold what an earlier run held."""
        graphs = [mirror.read().template.graph for mirror in self._mirrors]
        if len(kinks) != len(graphs) or not all(
            np.isin(held, graph.kink_signals).all()
            for held, graph in zip(kinks, graphs, strict=True)
        ):
            raise InputError("This state_dict was saved for modules of another architecture.")
        self.kinks, self.holding, self._tuning = kinks, holding, None

    def read(self) -> Reading:
        """Return the modules as they are now, once their biases are reset."""
        reading = self._reading()
        if self.holds_anything:
            restored = reading.tuning.design.split(
                reading.tuning.design.restore(reading.parameters)
            )
            pairs = zip(reading.snapshots, restored, strict=True)
            if sum(snapshot.write(parameters) for snapshot, parameters in pairs):
                return self._reading()
        return reading

    def _reading(self) -> Reading:
        snapshots = [mirror.read() for mirror in self._mirrors]
        for snapshot in snapshots:
            if snapshot.untracked:
                raise InputError(
                    f"{snapshot.template.name} uses {snapshot.untracked[0]!r} as a divisor, a "
                    "limit or the like, where the loss has no gradient. Multiply by a reciprocal, "
                    "use torch.minimum or maximum, or freeze it with requires_grad_(False)."
                )
        networks = [snapshot.template for snapshot in snapshots]
        writable = [snapshot.writable for snapshot in snapshots]
        if (
            self._tuning is None
            or self._tuning.networks != networks
            or not all(map(np.array_equal, self._tuning.writable, writable, strict=True))
        ):
            self._tuning = Tuning(self._problem, snapshots, self.kinks, self._target)
        return Reading(self._tuning, snapshots, np.concatenate([s.parameters for s in snapshots]))


def _kinks_to_hold(problem: Problem, lyapunov: Network) -> Ints:
    """Return the kinks that V has at x*, or all of its kinks if those cannot be enough.

    With fewer of them than states, V is linear along some line through x*, and so not positive.
    A claim without a region needs all of them in any case. A smooth V may do without any.
    """
    through = kinks_through(lyapunov, problem.equilibrium)
    enough = problem.region is not None and len(through) >= problem.states
    return through if enough or lyapunov.graph.smooth else lyapunov.graph.kink_signals


def _checked_loop(problem: Problem, lyapunov: Network) -> Centred:
    """Refuse now what no weights could prove: a wrong size or x*, a gap, a missing region."""
    centred = centre(problem, lyapunov)
    if not centred.stored:
        decrease_obligations(
            replace(centred, lyapunov=affine_graph(np.zeros((1, problem.states)))), 1.0
        )
    # A coverage that is too hard to decide is reported by the proof.
    with suppress(OutOfReach):
        require_coverage(problem, centred.flows, Budget())
    return centred


def _check_controller(problem: Problem, name: str, inputs: int, outputs: int) -> None:
    if problem.controller is None:
        raise InputError(
            f"{problem.name} has no controller to tune. Give it one, with its limits: "
            'controller={"onnx": policy}.'
        )
    controls = len(problem.controller.lower)
    if (inputs, outputs) != (problem.states, controls):
        raise InputError(
            f"{name} maps {inputs} inputs to {outputs} outputs, but a controller of "
            f"{problem.name} maps {problem.states} to {controls}."
        )
