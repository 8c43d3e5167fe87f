"""Write V.onnx and V_flawed.onnx, two candidates for system.yaml, into the current folder.

Both are V(x) = c . relu(W x), with a fixed W and with c from a linear program. V is linear between
neighbouring kinks, so conditions that hold on both edges of each piece hold everywhere: that
gives V.onnx. V_flawed.onnx is fitted to samples inside the pieces, and fails between them.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from scipy.optimize import linprog

import lyapcert

UNITS = 24
RATE = 0.3

ANGLES = 2 * np.pi * np.arange(UNITS) / UNITS
W = np.column_stack([np.cos(ANGLES), np.sin(ANGLES)]).round(3)
KINKS = W @ [[0, 1], [-1, 0]]


def fit(problem, positions):
    """Return a small c for which V >= 1 and dV <= -RATE V at `positions` across each piece."""
    rows, limits = [], []
    for first, second in zip(KINKS, np.roll(KINKS, -1, axis=0), strict=True):
        slopes = W * (W @ (first + second) > 0)[:, None]
        mode = next(mode for mode in problem.modes if mode.domain.contains(first + second))
        for position in positions:
            x = (1 - position) * first + position * second
            rows += [-slopes @ x, slopes @ (mode.A @ x + RATE * x)]
            limits += [-1, 0]
    values = np.maximum(KINKS @ W.T, 0)
    magnitudes = np.block([[np.eye(UNITS), -np.eye(UNITS)], [-np.eye(UNITS), -np.eye(UNITS)]])
    solution = linprog(
        np.concatenate([values.mean(0), np.ones(UNITS)]),
        np.vstack([np.pad(rows, ((0, 0), (0, UNITS))), magnitudes]),
        np.concatenate([limits, np.zeros(2 * UNITS)]),
        bounds=(None, None),
    )
    return solution.x[:UNITS]


def model(c):
    nodes = [
        helper.make_node("MatMul", ["x", "W"], ["z"]),
        helper.make_node("Relu", ["z"], ["hidden"]),
        helper.make_node("MatMul", ["hidden", "c"], ["V"]),
    ]
    weights = {"W": W.T, "c": c[:, None]}
    graph = helper.make_graph(
        nodes,
        "V",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", 2])],
        [helper.make_tensor_value_info("V", onnx.TensorProto.FLOAT, ["batch", 1])],
        [numpy_helper.from_array(array.astype("float32"), name) for name, array in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


if __name__ == "__main__":
    system = lyapcert.Problem.load(Path(__file__).with_name("system.yaml"))
    onnx.save(model(fit(system, positions=[0, 1])), "V.onnx")
    onnx.save(model(fit(system, positions=[0.25, 0.75])), "V_flawed.onnx")
