"""Small ONNX models, made with onnx.helper alone."""

from itertools import pairwise

import numpy as np
import onnx
from onnx import helper, numpy_helper


def make_model(nodes, inputs, outputs, tensors=None, *, dtype=np.float64, opset=17):
    """Return a model. `inputs` maps names to shapes, and `tensors` names to arrays."""
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    shapes = outputs if isinstance(outputs, dict) else dict.fromkeys(outputs)
    graph = helper.make_graph(
        nodes,
        "model",
        [helper.make_tensor_value_info(name, code, shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info(name, code, shape) for name, shape in shapes.items()],
        [numpy_helper.from_array(np.asarray(a), name) for name, a in (tensors or {}).items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def mlp_model(weights, biases=None, *, activation="Relu", slope=0.1, dtype=np.float64):
    """Return Gemm layers with (outputs, inputs) `weights`, and `activation` between them.

    The tensors are named W0, b0, W1, ... A bias may be None. `slope` is for "LeakyRelu".
    """
    nodes, tensors, last = [], {}, "x"
    for i, weight in enumerate(weights):
        layer = {f"W{i}": np.asarray(weight, dtype)}
        if biases is not None and biases[i] is not None:
            layer[f"b{i}"] = np.asarray(biases[i], dtype)
        tensors |= layer
        z = "y" if i == len(weights) - 1 else f"z{i}"
        nodes.append(helper.make_node("Gemm", [last, *layer], [z], f"layer{i}", transB=1))
        if z != "y":
            last = f"h{i}"
            options = {"alpha": float(slope)} if activation == "LeakyRelu" else {}
            nodes.append(helper.make_node(activation, [z], [last], f"activation{i}", **options))
    inputs, outputs = np.shape(weights[0])[1], len(weights[-1])
    return make_model(nodes, {"x": ["N", inputs]}, {"y": ["N", outputs]}, tensors, dtype=dtype)


def random_mlp(widths, *, seed=0, bias=True, scale=1.0, **options):
    """Return an `mlp_model` with random weights; `widths` runs from the inputs to the outputs."""
    rng = np.random.default_rng(seed)
    weights = [scale * rng.standard_normal((m, n)) / np.sqrt(n) for n, m in pairwise(widths)]
    biases = [0.3 * scale * rng.standard_normal(m) for m in widths[1:]] if bias else None
    return mlp_model(weights, biases, **options)


def norm_model(matrix, *, dtype=np.float64):
    """Return V(x) = |matrix @ x|_1 as a ReLU network."""
    rows = np.vstack([matrix, np.negative(matrix)])
    return mlp_model([rows, np.ones((1, len(rows)))], dtype=dtype)


def saved(model, path):
    """Write `model` to `path` and return the path."""
    onnx.save(model, path)
    return path
