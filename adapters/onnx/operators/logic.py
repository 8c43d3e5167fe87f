"""Comparisons and Where: on constants, or as a sign test whose result is continuous."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lyapcert.adapters.onnx.constants import exact_values
from lyapcert.adapters.onnx.continuity import continuous_choice
from lyapcert.adapters.onnx.operators.arithmetic import aligned
from lyapcert.adapters.onnx.tape import Tape
from lyapcert.adapters.onnx.values import SignTest, Value, discrete, same_kind
from lyapcert.adapters.onnx.values import broadcast as common
from lyapcert.core.errors import InputError


def _comparison(function: Callable[..., Any], sign: int = 0) -> Callable[..., Value | SignTest]:
    """`sign` is that of a - b where `function` holds, if it is an inequality."""

    def operator(
        tape: Tape, a: Value, b: Value, *, axis: int | None = None, broadcast: int = 0
    ) -> Value | SignTest:
        operands = common(*aligned(a, b, axis))
        if not a.real:
            return discrete(function(*operands))
        if not any(tape.varies(refs).any() for refs in operands):
            return discrete(function(*(exact_values(tape, refs) for refs in operands)))
        if not sign:
            raise InputError("it tests a function of the input for equality; use an inequality")
        return SignTest(*operands[::sign])

    return operator


def not_(tape: Tape, x: Value | SignTest) -> Value | SignTest:
    if isinstance(x, SignTest):
        return SignTest(x.below, x.above)
    return discrete(np.logical_not(x.integers))


def where(tape: Tape, condition: Value | SignTest, then: Value, otherwise: Value) -> Value:
    if isinstance(condition, Value):
        return then.like(np.where(*common(condition.integers, *same_kind(then, otherwise))))
    operands = common(condition.above, condition.below, then.refs, otherwise.refs)
    return then.like(continuous_choice(tape, *operands))


OPERATORS = {
    "And": _comparison(np.logical_and),
    "Equal": _comparison(np.equal),
    "Greater": _comparison(np.greater, 1),
    "GreaterOrEqual": _comparison(np.greater_equal, 1),
    "Less": _comparison(np.less, -1),
    "LessOrEqual": _comparison(np.less_equal, -1),
    "Not": not_,
    "Or": _comparison(np.logical_or),
    "Where": where,
}
