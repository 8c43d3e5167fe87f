"""The order of work on a box: an attack, CROWN, optimised slopes, ADMM, and then branching."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.folding import fold
from lyapcert.core.graph import piecewise_linear
from lyapcert.core.query import Decision, Query
from lyapcert.core.result import Verdict
from lyapcert.encoders.relaxation import Layers, count_unstable, count_weights
from lyapcert.engines.attack import attack_group, confirmed
from lyapcert.engines.bounds.alpha_crown import optimised
from lyapcert.engines.bounds.crown import Bounder, condensed, crown, in_batches, interval, leanest
from lyapcert.engines.bounds.propagation import relax, tightened
from lyapcert.engines.joining import Joined, join
from lyapcert.engines.pwl.branching.beta_crown import CrownTree

if TYPE_CHECKING:
    from lyapcert.engines.pwl.branching.tightening import SimplexTrees

_TIE = "the maximum is within rounding of zero"
_SIMPLEX_ENTRIES = 2**19
"""The most unstable units times inputs and unstable units for which a dense tableau pays."""
_ATTACK_SHARE = 0.1
"""The share of the time on a tree that goes to ever stronger attacks."""
_TIGHTENING_SHARE, _TIGHTENING_WEIGHTS = 0.4, 2**33
"""The share of the time, and the multiplications in one step, for alpha-CROWN on the units."""
_ADMM_SECONDS, _ADMM_UNITS, _ADMM_REACH = 20.0, 200, 0.05
"""ADMM needs this much time left, this many unstable units, and this little of CROWN's gap."""


def decide(queries: Sequence[Query], budget: Budget) -> Decision:
    """Decide whether all `queries` hold. Their domains are boxes, and their graphs have no gates.

    A proof includes rounding, and a witness is replayed. Queries on the same box share the bounds
    on the stages that they have in common. A maximum within rounding of zero is `unknown`.
    """
    return next(filter(None, steps(queries, budget)))


def steps(queries: Sequence[Query], budget: Budget) -> Generator[Decision | None]:
    """Do the work of `decide`. Yield None wherever it can pause, and last the decision."""
    for query in queries:
        if piecewise_linear(query.graph, "Branching on units").gated:
            raise TypeError("A gated unit has no sign of its own to branch on.")
    groups = join(queries)
    for group in groups:
        if refutation := attack_group(queries, group, budget):
            yield refutation
            return
    nodes, unknown = 0, None
    for decision in (d for group in groups for d in _Group(queries, group, budget).decisions()):
        if decision is None:
            yield None
            continue
        nodes += decision.nodes
        if decision.verdict == Verdict.UNKNOWN:
            unknown = unknown or decision
        if decision.verdict == Verdict.REFUTED or (unknown and budget.expired):
            yield replace(decision if decision.witness else unknown or decision, nodes=nodes)
            return
    yield replace(unknown or Decision(Verdict.PROVED), nodes=nodes)


class _Group:
    """The queries of one box, with proved bounds on the conditions of those that are still open."""

    def __init__(self, queries: Sequence[Query], group: Joined, budget: Budget) -> None:
        self._queries, self._group, self._budget = queries, group, budget
        self._upper = {index: np.full(len(c), np.inf) for index, c in group.conditions.items()}
        self._lower = dict.fromkeys(group.conditions, -np.inf)
        self._attacks, self._next_attack = 0, 0.0

    def decisions(self) -> Iterator[Decision | None]:
        """Yield a refutation, or `unknown` for each query that stays open, and None to pause.

        A decision that is `proved` only counts the nodes of some trees.
        """
        budget = self._budget
        layers = relax(self._group.graph, self._group.box, budget).layers
        if not (self._bound(layers, interval) and self._bound(layers, crown)):
            return
        layers = leanest(layers, budget)
        if not self._bound(layers, optimised):
            return
        yield self._attack()
        if count_unstable(layers) * count_weights(layers) <= _TIGHTENING_WEIGHTS:
            share = budget.within(_TIGHTENING_SHARE * budget.remaining)
            layers = leanest(tightened(layers, partial(optimised, steps=12), share), budget)
        units = count_unstable(layers)
        small = units * (units + layers[0].size) <= _SIMPLEX_ENTRIES
        if self._bound(layers, optimised) and not small:
            self._try_admm(layers)
        order = sorted(self._upper, key=lambda index: -self._upper[index].min())
        goals = {i: (self._group.conditions[i], self._upper[i]) for i in order}
        goals = {i: goal for i, goal in goals.items() if np.isfinite(goal[1]).all()}
        layers = condensed(layers, budget) if small and goals else layers
        if small and goals and not budget.expired:
            from lyapcert.engines.pwl.branching.tightening import SimplexTrees

            yield from self._branch(SimplexTrees(layers, goals, self._examine))
        elif not small:
            for index, (conditions, _) in goals.items():
                yield from self._branch(CrownTree(layers, index, conditions, self._examine))
        for index, upper in self._upper.items():
            reason = _TIE if index in goals else "the bounds overflow"
            reason, lower = budget.reason if budget.expired else reason, self._lower[index]
            yield Decision(Verdict.UNKNOWN, index, None, reason, lower, float(upper[0]))

    def _attack(self) -> Decision | None:
        """Attack the open queries, twice as hard as the last time."""
        conditions = {index: self._group.conditions[index] for index in self._upper}
        group, start = replace(self._group, conditions=conditions), time.monotonic()
        self._attacks += 1
        refutation = attack_group(self._queries, group, self._budget, self._attacks)
        self._next_attack = start + 2 * (time.monotonic() - start) / _ATTACK_SHARE
        return refutation

    def _bound(self, layers: Layers, bounder: Bounder) -> bool:
        """Close each query with a condition that is always negative. Return whether any is left."""
        if self._upper:
            rows = np.vstack([self._group.conditions[index] for index in self._upper])
            found = in_batches(bounder, layers, rows, self._budget)
            ends = np.cumsum([len(upper) for upper in self._upper.values()])
            for index, upper in zip(list(self._upper), np.split(found, ends[:-1]), strict=True):
                self._upper[index] = np.minimum(self._upper[index], upper)
                if upper.min() < 0:
                    del self._upper[index]
        return bool(self._upper)

    def _try_admm(self, layers: Layers) -> None:
        """Solve the relaxation with ADMM, if that may close a query.

        Alpha-CROWN ends near the optimum of the relaxation, so ADMM can pay for importing torch
        only where the gap is small beside what that has gained, and branching is dear.
        """
        if count_unstable(layers) < _ADMM_UNITS or self._budget.remaining < _ADMM_SECONDS:
            return
        near = any(
            upper.min() < _ADMM_REACH * crown(layers, self._group.conditions[i], self._budget).min()
            for i, upper in self._upper.items()
        )
        if near and find_spec("torch"):
            from lyapcert.engines.pwl.admm import admm

            self._bound(layers, partial(admm, rounds=10))

    def _branch(self, trees: SimplexTrees | CrownTree) -> Iterator[Decision | None]:
        with closing(trees.grow(self._budget)) as growth:
            for refutation in growth:
                if refutation is None and time.monotonic() > self._next_attack:
                    refutation = self._attack()
                yield refutation and replace(refutation, nodes=trees.nodes)
        for index, count in trees.unclosed.items():
            if not count:
                del self._upper[index]
        yield Decision(Verdict.PROVED, nodes=trees.nodes)

    @np.errstate(over="ignore", invalid="ignore")
    def _examine(self, index: int, x: Floats) -> Decision | None:
        """Note the best objective among the states `x`, and replay the one that is deepest."""
        values = fold(self._group.graph).graph(x) @ self._group.conditions[index].T
        feasible = (values[:, 1:] >= 0).all(1)
        self._lower[index] = float(values[feasible, 0].max(initial=self._lower[index]))
        deepest = values.min(1).argmax()
        if values[deepest].min() >= 0 and (witness := confirmed(self._queries[index], x[deepest])):
            return Decision(Verdict.REFUTED, index, witness)
        return None
