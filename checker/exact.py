"""Deciding a piecewise linear violation in rational arithmetic, by listing its linear pieces.

This ends even where the violation is exactly zero, which no rounded bound can decide. A piece is
empty by Farkas's lemma: a sum of its inequalities gives 0 > 0.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from flint import fmpq, fmpq_mat

from lyapcert.checker.circuits import Affine, Gated, Piecewise, Secant, Violation
from lyapcert.checker.outcomes import require_time
from lyapcert.checker.reals import ONE, ZERO, exact
from lyapcert.core.arrays import Rationals
from lyapcert.core.budget import Budget
from lyapcert.core.sets import Box

type Form = dict[int, fmpq]
"""A linear combination without zero terms. Term 0 is the constant, the next are the coordinates,
and each later one is a kink."""


def combine(*terms: tuple[fmpq, Form], constant: fmpq = ZERO) -> Form:
    total = {0: constant}
    for weight, form in terms:
        for term, coefficient in form.items() if weight else ():
            total[term] = total.get(term, ZERO) + weight * coefficient
    return {term: coefficient for term, coefficient in total.items() if coefficient}


def integers(numbers: Iterable[fmpq]) -> tuple[list[int], int]:
    """Return the least whole multiples of `numbers` by a whole factor, and that factor."""
    numbers = list(numbers)
    scale = math.lcm(*(int(number.q) for number in numbers))
    return [int(number * scale) for number in numbers], scale


@dataclass(frozen=True)
class Term:
    """`left * z` or `right * z`, by the sign of `switch`, which is the circuit's `signal`."""

    z: Form
    left: fmpq
    right: fmpq
    switch: Form
    signal: int


class Flat:
    """A violation multiplied out, until only the kinks of unknown sign are left.

    Attributes:
        gates: The signals that choose the slope of a derivative.
    """

    def __init__(self, violation: Violation, signs: Mapping[int, int] | None = None) -> None:
        """`signs` has 1, -1 or 0 (unknown) for every switch that the rows depend on."""
        circuit, self.at_zero, self._signs = violation.circuit, violation.at_zero, signs
        self.size = len(circuit.inputs)
        self.gates: set[int] = set()
        self.kinks: dict[int, Term] = {}
        self._forms: list[Form] = [{1 + axis: ONE} for axis in range(self.size)]
        for layer in circuit.layers:
            if isinstance(layer, Affine):
                self._forms += self._sums(layer)
            elif isinstance(layer, Piecewise):
                self._forms += self._bent(layer)
            else:
                raise TypeError("Exact arithmetic needs a piecewise linear circuit.")
        self.rows = [self._forms[row] for row in violation.rows]
        needed = set().union(*self.rows)
        for term, kink in reversed(self.kinks.items()):
            needed.update((*kink.z, *kink.switch) if term in needed else ())
        self.kinks = {term: kink for term, kink in self.kinks.items() if term in needed}

    def _sums(self, layer: Affine) -> list[Form]:
        weight, bias = layer.weight.exact, layer.bias.exact
        if layer.reads.ndim == 2:
            return [
                combine(*zip(row, (self._forms[s] for s in reads), strict=True), constant=offset)
                for row, reads, offset in zip(weight, layer.reads, bias, strict=True)
            ]
        forms = [self._forms[signal] for signal in layer.reads]
        terms = sorted(set().union([0], *forms))
        read = fmpq_mat(len(forms), len(terms), [f.get(t, ZERO) for f in forms for t in terms])
        rows = (fmpq_mat(len(weight), len(forms), weight.ravel().tolist()) * read).tolist()
        for row, offset in zip(rows, bias, strict=True):
            row[0] += offset
        return [{t: value for t, value in zip(terms, row, strict=True) if value} for row in rows]

    def _bent(self, layer: Piecewise) -> list[Form]:
        forms = []
        self.gates.update(layer.reads[1].tolist() if isinstance(layer, Gated) else ())
        for reads, slopes in zip(layer.reads.T.tolist(), layer.slopes.T.tolist(), strict=True):
            if isinstance(layer, Secant):
                before, after = (self._term(z, z, *map(exact, slopes)) for z in reads[1:])
                forms.append(combine((ONE, after), (-ONE, before)))
            else:
                forms.append(self._term(reads[0], reads[-1], *map(exact, slopes)))
        return forms

    def _term(self, argument: int, signal: int, left: fmpq, right: fmpq) -> Form:
        z, switch = self._forms[argument], self._forms[signal]
        side = 0 if self._signs is None else self._signs.get(signal, 1)
        if not side and not (z and switch.keys() - {0}):
            side = -1 if switch.get(0, ZERO) < 0 else 1
        if side:
            return combine((left if side < 0 else right, z))
        term = 1 + self.size + len(self.kinks)
        self.kinks[term] = Term(z, left, right, switch, signal)
        return {term: ONE}


@dataclass(frozen=True, eq=False)
class Cell:
    """The states at which the `weak` rows are >= 0 and the `strict` ones > 0.

    Rows act on positive multiples of (1, x).

    Attributes:
        piece: Rows that are > 0 inside the piece of V whose gradient is meant. That piece need
            only touch the cell, so it may lie outside the box and outside the mode.
    """

    weak: tuple[Rationals, ...]
    strict: tuple[Rationals, ...]
    piece: tuple[Rationals, ...] = ()

    def empty(self) -> bool:
        return contradictory(self.weak, self.strict)

    def where(self, *rows: Rationals, strictly: bool = False) -> Cell:
        if strictly:
            return replace(self, strict=(*self.strict, *rows))
        return replace(self, weak=(*self.weak, *rows))


def excluded_exactly(flat: Flat, box: Box | None, budget: Budget) -> bool:
    """Whether no linear piece has a violation in `box`, or anywhere if that is None.

    `forms` holds each term on the cell at hand. The order is depth first, so the forms and the
    sides before a waiting kink are still in place.
    """
    forms = dict(enumerate(np.eye(1 + flat.size, dtype=object) * ONE))
    one, walls = forms[0], []
    for axis, (low, high) in enumerate(zip(box.lower, box.upper, strict=True) if box else (), 1):
        walls += [forms[axis] - exact(low) * one, exact(high) * one - forms[axis]]

    def row(form: Form) -> Rationals:
        return sum((forms[term] * weight for term, weight in form.items()), one * ZERO)

    kinks = list(flat.kinks.items())
    sides: dict[int, int] = {}
    first = {kink.signal: index for index, (_, kink) in reversed(list(enumerate(kinks)))}
    waiting = [(0, 0, Cell(tuple(map(whole, walls)), (whole(one),), (whole(one),)))]
    while waiting:
        require_time(budget)
        index, side, cell = waiting.pop()
        if index == len(kinks):
            objective, *constraints = (whole(row(form)) for form in flat.rows)
            if not cell.where(*constraints).where(objective, strictly=not flat.at_zero).empty():
                return False
            continue
        term, kink = kinks[index]
        if side := side if first[kink.signal] == index else sides[kink.signal]:
            sides[kink.signal] = side
            forms[term] = row(kink.z) * (kink.left if side < 0 else kink.right)
            waiting.append((index + 1, 0, cell))
        else:
            divide = _touching if kink.signal in flat.gates else _halves
            waiting += [(index, *part) for part in divide(cell, whole(row(kink.switch)))]
    return True


def whole(row: Iterable[fmpq]) -> Rationals:
    """Return a positive multiple of `row` in integers."""
    return np.array(integers(row)[0], object)


def _halves(cell: Cell, z: Rationals) -> list[tuple[int, Cell]]:
    """Cover `cell` with parts on which z is >= 0 or <= 0. A kink is continuous, so 0 is either."""
    for side in (1, -1):
        if cell.where(-side * z, strictly=True).empty():
            return [(side, cell)]
    return [(side, cell.where(side * z)) for side in (1, -1)]


def _touching(cell: Cell, z: Rationals) -> list[tuple[int, Cell]]:
    """Return each side of a gate on which a full-dimensional piece may touch `cell`.

    Where z vanishes on the whole piece so does its derivative, and the slope does not matter.
    """
    if not z.any():
        return [(1, cell)]
    parts = [(s, replace(cell.where(s * z), piece=(*cell.piece, s * z))) for s in (1, -1)]
    return [(s, part) for s, part in parts if not (part.empty() or contradictory((), part.piece))]


def contradictory(weak: Sequence[Rationals], strict: Sequence[Rationals]) -> bool:
    """Whether no v has row @ v >= 0 for each `weak` row of integers, and > 0 for each `strict` one.

    True rests on the last two lines alone. False proves nothing, and callers never rely on it.
    """
    rows = np.array([*strict, *weak], object)
    y = _multipliers(rows, len(strict))
    sums_to_zero = (y >= 0).all() and not y.dot(rows).any()
    return bool(sums_to_zero and y[: len(strict)].any())


def _multipliers(rows: Rationals, strict: int) -> Rationals:
    """Search for y >= 0 with y @ rows = 0 whose first `strict` entries have a positive sum.

    This is phase one of the simplex method, with Bland's rule, on a tableau of integers that share
    one divisor. The tableau's last row is the sum of the equations that are still unmet.
    """
    count, size = rows.shape
    tableau = np.zeros((size + 2, count + 1), object)
    tableau[:size, :count] = rows.T
    tableau[size, :strict] = tableau[size, count] = 1
    tableau[-1] = tableau.sum(0)
    basis, divisor = list(range(-size - 1, 0)), 1
    while tableau[-1, -1] and (improving := _positive(tableau[-1, :-1])):
        column, values = tableau[:, improving[0]], tableau[:, -1]
        row, *others = sorted(_positive(column[:-1]), key=basis.__getitem__)
        for other in others:
            if values[other] * column[row] < values[row] * column[other]:
                row = other
        pivots = tableau[row]
        tableau = (tableau * column[row] - column[:, None] * pivots) // divisor
        tableau[row], basis[row], divisor = pivots, improving[0], column[row]
    y = np.zeros(count, object)
    for row, variable in enumerate(basis):
        if variable >= 0:
            y[variable] = tableau[row, -1]
    return y


def _positive(entries: Rationals) -> list[int]:
    return [index for index, entry in enumerate(entries.tolist()) if entry > 0]
