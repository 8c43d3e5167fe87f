"""One function for each ONNX operator.

It takes the tape, the node's inputs by position (None where omitted) and its attributes by keyword,
and returns the output or a list of them. An attribute that it does not declare is refused.
"""

from collections.abc import Callable
from typing import Any

from lyapcert.adapters.onnx.operators import (
    activations,
    arithmetic,
    conditions,
    layers,
    reductions,
    shapes,
    types,
    windows,
)

OPERATORS: dict[str, Callable[..., Any]] = {
    name: operator
    for module in (activations, arithmetic, conditions, layers, reductions, shapes, types, windows)
    for name, operator in module.OPERATORS.items()
}
TAKE_SIGN_TESTS = frozenset({"Cast", "Identity", "Not", "Where"})
