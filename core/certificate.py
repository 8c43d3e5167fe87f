"""The record of a proof. docs/certificates.md specifies it; nothing in it is trusted."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from lyapcert.core.arrays import Floats
from lyapcert.core.network import Network
from lyapcert.core.sets import Box

type Condition = Literal["positivity", "decrease", "invariance", "avoid", "initial", "containment"]
type Tree = NDArray[np.uint32]
"""Words in preorder, each `step | upper << 3 | sixteenths << 4 | axis << 8`."""


class Step(IntEnum):
    """What a word does with the box at hand."""

    BOUND = 0
    """Bounds close it."""
    ENUMERATE = 1
    """Its linear pieces are listed."""
    SPLIT = 2
    """It is halved, and the trees of both halves follow: the `upper` one first, or the lower."""
    CLIP = 3
    """It is cut; the tree of the `upper` or lower part follows, and its bounds close the other."""
    PLAIN = 4
    """The search left its secants here. The tree that follows is for the same box."""


LEAF: Tree = np.array([Step.BOUND], np.uint32)
"""The tree that gives no hint."""


@dataclass(frozen=True, eq=False)
class ConeHint:
    """A tree for each face of the unit box in y, where x - x* = basis @ y.

    With no trees, the whole cone is closed at once: by its `shares` if there are any, and else by
    listing its rays or its linear pieces.
    """

    basis: Floats
    faces: tuple[Tree, ...]
    shares: Floats = field(default_factory=lambda: np.empty(0))


@dataclass(frozen=True, eq=False)
class Slab:
    """A box and its tree. With a `basis` B, the tree is on the least box around B^-1 `box`."""

    box: Box
    tree: Tree
    basis: Floats | None = None


@dataclass(frozen=True, eq=False)
class NeighbourhoodHint:
    """Next to x* a condition holds where some |x_i - x*_i| is at least `core * reach[i]`."""

    reach: Floats
    core: float


@dataclass(frozen=True, eq=False)
class Cover:
    """The hints for one condition: slabs peeled off its domain, and how to close what is left.

    Attributes:
        wall: For invariance, 2 k for the box's upper wall on axis k, and 2 k + 1 for the lower.
            For `avoid`, the place of the set in that list.
        secant: Whether to bound V(x') - V(x) unit by unit.
    """

    condition: Condition
    mode: int | None
    wall: int | None
    secant: bool = False
    slabs: tuple[Slab, ...] = ()
    cone: ConeHint | None = None
    neighbourhood: NeighbourhoodHint | None = None

    @property
    def trees(self) -> list[Tree]:
        return [*(slab.tree for slab in self.slabs), *(self.cone.faces if self.cone else ())]


@dataclass(frozen=True, eq=False)
class Sublevel:
    """The states of `box` with V(x) <= level."""

    box: Box
    level: float


@dataclass(frozen=True, eq=False)
class Certificate:
    """A claim about one problem and one network, and hints for its proof.

    Attributes:
        problem, network: Their fingerprints.
        eps1, degree: V(x) >= eps1 |x - x*|_1^degree, unless `eps1` is None.
        eps2, floor: dV(x) <= -eps2 V(x), for every step that ends above `floor`.
        sublevel: If set, no trajectory leaves these states.
        throughout: The two inequalities hold on all of its box, and not only on those states.
        misses: The magnitudes, to the nearest float64, of what recentring set to zero; None if the
            proof is about the numbers as stored.
        radius: Trajectories end within this 1-norm distance of x*.
        widening: The angle by which the modes are widened, to close gaps between them.
        avoids, initial: The set is clear of the problem's `avoid`, and holds its `initial`.
        inner: Its set holds every state under the `floor`, where nothing is claimed of V.
    """

    problem: str
    network: str
    eps1: float | None
    eps2: float
    sublevel: Sublevel | None
    misses: frozenset[float] | None
    covers: tuple[Cover, ...]
    degree: Literal[1, 2] = 1
    throughout: bool = False
    floor: float = 0.0
    radius: float | None = None
    widening: float = 0.0
    avoids: bool = False
    initial: bool = False
    inner: InnerCertificate | None = None

    @property
    def trees(self) -> list[Tree]:
        """All of its trees, and those of its `inner` part."""
        own = [tree for cover in self.covers for tree in cover.trees]
        return own + (self.inner.certificate.trees if self.inner else [])


@dataclass(frozen=True, eq=False)
class InnerCertificate:
    """A second Lyapunov function, and the certificate of its own invariant set."""

    network: Network
    certificate: Certificate
