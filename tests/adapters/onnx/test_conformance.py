"""The onnx package's own node tests: each is read correctly, or refused for a stated reason."""

import importlib
import pkgutil
import warnings

import numpy as np
import onnx
from onnx.backend.test.case import node as node_tests

from lyapcert.adapters.onnx import read_network
from lyapcert.adapters.onnx.operators import OPERATORS
from lyapcert.core.errors import InputError

LARGEST_INPUT = 5000


def cases():
    """Importing a module of the suite makes its cases, so only those of our operators are taken."""
    ours = {name.lower() for name in OPERATORS} | {"batchnorm"}
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        for module in pkgutil.iter_modules(node_tests.__path__):
            if module.name.replace("_", "") in ours:
                importlib.import_module(f"{node_tests.__name__}.{module.name}")
    for case in node_tests._NodeTestCases:
        inputs, outputs = case.data_sets[0]
        if all(isinstance(a, np.ndarray | np.generic) for a in (*inputs, *outputs)) and all(
            a.size <= LARGEST_INPUT for a in inputs
        ):
            yield case, inputs, outputs


def with_constants(case, inputs, varying):
    """Return the case's model, with all inputs stored but those at the positions `varying`."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    for at, (info, array) in enumerate(zip(model.graph.input, inputs, strict=True)):
        if at not in varying:
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, info.name))
    return model


def test_no_node_test_is_misread():
    read, misread = set(), []
    for case, inputs, outputs in cases():
        real = [at for at, a in enumerate(inputs) if a.dtype.kind == "f" and np.isfinite(a).all()]
        for varying in {tuple(real[:1]), tuple(real)} - {()}:
            shapes = [inputs[at].shape for at in varying]
            try:
                model = with_constants(case, inputs, varying)
                graph = read_network(model, shapes=shapes, output=0).graph
            except InputError as error:
                # onnxruntime itself departs from the standard for some pools with dilations.
                disputed = "report this" in str(error) and "dilations_same" not in case.name
                misread += [case.name] * disputed
                continue
            with np.errstate(all="ignore"):
                ours = graph(np.concatenate([inputs[at].ravel() for at in varying]))
            if np.isnan(ours).any() and case.model.graph.node[0].op_type == "Pow":
                continue  # A varying exponent needs a base above zero.
            tolerance = 1e-2 if outputs[0].dtype == np.float16 else 1e-3
            theirs = outputs[0].astype(float).ravel()
            right = ours.shape == theirs.shape and np.allclose(ours, theirs, tolerance, tolerance)
            misread += [case.name] * (not right)
            read.add(case.name)
    assert misread == []
    assert len(read) > 350
    assert {name for name in read if "gemm" in name or "pad" in name} >= {"test_constant_pad"}
