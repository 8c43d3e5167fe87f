"""Cutting a graph where a few signals carry all that its outputs depend on.

A policy often ends in a ReLU, a clip or a tanh. What such a *tail* can and cannot put out is a
question in one or two variables, however many inputs the network has.
"""

from dataclasses import dataclass, replace

import numpy as np

from lyapcert.core.arrays import Ints, entries, entry_columns, entry_rows
from lyapcert.core.builder import Builder
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.units import Smooth, TwoSlope, selected

_MOST_SIGNALS = 3
_MOST_WEIGHTS = 2**14
"""A larger stage is no part of a tail."""


@dataclass(frozen=True, eq=False)
class Cut:
    """The graph is `tail` applied to the outputs of `head`."""

    head: Graph
    tail: Graph


def cut_tail(graph: Graph) -> Cut | None:
    """Return the longest tail that has a few inputs, or None if that one is linear."""
    wanted = np.zeros(graph.signals, bool)
    wanted[graph.outputs] = True
    whole: list[tuple[Stage, slice]] = []
    entered: list[tuple[Stage, slice]] = []
    pending = np.zeros(graph.signals, bool)
    for stage, span in zip(graph.stages[::-1], graph.spans[::-1], strict=True):
        if not wanted[span].any():
            continue
        if not isinstance(stage.unit, TwoSlope | Smooth):
            return None
        sources = _sources(stage, np.flatnonzero(wanted[span]))
        pending[: span.start] = wanted[: span.start]
        count = sum(int(wanted[at].sum()) for _, at in entered)
        if sources is not None and (sources >= graph.inputs).all():
            pending[sources] = True
            if count + pending[: span.start].sum() <= _MOST_SIGNALS:
                wanted[sources] = True
                whole.insert(0, (stage, span))
                continue
        entered.append((stage, span))
    size = sum(int(wanted[span].sum()) for _, span in entered)
    if wanted[: graph.inputs].any() or not 0 < size <= _MOST_SIGNALS:
        return None
    if not (wanted & graph.bends).any():
        return None

    head, tail = Builder(graph.inputs), Builder(size)
    head.inline(graph, head.input)
    # A signal that is read only with a weight of zero may as well be a constant.
    numbers = np.repeat(tail.constant(np.ones(1)), graph.signals)
    carried: list[Ints] = []
    for stage, span in entered:
        units = np.flatnonzero(wanted[span])
        reads = sum(map(len, carried)) + np.arange(len(units))
        carried.append(head.add(replace(stage, unit=TwoSlope.identity(stage.size)))[units])
        own = Stage(reads, np.eye(len(units)), np.zeros(len(units)), selected(stage.unit, units))
        numbers[span.start + units] = tail.add(own)
    for stage, span in whole:
        numbers[span] = tail.add(replace(stage, reads=numbers[stage.reads]))
    return Cut(head.finish(*carried), tail.finish(numbers[graph.outputs]))


def _sources(stage: Stage, units: Ints) -> Ints | None:
    """Return the signals on which `units` have a true weight, or None if the stage is large."""
    if stage.weight.size > _MOST_WEIGHTS:
        return None
    weight = stage.weight
    used = np.ravel(stage.exact.get("weight", entries(weight))) != 0
    used &= np.isin(entry_rows(weight), units)
    return stage.reads[entry_columns(weight)[used]]
