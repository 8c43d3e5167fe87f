"""Closing a box by listing the linear pieces in it, which ends even at ties."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from lyapcert.core.arrays import Rationals
from lyapcert.core.budget import Budget
from lyapcert.core.sets import Box
from lyapcert.engines.checker.bounds import Bounds
from lyapcert.engines.checker.farkas import contradictory
from lyapcert.engines.checker.rejection import require_time


@dataclass(frozen=True, eq=False)
class Cell:
    """The states at which the `weak` rows are >= 0 and the `strict` ones > 0.

    Attributes:
        piece: Rows that are > 0 inside the piece of V whose gradient is meant. That piece need
            only touch the cell, so it may lie outside the box and outside the mode.
    """

    weak: tuple[Rationals, ...]
    strict: tuple[Rationals, ...]
    piece: tuple[Rationals, ...] = ()

    def empty(self) -> bool:
        return contradictory(self.weak, self.strict)

    def where(self, *rows: Rationals, strictly: bool = False) -> "Cell":
        if strictly:
            return replace(self, strict=(*self.strict, *rows))
        return replace(self, weak=(*self.weak, *rows))


def exclude_pieces(bounds: Bounds, box: Box, budget: Budget) -> bool:
    """Whether no linear piece has a violation in `box`. Each gated kink must have one gate."""
    program, (lower, upper) = bounds.program, bounds.corners(box)
    one, *axes = np.eye(program.width, dtype=object)
    walls = [axis - low * one for axis, low in zip(axes, lower, strict=True)]
    walls += [high * one - axis for axis, high in zip(axes, upper, strict=True)]

    def violating(cell: Cell, rows: Rationals) -> Cell:
        return cell.where(*rows[1:]).where(rows[0], strictly=not program.at_zero)

    forms = np.zeros((program.signals, program.width), object)
    forms[: program.width] = [bounds.scale * one, *axes]
    root = violating(Cell(tuple(walls), (one,), (one,)), bounds.planes)
    return all(
        violating(cell, program.rows.weight.dot(forms[program.rows.reads])).empty()
        for cell in _cells(bounds, root, forms, budget)
    )


def _cells(bounds: Bounds, root: Cell, forms: Rationals, budget: Budget) -> Iterator[Cell]:
    """Yield cells that cover `root`, each while `forms` holds every signal as it is there.

    The order is depth first, so the forms before a waiting kink are still in place.
    """
    program, sides = bounds.program, bounds.sides.copy()
    gates = {gate for choosers in program.gates.values() for gate in choosers}
    kinks = [
        (signal, layer.reads, weight)
        for layer in program.layers
        for signal, weight in zip(layer.signals, layer.weight, strict=True)
    ]
    waiting = [(0, 0, root)]
    while waiting:
        require_time(budget)
        index, side, cell = waiting.pop()
        if index == len(kinks):
            yield cell
            continue
        signal, reads, weight = kinks[index]
        z = np.zeros(program.width, object) + weight.dot(forms[reads])
        if program.gates[signal]:
            side = sides[program.gates[signal][0]]
        if side := side or bounds.sides[signal]:
            sides[signal], forms[signal] = side, z * program.slopes[signal][int(side > 0)]
            waiting.append((index + 1, 0, cell))
        else:
            parts = _touching(cell, z) if signal in gates else _halves(cell, z)
            waiting += [(index, side, part) for side, part in parts]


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
