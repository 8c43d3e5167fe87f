"""Branch and bound on the signs of units with beta-CROWN (Wang et al., 2021), for large networks.

It goes depth first, a batch of nodes at a time, and its weights may be sparse. The unit to split
is chosen by trying a few (filtered smart branching; De Palma et al., 2021).
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace

import numpy as np

from lyapcert.core.arrays import Bools, Floats, Ints
from lyapcert.core.budget import Budget
from lyapcert.core.query import Witness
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


@dataclass
class CrownTree:
    """The search for a state at which every row of `conditions` times the outputs is >= 0.

    A node is closed by a negative bound on a weighted mean of the conditions.

    Attributes:
        examine: Takes states (count, inputs), and returns a witness if one of them is.
        nodes: How many have been bounded.
        ties: How many could be neither closed nor split.
    """

    layers: Layers
    conditions: Floats
    examine: Callable[[Floats], Witness | None]
    nodes: int = 0
    ties: int = 0
    _stack: list[_Nodes] = field(default_factory=list)

    def __post_init__(self) -> None:
        choice = crown_choice(self.layers, 1, len(self.conditions))
        self._stack.append(_Nodes(np.zeros_like(choice.mix), choice, np.array([np.inf])))
        self._unstable = hidden_vector(self.layers, lambda layer: layer.unstable) > 0
        weights = count_weights(self.layers) + 64 * len(self._unstable)
        self._batch = int(np.clip(_BATCH_WEIGHTS // max(weights, 1), 2, _MOST_NODES))

    @property
    def waiting(self) -> int:
        return sum(map(len, self._stack))

    def grow(self, budget: Budget) -> Generator[Witness | None]:
        """Yield after each batch, until the tree or the budget ends."""
        while self._stack and not budget.expired:
            yield self._step(budget)
            budget.progress(f"{self.nodes:,} nodes bounded, {self.waiting:,} waiting")

    def _step(self, budget: Budget) -> Witness | None:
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
        if witness := self.examine(at.x):
            return witness
        free = (self._unstable & (batch.sides == 0)).any(1)
        if free.any():
            children = batch.split(self._best_units(batch, at, budget))
            self._stack.append(children[np.tile(free, 2)])
        self.ties += int((~free).sum())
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
