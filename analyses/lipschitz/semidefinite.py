"""Solving LipSDP from the closed form's multipliers, and checking the answer."""

import math

import numpy as np

from lyapcert.analyses.lipschitz.layerwise import Rule, sweep, sweep_flops
from lyapcert.analyses.lipschitz.slopes import Slopes
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph
from lyapcert.encoders.sdp.lipsdp import lipsdp
from lyapcert.engines.pwl.sdp.interior import TYPICAL_STEPS, descend, step_flops

LARGEST_ORDER = 4096
"""The most inputs, outputs and units that are not linear: the solver then needs some 4 GB."""


def solver_flops(graph: Graph) -> float:
    """Return the rough cost of LipSDP: infinite if the graph is past a limit."""
    units = graph.kinks
    if graph.inputs + units + len(graph.outputs) > LARGEST_ORDER or math.isinf(sweep_flops(graph)):
        return math.inf
    seen = min(graph.inputs, graph.stages[0].size) if graph.stages else graph.inputs
    return TYPICAL_STEPS * step_flops(units + seen) + step_flops(units + graph.inputs) / 4


def least_shift(
    slopes: Slopes, budget: Budget, *, by_layer: bool = False, form: Floats | None = None
) -> float:
    """Return a proved t for `encoders.lipsdp.LipSDP`: the least, if the budget allows, or inf."""
    if math.isinf(solver_flops(slopes.graph)):
        raise InputError(
            f"LipSDP takes at most {LARGEST_ORDER} inputs, outputs and nonlinear units in all. "
            "Use the default method, or a box on which more units are stable."
        )
    start = sweep(slopes, Rule(by_unit=not by_layer), budget)
    if start is None:
        return math.inf
    program = lipsdp(slopes.graph, by_layer=by_layer, form=form)
    # The closed form proves |dy| <= L |dx|, and q is at least -|q| (|dx|**2 + |dy|**2).
    scale = 2 * np.square(start.constant)
    if form is not None:
        scale = (2 + scale) * (np.abs(form).sum(1).max() or 1.0)
    first = scale * np.append(1.0, 1 / start.allowances[program.units])
    points: list[Floats] = []
    for y in descend(program.condensed() if form is None else program.lmi, first, budget):
        budget.progress(f"semidefinite program, step {len(points)}: objective {y[0]:.8g}")
        points.append(y)
    points.sort(key=lambda y: np.nan_to_num(y[0], nan=np.inf))
    return next((float(y[0]) for y in points if program.proves(y)), math.inf)
