"""Refusing a problem whose modes leave some states without dynamics."""

import numpy as np

from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.problem import Problem
from lyapcert.core.rational import evaluate_exactly
from lyapcert.core.sets import Polytope
from lyapcert.encoders.dynamics import Flow
from lyapcert.engines.pwl.exact import uncovered_state


def require_coverage(problem: Problem, flows: tuple[Flow, ...], budget: Budget) -> None:
    """Raise unless the (recentred) `flows` cover the region, or without one the whole space."""
    if any(len(flow.guard.outputs) == 0 for flow in flows):
        return
    origin = np.zeros(problem.states)
    domains = [
        Polytope(
            mode.domain.P,
            -evaluate_exactly(flow.guard, origin) if flow.guard.biased else mode.domain.q,
        )
        for mode, flow in zip(problem.modes, flows, strict=True)
    ]
    state = uncovered_state(domains, problem.region, budget)
    if state is not None:
        where = "the state space" if problem.region is None else "the region"
        raise InputError(
            f"{problem.name}: the modes do not cover {where}: none holds x = "
            f"{state.astype(float).tolist()}. Add a mode there, or widen the `P` and `q` of one."
        )
