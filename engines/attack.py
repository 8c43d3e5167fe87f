"""Looking for counterexamples by projected gradient ascent (PGD) from many starts."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from lyapcert.core.arrays import Floats
from lyapcert.core.balls import evaluate_in_balls
from lyapcert.core.budget import Budget
from lyapcert.core.derivatives import Linearisation
from lyapcert.core.graph import Graph
from lyapcert.core.query import Decision, Query, Witness
from lyapcert.core.rational import rationals
from lyapcert.core.result import Verdict
from lyapcert.core.sets import Box
from lyapcert.engines.bounds.propagation import enclosed_outputs
from lyapcert.engines.joining import Joined
from lyapcert.engines.witnesses import replay

QUICK_REPLAY, LONGEST_REPLAY = 2**16, 2**21
"""Past the first number of weights a state is tried in intervals, and past the second only so."""
_STEPS, _REVIEW = 30, 6
"""The steps of an ascent, and those between two looks at its progress."""
_SAMPLES, _STARTS = 1024, 16
"""The random states of the first round, and how many of the best climb for each goal."""
_PASS_WEIGHTS = 2**24
"""Multiplications in one pass of the first round: large networks get fewer states."""
_BATCH_ENTRIES = 2**21


def attack_group(
    queries: Sequence[Query], group: Joined, budget: Budget, level: int = 0
) -> Decision | None:
    """Return a replayed refutation of one of the queries of `group`, or None.

    Each `level` does twice the work of the one before. The same call finds the same state.
    """
    if budget.expired:
        return None
    most = max(map(len, group.conditions.values()))
    conditions = np.array([np.resize(c, (most, c.shape[1])) for c in group.conditions.values()])
    states, margins = best_states(group.graph, group.box, conditions, budget, level)
    indices = list(group.conditions)
    for at in np.argsort(-margins):
        if margins[at] >= 0 and (witness := confirmed(queries[indices[at]], states[at])):
            return Decision(Verdict.REFUTED, indices[at], witness)
    return None


def confirmed(query: Query, x: Floats) -> Witness | None:
    """Replay a state of the query's box. On a large graph the witness's value is a lower bound."""
    if query.graph.weights > QUICK_REPLAY:
        outputs = enclosed_outputs(query.graph, x)
        if outputs.lower[0] > 0 and (outputs.upper[1:] <= 0).all():
            return Witness(rationals(x), Fraction(outputs.lower[0]))
    return replay(query, x) if query.graph.weights <= LONGEST_REPLAY else None


@np.errstate(over="ignore", invalid="ignore")
def best_states(
    graph: Graph, box: Box, conditions: Floats, budget: Budget, level: int = 0
) -> tuple[Floats, Floats]:
    """Maximise the least row of each of `conditions`, (goals, rows, outputs), times the outputs.

    Returns:
        The best state found for each goal, and its float64 margin.
    """
    rng = np.random.default_rng(level)
    weights = 1 + graph.weights
    batch = max(1, _BATCH_ENTRIES // graph.signals)
    samples = np.clip(_PASS_WEIGHTS // weights, 4, _SAMPLES) << level
    starts = np.clip(_PASS_WEIGHTS // (weights * len(conditions)), 1, _STARTS) << level
    starts = min(starts, samples, batch)

    x = np.tile(box.centre.clip(box.lower, box.upper), (len(conditions), starts, 1))
    margins = np.full(x.shape[:2], -np.inf)
    for done in range(0, samples, batch):
        x, margins = _fittest(
            graph, conditions, x, margins, _sample(rng, box, min(batch, samples - done))
        )
        if budget.expired:
            break
    for first in range(0, len(x), batch // starts):
        goals = slice(first, first + batch // starts)
        _ascend(graph, box, conditions[goals], x[goals], margins[goals], budget, not level)
    best = np.arange(len(x)), margins.argmax(1)
    return x[best], margins[best]


def refuse_undefined(graph: Graph, box: Box) -> None:
    """Raise `Undefined` if a unit has no value at one of some states from across `box`."""
    if graph.smooth:
        count = int(np.clip(_PASS_WEIGHTS // (1 + graph.weights), 4, _SAMPLES))
        x = np.vstack([box.centre, _sample(np.random.default_rng(0), box, count)])
        with np.errstate(all="ignore"):
            suspects = ~np.isfinite(graph.trace(x)[1]).all(0)
        if suspects.any():
            evaluate_in_balls(graph, x[suspects.argmax()])


def _sample(rng: np.random.Generator, box: Box, count: int) -> Floats:
    """Counterexamples often hug the boundary, so each state has some coordinates moved onto it."""
    x = box.sample(rng, count)
    ends = np.where(x < box.centre, box.lower, box.upper)
    return np.where(rng.random(x.shape) < rng.random((count, 1)), ends, x)


def _fittest(
    graph: Graph, conditions: Floats, x: Floats, margins: Floats, fresh: Floats
) -> tuple[Floats, Floats]:
    """Return each goal's best states among its own `x`, (goals, starts, inputs), and `fresh`."""
    starts, outputs = x.shape[1], graph(fresh).T
    scores = np.hstack([margins, [(rows @ outputs).min(0) for rows in conditions]])
    order = np.argsort(-scores, axis=1)[:, :starts]
    own = np.take_along_axis(x, order.clip(max=starts - 1)[:, :, None], 1)
    chosen = np.where(order[:, :, None] < starts, own, fresh[(order - starts).clip(0)])
    return chosen, np.take_along_axis(scores, order, 1)


def _ascend(
    graph: Graph,
    box: Box,
    conditions: Floats,
    best: Floats,
    margins: Floats,
    budget: Budget,
    hurried: bool,
) -> None:
    """Improve `best` and `margins` in place. A step shrinks where the gradient turns."""
    x, heading = best.copy(), np.zeros_like(best)
    longest = box.radius
    pace = np.broadcast_to(0.25 * longest, x.shape)
    earlier = margins.max(1)
    for step in range(1, _STEPS + 1):
        if budget.expired:
            return
        if step % _REVIEW == 0:
            # Give up once no goal would be reached in twice the steps, even at its recent pace.
            now, reviews = margins.max(1), 2 * _STEPS // _REVIEW
            if hurried and (now + reviews * (now - earlier) < 0).all():
                return
            earlier = now
        linear = Linearisation(graph, x.reshape(-1, graph.inputs))
        rows = linear.outputs.T.reshape(*margins.shape, -1) @ conditions.mT
        better = rows.min(2) > margins
        best[better], margins[better] = x[better], rows.min(2)[better]
        seeds = np.take_along_axis(conditions, rows.argmin(2)[:, :, None], 1)
        on_signals = linear.backward(seeds.reshape(margins.size, -1).T)
        gradient = on_signals[: graph.inputs].T.reshape(x.shape)
        previous, heading = heading, np.sign(np.nan_to_num(gradient))
        pace = np.minimum(pace * np.where(previous * heading < 0, 0.6, 1.15), longest)
        x = (x + pace * heading).clip(box.lower, box.upper)
