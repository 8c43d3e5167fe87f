"""Running a model's nodes, one by one, on references."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from lyapcert.adapters.onnx import limits
from lyapcert.adapters.onnx.files import nested_nodes
from lyapcert.adapters.onnx.operators import OPERATORS, TAKE_SIGN_TESTS
from lyapcert.adapters.onnx.operators.types import literal
from lyapcert.adapters.onnx.source import Port
from lyapcert.adapters.onnx.tape import Tape
from lyapcert.adapters.onnx.values import SignTest, Value, discrete, numpy_type, stored_array
from lyapcert.core.errors import InputError

STANDARD_DOMAINS = ("", "ai.onnx")


@dataclass(frozen=True)
class _Unread:
    """A tensor that could not be read. That is no error unless an output needs its numbers.

    Attributes:
        declared: Its type and shape, where ONNX can infer them.
    """

    error: InputError
    declared: onnx.TypeProto | None = None


type Scope = MutableMapping[str, Value | SignTest | _Unread]

_LAYOUT_OPERANDS = {"CastLike": 1, "EyeLike": 0, "Shape": 0, "Size": 0}
"""For these operators, the operand of which only the type or the shape matters."""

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
def naming(place: str) -> Iterator[None]:
    """Turn whatever a bad model causes into an `InputError` that names `place`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error.__cause__
    except _MALFORMED as error:
        raise InputError(f"{place}: malformed ({error}); export the model again") from error


class Interpreter:
    """Lowers the nodes of one model onto a tape."""

    def __init__(self, tape: Tape, name: str) -> None:
        self._tape = tape
        self._name = name
        self._owners: dict[int, np.ndarray] = {}
        self._elements = limits.Allowance(limits.ALL_ELEMENTS, "elements in all tensors")

    def run(
        self,
        graph: onnx.GraphProto,
        inputs: tuple[Port, ...],
        stored: Mapping[str, onnx.TensorProto],
        outputs: Sequence[str],
    ) -> list[Value]:
        """Return the tensors named `outputs`. The `stored` tensors may become parameters."""
        scope: Scope = {}
        start = 0
        for port in inputs:
            signals = np.arange(start, start + port.size).reshape(port.shape)
            self._define(scope, port.name, Value(signals, port.dtype))
            start += port.size
        for name, tensor in stored.items():
            self._define(scope, name, self._stored(name, tensor))
        nodes = [n for n in graph.node if n.op_type != "Constant" or n.output[0] not in stored]
        return self._outputs(nodes, scope, outputs)

    def _stored(self, name: str, tensor: onnx.TensorProto) -> Value | _Unread:
        try:
            with naming(f"tensor {name!r}"):
                array = stored_array(tensor)
        except InputError as error:
            return _Unread(error)
        if array.dtype.kind != "f":
            return discrete(array)
        refs = self._tape.pool.add_tensor(name, array)
        self._owners[id(_owner(refs))] = refs
        return Value(refs, array.dtype)

    def _outputs(
        self, nodes: Sequence[onnx.NodeProto], scope: Scope, outputs: Sequence[str]
    ) -> list[Value]:
        for node in _ancestors(nodes, outputs):
            limits.poll()
            with naming(_title(node)):
                # Outputs that an operator does not give stay undefined, and fail if they are read.
                for name, value in zip(node.output, self._results(node, scope), strict=False):
                    if name:
                        self._define(scope, name, value)
        results = [_lookup(scope, name) for name in outputs]
        for result in results:
            if isinstance(result, _Unread):
                raise result.error
        return [_tensor(result) for result in results]

    def _results(self, node: onnx.NodeProto, scope: Scope) -> list[Any]:
        """Return the outputs of a node, which are unread if it or one of its operands is."""
        operands = [_lookup(scope, name) if name else None for name in node.input]
        if (at := _LAYOUT_OPERANDS.get(node.op_type)) is not None:
            operands[at] = _layout(operands[at])
        error = next((o.error for o in operands if isinstance(o, _Unread)), None)
        if error is None:
            try:
                with naming(_title(node)):
                    return self._apply(node, operands, scope)
            except InputError as refusal:
                error = refusal
        types = _inferred_types(node, operands, self._tape.opset)
        return [_Unread(error, types.get(name)) for name in node.output]

    def _apply(self, node: onnx.NodeProto, operands: list[Any], scope: Scope) -> list[Any]:
        attributes = {a.name: _attribute(a) for a in node.attribute}
        kind = node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
        if kind not in TAKE_SIGN_TESTS:
            operands = [operand and _tensor(operand) for operand in operands]
        if kind == "If":
            (condition,) = operands
            taken = _tensor(condition).integers.item()
            return self._branch(attributes["then_branch" if taken else "else_branch"], scope)
        if kind not in OPERATORS:
            raise InputError(
                f"the operator {kind} is not supported; docs/networks.md lists those that are"
            )
        operator = OPERATORS[kind]
        if unknown := attributes.keys() - (operator.__kwdefaults__ or {}).keys():
            raise InputError(f"the attribute {min(unknown)!r} is not supported; export without it")
        # In older opsets, only the number of outputs says these things.
        if kind == "Split":
            attributes["num_outputs"] = len(node.output)
        elif kind == "BatchNormalization" and any(node.output[1:]):
            attributes["training_mode"] = 1
        self._tape.label = f"{_title(node)} of {self._name}"
        results = operator(self._tape, *operands, **attributes)
        return results if isinstance(results, list) else [results]

    def _branch(self, graph: onnx.GraphProto, outer: Scope) -> list[Value]:
        scope: Scope = ChainMap({}, outer)
        for tensor in graph.initializer:
            self._define(scope, tensor.name, literal(self._tape, stored_array(tensor)))
        return self._outputs(graph.node, scope, [info.name for info in graph.output])

    def _define(self, scope: Scope, name: str, value: Value | SignTest | _Unread) -> None:
        if name in scope:
            raise ValueError(f"{name!r} is defined twice")
        scope[name] = value
        if isinstance(value, Value):
            # A stored tensor has its own limit, and so has a view of it, such as its transpose.
            self._elements.spend(0 if id(_owner(value.data)) in self._owners else value.data.size)
            if value.real and value.dtype.itemsize < self._tape.coarsest.dtype.itemsize:
                self._tape.coarsest = np.finfo(value.dtype)


def _ancestors(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[onnx.NodeProto]:
    """Return the nodes from which `outputs` descend, in their order."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(filter(None, node.output)):
            kept.append(node)
            for inner in nested_nodes([node]):
                wanted.update(inner.input)
                wanted.update(info.name for a in inner.attribute for info in a.g.output)
    return kept[::-1]


def _owner(array: np.ndarray) -> object:
    return array if array.base is None else array.base


def _title(node: onnx.NodeProto) -> str:
    return f"node {node.name or ', '.join(node.output)!r} ({node.op_type})"


def _inferred_types(
    node: onnx.NodeProto, operands: list[Any], opset: int
) -> dict[str, onnx.TypeProto]:
    """Return what ONNX's shape inference knows of the outputs of a node."""
    types, integers = {}, {}
    for name, operand in zip(node.input, operands, strict=True):
        if isinstance(operand, _Unread) and operand.declared is not None:
            types[name] = operand.declared
        elif isinstance(operand, Value):
            code = onnx.helper.np_dtype_to_tensor_dtype(operand.dtype)
            types[name] = onnx.helper.make_tensor_type_proto(code, operand.shape)
            if not operand.real and operand.data.ndim <= 1:
                integers[name] = onnx.numpy_helper.from_array(operand.data)
        elif isinstance(operand, SignTest):
            shape = operand.above.shape
            types[name] = onnx.helper.make_tensor_type_proto(onnx.TensorProto.BOOL, shape)
    try:
        schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
        return onnx.shape_inference.infer_node_outputs(schema, node, types, integers)
    except (*_MALFORMED, onnx.defs.SchemaError, onnx.shape_inference.InferenceError):
        return {}


def _layout(operand: Any) -> Any:
    """Return a stand-in of the same type and shape for an unread tensor, if those are known."""
    if not isinstance(operand, _Unread) or operand.declared is None:
        return operand
    declared = operand.declared.tensor_type
    if not declared.HasField("shape") or not all(a.dim_value > 0 for a in declared.shape.dim):
        return operand
    shape = [axis.dim_value for axis in declared.shape.dim]
    return Value(np.broadcast_to(0, shape), numpy_type(declared.elem_type))


def _lookup(scope: Scope, name: str) -> Value | SignTest | _Unread:
    if name not in scope:
        raise InputError(
            f"{name!r} is no input, dense initializer or supported output of an earlier node; "
            "export the model again, in evaluation mode"
        )
    return scope[name]


def _tensor(value: object) -> Value:
    if not isinstance(value, Value):
        raise InputError(
            "it uses a comparison of the input, which jumps; only a continuous Where may do that"
        )
    return value


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value
