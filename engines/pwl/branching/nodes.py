"""Batches of nodes: parts of a box on which some units keep one sign."""

from dataclasses import dataclass, replace

import numpy as np

from lyapcert.core.arrays import Bools, Floats, Ints
from lyapcert.core.sets import Box
from lyapcert.encoders.relaxation import Layers, hidden_spans
from lyapcert.engines.bounds.alpha_crown import Choice


@dataclass(frozen=True, eq=False)
class Nodes:
    """One node a row, with the multipliers and the bound that it has or inherits.

    Attributes:
        sides: (rows, hidden units), 1 where z >= 0, -1 where z <= 0, and 0 where it is free.
    """

    sides: Floats
    choice: Choice
    upper: Floats

    def __len__(self) -> int:
        return len(self.upper)

    def __getitem__(self, rows: Ints | Bools | slice) -> Nodes:
        choice = Choice(*(array[rows] for array in self.choice))
        return Nodes(self.sides[rows], choice, self.upper[rows])

    def __add__(self, other: Nodes) -> Nodes:
        choice = Choice(*map(np.vstack, zip(self.choice, other.choice, strict=True)))
        upper = np.append(self.upper, other.upper)
        return Nodes(np.vstack([self.sides, other.sides]), choice, upper)

    def split(self, units: Ints) -> Nodes:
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
