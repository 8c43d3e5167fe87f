"""The live torch modules that a loss trains: V, and perhaps a controller."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor, nn

from lyapcert.adapters.onnx import read_network, updated_model
from lyapcert.adapters.torch.gradients import differentiable
from lyapcert.adapters.torch.reader import Mirror, Snapshot
from lyapcert.analyses.descent.anchors import kinks_to_hold
from lyapcert.analyses.descent.tuning import Tuning
from lyapcert.analyses.repair.design import with_controller
from lyapcert.analyses.repair.pins import kinks_through
from lyapcert.analyses.system.centring import centre
from lyapcert.analyses.system.coverage import require_coverage
from lyapcert.analyses.verification.analysis import Verification, verify
from lyapcert.analyses.verification.obligations import decrease_obligations
from lyapcert.core.arrays import Floats, Ints
from lyapcert.core.budget import Budget
from lyapcert.core.builder import affine_graph
from lyapcert.core.errors import InputError
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.engines.pwl.exact import OutOfReach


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
        return differentiable(value, self.snapshots, self.tuning.split(gradient))

    def verify(self, budget: Budget) -> Verification:
        """Verify the networks, imported afresh as they would be from files."""
        lyapunov, *tuned = (_reimported(snapshot.network) for snapshot in self.snapshots)
        problem = with_controller(self.tuning.problem, tuned[0] if tuned else None)
        return verify(problem, lyapunov, budget)


class Trainee:
    """Reads the modules and, while `holding`, resets their biases to keep the `kinks` on x*."""

    def __init__(self, problem: Problem, module: nn.Module, controller: nn.Module | None) -> None:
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
        _check_problem(problem, lyapunov)
        for policy in tuned:
            _check_controller(problem, policy.name, policy.graph.inputs, len(policy.graph.outputs))
        self.kinks = [kinks_to_hold(problem, lyapunov)]
        self.kinks += [kinks_through(policy, problem.equilibrium) for policy in tuned]

    @property
    def holds_anything(self) -> bool:
        return self.holding and (self._tuning is None or self._tuning.resets_biases)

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
            restored = reading.tuning.split(reading.tuning.restore(reading.parameters))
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
            self._tuning = Tuning(self._problem, networks, self.kinks, writable)
        return Reading(self._tuning, snapshots, np.concatenate([s.parameters for s in snapshots]))


def _reimported(network: Network) -> Network:
    fresh = read_network(updated_model(network), inputs=network.graph.inputs)
    return replace(fresh, name=network.name)


def _check_problem(problem: Problem, lyapunov: Network) -> None:
    """Refuse now what no weights could prove: a wrong size or x*, a gap, a missing region."""
    centred = centre(problem, lyapunov)
    decrease_obligations(
        replace(centred, lyapunov=affine_graph(np.zeros((1, problem.states)))), 1.0
    )
    # A coverage that is too hard to decide is reported by the proof.
    with suppress(OutOfReach):
        require_coverage(problem, centred.flows, Budget())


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
