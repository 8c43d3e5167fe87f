"""ONNX models written node by node, and run in onnxruntime without the importer's help."""

import numpy as np
import onnxruntime
from onnx import helper

from tests.support.models import make_model


class Sketch:
    """`sketch.Relu("x")` adds a node and returns its output. Other operands become initializers."""

    def __init__(self, shape=(1, 4), dtype=np.float32, opset=19, seed=0):
        self.inputs, self.dtype, self.opset = {"x": list(shape)}, dtype, opset
        self.nodes, self.tensors = [], {}
        self.rng = np.random.default_rng(seed)

    def __getattr__(self, kind):
        def add(*operands, outputs=1, **attributes):
            names = [f"t{len(self.nodes)}_{i}" for i in range(outputs)]
            operands = [o if isinstance(o, str) else self.store(o) for o in operands]
            self.nodes.append(helper.make_node(kind, operands, names, names[0], **attributes))
            return names if outputs > 1 else names[0]

        return add

    def store(self, numbers):
        name, array = f"c{len(self.tensors)}", np.asarray(numbers)
        self.tensors[name] = array.astype(self.dtype) if array.dtype.kind == "f" else array
        return name

    def random(self, *shape):
        return self.rng.standard_normal(shape)

    def model(self, *outputs):
        return make_model(
            self.nodes, self.inputs, outputs, self.tensors, dtype=self.dtype, opset=self.opset
        )


def run_model(model, feeds):
    """Return the outputs that onnxruntime gives."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
