"""Refusing a problem whose modes leave some states without dynamics.

Neighbouring modes whose shared face was computed twice, as explicit MPC solvers do, leave a gap as
thin as a rounding. Such modes are widened until they overlap, so that each of them acts in the gap.
"""

from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

import numpy as np

from lyapcert.analyses.system.centring import Centred
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.problem import Problem
from lyapcert.core.rational import evaluate_exactly, rationals
from lyapcert.core.sets import Polytope
from lyapcert.encoders.conditions.sublevel import widened
from lyapcert.encoders.dynamics import Flow
from lyapcert.engines.exact import uncovered_state

WIDENING = 2.0**-36
"""How far a face may be moved, as a share of the distance from x*."""


def covered(loop: Centred, budget: Budget) -> Centred:
    """Return the loop, with its modes widened if they need it to cover the region."""
    problem = loop.problem
    if not require_coverage(problem, loop.flows, budget):
        return loop
    flows = tuple(
        widened(flow, problem.equilibrium, _angles(mode.domain))
        for flow, mode in zip(loop.flows, problem.modes, strict=True)
    )
    return replace(loop, flows=flows, widening=WIDENING)


def require_coverage(problem: Problem, flows: tuple[Flow, ...], budget: Budget) -> bool:
    """Raise unless `flows` cover the region, or without one the whole space.

    Returns:
        Whether they must be widened for that.
    """
    if any(len(flow.guard.outputs) == 0 for flow in flows):
        return False
    origin = np.zeros(problem.states)
    domains = [
        Polytope(
            mode.domain.P,
            -evaluate_exactly(flow.guard, origin) if flow.guard.biased else mode.domain.q,
        )
        for mode, flow in zip(problem.modes, flows, strict=True)
    ]
    if uncovered_state(domains, problem.region, budget) is None:
        return False
    for wider in _by_pyramid(domains, problem.equilibrium):
        if (state := uncovered_state(wider, problem.region, budget)) is not None:
            where = "the state space" if problem.region is None else "the region"
            raise InputError(
                f"{problem.name}: the modes do not cover {where}: none holds x = "
                f"{state.astype(float).tolist()}. Add a mode there, or widen the `P` and `q` of "
                "one."
            )
    return True


def _angles(domain: Polytope) -> Floats:
    return WIDENING * np.abs(domain.P).max(1, initial=0.0)


def _by_pyramid(domains: list[Polytope], centre: Floats) -> Iterator[list[Polytope]]:
    """Yield 2 n lists of polytopes. If each covers the region, the widened domains do.

    With d = x - x*, each list is for the pyramid in which one entry of d or of -d is the largest.
    That entry, which is linear, stands for |d|_1, which is no smaller. Half-spaces cover the rest.
    """
    x, signed = rationals(centre), np.kron(np.eye(len(centre)), [[1], [-1]])
    for axis in rationals(signed):
        beyond = (row[None] for row in axis - rationals(signed) if row.any())
        wider = [Polytope(row, row @ x) for row in beyond]
        for domain in domains:
            tilt = np.outer([Fraction(angle) for angle in _angles(domain)], axis)
            wider.append(Polytope(rationals(domain.P) - tilt, rationals(domain.q) - tilt @ x))
        yield wider
