"""Covering a claim's domain: slabs with their trees, and a blow-up for the box that holds x*."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from flint import fmpq_mat

from lyapcert.checker.circuits import Numbers, Violation
from lyapcert.checker.claims import Claim
from lyapcert.checker.exact import Flat, excluded_exactly
from lyapcert.checker.local import BlowUp, TooLarge
from lyapcert.checker.outcomes import Rejected, require, require_time
from lyapcert.checker.reals import ZERO, exact, rounded_up
from lyapcert.checker.shallow import dominated, holds_on_rays, shallow_form
from lyapcert.checker.trees import Walker
from lyapcert.core.arrays import Floats
from lyapcert.core.certificate import LEAF, Cone, Cover, Neighbourhood, Tree
from lyapcert.core.sets import Box, Directions

_SHRINKINGS = 64
"""How often the box about x* may be made smaller."""
_RETRIES = 8
"""How often that may be because the blow-up's remainders are too wide."""


class Prover:
    """Proves claims with the help of `covers`. A claim without one is proved from scratch.

    Attributes:
        core: Positivity was left unproved within this 1-norm distance of x*.
    """

    def __init__(self, covers: Iterable[Cover], walker: Walker) -> None:
        self._covers = {(cover.condition, cover.mode, cover.wall): cover for cover in covers}
        self._walker, self.core = walker, ZERO

    def cover(self, claim: Claim) -> Cover:
        """Return the hints for `claim`. In version 1, a wall's may serve every mode."""
        key = claim.condition, claim.mode, claim.wall
        shared = self._covers.get((claim.condition, None, claim.wall))
        return self._covers.get(key) or shared or Cover(*key)

    def prove(self, claim: Claim, whole_cone: bool = True) -> None:
        """Close the slabs of the claim's cover, and then whatever they leave of its domain.

        Without `whole_cone`, a hint that closes a cone at once is ignored: it fits one claim only.
        """
        require_time(self._walker.budget)
        cover = self.cover(claim)
        if cover.cone is not None and not whole_cone and not cover.cone.faces:
            cover = replace(cover, cone=None)
        try:
            violation, hints = claim.violation(cover.secant), list(cover.slabs)
            rest = claim.domain and claim.domain.times(claim.uncertainty)
            for slab, _ in hints:
                if rest is None:
                    raise Rejected("a slab lies outside the domain")
                rest = _peeled(rest, slab)
            if claim.degree and (rest is not None or claim.domain is None):
                boxes = self._prove_centre(claim, violation, cover, rest)
            else:
                require(claim.domain is not None, "it needs a region")
                boxes = [] if rest is None else [rest]
            self._walker.close(violation, hints + [(box, LEAF) for box in boxes])
        except Rejected as failure:
            raise Rejected(f"{claim}: {failure}") from None

    def _prove_centre(
        self, claim: Claim, violation: Violation, cover: Cover, rest: Box | None
    ) -> list[Box]:
        """Close a box about x* by the blow-up. Return boxes that cover what is left of `rest`."""
        if rest is None:
            require(
                not violation.circuit.smooth and not claim.system.problem.uncertain,
                "it needs a region",
            )
            self._prove_cone(claim, violation, cover, None)
            return []
        x, hole, retries = claim.system.problem.equilibrium, rest, 0
        if not within(Box(x, x), Box(rest.lower[: len(x)], rest.upper[: len(x)])):
            return [rest]
        for _ in range(_SHRINKINGS):
            try:
                if cover.neighbourhood or violation.circuit.smooth or len(rest.lower) > len(x):
                    closed = self._prove_neighbourhood(claim, violation, cover, hole)
                else:
                    closed = self._prove_cone(claim, violation, cover, hole)
                return _around(rest, hole) if closed else [rest]
            except TooLarge:
                hole = _shrunk(hole, x, 0.5)
            except Rejected:
                if not violation.circuit.smooth or (retries := retries + 1) > _RETRIES:
                    raise
                hole = _shrunk(hole, x, 0.25)
        raise Rejected("a kink or a singularity lies too close to the equilibrium")

    def _prove_cone(
        self, claim: Claim, violation: Violation, cover: Cover, hole: Box | None
    ) -> bool:
        """Close every direction from x*. Return False if the mode does not hold x*.

        The blow-up is positively homogeneous, so a violation would have a multiple on a face.
        """
        size, budget = len(claim.system.centre), self._walker.budget
        cone = cover.cone or Cone(np.eye(size), (LEAF,) * 2 * size)
        basis = cone.basis if cone.faces else np.eye(size)
        sizes = basis.shape == (size, size) and len(cone.faces) in (0, 2 * size)
        require(sizes, "a cone has the wrong size")
        require(fmpq_mat(Numbers(basis).exact.tolist()).det() != 0, "a basis is singular")
        require(claim.degree == 1, "a piecewise linear condition has degree 1")
        local = BlowUp(violation, claim.system.centre, basis, hole).violation(1)
        if local is None:
            return False
        if cone.faces or not local.circuit.rational:
            faces: tuple[Tree, ...] = cone.faces or (LEAF,) * 2 * size
            self._walker.close(local, list(zip(Directions(size).faces(), faces, strict=True)))
            return True
        form = shallow_form(flat := Flat(local))
        if cone.shares.size:
            holds = form is not None and dominated(form, cone.shares, budget)
            require(holds, "its shares do not bound the condition next to the equilibrium")
        elif form is None or not holds_on_rays(form, budget):
            holds = excluded_exactly(flat, None, budget)
            require(holds, "the condition fails next to the equilibrium")
        return True

    def _prove_neighbourhood(
        self, claim: Claim, violation: Violation, cover: Cover, hole: Box
    ) -> bool:
        """Close `hole` outside its core, and bound V in the core. Return as `_prove_cone` does."""
        centre, w = claim.system.centre, claim.uncertainty
        size, cube = len(centre), Box(-np.ones(len(centre)), np.ones(len(centre)))
        near = cover.neighbourhood or Neighbourhood(hole.radius[:size], 0.0)
        require(
            near.reach.shape == (size,) and bool((near.reach > 0).all()), "a reach is not positive"
        )
        basis, reach = np.diag(near.reach), Numbers(near.reach).exact
        corners = Numbers([hole.lower[:size], hole.upper[:size]]).exact
        widest = rounded_up((abs(corners - centre) / reach).max())
        if widest > near.core:
            blow_up = BlowUp(violation, centre, basis, hole, (near.core / widest, near.core))
            if (local := blow_up.violation(claim.degree)) is None:
                return False
            others = w.times(_interval(near.core, widest)) if blow_up.radial else w
            self._walker.close(local, [(f.times(others), LEAF) for f in Directions(size).faces()])
        if claim.core is None:
            self.core = exact(near.core) * reach.sum()
        elif near.core:
            violation = claim.core.violation()
            x, extent = (
                claim.system.problem.equilibrium,
                np.nextafter(near.core * near.reach, np.inf),
            )
            box = Box(np.nextafter(x - extent, -np.inf), np.nextafter(x + extent, np.inf)).times(w)
            try:
                local = BlowUp(violation, centre, basis, box, (1.0, near.core)).violation(
                    claim.degree
                )
                root = cube.times(w).times(_interval(near.core, near.core))
                self._walker.close(local or violation, [(root if local else box, LEAF)])
            except Rejected:
                self._walker.close(violation, [(box, LEAF)])
        return True


def _interval(lower: float, upper: float) -> Box:
    return Box(np.array([lower]), np.array([upper]))


def within(inner: Box, outer: Box) -> bool:
    return bool(((outer.lower <= inner.lower) & (inner.upper <= outer.upper)).all())


def _peeled(box: Box, slab: Box) -> Box | None:
    """Return the rest of `box`; `slab` must be all of it but for one end of one axis."""
    require(slab.lower.shape == slab.upper.shape == box.lower.shape, "a slab has the wrong size")
    starts_later, ends_sooner = slab.lower != box.lower, slab.upper != box.upper
    inside = within(slab, box) and bool((slab.lower <= slab.upper).all())
    differences = int(starts_later.sum() + ends_sooner.sum())
    require(inside and differences <= 1, "the slabs leave part of the domain open")
    if not differences:
        return None
    lower = np.where(ends_sooner, slab.upper, box.lower)
    return Box(lower, np.where(starts_later, slab.lower, box.upper))


def _around(box: Box, hole: Box) -> list[Box]:
    """Return up to 2 n boxes that cover `box` outside `hole`."""
    lower, upper, slabs = box.lower.copy(), box.upper.copy(), []
    for axis in range(len(lower)):
        if lower[axis] < hole.lower[axis]:
            slabs.append(Box(lower.copy(), upper.copy()))
            slabs[-1].upper[axis] = lower[axis] = hole.lower[axis]
        if upper[axis] > hole.upper[axis]:
            slabs.append(Box(lower.copy(), upper.copy()))
            slabs[-1].lower[axis] = upper[axis] = hole.upper[axis]
    return slabs


def _shrunk(box: Box, x: Floats, factor: float) -> Box:
    """Draw the walls of the first axes towards `x`."""
    lower, upper, size = box.lower.copy(), box.upper.copy(), len(x)
    lower[:size] = (x + factor * (lower[:size] - x)).clip(lower[:size], x)
    upper[:size] = (x + factor * (upper[:size] - x)).clip(x, upper[:size])
    return Box(lower, upper)
