"""The order of work: an attack, CROWN, optimised slopes, ADMM, and then branching."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import count

import numpy as np

from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.folding import fold
from lyapcert.core.graph import piecewise_linear
from lyapcert.core.query import Decision, Query, Witness
from lyapcert.core.result import Verdict
from lyapcert.encoders.relaxation import Layers, count_unstable, count_weights
from lyapcert.engines.attack import attack_group
from lyapcert.engines.bounds.alpha_crown import optimised
from lyapcert.engines.bounds.crown import Bounder, crown, in_batches, leanest
from lyapcert.engines.bounds.propagation import relax, tightened
from lyapcert.engines.joining import Joined, join
from lyapcert.engines.pwl.branching.tree import Tree
from lyapcert.engines.pwl.exact import replay

_ATTACK_LEVELS = {2 * 4**level: level for level in range(2, 12)}
"""After how many batches of a tree the attack runs again, with twice the work."""
_TIGHTENING_SHARE, _TIGHTENING_WEIGHTS = 0.4, 2**33
_ADMM_SECONDS, _ADMM_UNITS, _ADMM_REACH = 20.0, 200, 0.05


def decide(queries: Sequence[Query], budget: Budget) -> Decision:
    """Decide whether all `queries` hold. Their domains are boxes, and their graphs have no gates.

    A proof includes rounding, and a witness is replayed exactly. Queries on the same box share the
    bounds on the stages that they have in common. A maximum within rounding of zero is `unknown`.
    """
    for query in queries:
        piecewise_linear(query.graph, "Branching on units")
    groups = join(queries)
    for group in groups:
        if refutation := attack_group(queries, group, budget):
            return refutation
    nodes, unknown = 0, None
    for group in groups:
        for decision in _Group(queries, group, budget).decisions():
            nodes += decision.nodes
            if decision.verdict == Verdict.REFUTED:
                return replace(decision, nodes=nodes)
            if decision.verdict == Verdict.UNKNOWN:
                unknown = unknown or decision
            if unknown and budget.expired:
                return replace(unknown, nodes=nodes)
    return replace(unknown or Decision(Verdict.PROVED), nodes=nodes)


class _Group:
    """The queries of one box, with proved bounds on the conditions of those that are still open."""

    def __init__(self, queries: Sequence[Query], group: Joined, budget: Budget) -> None:
        self._queries, self._group, self._budget = queries, group, budget
        self._upper = {index: np.full(len(c), np.inf) for index, c in group.conditions.items()}
        self._lower = dict.fromkeys(group.conditions, -np.inf)

    def decisions(self) -> Iterator[Decision]:
        """Yield a decision for each query that needs branching, or a refutation."""
        budget = self._budget
        layers = relax(self._group.graph, self._group.box, budget).layers
        if not self._bound(layers, crown):
            return
        layers = leanest(layers, budget)
        if not self._bound(layers, optimised):
            return
        if refutation := self._attack(1):
            yield refutation
            return
        if count_unstable(layers) * count_weights(layers) <= _TIGHTENING_WEIGHTS:
            share = budget.within(_TIGHTENING_SHARE * budget.remaining)
            layers = leanest(tightened(layers, partial(optimised, steps=12), share), budget)
        self._try_relaxation(layers)
        for index in sorted(self._upper, key=lambda index: -self._upper[index].min()):
            yield self._branch(layers, index)

    def _attack(self, level: int) -> Decision | None:
        conditions = {index: self._group.conditions[index] for index in self._upper}
        group = replace(self._group, conditions=conditions)
        return attack_group(self._queries, group, self._budget, level)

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

    def _try_relaxation(self, layers: Layers) -> None:
        """Optimise the slopes, and finish with ADMM if what is left is within its reach.

        The descent ends near the optimum of the relaxation, so ADMM can pay for importing torch
        only where the gap is small beside what the descent has gained, and branching is dear.
        """
        if not self._bound(layers, optimised) or count_unstable(layers) < _ADMM_UNITS:
            return
        near = any(
            upper.min() < _ADMM_REACH * crown(layers, self._group.conditions[i], self._budget).min()
            for i, upper in self._upper.items()
        )
        if near and self._budget.remaining > _ADMM_SECONDS and find_spec("torch"):
            from lyapcert.engines.pwl.admm import admm

            self._bound(layers, partial(admm, rounds=10))

    def _branch(self, layers: Layers, index: int) -> Decision:
        budget, conditions = self._budget, self._group.conditions[index]
        tree = Tree(layers, conditions, partial(self._examine, index))
        overflow = not np.isfinite(self._upper[index]).any()
        for batch in count(1):
            if not tree.waiting or budget.expired or overflow:
                break
            if batch in _ATTACK_LEVELS and (refutation := self._attack(_ATTACK_LEVELS[batch])):
                return replace(refutation, nodes=tree.nodes)
            if witness := tree.grow(budget):
                return Decision(Verdict.REFUTED, index, witness, nodes=tree.nodes)
            budget.progress(f"query {index}: {tree.nodes} nodes bounded, {tree.waiting} waiting")
        if not tree.waiting and not tree.ties:
            del self._upper[index]
            return Decision(Verdict.PROVED, nodes=tree.nodes)
        reason = "the bounds overflow" if overflow else "the maximum is within rounding of zero"
        upper = min(self._upper[index][0], tree.upper if len(conditions) == 1 else np.inf)
        return Decision(
            Verdict.UNKNOWN,
            index,
            reason=budget.reason if budget.expired else reason,
            lower=self._lower[index],
            upper=float(upper),
            nodes=tree.nodes,
        )

    @np.errstate(over="ignore", invalid="ignore")
    def _examine(self, index: int, x: Floats) -> Witness | None:
        """Note the best objective among the states `x`, and replay the one that is deepest."""
        values = fold(self._group.graph).graph(x) @ self._group.conditions[index].T
        feasible = (values[:, 1:] >= 0).all(1)
        self._lower[index] = float(values[feasible, 0].max(initial=self._lower[index]))
        deepest = values.min(1).argmax()
        return replay(self._queries[index], x[deepest]) if values[deepest].min() >= 0 else None
