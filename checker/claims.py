"""What a certificate must prove. Each claim says that no state of a domain is a violation."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from flint import fmpq

from lyapcert.checker.circuits import Circuit, Form, combine
from lyapcert.checker.system import ONE, Function, System, Unit, exact
from lyapcert.core.arrays import Floats
from lyapcert.core.certificate import Certificate, Condition
from lyapcert.core.sets import Box


@dataclass(frozen=True, eq=False)
class Violation:
    """The states at which `rows[0]` is > 0 (or >= 0, if `at_zero`) and the others are >= 0."""

    circuit: Circuit
    rows: list[Form]
    at_zero: bool


@dataclass(frozen=True, eq=False)
class Claim:
    """One condition on `domain`, or everywhere if that is None."""

    system: System
    certificate: Certificate
    domain: Box | None
    condition: Condition
    mode: int | None = None
    wall: int | None = None

    def __str__(self) -> str:
        mode = "" if self.mode is None else f" under mode {self.mode}"
        return f"{self.condition}{mode}{'' if self.wall is None else f' at wall {self.wall}'}"

    def violation(self, basis: Floats | None = None, secant: bool = False) -> Violation:
        """Return it in terms of x or, with a `basis`, locally in y, where x = x* + basis @ y."""
        system, size = self.system, len(self.system.centre)
        circuit = Circuit(size, local=basis is not None)
        axes = [{1 + axis: ONE} for axis in range(size)]
        x = axes
        if basis is not None:
            x = [
                combine(*zip(map(exact, row), axes, strict=True), constant=centre)
                for row, centre in zip(basis, system.centre, strict=True)
            ]
        sublevel = self.certificate.sublevel
        if self.condition == "positivity":
            value, *rows = self._positivity(circuit, x)
        elif self.condition == "decrease":
            value, *rows = self._decrease(circuit, x, secant)
        else:
            (value,), rows = circuit.call(system.lyapunov, x), []
        if sublevel is not None and self.wall is not None and system.problem.discrete:
            axis, place, sign = _wall(sublevel.box, self.wall)
            rows = [
                combine((sign, self._successor(circuit, x)[axis]), constant=-sign * exact(place))
            ]
        # In continuous time any state of the sublevel set on a wall is a violation.
        at_zero = not rows
        if self.mode is not None:
            rows += [combine((-ONE, row)) for row in circuit.call(system.flows[self.mode].guard, x)]
        if sublevel is not None:
            rows.append(combine((-ONE, value), constant=exact(sublevel.level)))
        return Violation(circuit, rows, at_zero)

    def barriers(self) -> tuple[Circuit, list[Form]]:
        """Return the rows of the mode's guard that exclude x*, in a local circuit of their own."""
        circuit = Circuit(len(self.system.centre), local=True)
        x = [combine((ONE, {1 + i: ONE}), constant=at) for i, at in enumerate(self.system.centre)]
        rows = [] if self.mode is None else circuit.call(self.system.flows[self.mode].guard, x)
        return circuit, [row for row in rows if row.get(0, 0) > 0]

    def _positivity(self, circuit: Circuit, x: list[Form]) -> tuple[Form, Form]:
        """V(x), and eps1 |x - x*|_1 - V(x)."""
        distances = Function(len(x))
        distances.outputs = [
            distances.add(Unit([(ONE, axis)], -centre, left=-ONE))
            for axis, centre in enumerate(self.system.centre)
        ]
        (value,), eps1 = circuit.call(self.system.lyapunov, x), exact(self.certificate.eps1)
        return value, combine((-ONE, value), *((eps1, d) for d in circuit.call(distances, x)))

    def _decrease(self, circuit: Circuit, x: list[Form], secant: bool) -> tuple[Form, Form]:
        """V(x), and dV(x) + eps2 V(x)."""
        lyapunov, successor = self.system.lyapunov, self._successor(circuit, x)
        if not self.system.problem.discrete:
            value, change = circuit.call_with_change(lyapunov, x, successor, secant=False)
        elif secant:
            step = [combine((ONE, a), (-ONE, b)) for a, b in zip(successor, x, strict=True)]
            value, change = circuit.call_with_change(lyapunov, x, step, secant=True)
        else:
            (value,), (following,) = circuit.call(lyapunov, x), circuit.call(lyapunov, successor)
            change = combine((ONE, following), (-ONE, value))
        return value, combine((ONE, change), (exact(self.certificate.eps2), value))

    def _successor(self, circuit: Circuit, x: list[Form]) -> list[Form]:
        return circuit.call(self.system.flows[self.mode or 0].field, x)


def claims(system: System, certificate: Certificate) -> Iterator[Claim]:
    """Yield the claims that add up to the theorem. The certificate gives only its constants."""
    sublevel, modes = certificate.sublevel, range(len(system.flows))
    claim = partial(Claim, system, certificate)
    yield claim(system.problem.region, "positivity")
    yield from (claim(system.problem.region, "decrease", mode) for mode in modes)
    if sublevel is None:
        return
    for wall in range(2 * len(system.centre)):
        if system.problem.discrete:
            yield from (claim(sublevel.box, "invariance", mode, wall) for mode in modes)
        else:
            axis, place, _ = _wall(sublevel.box, wall)
            face = Box(np.array(sublevel.box.lower), np.array(sublevel.box.upper))
            face.lower[axis] = face.upper[axis] = place
            yield claim(face, "invariance", None, wall)


def _wall(box: Box, wall: int) -> tuple[int, float, fmpq]:
    """Return the axis of a wall, its place, and the sign of its outward normal."""
    axis, is_lower = divmod(wall, 2)
    return (axis, box.lower[axis], -ONE) if is_lower else (axis, box.upper[axis], ONE)
