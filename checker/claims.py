"""What a certificate must prove. Each claim says that no point of a domain is a violation.

They are derived from the problem and V. The certificate gives only the constants of its statement.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
from flint import arb

from lyapcert.checker.circuits import SMALLEST, Circuit, Kink, Violation
from lyapcert.checker.reals import Real
from lyapcert.checker.system import Flow, System
from lyapcert.core.arrays import Ints
from lyapcert.core.certificate import Condition
from lyapcert.core.sets import NO_AXES, Box, Polytope


class ViolationBuilder:
    """A circuit in the making, with the state `x` and the uncertain `w` for its inputs."""

    def __init__(self, system: System, uncertain: int, secant: bool) -> None:
        self.system, self.secant = system, secant
        self.circuit = Circuit(len(system.centre) + uncertain)
        self.x = self.circuit.inputs[: len(system.centre)]
        self._value: Ints | None = None

    @property
    def value(self) -> Ints:
        """V(x)."""
        if self._value is None:
            self._value = self.circuit.call(self.system.lyapunov, self.x)
        return self._value

    def distance(self) -> Ints:
        """|x - x*|_1."""
        offsets = self.circuit.sum((1.0, self.x), bias=-self.system.centre)
        sizes = self.circuit.add(Kink(offsets[None], np.outer([-1.0, 1.0], np.ones(len(self.x)))))
        return self.circuit.affine(sizes, np.ones((1, len(sizes))))

    def successor(self, flow: Flow) -> Ints:
        return self.circuit.call(flow.field, self.circuit.inputs)

    def change(self, flow: Flow) -> Ints:
        """dV: the derivative of V along the flow, or V(x') - V(x)."""
        circuit, lyapunov, step = self.circuit, self.system.lyapunov, self.successor(flow)
        if discrete := self.system.problem.discrete:
            if not self.secant:
                return circuit.sum((1.0, circuit.call(lyapunov, step)), (-1.0, self.value))
            step = circuit.sum((1.0, step), (-1.0, self.x))
        self._value, change = circuit.call_with_change(lyapunov, self.x, step, finite=discrete)
        return change

    def guard(self, flow: Flow) -> Ints:
        """The rows that are all >= 0 where the flow may act."""
        rows = self.circuit.affine(self.x, -flow.rows[:, 1:], -flow.rows[:, 0])
        if not any(flow.angles):
            return rows
        return self.circuit.sum((1.0, rows), (flow.angles, np.repeat(self.distance(), len(rows))))


@dataclass(frozen=True, eq=False)
class Subclaim:
    """No state of `domain` with V <= `level`, at which `flow` may act, has `rows` in violation.

    Attributes:
        domain: None stands for every state.
        rows: Adds the objective and any further constraints, as a `Violation` has them.
        degree: The order to which the objective vanishes at x*, or 0 if the claim leaves x* out.
        core: What must hold instead within the core, where rounding hides that order.
    """

    system: System
    condition: Condition | Literal["defined"]
    rows: Callable[[ViolationBuilder], list[Ints]]
    domain: Box | None
    level: Real | None = None
    flow: Flow | None = None
    mode: int | None = None
    wall: int | None = None
    at_zero: bool = False
    degree: int = 0
    core: Subclaim | None = None

    def __str__(self) -> str:
        mode = "" if self.mode is None else f" under mode {self.mode}"
        place = {"invariance": f" at wall {self.wall}", "avoid": f"[{self.wall}]"}
        return f"{self.condition}{place.get(self.condition, '')}{mode}"

    @property
    def uncertainty(self) -> Box:
        return NO_AXES if self.flow is None else self.system.uncertainty

    def violation(self, secant: bool = False) -> Violation:
        """Return it as a circuit of (x, w). With `secant`, V(x') - V(x) is taken unit by unit."""
        builder = ViolationBuilder(self.system, len(self.uncertainty.lower), secant)
        rows = self.rows(builder)
        if self.flow is not None:
            rows.append(builder.guard(self.flow))
        if self.level is not None:
            rows.append(builder.circuit.sum((-1.0, builder.value), bias=self.level))
        return Violation(builder.circuit, np.concatenate(rows), self.at_zero)


def positivity(system: System, box: Box | None, eps1: float, degree: int, above: float) -> Subclaim:
    """V(x) >= eps1 |x - x*|_1^degree: everywhere, or if `above` is set, where V >= `above`."""

    def rows(builder: ViolationBuilder) -> list[Ints]:
        distance = (
            builder.distance() if degree == 1 else builder.circuit.product(builder.distance())
        )
        shortfall = builder.circuit.sum((eps1, distance), (-1.0, builder.value))
        return [shortfall, builder.circuit.sum((1.0, builder.value), bias=-above)][
            : 1 + bool(above)
        ]

    return Subclaim(system, "positivity", rows, box, degree=0 if above else degree)


def decrease(
    system: System, box: Box | None, mode: int, flow: Flow, eps2: float, floor: float, degree: int
) -> Subclaim:
    """dV(x) <= -eps2 V(x), where V is above `floor`: after the step, in discrete time.

    With a `degree` the floor is used only in the core.
    """

    def height(builder: ViolationBuilder, change: Ints) -> Ints:
        terms = [(1.0, builder.value), (1.0, change)][: 1 + system.problem.discrete]
        return builder.circuit.sum(*terms, bias=-floor)

    def rows(builder: ViolationBuilder) -> list[Ints]:
        change = builder.change(flow)
        excess = builder.circuit.sum((1.0, change), (eps2, builder.value))
        return [excess] if degree else [excess, height(builder, change)]

    claim = Subclaim(system, "decrease", rows, box, flow=flow, mode=mode, degree=degree)
    return replace(
        claim, core=replace(claim, rows=lambda builder: [height(builder, builder.change(flow))])
    )


def defined(system: System, box: Box | None, mode: int, flow: Flow) -> Subclaim:
    """The field has a value. Bounds close a box on -1 + 0 x' only if it has one throughout."""

    def rows(builder: ViolationBuilder) -> list[Ints]:
        nearly_zero = np.full((1, len(builder.x)), arb(0, SMALLEST))
        return [builder.circuit.affine(builder.successor(flow), nearly_zero, -1.0)]

    return Subclaim(system, "defined", rows, box, flow=flow, mode=mode)


def invariance(system: System, box: Box, level: Real, mode: int, flow: Flow) -> Iterator[Subclaim]:
    """No state with V <= `level` leaves `box`: x' lies in it, or on a wall points inwards.

    By Nagumo's theorem a velocity may also run along the wall, if the field is Lipschitz.
    """
    discrete = system.problem.discrete
    lipschitz = len(system.flows) == 1 and not len(flow.rows) and not flow.field.smooth
    for wall in range(2 * len(system.centre)):
        axis, is_lower = divmod(wall, 2)
        place, outward = (box.lower[axis], -1.0) if is_lower else (box.upper[axis], 1.0)
        face = Box(box.lower.copy(), box.upper.copy())
        face.lower[axis] = face.upper[axis] = place
        rows = partial(_outflow, flow, axis, outward, place if discrete else 0.0)
        claim = Subclaim(
            system, "invariance", rows, box if discrete else face, level, flow, mode, wall
        )
        yield replace(claim, at_zero=not (discrete or lipschitz))


def _outflow(
    flow: Flow, axis: int, outward: float, place: float, builder: ViolationBuilder
) -> list[Ints]:
    return [builder.circuit.sum((outward, builder.successor(flow)[[axis]]), bias=-outward * place)]


def avoidance(system: System, box: Box, level: Real, index: int, hazard: Polytope) -> Subclaim:
    """No state with V <= `level` lies in `hazard`."""

    def rows(builder: ViolationBuilder) -> list[Ints]:
        return [builder.circuit.affine(builder.x, -hazard.P, hazard.q)]

    return Subclaim(system, "avoid", rows, box, level, wall=index, at_zero=True)


def covering(system: System, box: Box, level: Real) -> Subclaim:
    """V <= `level` on all of `box`."""
    return Subclaim(
        system,
        "initial",
        lambda builder: [builder.circuit.sum((1.0, builder.value), bias=-level)],
        box,
    )


def containment(system: System, box: Box, inner: Circuit, level: Real, floor: Real) -> Subclaim:
    """The function `inner` is at most `level` wherever V <= `floor`."""

    def rows(builder: ViolationBuilder) -> list[Ints]:
        return [builder.circuit.sum((1.0, builder.circuit.call(inner, builder.x)), bias=-level)]

    return Subclaim(system, "containment", rows, box, floor)
