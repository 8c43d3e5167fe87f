"""A system, and the question asked about it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from lyapcert.core.arrays import Floats
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.network import Network
from lyapcert.core.sets import NO_AXES, Box, Polytope
from lyapcert.core.units import TwoSlope


@dataclass(frozen=True, eq=False)
class Mode:
    """x' = A x + B u + c wherever P x <= q. B has no columns where there is no controller."""

    A: Floats
    B: Floats
    c: Floats
    domain: Polytope


@dataclass(frozen=True, eq=False)
class FormulaMode:
    """x' = dynamics(x, u, p) wherever P x <= q."""

    dynamics: Network
    domain: Polytope


@dataclass(frozen=True, eq=False)
class Controller:
    """u = clip(network(x), lower, upper). A missing limit is infinite.

    For a gain, the network is `offset` - K (x - x*). Other controllers have no `offset`.
    """

    network: Network
    lower: Floats
    upper: Floats
    offset: Floats | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Problem:
    """A validated problem. It has either `modes` or `dynamics`, a network of (x, u, p).

    Attributes:
        control_limits: The limits of u, if the `controller` is still to be designed.
        ranges, range_names: The parameters p that may take any value in a range, at each instant.
        keys: What it was built from, with each network in the place of its path.
    """

    time: Literal["discrete", "continuous"]
    equilibrium: Floats
    modes: tuple[Mode | FormulaMode, ...] = ()
    dynamics: Network | None = None
    controller: Controller | None = None
    control_limits: Box | None = None
    ranges: Box = NO_AXES
    range_names: tuple[str, ...] = ()
    state_names: tuple[str, ...] = ()
    region: Box | None = None
    eps1: float | None = None
    eps2: float | None = None
    initial: Box | None = None
    steps: int | None = None
    avoid: tuple[Polytope, ...] = ()
    goal: Polytope | None = None
    disturbance: Box | None = None
    name: str = "the problem"
    keys: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if not self.state_names:
            names = tuple(f"x{axis + 1}" for axis in range(self.states))
            object.__setattr__(self, "state_names", names)

    @property
    def states(self) -> int:
        return len(self.equilibrium)

    @property
    def controls(self) -> int:
        limits = self.controller or self.control_limits
        return 0 if limits is None else len(limits.lower)

    @property
    def discrete(self) -> bool:
        return self.time == "discrete"

    @property
    def uncertain(self) -> bool:
        """Whether it has a disturbance or a range of parameters."""
        return bool(self.range_names) or self.disturbance is not None

    @property
    def networks(self) -> list[Network]:
        """The plant's networks and formulas, and then the controller's network."""
        networks = [mode.dynamics for mode in self.modes if isinstance(mode, FormulaMode)]
        networks += [self.dynamics] if self.dynamics else []
        return networks + ([self.controller.network] if self.controller else [])

    @property
    def plants(self) -> list[tuple[Graph, Polytope]]:
        """For each mode, x' as a graph of (x, u, p) and where it may act. `dynamics` is one."""
        if self.dynamics is not None:
            return [(self.dynamics.graph, Polytope(np.empty((0, self.states)), np.empty(0)))]
        return [(self._plant(mode), mode.domain) for mode in self.modes]

    def _plant(self, mode: Mode | FormulaMode) -> Graph:
        if isinstance(mode, FormulaMode):
            return mode.dynamics.graph
        ignored = np.zeros((self.states, len(self.range_names)))
        return _affine(np.hstack([mode.A, mode.B, ignored]), mode.c)

    @property
    def plain(self) -> Problem:
        """This record alone. `dataclasses.replace` cannot call a subclass that takes keys."""
        return Problem(**vars(self))

    @property
    def nominal(self) -> Problem:
        """The problem with no disturbance, and each parameter in the middle of its range."""
        if not self.range_names:
            return self if self.disturbance is None else replace(self.plain, disturbance=None)

        def fixed(network: Network) -> Network:
            return replace(network, graph=with_last_inputs(network.graph, self.ranges.centre))

        modes = tuple(
            replace(mode, dynamics=fixed(mode.dynamics)) if isinstance(mode, FormulaMode) else mode
            for mode in self.modes
        )
        dynamics = self.dynamics and fixed(self.dynamics)
        certain = replace(self.plain, ranges=NO_AXES, range_names=(), disturbance=None)
        return replace(certain, modes=modes, dynamics=dynamics)

    def with_controller(self, network: Network | None) -> Problem:
        """Return the problem with `network`, if there is one, inside its controller's limits."""
        if network is None or (limits := self.controller or self.control_limits) is None:
            return self
        controller = Controller(network, limits.lower, limits.upper)
        return replace(self, controller=controller, control_limits=None)

    @property
    def without_gain(self) -> Problem:
        """The problem in which to look for x*. A gain acts on x - x*, so there u is its offset."""
        if self.controller is None or self.controller.offset is None:
            return self
        constant = _affine(np.zeros((self.controls, self.states)), self.controller.offset)
        return replace(self.plain, controller=replace(self.controller, network=Network(constant)))


def with_last_inputs(graph: Graph, values: Floats) -> Graph:
    """Return `graph` as a function of its other inputs, with the last ones fixed at `values`."""
    if not len(values):
        return graph
    # A first stage of constants takes over the signal numbers of those inputs.
    constants = _affine(np.empty((len(values), 0)), np.asarray(values, float)).stages
    return Graph(graph.inputs - len(values), constants + graph.stages, graph.outputs)


def _affine(weight: Floats, bias: Floats) -> Graph:
    """Return weight @ x + bias without `Builder`, which the checker must not import."""
    rows, inputs = weight.shape
    stage = Stage(np.arange(inputs), weight, bias, TwoSlope.identity(rows))
    return Graph(inputs, (stage,), inputs + np.arange(rows))


class EquilibriumOutside(InputError):
    """No equilibrium is known inside the region. `problem` is valid otherwise."""

    def __init__(self, message: str, problem: Problem) -> None:
        super().__init__(message)
        self.problem = problem

    def __reduce__(self) -> tuple[type[InputError], tuple[str]]:
        return InputError, (str(self),)
