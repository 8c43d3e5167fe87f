"""Deciding queries on boxes by the engine that suits them: splitting inputs, or splitting units.

The first costs about the accuracy to the power of the inputs, and the second grows with the
unstable units. Neither count says for sure which will win, so where both may, they take turns.
"""

import time
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np

from lyapcert.core.arrays import Ints, entries
from lyapcert.core.balls import Undefined
from lyapcert.core.budget import Budget
from lyapcert.core.builder import Builder, affine_graph, compose
from lyapcert.core.intervals import output_range
from lyapcert.core.query import Decision, Query
from lyapcert.core.result import Verdict
from lyapcert.core.sets import Box
from lyapcert.encoders.transforms.tail import Cut, cut_tail
from lyapcert.engines import search
from lyapcert.engines.attack import attack_group, confirmed
from lyapcert.engines.bounds.alpha_crown import optimised
from lyapcert.engines.bounds.crown import crown, in_batches, interval
from lyapcert.engines.bounds.propagation import relax
from lyapcert.engines.joining import Joined, box_of, join
from lyapcert.engines.pwl import branching

SEARCH_INPUTS = 12
"""With more inputs than this varying, splitting the box seldom pays."""
_SEARCH_SHARES = {6: 0.95, SEARCH_INPUTS: 0.5, 32: 0.05}
"""The share of the time that goes to splitting inputs, where up to so many of them vary."""
_HEAD_START = 0.1
"""Seconds that the lesser engine is taken to have had already, since loading it costs as much."""
_FIRST_TURN = 4000
"""Nodes of the search."""
_SMALL_DENSE, _LARGEST_DENSE, _SPARSE_SHARE = 2**17, 2**23, 1 / 16
"""Between these sizes, a graph is searched densely if more than this share of it is filled."""
_TAIL_SECONDS = 1.0

type _Steps = Generator[Decision | None]


def decide(queries: Sequence[Query], budget: Budget) -> Decision:
    """Decide whether all `queries` hold. Their domains are boxes, and they have no gates."""
    stand_ins = {i: q for i, query in enumerate(queries) if (q := _without_tail(query, budget))}
    while stand_ins:
        decision = _decide(list(stand_ins.values()), budget)
        if decision.index is None:
            return decision
        index, witness = list(stand_ins)[decision.index], decision.witness
        if witness is None or stand_ins[index] is queries[index]:
            return replace(decision, index=index)
        if witness := confirmed(queries[index], witness.x.astype(float)):
            return replace(decision, index=index, witness=witness)
        stand_ins[index] = queries[index]
    return Decision(Verdict.PROVED)


def _without_tail(query: Query, budget: Budget) -> Query | None:
    """Return a query whose proof proves `query`, or None if its last units alone prove it.

    If only those units are smooth, the new query is piecewise linear: it asks whether their inputs
    reach the range in which the old one can fail.
    """
    if budget.expired or (cut := cut_tail(query.graph)) is None:
        return query
    reached = output_range(cut.head, box := box_of(query))
    defined = not cut.head.smooth or relax(cut.head, box, budget, None).defined
    if not (defined and np.isfinite(reached.radius).all()):
        return query
    # The enclosure may stray where the tail is undefined, though no state does.
    with suppress(Undefined):
        alone = search.decide([Query(cut.tail, reached, query.strict)], budget, pause=_FIRST_TURN)
        if alone.verdict == Verdict.PROVED:
            return None
        if cut.tail.smooth and not cut.head.smooth:
            return _reaching(cut, reached, box, budget) or query
    return query


def _reaching(cut: Cut, reached: Box, box: Box, budget: Budget) -> Query | None:
    """Return the query that fails where the head's outputs lie within the tail's failing range."""
    size, count = len(reached.lower), len(cut.tail.outputs)
    directions, ends = reached.polytope.P, reached.polytope.q
    limits = np.empty(2 * size)
    for index, direction in enumerate(directions):
        builder = Builder(size)
        outputs = builder.call(cut.tail, builder.input)
        failing = builder.combine((np.where(np.arange(count), 1.0, -1.0), outputs))
        graph = builder.finish(builder.affine(builder.input, direction[None]), failing)
        share = budget.within(_TAIL_SECONDS)
        limits[index] = search.maximize([Query(graph, reached)], share, 1e-9, 1e-9).upper
    narrower = np.isfinite(limits) & (limits < ends)
    if not narrower.any():
        return None
    signs = np.where(np.arange(narrower.sum()), 1.0, -1.0)
    rows = affine_graph(signs[:, None] * directions[narrower], -signs * limits[narrower])
    return Query(compose(cut.head, rows), box, strict=True)


def _decide(queries: Sequence[Query], budget: Budget) -> Decision:
    groups = join(queries)
    if any(query.graph.smooth for query in queries):
        return _decide_smooth(queries, groups, budget)
    share = max(search_share(query) for query in queries)
    if not share:
        return branching.decide(queries, budget)
    with (
        closing(_splitting_inputs(queries, groups, budget)) as inputs,
        closing(branching.steps(queries, budget)) as units,
    ):
        shares = {inputs: share, units: 1 - share}
        spent = {inputs: _HEAD_START * (share < 0.5), units: _HEAD_START * (share >= 0.5)}
        while True:
            engine, start = min(spent, key=lambda e: spent[e] / shares[e]), time.monotonic()
            decision = next(engine)
            spent[engine] += time.monotonic() - start
            if decision is not None:
                # A tie within rounding stops one engine, but the other may yet decide it.
                del spent[engine]
                if decision.verdict != Verdict.UNKNOWN or budget.expired or not spent:
                    return decision


def _decide_smooth(queries: Sequence[Query], groups: list[Joined], budget: Budget) -> Decision:
    """Only inputs can be split. Where there are many, CROWN is far cheaper than the first box."""
    if all(box_of(query).dimension <= SEARCH_INPUTS for query in queries):
        return next(filter(None, _splitting_inputs(queries, groups, budget)))
    left = []
    for group in groups:
        if refutation := attack_group(queries, group, budget):
            return refutation
        layers = relax(group.graph, group.box, budget).layers
        for index, rows in group.conditions.items():
            bounders = interval, crown, optimised
            if all(in_batches(b, layers, rows, budget).min() >= 0 for b in bounders):
                left.append(index)
    rest = [queries[index] for index in left]
    if not all(map(_fits, rest)):
        reason = "CROWN does not decide it, and the network is too large to split its inputs"
        return Decision(Verdict.UNKNOWN, left[0], reason=reason)
    decision = next(filter(None, _splitting_inputs(rest, join(rest), budget)))
    return decision if decision.index is None else replace(decision, index=left[decision.index])


def search_share(query: Query) -> float:
    """Return the share of the time that splitting the inputs of `query` deserves."""
    varying = box_of(query).dimension
    limits = [most for most in _SEARCH_SHARES if varying <= most]
    return _SEARCH_SHARES[limits[0]] if limits and _fits(query) else 0.0


def for_search(query: Query) -> Query:
    """Return `query`, marked as sparse if its graph would be mostly zeros or too large if dense."""
    stages = query.graph.stages
    dense = sum(stage.size * (box_of(query).dimension + _spread(stage.reads)) for stage in stages)
    if dense <= _SMALL_DENSE:
        return query
    used = sum(np.count_nonzero(entries(stage.weight)) for stage in stages)
    return replace(query, sparse=dense > min(_LARGEST_DENSE, used / _SPARSE_SHARE))


def _fits(query: Query) -> bool:
    return query.graph.signals * (box_of(query).dimension + 16) <= _LARGEST_DENSE


def _spread(reads: Ints) -> int:
    return int(np.ptp(reads)) + 1 if len(reads) else 0


def _splitting_inputs(queries: Sequence[Query], groups: list[Joined], budget: Budget) -> _Steps:
    """Attack and search by turns: the search is slow to stumble on a small violating set."""
    searched = list(map(for_search, queries))
    decision, level, nodes, attacked = Decision(Verdict.UNKNOWN), 0, 0, 0
    while True:
        if nodes >= attacked:
            for group in groups:
                if refutation := attack_group(queries, group, budget, level):
                    yield refutation
            attacked, level = _FIRST_TURN * 4**level, level + 1
        pause = max(_FIRST_TURN, nodes)
        decision = search.decide(searched, budget, resume=decision.remainders, pause=pause)
        nodes += decision.nodes
        yield replace(decision, nodes=nodes) if budget.expired or not decision.remainders else None
