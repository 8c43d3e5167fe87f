"""Proved upper bounds from the slopes of the units, and the choice among them."""

import math
from dataclasses import dataclass

import numpy as np

from lyapcert.analyses.lipschitz.layerwise import CHEAP_FLOPS, sweep_flops, sweeps
from lyapcert.analyses.lipschitz.norms import product_of_norms
from lyapcert.analyses.lipschitz.semidefinite import least_shift, solver_flops
from lyapcert.analyses.lipschitz.slopes import Slopes
from lyapcert.core.budget import Budget
from lyapcert.core.rounding import upward

_PATIENCE = 30.0
"""The seconds that the default may spend on LipSDP, where there is no timeout."""

_FLOPS_PER_SECOND = 2e10


@dataclass(frozen=True, order=True)
class Bound:
    """A proved Lipschitz constant, perhaps infinite, and the method that gave it."""

    value: float
    method: str


def by_norms(slopes: Slopes, budget: Budget) -> Bound:
    return Bound(product_of_norms(slopes, budget), "norms")


def by_closed_form(slopes: Slopes, budget: Budget) -> Bound:
    constants = (ellipsoid.constant for ellipsoid in sweeps(slopes, budget))
    return Bound(min(constants, default=math.inf), "closed-form")


def by_neuron(slopes: Slopes, budget: Budget) -> Bound:
    return Bound(float(upward(np.sqrt(least_shift(slopes, budget)))), "neuron")


def by_layer(slopes: Slopes, budget: Budget) -> Bound:
    return Bound(float(upward(np.sqrt(least_shift(slopes, budget, by_layer=True)))), "layer")


METHODS = {"neuron": by_neuron, "layer": by_layer, "closed-form": by_closed_form, "norms": by_norms}


def best_bound(slopes: Slopes, budget: Budget) -> Bound:
    """Return the tightest 2-norm bound among the methods that are expected to fit the budget."""
    seconds = _PATIENCE if math.isinf(budget.deadline) else budget.remaining
    affordable = seconds * _FLOPS_PER_SECOND
    flops = sweep_flops(slopes.graph)
    bounds = [by_closed_form(slopes, budget)] if flops < affordable else []
    if flops < CHEAP_FLOPS or not bounds or math.isinf(bounds[0].value):
        bounds.append(by_norms(slopes, budget))
    if solver_flops(slopes.graph) < affordable:
        bounds.append(by_neuron(slopes, budget))
    return min(bounds)
