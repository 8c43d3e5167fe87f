"""The whole argument: the modes cover the states, and each claim's domain is covered and closed."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache

import numpy as np
from flint import fmpq_mat

from lyapcert.checker.circuits import Circuit, Form
from lyapcert.checker.claims import Claim, Violation, claims
from lyapcert.checker.farkas import contradictory
from lyapcert.checker.pieces import exclude_everywhere
from lyapcert.checker.programs import Program
from lyapcert.checker.rejection import Rejected, require, require_time
from lyapcert.checker.shallow import dominated, flattened, holds_on_rays
from lyapcert.checker.system import ONE, ZERO, System, exact
from lyapcert.checker.trees import Walker, require_whole
from lyapcert.core.arrays import Floats, Rationals
from lyapcert.core.budget import Budget
from lyapcert.core.certificate import Certificate, Cover, Tree
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.sets import Box, Directions


@dataclass(frozen=True)
class Checked:
    """The largest miss that was set to zero, the leaves, and those that needed more splits."""

    residual: Fraction
    leaves: int
    refined: int


def check_proof(
    problem: Problem, network: Network, certificate: Certificate, budget: Budget
) -> Checked:
    """Return only if the claim of `certificate` is a theorem; else raise `Rejected`."""
    require(certificate.eps1 >= (problem.eps1 or 0), "it claims a smaller eps1 than the problem")
    require(certificate.eps2 >= (problem.eps2 or 0), "it claims a smaller eps2 than the problem")
    for cover in certificate.covers:
        for tree in cover.trees:
            require_whole(tree)
    if certificate.sublevel is not None:
        problem = _within(problem, certificate.sublevel.box)
    system, walker = System(problem, network, certificate.misses), Walker(budget)
    _check_modes(system, budget)
    covers = {(cover.condition, cover.mode, cover.wall): cover for cover in certificate.covers}
    for claim in claims(system, certificate):
        require_time(budget)
        key = claim.condition, claim.mode, claim.wall
        try:
            _check_claim(claim, covers.get(key, Cover(*key, False, (), None)), walker)
        except Rejected as failure:
            raise Rejected(f"{claim}: {failure}") from None
    return Checked(max(system.misses, default=Fraction(0)), walker.leaves, walker.refined)


def _within(problem: Problem, box: Box) -> Problem:
    """Return `problem` with `box` for its region."""
    x, region = problem.equilibrium, problem.region or box
    require(box.lower.shape == box.upper.shape == x.shape, "its box has the wrong size")
    inside = (region.lower <= box.lower) & (box.upper <= region.upper)
    require(bool(inside.all()), "its box reaches outside the region")
    require(bool(((box.lower < x) & (x < box.upper)).all()), "its box leaves out the equilibrium")
    return replace(problem, region=box)


def _check_modes(system: System, budget: Budget) -> None:
    """Show that every state lies in a mode.

    Modes are closed and the region has an interior, so a gap would hold an open cell. A cell is a
    list of rows that are > 0, over (1, x).
    """
    size, region = len(system.centre), system.problem.region
    x = [{1 + axis: ONE} for axis in range(size)]
    guards = [Circuit(size, local=False).call(flow.guard, x) for flow in system.flows]
    domains = sorted(([_row(form, size) for form in guard if form] for guard in guards), key=len)
    walls = [{0: ONE}]
    if region is not None:
        require(bool((region.lower < region.upper).all()), "the region has no interior")
        walls += [{0: -exact(low), 1 + axis: ONE} for axis, low in enumerate(region.lower)]
        walls += [{0: exact(high), 1 + axis: -ONE} for axis, high in enumerate(region.upper)]
    cells = [([_row(wall, size) for wall in walls], 0)]
    while cells:
        require_time(budget)
        cell, index = cells.pop()
        require(index < len(domains), "the modes do not cover the states")
        if contradictory((), [*cell, *(-row for row in domains[index])]):
            cells.append((cell, index + 1))
            continue
        for row in domains[index]:
            if not contradictory((), [*cell, row]):
                cells.append(([*cell, row], index + 1))
                cell = [*cell, -row]


def _row(form: Form, size: int) -> Rationals:
    scale = math.lcm(*(int(weight.q) for weight in form.values()))
    return np.array([int(form.get(signal, ZERO) * scale) for signal in range(1 + size)], object)


def _check_claim(claim: Claim, cover: Cover, walker: Walker) -> None:
    rest = claim.domain
    for slab, _ in cover.slabs:
        if rest is None:
            raise Rejected("a slab lies outside the domain")
        rest = _peeled(rest, slab)
    if rest is not None or claim.domain is None:
        _check_centre(claim, cover, rest, walker)
    _follow(claim, None, cover.secant, cover.slabs, walker)


def _peeled(box: Box, slab: Box) -> Box | None:
    """Return the rest of `box`; `slab` must be all of it but for one end of one axis."""
    require(slab.lower.shape == slab.upper.shape == box.lower.shape, "a slab has the wrong size")
    starts_later, ends_sooner = slab.lower != box.lower, slab.upper != box.upper
    inside = (box.lower <= slab.lower) & (slab.lower <= slab.upper) & (slab.upper <= box.upper)
    differences = int(starts_later.sum() + ends_sooner.sum())
    require(bool(inside.all()) and differences <= 1, "the slabs leave part of the domain open")
    if not differences:
        return None
    lower = np.where(ends_sooner, slab.upper, box.lower)
    return Box(lower, np.where(starts_later, slab.lower, box.upper))


def _check_centre(claim: Claim, cover: Cover, rest: Box | None, walker: Walker) -> None:
    """Close what the slabs leave, or the whole space, by the claim's local form at x*."""
    size, radii = len(claim.system.centre), None
    if rest is not None:
        corners = zip(rest.lower, rest.upper, claim.system.centre, strict=True)
        radii = [max(abs(exact(low) - x), abs(exact(high) - x)) for low, high, x in corners]
    guard, barriers = claim.barriers()
    if any(guard.keep_signs([row, *guard.assumed], radii) for row in barriers):
        return
    local = claim.violation(np.eye(size))
    straight = local.circuit.keep_signs(local.circuit.assumed, radii)
    require(straight, "a kink that misses the equilibrium lies in what the slabs leave open")
    failing = (row for row in local.rows[1:] if row.get(0, ZERO) < 0)
    if any(local.circuit.keep_signs([row], radii) for row in failing):
        return
    if cover.cone is None:
        raise Rejected("nothing covers the states next to the equilibrium")
    cone, basis, trees = _cone(local), cover.cone.basis, cover.cone.faces
    if not trees:
        _check_whole_cone(cone, cover.cone.shares, walker.budget)
        return
    require(basis.shape == (size, size) and len(trees) == 2 * size, "a cone has the wrong size")
    require(fmpq_mat(size, size, [*map(exact, basis.flat)]).det() != 0, "a basis is singular")
    faces = tuple(zip(Directions(size).faces(), trees, strict=True))
    _follow(claim, basis, cover.secant, faces, walker)


def _check_whole_cone(cone: Violation, shares: Floats, budget: Budget) -> None:
    form = flattened(cone)
    if shares.size:
        holds = form is not None and dominated(form, shares, budget)
        require(holds, "its shares do not bound the condition next to the equilibrium")
    elif form is None or not holds_on_rays(form, budget):
        holds = exclude_everywhere(Program(cone), budget)
        require(holds, "the condition fails next to the equilibrium")


def _cone(local: Violation) -> Violation:
    """Drop the constraints that are slack at x*, which can only add violations.

    What is left must be positively homogeneous. Then x* is no violation, and any other violation
    has a multiple on a face of the unit box.
    """
    objective, *constraints = local.rows
    rows = [objective, *(row for row in constraints if row.get(0, ZERO) <= 0)]
    forms = [*rows, *(kink.z for kink in local.circuit.kinks.values())]
    homogeneous = not any(0 in form for form in forms)
    require(homogeneous and not local.at_zero, "it is not homogeneous about the equilibrium")
    return replace(local, rows=rows)


def _follow(
    claim: Claim,
    basis: Floats | None,
    secant: bool,
    trees: tuple[tuple[Box, Tree], ...],
    walker: Walker,
) -> None:
    @cache
    def program(secant: bool) -> Program:
        violation = claim.violation(basis, secant)
        return Program(violation if basis is None else _cone(violation))

    for box, tree in trees:
        walker.follow(tree, box, program(secant), lambda: program(False))
