"""Upper bounds on a Lipschitz constant in the 2-norm, and the choice among them.

LipSDP (Fazlyab et al., 2019) is solved from the closed form's multipliers, and its answer checked.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from lyapcert.analyses.lipschitz.layerwise import (
    CHEAP_FLOPS,
    MultiplierFormula,
    sweep,
    sweep_flops,
    sweeps,
)
from lyapcert.analyses.lipschitz.slopes import Slopes, product_of_norms
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import FLOPS_PER_SECOND, Budget
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph
from lyapcert.core.rounding import upward
from lyapcert.encoders.sdp.lipsdp import lipsdp
from lyapcert.engines.pwl.sdp.interior import TYPICAL_STEPS, descend, step_flops

LARGEST_ORDER = 4096
"""The most inputs, outputs and units that are not linear: the solver then needs some 4 GB."""
_PATIENCE = 30.0
"""The seconds that the default may spend on LipSDP, where there is no timeout."""


@dataclass(frozen=True, order=True)
class UpperBound:
    """A proved Lipschitz constant, perhaps infinite, and the method that gave it."""

    value: float
    method: str


def by_norms(slopes: Slopes, budget: Budget) -> UpperBound:
    return UpperBound(product_of_norms(slopes, budget), "norms")


def by_closed_form(slopes: Slopes, budget: Budget) -> UpperBound:
    constants = (ellipsoid.constant for ellipsoid in sweeps(slopes, budget))
    return UpperBound(min(constants, default=math.inf), "closed-form")


def by_neuron(slopes: Slopes, budget: Budget) -> UpperBound:
    return UpperBound(float(upward(np.sqrt(least_shift(slopes, budget)))), "neuron")


def by_layer(slopes: Slopes, budget: Budget) -> UpperBound:
    return UpperBound(float(upward(np.sqrt(least_shift(slopes, budget, by_layer=True)))), "layer")


METHODS = {"neuron": by_neuron, "layer": by_layer, "closed-form": by_closed_form, "norms": by_norms}


def best_bound(slopes: Slopes, budget: Budget) -> UpperBound:
    """Return the tightest bound among the methods that are expected to fit the budget."""
    plan = budget.within(_PATIENCE) if math.isinf(budget.deadline) else budget
    flops = sweep_flops(slopes.graph)
    bounds = [by_closed_form(slopes, budget)] if plan.affords(flops) else []
    if flops < CHEAP_FLOPS or not bounds or math.isinf(bounds[0].value):
        bounds.append(by_norms(slopes, budget))
    if plan.affords(solver_flops(slopes.graph)):
        bounds.append(by_neuron(slopes, budget))
    return min(bounds)


def solver_flops(graph: Graph, steps: int = TYPICAL_STEPS) -> float:
    """Return the rough cost of LipSDP, checked: infinite if the graph is past a limit."""
    units = graph.kinks
    if graph.inputs + units + len(graph.outputs) > LARGEST_ORDER or math.isinf(sweep_flops(graph)):
        return math.inf
    seen = min(graph.inputs, graph.stages[0].size) if graph.stages else graph.inputs
    return steps * step_flops(units + seen) + step_flops(units + graph.inputs) / 4


def least_shift(
    slopes: Slopes, budget: Budget, *, by_layer: bool = False, form: Floats | None = None
) -> float:
    """Return a proved t for `encoders.sdp.LipSDP`: the least, if the budget allows, or inf."""
    checking = solver_flops(slopes.graph, steps=0)
    if math.isinf(checking):
        raise InputError(
            f"LipSDP takes at most {LARGEST_ORDER} inputs, outputs and nonlinear units in all. "
            "Use the default method, or a box on which more units are stable."
        )
    if not budget.affords(sweep_flops(slopes.graph) + solver_flops(slopes.graph, steps=2)):
        return math.inf
    start = sweep(slopes, MultiplierFormula(by_unit=not by_layer), budget)
    if start is None:
        return math.inf
    program = lipsdp(slopes.graph, by_layer=by_layer, form=form)
    # The closed form proves |dy| <= L |dx|, and q is at least -|q| (|dx|**2 + |dy|**2).
    scale = 2 * np.square(start.constant)
    if form is not None:
        scale = (2 + scale) * (np.abs(form).sum(1).max() or 1.0)
    first = scale * np.append(1.0, 1 / start.allowances[program.units])
    solving = replace(budget, deadline=budget.deadline - checking / FLOPS_PER_SECOND)
    points: list[Floats] = []
    for y in descend(program.condensed() if form is None else program.lmi, first, solving):
        budget.progress(f"semidefinite program, step {len(points)}: objective {y[0]:.8g}")
        points.append(y)
    for y in sorted(points, key=lambda y: np.nan_to_num(y[0], nan=np.inf)):
        if program.proves(y):
            return float(y[0])
        if not budget.affords(checking):
            break
    return math.inf
