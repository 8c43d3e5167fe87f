"""Replacing calls to a model's own functions by their bodies."""

from collections.abc import Iterable

import onnx
import onnx.inliner

from lyapcert.adapters.onnx import limits
from lyapcert.adapters.onnx.files import nested_nodes


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model` without calls. Nested calls multiply, so the result is counted first."""
    bodies = {(f.domain, f.name, f.overload): f.node for f in model.functions}
    count = limits.Allowance(limits.NODES, "nodes")

    def visit(nodes: Iterable[onnx.NodeProto], depth: int) -> None:
        limits.require(depth, limits.CALL_DEPTH, "nested function calls")
        for node in nested_nodes(nodes):
            count.spend(1)
            if body := bodies.get((node.domain, node.op_type, node.overload)):
                visit(body, depth + 1)

    visit(model.graph.node, 0)
    return onnx.inliner.inline_local_functions(model) if bodies else model
