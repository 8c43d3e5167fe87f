"""Running a model's nodes, one by one, on references."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx

from lyapcert.adapters.onnx import limits
from lyapcert.adapters.onnx.operators import OPERATORS, SMOOTH_OPERATORS, TAKE_SIGN_TESTS
from lyapcert.adapters.onnx.operators.types import literal
from lyapcert.adapters.onnx.source import Port
from lyapcert.adapters.onnx.tape import Tape
from lyapcert.adapters.onnx.values import SignTest, Value, discrete, stored_array
from lyapcert.core.errors import InputError

STANDARD_DOMAINS = ("", "ai.onnx")

Scope = MutableMapping[str, Value | SignTest]

_MALFORMED = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    onnx.checker.ValidationError,
)
"""What NumPy and onnx raise when shapes, types or attributes do not fit together."""


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Turn whatever a bad model causes into an `InputError` that names `culprit`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{culprit}: {error}") from error.__cause__
    except _MALFORMED as error:
        raise InputError(f"{culprit}: malformed ({error}); export the model again") from error


class Interpreter:
    """Lowers the nodes of one model onto a tape."""

    def __init__(self, tape: Tape, smooth: bool) -> None:
        self._tape = tape
        self._operators = OPERATORS | SMOOTH_OPERATORS if smooth else OPERATORS
        self._elements = limits.Allowance(limits.ALL_ELEMENTS, "elements in all tensors")

    def run(
        self,
        graph: onnx.GraphProto,
        inputs: tuple[Port, ...],
        stored: Mapping[str, onnx.TensorProto],
    ) -> list[Value]:
        """Return the outputs of `graph`. The `stored` tensors may become parameters."""
        scope: Scope = {}
        start = 0
        for port in inputs:
            signals = np.arange(start, start + port.size).reshape(port.shape)
            self._define(scope, port.name, Value(signals, port.dtype))
            start += port.size
        for name, tensor in stored.items():
            with blaming(f"tensor {name!r}"):
                array = stored_array(tensor)
                if array.dtype.kind == "f":
                    value = Value(self._tape.pool.add_tensor(name, array), array.dtype)
                else:
                    value = discrete(array)
                self._define(scope, name, value)
        nodes = [n for n in graph.node if n.op_type != "Constant" or n.output[0] not in stored]
        return self._outputs(graph, nodes, scope)

    def _outputs(
        self, graph: onnx.GraphProto, nodes: list[onnx.NodeProto], scope: Scope
    ) -> list[Value]:
        for node in nodes:
            with blaming(f"node {node.name or ', '.join(node.output)!r} ({node.op_type})"):
                results = self._apply(node, scope)
                # Outputs that an operator does not give stay undefined, and fail if they are read.
                for name, value in zip(node.output, results, strict=False):
                    if name:
                        self._define(scope, name, value)
        return [_tensor(_lookup(scope, info.name)) for info in graph.output]

    def _apply(self, node: onnx.NodeProto, scope: Scope) -> list[Any]:
        operands = [_lookup(scope, name) if name else None for name in node.input]
        attributes = {a.name: _attribute(a) for a in node.attribute}
        kind = node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
        if kind not in TAKE_SIGN_TESTS:
            operands = [operand and _tensor(operand) for operand in operands]
        if kind == "If":
            (condition,) = operands
            taken = _tensor(condition).integers.item()
            return self._branch(attributes["then_branch" if taken else "else_branch"], scope)
        if kind not in self._operators:
            raise InputError(_refusal(kind))
        operator = self._operators[kind]
        if unknown := attributes.keys() - (operator.__kwdefaults__ or {}).keys():
            raise InputError(f"the attribute {min(unknown)!r} is not supported; export without it")
        # In older opsets, only the number of outputs says these things.
        if kind == "Split":
            attributes["num_outputs"] = len(node.output)
        elif kind == "BatchNormalization" and any(node.output[1:]):
            attributes["training_mode"] = 1
        results = operator(self._tape, *operands, **attributes)
        return results if isinstance(results, list) else [results]

    def _branch(self, graph: onnx.GraphProto, outer: Scope) -> list[Value]:
        scope = ChainMap({}, outer)
        for tensor in graph.initializer:
            self._define(scope, tensor.name, literal(self._tape, stored_array(tensor)))
        return self._outputs(graph, list(graph.node), scope)

    def _define(self, scope: Scope, name: str, value: Value | SignTest) -> None:
        if name in scope:
            raise ValueError(f"{name!r} is defined twice")
        scope[name] = value
        if isinstance(value, Value):
            self._elements.spend(value.data.size)
            if value.real and value.dtype.itemsize < self._tape.coarsest.dtype.itemsize:
                self._tape.coarsest = np.finfo(value.dtype)


def _lookup(scope: Scope, name: str) -> Value | SignTest:
    if name not in scope:
        raise InputError(
            f"{name!r} is no input, dense initializer or supported output of an earlier node; "
            "export the model again, in evaluation mode"
        )
    return scope[name]


def _tensor(value: Value | SignTest | None) -> Value:
    if not isinstance(value, Value):
        raise InputError(
            "it uses a comparison of the input, which jumps; only a continuous Where may do that"
        )
    return value


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value


def _refusal(kind: str) -> str:
    if kind in SMOOTH_OPERATORS:
        return (
            f"the operator {kind} is not piecewise linear, and only Lipschitz bounds admit it; "
            "use Relu or LeakyRelu"
        )
    return (
        f"the operator {kind} is not supported; build the network from piecewise linear "
        "operators such as Gemm, Conv, Relu, LeakyRelu, Abs, Min, Max and Clip"
    )
