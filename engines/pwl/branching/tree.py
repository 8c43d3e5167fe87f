"""Branch and bound on the signs of units, depth first and a batch of nodes at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from lyapcert.core.arrays import Floats, Ints
from lyapcert.core.budget import Budget
from lyapcert.core.query import Witness
from lyapcert.encoders.relaxation import Layers, count_weights, hidden_vector
from lyapcert.engines.bounds.alpha_crown import Estimate, crown_choice, descend, estimate
from lyapcert.engines.pwl.branching.leaves import settle
from lyapcert.engines.pwl.branching.nodes import Nodes

_ROOT_STEPS, _NODE_STEPS = 50, 5
_CANDIDATES = 3
_BATCH_WEIGHTS, _MOST_NODES = 2**24, 128


@dataclass
class Tree:
    """The search for a state at which every row of `conditions` times the outputs is >= 0.

    A node is closed by a negative bound on a weighted mean of the conditions.

    Attributes:
        examine: Takes states (count, inputs), and returns a witness if one of them is.
        nodes: How many have been bounded.
        ties: The bounds of the leaves that could be neither closed nor refuted.
    """

    layers: Layers
    conditions: Floats
    examine: Callable[[Floats], Witness | None]
    nodes: int = 0
    ties: list[float] = field(default_factory=list)
    _stack: list[Nodes] = field(default_factory=list)

    def __post_init__(self) -> None:
        choice = crown_choice(self.layers, 1, len(self.conditions))
        self._stack.append(Nodes(np.zeros_like(choice.mix), choice, np.array([np.inf])))
        self._unstable = hidden_vector(self.layers, lambda layer: layer.unstable) > 0
        weights = count_weights(self.layers) + 64 * len(self._unstable)
        self._batch = int(np.clip(_BATCH_WEIGHTS // max(weights, 1), 2, _MOST_NODES))

    @property
    def waiting(self) -> int:
        return sum(map(len, self._stack))

    @property
    def upper(self) -> float:
        """The largest bound of any node that is not closed."""
        return max([*self.ties, *(float(batch.upper.max()) for batch in self._stack)], default=0.0)

    def grow(self, budget: Budget) -> Witness | None:
        """Bound the deepest nodes that wait, and split those that stay open."""
        batch = self._pop()
        steps = _NODE_STEPS if self.nodes else _ROOT_STEPS
        self.nodes += len(batch)
        layers, objectives = batch.restrict(self.layers), self.conditions[None]
        upper, choice = descend(layers, objectives, batch.choice, steps, budget, batch.sides)
        batch = Nodes(batch.sides, choice, np.minimum(upper, batch.upper))[upper >= 0]
        if not len(batch):
            return None
        at = estimate(batch.restrict(self.layers), objectives, batch.choice)
        if witness := self.examine(at.x):
            return witness
        free = (self._unstable & (batch.sides == 0)).any(1)
        if free.any():
            children = batch.split(self._best_units(batch, at, budget))
            self._stack.append(children[np.tile(free, 2)])
        for row in np.flatnonzero(~free):
            if witness := self._settle(batch[row : row + 1], budget):
                return witness
        return None

    def _pop(self) -> Nodes:
        batch = self._stack.pop()
        while self._stack and len(batch) < self._batch:
            batch += self._stack.pop()
        batch = batch[np.argsort(-batch.upper)]
        if len(batch) > self._batch:
            self._stack.append(batch[self._batch :])
        return batch[: self._batch]

    @np.errstate(over="ignore", invalid="ignore")
    def _best_units(self, batch: Nodes, at: Estimate, budget: Budget) -> Ints:
        """Try the units whose chords cost most, and take the one that lowers both children most."""
        free = self._unstable & (batch.sides == 0)
        # Where no chord is to blame, the units with large coefficients come next.
        blame = np.nan_to_num(at.gaps + 1e-6 * np.abs(at.coefficients * at.z))
        ranked = np.argsort(np.where(free, -blame, np.inf), axis=1)[:, :_CANDIDATES]
        best, least = ranked[:, 0].copy(), np.full(len(batch), np.inf)
        for units in ranked.T:
            if budget.expired:
                break
            children = batch.split(units)
            layers = children.restrict(self.layers)
            upper = estimate(layers, self.conditions[None], children.choice).upper
            score = upper.reshape(2, -1).sum(0)
            better = (score < least) & free[np.arange(len(batch)), units]
            best[better], least[better] = units[better], score[better]
        return best

    def _settle(self, leaf: Nodes, budget: Budget) -> Witness | None:
        closed, x = settle(self.layers, self.conditions, leaf, budget)
        if closed:
            return None
        self.ties.append(float(leaf.upper[0]))
        return None if x is None else self.examine(x[None])
