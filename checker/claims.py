"""What a certificate must prove. Each claim says that no point of a domain is a violation.

They are derived from the problem and V. The certificate gives only the constants of its statement.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lyapcert.checker.circuits import Circuit, Kink, Violation
from lyapcert.checker.reals import Real
from lyapcert.checker.system import Flow, System
from lyapcert.core.arrays import Ints
from lyapcert.core.certificate import Condition
from lyapcert.core.sets import NO_AXES, Box, Polytope


class Point:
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
class Claim:
    """No state of `domain` with V <= `level`, at which `flow` may act, has `rows` in violation.

    Attributes:
        domain: None stands for every state.
        rows: Adds the objective and any further constraints, as a `Violation` has them.
        degree: The order to which the objective vanishes at x*, or 0 if the claim leaves x* out.
        core: What must hold instead within the core, where rounding hides that order.
    """

    system: System
    condition: Condition
    rows: Callable[[Point], list[Ints]]
    domain: Box | None
    level: Real | None = None
    flow: Flow | None = None
    mode: int | None = None
    wall: int | None = None
    at_zero: bool = False
    degree: int = 0
    core: Claim | None = None

    def __str__(self) -> str:
        mode = "" if self.mode is None else f" under mode {self.mode}"
        place = {"invariance": f" at wall {self.wall}", "avoid": f"[{self.wall}]"}
        return f"{self.condition}{place.get(self.condition, '')}{mode}"

    @property
    def uncertainty(self) -> Box:
        return NO_AXES if self.flow is None else self.system.uncertainty

    def violation(self, secant: bool = False) -> Violation:
        """Return it as a circuit of (x, w). With `secant`, V(x') - V(x) is taken unit by unit."""
        point = Point(self.system, len(self.uncertainty.lower), secant)
        rows = self.rows(point)
        if self.flow is not None:
            rows.append(point.guard(self.flow))
        if self.level is not None:
            rows.append(point.circuit.sum((-1.0, point.value), bias=self.level))
        return Violation(point.circuit, np.concatenate(rows), self.at_zero)


def positivity(system: System, box: Box | None, eps1: float, degree: int, above: float) -> Claim:
    """V(x) >= eps1 |x - x*|_1^degree: everywhere, or if `above` is set, where V >= `above`."""

    def rows(point: Point) -> list[Ints]:
        distance = point.distance() if degree == 1 else point.circuit.product(point.distance())
        shortfall = point.circuit.sum((eps1, distance), (-1.0, point.value))
        return [shortfall, point.circuit.sum((1.0, point.value), bias=-above)][: 1 + bool(above)]

    return Claim(system, "positivity", rows, box, degree=0 if above else degree)


def decrease(
    system: System, box: Box | None, mode: int, flow: Flow, eps2: float, floor: float, degree: int
) -> Claim:
    """dV(x) <= -eps2 V(x), where V is above `floor`: after the step, in discrete time.

    With a `degree` the floor is used only in the core.
    """

    def height(point: Point, change: Ints) -> Ints:
        terms = [(1.0, point.value), (1.0, change)][: 1 + system.problem.discrete]
        return point.circuit.sum(*terms, bias=-floor)

    def rows(point: Point) -> list[Ints]:
        change = point.change(flow)
        excess = point.circuit.sum((1.0, change), (eps2, point.value))
        return [excess] if degree else [excess, height(point, change)]

    claim = Claim(system, "decrease", rows, box, flow=flow, mode=mode, degree=degree)
    return replace(claim, core=replace(claim, rows=lambda at: [height(at, at.change(flow))]))


def invariance(system: System, box: Box, level: Real, mode: int, flow: Flow) -> Iterator[Claim]:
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
        claim = Claim(
            system, "invariance", rows, box if discrete else face, level, flow, mode, wall
        )
        yield replace(claim, at_zero=not (discrete or lipschitz))


def _outflow(flow: Flow, axis: int, outward: float, place: float, point: Point) -> list[Ints]:
    return [point.circuit.sum((outward, point.successor(flow)[[axis]]), bias=-outward * place)]


def avoidance(system: System, box: Box, level: Real, index: int, hazard: Polytope) -> Claim:
    """No state with V <= `level` lies in `hazard`."""

    def rows(point: Point) -> list[Ints]:
        return [point.circuit.affine(point.x, -hazard.P, hazard.q)]

    return Claim(system, "avoid", rows, box, level, wall=index, at_zero=True)


def covering(system: System, box: Box, level: Real) -> Claim:
    """V <= `level` on all of `box`."""
    return Claim(system, "initial", lambda at: [at.circuit.sum((1.0, at.value), bias=-level)], box)


def containment(system: System, box: Box, inner: Circuit, level: Real, floor: Real) -> Claim:
    """The function `inner` is at most `level` wherever V <= `floor`."""

    def rows(point: Point) -> list[Ints]:
        return [point.circuit.sum((1.0, point.circuit.call(inner, point.x)), bias=-level)]

    return Claim(system, "containment", rows, box, floor)
