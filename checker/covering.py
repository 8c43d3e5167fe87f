"""Covering a claim's domain: slabs with their trees, and a blow-up for the box that holds x*."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from flint import fmpq_mat

from lyapcert.checker.circuits import Circuit, Numbers, Reals, Violation, each
from lyapcert.checker.claims import Subclaim
from lyapcert.checker.exact import Flat, excluded_exactly
from lyapcert.checker.folding import FloatCircuit
from lyapcert.checker.local import NEEDS_REGION, BlowUp, TooLarge
from lyapcert.checker.outcomes import Rejected, require, require_time
from lyapcert.checker.reals import ZERO, exact, rounded_up
from lyapcert.checker.shallow import dominated, holds_on_rays, shallow_form
from lyapcert.checker.trees import Walker
from lyapcert.core.arrays import Floats
from lyapcert.core.certificate import LEAF, ConeHint, Cover, Tree
from lyapcert.core.sets import NO_AXES, Box, Directions

_NO_HINTS = Cover("decrease", None, None)
_SHRINKINGS = 64
"""How often the box about x* may be made smaller."""
_RETRIES = 8
"""How often that may be because the blow-up's remainders are too wide."""
_HASTY, _PATIENCE = 2, 2000
"""At degree 2 the first tries end after so many boxes: a smaller box and its shell cost less."""


class Prover:
    """Proves claims with the help of `covers`. A claim without one is proved from scratch.

    Attributes:
        core: Positivity was left unproved within this 1-norm distance of x*.
    """

    def __init__(self, covers: Iterable[Cover], walker: Walker) -> None:
        self._covers: dict[tuple[str, int | None, int | None], Cover] = {
            (cover.condition, cover.mode, cover.wall): cover for cover in covers
        }
        self._walker, self.core = walker, ZERO

    def cover(self, claim: Subclaim) -> Cover:
        """Return the hints for `claim`. In version 1, a wall's may serve every mode."""
        key = claim.condition, claim.mode, claim.wall
        shared = self._covers.get((claim.condition, None, claim.wall))
        return self._covers.get(key) or shared or _NO_HINTS

    def prove(self, claim: Subclaim, whole_cone: bool = True) -> None:
        """Close the slabs of the claim's cover, and then whatever they leave of its domain.

        Without `whole_cone`, a hint that closes a cone at once is ignored: it fits one claim only.
        """
        require_time(self._walker.budget)
        cover = self.cover(claim)
        if cover.cone is not None and not whole_cone and not cover.cone.faces:
            cover = replace(cover, cone=None)
        try:
            violation = claim.violation(cover.secant)
            rest = claim.domain and claim.domain.times(claim.uncertainty)
            for slab in cover.slabs:
                if rest is None:
                    raise Rejected("a slab lies outside the domain")
                rest = _peeled(rest, slab.box)
            if claim.degree and (rest is not None or claim.domain is None):
                boxes = self._prove_centre(claim, violation, cover, rest)
            else:
                require(claim.domain is not None, "it needs a region")
                boxes = [] if rest is None else [rest]
            hints = [(slab.box, slab.tree) for slab in cover.slabs if slab.basis is None]
            self._walker.close(violation, hints + [(box, LEAF) for box in boxes])
            for slab in cover.slabs:
                if slab.basis is not None:
                    turned, root = _in_basis(violation, slab.box, slab.basis)
                    self._walker.close(turned, [(root, slab.tree)])
        except Rejected as failure:
            raise Rejected(f"{claim}: {failure}") from None

    def _prove_centre(
        self, claim: Subclaim, violation: Violation, cover: Cover, rest: Box | None
    ) -> list[Box]:
        """Close a box about x* by the blow-up. Return boxes that cover what is left of `rest`."""
        curved = cover.neighbourhood or violation.circuit.smooth or len(claim.uncertainty.lower)
        if rest is None:
            if curved:
                self._prove_scaling(claim, violation, cover)
            else:
                self._prove_cone(claim, violation, cover, None)
            return []
        x, hole, retries = claim.system.problem.equilibrium, rest, 0
        if not within(Box(x, x), Box(rest.lower[: len(x)], rest.upper[: len(x)])):
            return [rest]
        rounded = cover.neighbourhood is not None and cover.neighbourhood.core > 0
        if claim.flow is not None and not (rounded or claim.flow.holds(claim.system.centre)):
            return [rest]
        for _ in range(_SHRINKINGS):
            try:
                if curved:
                    hasty = claim.degree == 2 and violation.circuit.smooth and retries < _HASTY
                    patience = _PATIENCE if hasty else math.inf
                    closed = self._prove_neighbourhood(claim, violation, cover, hole, patience)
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
        self, claim: Subclaim, violation: Violation, cover: Cover, hole: Box | None
    ) -> bool:
        """Close every direction from x*. Return False if the mode does not hold x*.

        The blow-up is positively homogeneous, so a violation would have a multiple on a face.
        """
        size, budget = len(claim.system.centre), self._walker.budget
        cone = cover.cone or ConeHint(np.eye(size), (LEAF,) * 2 * size)
        basis = cone.basis if cone.faces else np.eye(size)
        require(len(cone.faces) in (0, 2 * size), "a cone has the wrong size")
        _inverse(basis, size)
        require(claim.degree == 1, "a piecewise linear condition has degree 1")
        local = BlowUp(violation, claim.system.centre, basis, hole, NO_AXES).violation(1)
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

    def _prove_scaling(self, claim: Subclaim, violation: Violation, cover: Cover) -> None:
        """Close every state. The blow-up must not depend on r, so that any one r stands for all."""
        centre, w = claim.system.centre, claim.uncertainty
        blow_up = BlowUp(violation, centre, _scales(cover, np.ones(len(centre))), None, w)
        if (local := blow_up.violation(claim.degree)) is not None:
            if blow_up.radial:
                require(
                    not FloatCircuit(local.circuit, local.rows)
                    .depends[:, len(local.circuit.inputs)]
                    .any(),
                    NEEDS_REGION,
                )
                w = w.times(_interval(0.0, 0.0))
            self._walker.close(local, [(f.times(w), LEAF) for f in Directions(len(centre)).faces()])

    def _prove_neighbourhood(
        self, claim: Subclaim, violation: Violation, cover: Cover, hole: Box, patience: float
    ) -> bool:
        """Close `hole` outside its core, and bound V in the core. Return as `_prove_cone` does."""
        centre, w = claim.system.centre, claim.uncertainty
        size, cube = len(centre), Box(-np.ones(len(centre)), np.ones(len(centre)))
        basis, core = _scales(cover, hole.radius[:size]), 0.0
        if cover.neighbourhood is not None:
            core = cover.neighbourhood.core
        reach = Numbers(basis.diagonal()).exact
        corners = Numbers([hole.lower[:size], hole.upper[:size]]).exact
        widest = rounded_up((abs(corners - centre) / reach).max())
        if widest > core:
            blow_up = BlowUp(violation, centre, basis, hole, w, (core / widest, core))
            if (local := blow_up.violation(claim.degree)) is None:
                return False
            others = w.times(_interval(core, widest)) if blow_up.radial else w
            self._walker.close(
                local, [(f.times(others), LEAF) for f in Directions(size).faces()], patience
            )
        if claim.core is None:
            self.core = exact(core) * reach.sum()
        elif core:
            violation = claim.core.violation()
            x, extent = (
                claim.system.problem.equilibrium,
                np.nextafter(core * basis.diagonal(), np.inf),
            )
            box = Box(np.nextafter(x - extent, -np.inf), np.nextafter(x + extent, np.inf)).times(w)
            try:
                local = BlowUp(violation, centre, basis, box, w, (1.0, core)).violation(
                    claim.degree
                )
                root = cube.times(w).times(_interval(core, core))
                self._walker.close(local or violation, [(root if local else box, LEAF)])
            except Rejected:
                self._walker.close(violation, [(box, LEAF)])
        return True


def _scales(cover: Cover, default: Floats) -> Floats:
    """Return the diagonal basis of a blow-up."""
    reach = default if cover.neighbourhood is None else cover.neighbourhood.reach
    require(reach.shape == default.shape and bool((reach > 0).all()), "a reach is not positive")
    return np.diag(reach)


def _inverse(basis: Floats, size: int) -> Reals:
    require(basis.shape == (size, size), "a basis has the wrong size")
    matrix = fmpq_mat(Numbers(basis).exact.tolist())
    require(matrix.det() != 0, "a basis is singular")
    return np.array(matrix.inv().tolist(), object)


def _in_basis(violation: Violation, box: Box, basis: Floats) -> tuple[Violation, Box]:
    """Return the violations in `box` in terms of y, where x = basis @ y, and a box around them."""
    inverse = _inverse(basis, len(box.lower))
    ends = np.array([inverse * Numbers(corner).exact for corner in (box.lower, box.upper)])
    lower, upper = (each(rounded_up, end.sum(1), float) for end in (-ends.min(0), ends.max(0)))
    circuit, slanted = Circuit(len(basis)), (basis != 0).sum(1) > 1
    x = circuit.affine(circuit.inputs, basis)
    rows = [circuit.inline(violation.circuit, x)[violation.rows]]
    rows.append(circuit.sum((1.0, x[slanted]), bias=-box.lower[slanted]))
    rows.append(circuit.sum((-1.0, x[slanted]), bias=box.upper[slanted]))
    return Violation(circuit, np.concatenate(rows), violation.at_zero), Box(-lower, upper)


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
