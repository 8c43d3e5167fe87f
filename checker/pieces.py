"""Listing linear pieces, which ends even at ties."""

from dataclasses import dataclass, replace

import numpy as np

from lyapcert.checker.bounds import Bounds
from lyapcert.checker.farkas import contradictory
from lyapcert.checker.programs import Layer, Program
from lyapcert.checker.rejection import require_time
from lyapcert.core.arrays import Ints, Rationals
from lyapcert.core.budget import Budget
from lyapcert.core.sets import Box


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


def exclude_in_box(bounds: Bounds, box: Box, budget: Budget) -> bool:
    """Whether no linear piece has a violation in `box`."""
    program, (lower, upper) = bounds.program, bounds.corners(box)
    one, *axes = np.eye(program.width, dtype=object)
    walls = [axis - low * one for axis, low in zip(axes, lower, strict=True)]
    walls += [high * one - axis for axis, high in zip(axes, upper, strict=True)]
    root = _violating(program, Cell(tuple(walls), (one,), (one,)), bounds.planes)
    return _exclude(program, bounds.layers, bounds.sides, bounds.scale, root, budget)


def exclude_everywhere(program: Program, budget: Budget) -> bool:
    """Whether no linear piece has a violation at all."""
    one, unknown = np.eye(program.width, dtype=object)[0], np.zeros(program.signals, np.int64)
    return _exclude(program, program.layers, unknown, 1, Cell((), (one,), (one,)), budget)


def _violating(program: Program, cell: Cell, rows: Rationals) -> Cell:
    return cell.where(*rows[1:]).where(rows[0], strictly=not program.at_zero)


def _exclude(
    program: Program, layers: list[Layer], known: Ints, scale: int, root: Cell, budget: Budget
) -> bool:
    """Split `root` at each kink whose side is not `known`. A gated kink must have just one gate.

    Row i of `forms` is signal i on the cell at hand. The order is depth first, so the forms before
    a waiting kink are still in place.
    """
    forms, sides = np.eye(program.signals, program.width, dtype=object), known.copy()
    forms[0, 0] = scale
    gates = {gate for choosers in program.gates.values() for gate in choosers}
    *hidden, rows = layers
    kinks = [
        (s, at.reads, row) for at in hidden for s, row in zip(at.signals, at.weight, strict=True)
    ]
    waiting = [(0, 0, root)]
    while waiting:
        require_time(budget)
        index, side, cell = waiting.pop()
        if index == len(kinks):
            if not _violating(program, cell, rows.weight.dot(forms[rows.reads])).empty():
                return False
            continue
        signal, reads, weight = kinks[index]
        z = weight.dot(forms[reads])
        if program.gates[signal]:
            side = sides[program.gates[signal][0]]
        if side := side or known[signal]:
            sides[signal], forms[signal] = side, z * program.slopes[signal][int(side > 0)]
            waiting.append((index + 1, 0, cell))
        else:
            parts = _touching(cell, z) if signal in gates else _halves(cell, z)
            waiting += [(index, side, part) for side, part in parts]
    return True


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
