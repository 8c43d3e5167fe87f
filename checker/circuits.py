"""Functions composed and multiplied out, until only the units that bend are left.

A *form* is a linear combination of signals, without zero terms. Signal 0 is the constant 1, the
next are the coordinates, and each later one is a kink.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from flint import fmpq

from lyapcert.checker.system import ONE, ZERO, Function, Unit

type Form = dict[int, fmpq]


def combine(*terms: tuple[fmpq, Form], constant: fmpq = ZERO) -> Form:
    total = {0: constant}
    for weight, form in terms:
        for signal, coefficient in form.items():
            total[signal] = total.get(signal, ZERO) + weight * coefficient
    return {signal: coefficient for signal, coefficient in total.items() if coefficient}


@dataclass(frozen=True)
class Kink:
    """A signal that is `left * z` or `right * z`.

    Attributes:
        gates: If there are none, the sign of z chooses the slope. Otherwise it is that of the z of
            these kinks if they share a strict sign, and if not, any slope between the two.
        group: Kinks of one group and depth are bounded together; it matters only to speed.
    """

    z: Form
    left: fmpq
    right: fmpq
    gates: tuple[int, ...]
    group: int


class Circuit:
    """Kinks over `size` coordinates.

    In a `local` circuit the coordinates are those of x - x*, and a unit that does not bend at x*
    keeps the slope that it has there. So every kink is zero at x*.

    Attributes:
        assumed: The inputs of those units. The circuit is exact wherever they keep their signs.
    """

    def __init__(self, size: int, local: bool) -> None:
        self.size, self._local = size, local
        self.kinks: dict[int, Kink] = {}
        self.assumed: list[Form] = []
        self._group = 0

    def call(self, function: Function, x: list[Form]) -> list[Form]:
        """Return the outputs of `function`."""
        values = self._trace(function, x)[0]
        return [values[output] for output in function.outputs]

    def call_with_change(
        self, function: Function, x: list[Form], step: list[Form], secant: bool
    ) -> tuple[Form, Form]:
        """Return a scalar f(x), and its derivative along `step`, or f(x + step) - f(x).

        A unit's change is that of its input, times a slope. For a derivative that is the slope
        at x. For a `secant` it lies between those at x and at x + step; in a local circuit, `step`
        must then vanish at x*.
        """
        values, slopes = self._trace(function, x)
        changes = list(step)
        for unit, slope in zip(function.units, slopes, strict=True):
            change = _weighted(unit.terms, changes)
            if isinstance(slope, fmpq):
                changes.append(combine((slope, change)))
                continue
            gates = [slope]
            if secant:
                end = combine((ONE, self.kinks[slope].z), (ONE, change))
                gates.append(self._add(end, unit, (), self._group + 1))
            changes.append({self._add(change, unit, gates, self._group + 2): ONE})
        return values[function.outputs[0]], changes[function.outputs[0]]

    def keep_signs(self, forms: Iterable[Form], radii: Sequence[fmpq] | None) -> bool:
        """Whether no form of a local circuit gets to zero within `radii` of x*, or anywhere."""
        reach = dict(enumerate([ZERO, *(radii or [ONE] * self.size)]))

        def change(form: Form) -> fmpq:
            return sum((abs(weight) * reach[signal] for signal, weight in form.items()), ZERO)

        for signal, kink in self.kinks.items():
            reach[signal] = max(abs(kink.left), abs(kink.right)) * change(kink.z)
        return all(change(form) < abs(form[0]) if radii else not change(form) for form in forms)

    def _trace(self, function: Function, x: list[Form]) -> tuple[list[Form], list[fmpq | int]]:
        """Return each signal of `function`, and for each unit its one slope or else its kink."""
        self._group += 3
        values = list(x)
        slopes: list[fmpq | int] = []
        for unit in function.units:
            z = _weighted(unit.terms, values, unit.bias)
            bends = unit.left != unit.right
            if bends and self._local and 0 in z:
                self.assumed.append(z)
            elif bends and z.keys() - {0}:
                slopes.append(kink := self._add(z, unit, (), self._group))
                values.append({kink: ONE})
                continue
            slopes.append(slope := unit.left if z.get(0, ZERO) < 0 else unit.right)
            values.append(combine((slope, z)))
        return values, slopes

    def _add(self, z: Form, unit: Unit, gates: Sequence[int], group: int) -> int:
        signal = 1 + self.size + len(self.kinks)
        self.kinks[signal] = Kink(z, unit.left, unit.right, tuple(gates), group)
        return signal


def _weighted(terms: Iterable[tuple[fmpq, int]], forms: list[Form], bias: fmpq = ZERO) -> Form:
    return combine(*((weight, forms[signal]) for weight, signal in terms), constant=bias)
