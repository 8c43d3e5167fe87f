"""The record of the model that a network was read from."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from lyapcert.core.arrays import Floats
from lyapcert.core.errors import InputError
from lyapcert.core.network import Network


@dataclass(frozen=True)
class Port:
    """One input or output of a model, with its shape for one sample."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Source:
    """What `Network.model` holds for an ONNX model.

    Attributes:
        proto: The model as stored, external data included.
        inputs, outputs: In the order in which the graph joins them.
        batch: How many samples the model takes at once: above 1 only for a fixed batch axis.
        precision, constant_error: The arguments of `runtime.rounding_errors`.
        module: For the export of a torch module, `runtime.check_states` against the module itself.
            It returns False once the module is no longer this network.
    """

    proto: onnx.ModelProto
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    batch: int
    precision: np.dtype[Any]
    constant_error: float
    module: Callable[[Network, Floats], bool] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"module": None}  # A copy has no live module to follow.


def source_of(network: Network) -> Source:
    """Return the record of a network that was read from ONNX."""
    if not isinstance(network.model, Source):
        raise InputError(f"{network.name} was not read from an ONNX model")
    return network.model


def stored_tensors(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """Return the initializers and the tensors of Constant nodes, by the name that nodes use."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and len(node.output) == 1:
            tensors.update((node.output[0], a.t) for a in node.attribute if a.name == "value")
    return tensors


def updated_model(network: Network) -> onnx.ModelProto:
    """Return the network's own model with its current parameters. All else stays as stored."""
    model = onnx.ModelProto()
    model.CopyFrom(source_of(network).proto)
    stored = stored_tensors(model.graph)
    for tensor in network.tensors:
        proto = stored[tensor.name]
        numbers = network.parameters[tensor.span].astype(tensor.dtype.newbyteorder("<"))
        if not np.array_equal(numbers, onnx.numpy_helper.to_array(proto).ravel()):
            for field in ("float_data", "double_data", "int32_data"):
                proto.ClearField(field)
            proto.raw_data = numbers.tobytes()
    return model
