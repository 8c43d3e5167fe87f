"""The triangle relaxation of a ReLU perceptron as a plain LP, for HiGHS."""

import numpy as np
from scipy.optimize import linprog
from scipy.sparse import csr_array, diags_array, eye_array, vstack


def lp_optimum(graph, box, known, direction):
    """Maximise `direction @ outputs`, with bounds `known` on each signal's z."""
    signals = eye_array(graph.signals, format="csr")
    equations, totals, rows, limits = [], [], [], []
    bounds = np.full((graph.signals, 2), [-np.inf, np.inf])
    bounds[: graph.inputs] = np.column_stack([box.lower, box.upper])
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        lower, upper = known.lower[span], known.upper[span]
        z, value = csr_array(stage.weight) @ signals[stage.reads], signals[span]
        off = stage.bends & (upper <= 0)
        bent = stage.bends & (lower < 0) & ~off
        linear = ~off & ~bent
        slope = upper[bent] / (upper[bent] - lower[bent])
        equations.append((value - z)[linear])
        totals.append(stage.bias[linear])
        rows += [(z - value)[bent], value[bent] - diags_array(slope) @ z[bent]]
        limits += [-stage.bias[bent], slope * (stage.bias[bent] - lower[bent])]
        bounds[span][off] = 0
        bounds[span][bent, 0] = 0
    cost = -(direction @ signals[graph.outputs])
    system = vstack(rows), np.concatenate(limits), vstack(equations), np.concatenate(totals)
    return -linprog(cost, *system, bounds, method="highs").fun
