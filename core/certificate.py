"""The record of a proof. docs/certificates.md specifies it; nothing in it is trusted."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from lyapcert.core.arrays import Floats
from lyapcert.core.errors import InputError
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.sets import Box

type Condition = Literal["positivity", "decrease", "invariance"]
type Tree = NDArray[np.uint32]
"""Words in preorder, each `step | upper << 3 | sixteenths << 4 | axis << 8`."""


class Step(IntEnum):
    """What a word does with the box at hand."""

    BOUND = 0
    """Linear bounds close it."""
    ENUMERATE = 1
    """Its linear pieces are listed."""
    SPLIT = 2
    """It is halved, and the trees of both halves follow: the `upper` one first, or the lower."""
    CLIP = 3
    """It is cut; the tree of the `upper` or lower part follows, and its bounds close the other."""
    PLAIN = 4
    """The tree that follows does not use secants."""


@dataclass(frozen=True, eq=False)
class Cone:
    """A tree for each face of the unit box in y, where x - x* = basis @ y.

    With no trees, the whole cone is closed at once: by its `shares` if there are any, and else by
    listing its rays or its linear pieces.
    """

    basis: Floats
    faces: tuple[Tree, ...]
    shares: Floats = field(default_factory=lambda: np.empty(0))


@dataclass(frozen=True, eq=False)
class Cover:
    """The proof of one condition: slabs peeled off its domain, and a cone for what is left.

    Attributes:
        wall: For invariance, 2 k for the region's upper wall on axis k, and 2 k + 1 for the lower.
        secant: Whether its trees start by bounding V(x') - V(x) unit by unit.
    """

    condition: Condition
    mode: int | None
    wall: int | None
    secant: bool
    slabs: tuple[tuple[Box, Tree], ...]
    cone: Cone | None

    @property
    def trees(self) -> list[Tree]:
        return [*(tree for _, tree in self.slabs), *(self.cone.faces if self.cone else ())]


@dataclass(frozen=True, eq=False)
class Sublevel:
    """The states of `box` with V(x) <= level."""

    box: Box
    level: float


@dataclass(frozen=True, eq=False)
class Certificate:
    """A claim about one problem and one network, and its proof.

    Attributes:
        problem, network: Their fingerprints.
        sublevel: If set, the claim is about these states alone, and that none leaves them.
        misses: The magnitudes, to the nearest float64, of what recentring set to zero.
    """

    problem: str
    network: str
    eps1: float
    eps2: float
    sublevel: Sublevel | None
    misses: frozenset[float]
    covers: tuple[Cover, ...]


def require_rational(problem: Problem, *networks: Network) -> None:
    """Refuse a network whose weights have no exact value."""
    for network in (*networks, *networks_in(problem)):
        if network.graph.irrational:
            raise InputError(
                f"{network.name}: certificates need rational weights, and this network takes a "
                "square root (in BatchNormalization, say). Fold that into the layer before it."
            )
        if network.graph.gated or network.graph.smooth:
            raise InputError(f"{network.name} is not a continuous, piecewise linear network.")


def networks_in(problem: Problem) -> list[Network]:
    """Return the learned dynamics and the controller, where `problem` has them."""
    networks = problem.dynamics, problem.controller.network if problem.controller else None
    return [network for network in networks if network is not None]
