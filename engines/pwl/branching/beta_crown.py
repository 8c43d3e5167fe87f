"""Branch and bound on the signs of units with beta-CROWN (Wang et al., 2021), for large networks.

It goes depth first, a batch of nodes at a time, and its weights may be sparse. The unit to split
is chosen by trying a few (filtered smart branching; De Palma et al., 2021).
"""

from collections import Counter
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace

import numpy as np

from lyapcert.core.arrays import Bools, Floats, Ints
from lyapcert.core.budget import Budget
from lyapcert.core.query import Decision
from lyapcert.core.sets import Box
from lyapcert.encoders.relaxation import Layers, count_weights, hidden_spans, hidden_vector
from lyapcert.engines.bounds.alpha_crown import Choice, Estimate, crown_choice, descend, estimate

_ROOT_STEPS, _NODE_STEPS = 50, 5
"""Steps of gradient descent on the multipliers. A child starts from its parent's."""
_CANDIDATES = 3
_BATCH_WEIGHTS, _MOST_NODES = 2**24, 128
"""The multiplications in one pass over a batch, and the nodes in it."""


@dataclass(frozen=True, eq=False)
class _Nodes:
    """One node a row, with the multipliers and the bound that it has or inherits.

    Attributes:
        sides: (rows, hidden units), 1 where z >= 0, -1 where z <= 0, and 0 where it is free.
    """

    sides: Floats
    choice: Choice
    upper: Floats

    def __len__(self) -> int:
        return len(self.upper)

    def __getitem__(self, rows: Ints | Bools | slice) -> _Nodes:
        choice = Choice(*(array[rows] for array in self.choice))
        return _Nodes(self.sides[rows], choice, self.upper[rows])

    def __add__(self, other: _Nodes) -> _Nodes:
        choice = Choice(*map(np.vstack, zip(self.choice, other.choice, strict=True)))
        upper = np.append(self.upper, other.upper)
        return _Nodes(np.vstack([self.sides, other.sides]), choice, upper)

    def split(self, units: Ints) -> _Nodes:
        """Return every node's child with z <= 0 at its one of `units`, then those with z >= 0."""
        children = self + self
        children.sides[np.arange(len(children)), np.tile(units, 2)] = np.repeat([-1, 1], len(self))
        return children

    def restrict(self, layers: Layers) -> Layers:
        """Return `layers` with one row of bounds for each node."""
        hidden = []
        for index, span in hidden_spans(layers).items():
            z, sides = layers[index].z, self.sides[:, span]
            cut = Box(np.where(sides > 0, 0.0, z.lower), np.where(sides < 0, 0.0, z.upper))
            hidden.append(replace(layers[index], z=cut))
        return (layers[0], *hidden, layers[-1])


class CrownTree:
    """The search for a state at which every row of `conditions` times the outputs is >= 0.

    A node is closed by a negative bound on a weighted mean of the conditions.

    Args:
        examine: Takes `index` and states (count, inputs), and returns a refutation or None.

    Attributes:
        unclosed: Under `index`, the nodes that wait, or that could be neither closed nor split.
    """

    def __init__(
        self,
        layers: Layers,
        index: int,
        conditions: Floats,
        examine: Callable[[int, Floats], Decision | None],
    ) -> None:
        self.layers, self.conditions, self._index, self._examine = (
            layers,
            conditions,
            index,
            examine,
        )
        self.nodes, self.unclosed, self._ties = 0, Counter([index]), 0
        choice = crown_choice(layers, 1, len(conditions))
        self._stack = [_Nodes(np.zeros_like(choice.mix), choice, np.array([np.inf]))]
        self._unstable = hidden_vector(layers, lambda layer: layer.unstable) > 0
        weights = count_weights(layers) + 64 * len(self._unstable)
        self._batch = int(np.clip(_BATCH_WEIGHTS // max(weights, 1), 2, _MOST_NODES))

    def grow(self, budget: Budget) -> Generator[Decision | None]:
        """Yield a refutation or None after each batch, until the tree or the time ends."""
        while self._stack and not budget.expired:
            if refutation := self._step(budget):
                yield refutation
                return
            self.unclosed[self._index] = self._ties + sum(map(len, self._stack))
            budget.progress(f"{self.nodes:,} nodes bounded, {self.unclosed.total():,} open")
            if self._stack:
                yield None

    def _step(self, budget: Budget) -> Decision | None:
        """Bound the deepest nodes that wait, and split those that stay open."""
        batch = self._pop()
        steps = _NODE_STEPS if self.nodes else _ROOT_STEPS
        self.nodes += len(batch)
        layers, objectives = batch.restrict(self.layers), self.conditions[None]
        upper, choice = descend(layers, objectives, batch.choice, steps, budget, batch.sides)
        batch = _Nodes(batch.sides, choice, np.minimum(upper, batch.upper))[upper >= 0]
        if not len(batch):
            return None
        at = estimate(batch.restrict(self.layers), objectives, batch.choice)
        if refutation := self._examine(self._index, at.x):
            return refutation
        free = (self._unstable & (batch.sides == 0)).any(1)
        if free.any():
            children = batch.split(self._best_units(batch, at, budget))
            self._stack.append(children[np.tile(free, 2)])
        self._ties += int((~free).sum())
        return None

    def _pop(self) -> _Nodes:
        batch = self._stack.pop()
        while self._stack and len(batch) < self._batch:
            batch += self._stack.pop()
        batch = batch[np.argsort(-batch.upper)]
        if len(batch) > self._batch:
            self._stack.append(batch[self._batch :])
        return batch[: self._batch]

    @np.errstate(over="ignore", invalid="ignore")
    def _best_units(self, batch: _Nodes, at: Estimate, budget: Budget) -> Ints:
        """Try the units whose chords cost most, and take the one that lowers both children most."""
        free = self._unstable & (batch.sides == 0)
        # Where no chord costs anything, the units with large coefficients come next.
        costs = np.nan_to_num(at.gaps + 1e-6 * np.abs(at.coefficients * at.z))
        ranked = np.argsort(np.where(free, -costs, np.inf), axis=1)[:, :_CANDIDATES]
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
