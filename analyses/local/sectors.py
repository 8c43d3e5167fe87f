"""A matrix inequality for a loop whose units lie in sectors: the S-procedure on a Lur'e system.

On a box about x*, the change of a unit is the change of its input times a slope from an interval.
Write that slope as middle + radius * t. The change is then linear in d = x - x* and in one more
variable u, the unit's *channel*, which is no larger than the change of its input. A quadratic form
in (d, u) is negative for all such u if it becomes negative definite once each input^2 - u^2 is
added with a positive multiplier. Unlike an interval Jacobian, this keeps each unit's direction.
"""

from dataclasses import dataclass

import numpy as np

from lyapcert.analyses.local.derivatives import Derivatives, Interval, weighted
from lyapcert.core.arrays import Bools, Floats
from lyapcert.core.definite import is_negative_definite
from lyapcert.core.units import Product, partners

_THIN = 1e-12
"""A slope that is known to this share of its size gets no channel."""
_SPARE = 1.01
"""Leaves each multiplier room above what later channels take from it."""
_TINY = 1e-60
"""The least size of a channel, which keeps its multiplier finite."""
_LEAST = 1e-6
"""The share of the margin that pays for multipliers which would otherwise be zero."""


@dataclass(frozen=True, eq=False)
class Lure:
    """The changes of a graph's outputs, and of the channels' inputs, as rows that multiply (d, u).

    Each channel's input reads only earlier channels. `jacobian` has rows that multiply d alone.
    """

    outputs: Interval
    inputs: Interval
    jacobian: Interval


@np.errstate(all="ignore")
def lure_form(ranges: Derivatives, box: int, varying: Bools) -> Lure:
    """Write an ungated graph in that form, on one of the boxes of `ranges`."""
    graph, states = ranges.graph, ranges.reach.shape[1]
    terms = []
    for stage, span, slopes in zip(graph.stages, graph.spans, ranges.slopes, strict=True):
        terms.append([_term(slopes[:, box], varying[span])])
        if isinstance(stage.unit, Product):
            # The change of z w is (the change of z) w + z* (the change of w).
            terms[-1].append(_term(ranges.before[span, box, 0], varying[stage.unit.factors]))
    size = states + sum(int(wide.sum()) for pairs in terms for _, wide in pairs)
    rows, inputs = (Interval.exact(np.eye(count, size)) for count in (graph.signals, size))
    rows.mid[states:], used = 0.0, states
    for stage, span, pairs in zip(graph.stages, graph.spans, terms, strict=True):
        changes = [weighted(stage, rows[stage.reads]), rows[partners(stage.unit)]]
        for index, (slopes, wide) in enumerate(pairs):
            change = changes[index]
            term = change * Interval(slopes.mid, np.where(wide, 0.0, slopes.rad))[:, None]
            channels = np.arange(used, used := used + int(wide.sum()))
            inputs[channels], term.mid[wide, channels] = change[wide], slopes.rad[wide]
            rows[span] = rows[span] + term if index else term
    return Lure(rows[graph.outputs], inputs[states:], ranges.jacobian[box])


def _term(slopes: Interval, varying: Bools) -> tuple[Interval, Bools]:
    """Return `slopes`, and which of them get a channel."""
    return slopes, (slopes.rad > _THIN * np.abs(slopes.mid)) & varying


@np.errstate(all="ignore")
def always_negative(form: Interval, inputs: Interval, inner: Floats, slack: float) -> bool:
    """Whether a quadratic form in (d, u) is negative for every d but zero, and every allowed u.

    The first channels are at most `slack` times their `inputs`, and the others at most `slack`
    times the length of d / `inner`.
    """
    states, form = len(inner), form + form.T
    if not (np.isfinite(form.size).all() and np.isfinite(inputs.size).all()):
        return False
    if len(form.mid) > states:
        inputs, inner = inputs * Interval.exact(slack), inner / slack
        if (multipliers := _multipliers(form.mid, inputs, inner)) is None:
            return False
        first, others = np.split(multipliers, [len(inputs.mid)])
        diagonal = np.append(others.sum() / inner**2, -multipliers)
        form += (inputs.T * Interval.exact(first)) @ inputs + Interval.exact(np.diag(diagonal))
        form += form.T
    # For any positive weights p, 2 |a b| <= a^2 p_b / p_a + b^2 p_a / p_b.
    weights = 1 / np.sqrt(np.abs(np.diag(form.mid)))
    return is_negative_definite(form.mid + np.diag(slack * (form.rad @ weights) / weights))


def _multipliers(form: Floats, inputs: Interval, inner: Floats) -> Floats | None:
    """Guess each multiplier as its channel's effect on the form over its size. Any are sound.

    Sizes and effects are taken where the form without channels is -1. If that form is not negative
    definite there are none.
    """
    states, count = len(inner), len(form) - len(inner)
    values, vectors = np.linalg.eigh(-form[:states, :states])
    if not values[0] > 0:
        return None
    basis, feeds, known = vectors / np.sqrt(values), inputs.size[:, states:], len(inputs.mid)
    sizes = np.full(count, np.linalg.norm(basis / inner[:, None], 2))
    direct = np.abs(inputs.mid[:, :states] @ basis) + inputs.rad[:, :states] @ np.abs(basis)
    for channel, size in enumerate(np.linalg.norm(direct, axis=1)):
        sizes[channel] = size + feeds[channel, :channel] @ sizes[:channel] + _TINY
    effects = np.linalg.norm(form[states:, :states] @ basis, axis=1) + _LEAST / (count * sizes)
    effects += np.abs(form[states:, states:]) @ sizes
    for channel in reversed(range(known)):
        effects[:channel] += _SPARE * effects[channel] * feeds[channel, :channel]
    return effects / sizes
