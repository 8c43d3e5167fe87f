"""Ruling out many cases in one pass: zonotopes on a batch of boxes, halved a few times.

A property with thousands of small boxes on one network then costs a few matrix products, and only
the cases that are left need an engine of their own.
"""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array, dok_array

from lyapcert.core.arrays import Bools, Floats, Ints
from lyapcert.core.budget import Budget
from lyapcert.core.graph import Graph
from lyapcert.core.properties import Inequality
from lyapcert.core.rational import round_up
from lyapcert.core.rounding import FLOOR, growth
from lyapcert.core.sets import Box
from lyapcert.engines.bounds.zonotopes import Zonotopes, image

_MOST_ROWS = 4
"""Only so many of a case's inequalities are tried."""
_HALVINGS = 8
_OWN_PIECES, _SHARED_PIECES = 4, 16
"""A case is left to the engines once it has more open pieces than these, or its share of those."""
_BATCH_SIGNALS = 2**18
"""The signals of all the boxes in one pass."""
_GENERATORS = 32
"""For the units' errors, in all stages together. Halving a box gains more than further ones."""


@np.errstate(all="ignore")
def ruled_out(
    graph: Graph, cases: Sequence[tuple[Sequence[Inequality], Box]], budget: Budget
) -> Bools:
    """Mark cases in which, at every state of the box, one of the inequalities fails."""
    rows = _Rows([own[:_MOST_ROWS] for own, _ in cases], graph.inputs + len(graph.outputs))
    variables = Graph(graph.inputs, graph.stages, np.append(np.arange(graph.inputs), graph.outputs))
    owners = np.arange(len(cases))
    pieces = np.array([[box.lower, box.upper] for _, box in cases])
    most_pieces = max(_OWN_PIECES, _SHARED_PIECES // len(cases))
    given_up = np.zeros(len(cases), bool)
    for depth in range(_HALVINGS + 1):
        boxes, which = np.unique(pieces, axis=0, return_inverse=True)
        closed, axes = np.zeros(len(owners), bool), np.zeros(len(owners), np.int64)
        step = int(np.clip(_BATCH_SIGNALS // graph.signals, 4, 256))
        for start in range(0, len(boxes), step):
            if budget.expired:
                break
            here = np.flatnonzero((start <= which) & (which < start + step))
            values, best = _enclosed(variables, boxes[start : start + step])
            closed[here] = rows.fail(values, owners[here], which[here] - start)
            axes[here] = best[which[here] - start]
        owners, pieces, axes = owners[~closed], pieces[~closed], axes[~closed]
        allowed = 0 if depth == _HALVINGS or budget.expired else most_pieces
        given_up |= np.bincount(owners, minlength=len(cases)) > allowed
        if not (going := ~given_up[owners]).any():
            break
        owners, pieces = np.tile(owners[going], 2), _halves(pieces[going], axes[going])
    return ~given_up


class _Rows:
    """The inequalities of each case, as distinct `directions` and constants that are rounded up."""

    def __init__(self, cases: Sequence[Sequence[Inequality]], variables: int) -> None:
        numbers: dict[tuple[tuple[int, float], ...], int] = {}
        self._which = np.zeros((len(cases), _MOST_ROWS), np.int64)
        self._constants = np.full((len(cases), _MOST_ROWS), np.inf)
        for index, rows in enumerate(cases):
            for place, row in enumerate(rows):
                key = tuple((i, float(factor)) for i, factor in row.terms.items())
                if all(abs(factor) > FLOOR for _, factor in key):
                    self._which[index, place] = numbers.setdefault(key, len(numbers))
                    self._constants[index, place] = round_up(row.constant)
        directions = dok_array((max(len(numbers), 1), variables))
        for key, number in numbers.items():
            for variable, factor in key:
                directions[number, variable] = factor
        self._directions = csr_array(directions)

    def fail(self, variables: Zonotopes, cases: Ints, members: Ints) -> Bools:
        """Say whether one of each case's inequalities fails on the whole of its member."""
        used, which = np.unique(self._which[cases], return_inverse=True)
        _, most = variables.mapped(self._directions[used]).range
        return np.asarray((most[which, members[:, None]] < -self._constants[cases]).any(1))


def _enclosed(graph: Graph, boxes: Floats) -> tuple[Zonotopes, Ints]:
    """Enclose the outputs on (count, 2, inputs) boxes, and choose the axis on which to halve each.

    Only the coordinates that vary get generators, since a property may fix hundreds of others.
    """
    box, members = Box(*boxes.transpose(1, 2, 0)), np.arange(len(boxes))
    count = max(1, int(box.free.sum(0).max()))
    axes = np.argsort(box.lower == box.upper, axis=0, kind="stable")[:count]
    terms = np.zeros((graph.inputs, 1 + count, len(boxes)))
    terms[:, 0], radii = box.centre, box.radius[axes, members]
    terms[axes, 1 + np.arange(count)[:, None], members] = radii
    x = Zonotopes(terms, growth(0) * np.maximum(-box.lower, box.upper) + FLOOR)
    values, shares = image(graph, x, count, max(1, _GENERATORS // (1 + len(graph.stages))))
    return values, axes[np.where(np.isfinite(shares), shares, radii).argmax(0), members]


def _halves(pieces: Floats, axes: Ints) -> Floats:
    """Return the lower halves of all `pieces`, and then the upper ones."""
    halves, members = np.array([pieces, pieces]), np.arange(len(pieces))
    lower, upper = pieces[members, :, axes].T
    middle = (0.5 * lower + 0.5 * upper).clip(lower, upper)
    halves[0, members, 1, axes] = halves[1, members, 0, axes] = middle
    return np.concatenate(halves)
