"""The normal form of a homogeneous graph in which no kink reads another."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lyapcert.core.arrays import Floats, Rationals
from lyapcert.core.budget import Budget
from lyapcert.core.graph import Graph
from lyapcert.core.query import Witness
from lyapcert.core.units import Sloped
from lyapcert.engines.exact.forms import Forms


@dataclass(frozen=True, eq=False)
class Shallow:
    """A positive multiple of an objective: the sum of sign(plane @ x) * (term @ x), in integers.

    Attributes:
        planes: (k, n), distinct, none with a positive multiple of itself for its term.
        terms: (k + more, n). The further ones count as |term @ x|, but the last as it is.
        guards: (g, n). A feasible state has guards @ x <= 0.
    """

    planes: Rationals
    terms: Rationals
    guards: Rationals

    @cached_property
    def walls(self) -> Rationals:
        """The planes, and then the other hyperplanes that bound the feasible states."""
        known = set(map(tuple, self.planes))
        others = sorted({_primitive(guard)[0] for guard in self.guards} - known)
        return np.array([*self.planes, *others], object)


@dataclass(frozen=True, eq=False)
class Settled:
    """A query fails at `witness`, or else holds, perhaps by dominance with these `shares`."""

    witness: Witness | None = None
    shares: Floats | None = None


type Method = tuple[float, Callable[[Budget], Settled | None]]
"""A way to decide a shallow query: the seconds that it is expected to take, and the call."""


def is_shallow(graph: Graph) -> bool:
    """Whether no stage that bends reads what an earlier one has bent."""
    bent = graph.bends.copy()
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        if bent[stage.reads].any():
            if stage.bends.any():
                return False
            bent[span] = True
    return True


def shallow_form(graph: Graph[Sloped]) -> Shallow | None:
    """Return the form of a graph that `is_shallow`, or None if it is not homogeneous.

    Planes and terms are in the order that docs/certificates.md specifies, so that the checker
    arrives at the same ones. A constraint that is not linear is left out, which only adds states.
    """
    size, units = graph.inputs, np.flatnonzero(graph.bends)
    forms = Forms(graph, spare=len(units))
    inputs, gates = np.zeros_like(forms.values), np.arange(graph.signals)
    for index, (stage, span) in enumerate(zip(graph.stages, graph.spans, strict=True)):
        inputs[span] = forms.inputs_of(index)
        forms.activate(index, inputs[span], np.ones(stage.size, np.int64))
        # A unit's spare column stands for its input where its gate is negative, and else for 0.
        (left, right), bending = forms.slopes[index][0], np.flatnonzero(stage.bends)
        columns = size + np.searchsorted(units, span.start + bending)
        forms.values[span.start + bending, columns] = (left - right)[bending]
        if stage.unit.gates is not None:
            gates[span] = stage.unit.gates
    objective, *guards = forms.values[graph.outputs]
    if objective[-1] or inputs[np.append(units, gates[units]), size:].any():
        return None
    lost = objective[size:-1, None] * inputs[units, :size]
    terms: dict[tuple[int, ...], Rationals] = defaultdict(lambda: np.zeros(size, object))
    for gate, term in zip(inputs[gates[units], :size], lost, strict=True):
        if term.any():
            if not gate.any():
                return None
            plane, sign = _primitive(gate)
            terms[plane] -= sign * term
    kept = sorted((_is_convex(plane, term), plane) for plane, term in terms.items() if term.any())
    rows = np.array([*(terms[plane] for _, plane in kept), 2 * objective[:size] + lost.sum(0)])
    planes = [plane for convex, plane in kept if not convex]
    linear = [guard[:size] for guard in guards if guard.any() and not guard[size:].any()]
    planes_array, guards_array = (np.array(r, object).reshape(-1, size) for r in (planes, linear))
    return Shallow(planes_array, rows // (math.gcd(*rows.flat) or 1), guards_array)


def _primitive(row: Rationals) -> tuple[tuple[int, ...], int]:
    """Return the least whole multiple of `row` that starts positive, and the factor's sign."""
    sign = 1 if next(filter(None, row)) > 0 else -1
    return tuple(row // (sign * math.gcd(*row))), sign


def _is_convex(plane: tuple[int, ...], term: Rationals) -> bool:
    return _primitive(term) == (plane, 1)
