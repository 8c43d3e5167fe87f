"""Exact values of computed constants, for the places where a stage needs a number."""

import math
from contextlib import suppress
from fractions import Fraction
from typing import Any

import numpy as np
from flint import arb, ctx

from lyapcert.adapters.onnx import limits
from lyapcert.adapters.onnx.assembly import assemble, needed_stages
from lyapcert.adapters.onnx.runtime import rounding_errors
from lyapcert.adapters.onnx.tape import Tape
from lyapcert.core.arrays import Ints, Rationals, entries
from lyapcert.core.balls import BallDomain
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph, Stage, piecewise_linear
from lyapcert.core.propagate import propagate
from lyapcert.core.rational import evaluate_exactly
from lyapcert.core.units import TwoSlope

_ROOT_BITS = 320
"""Far more than the 200 bits that stages promise, since roots are still multiplied together."""
_WORKING_BITS = 512
_INACCURATE = "a computed weight cannot be found accurately; store the result instead"


def folded(tape: Tape, refs: Ints) -> Ints:
    """Return references into the pool with the same exact values as `refs`."""
    computed = refs >= 0
    if not computed.any():
        return refs
    if tape.varies(refs).any():
        raise InputError(
            "an operand that must be constant depends on the input; rewrite the network without "
            "this node"
        )
    signals, inverse = np.unique(refs[computed], return_inverse=True)
    graph = assemble(tape, signals, 0)
    result = refs.copy()
    result[computed] = tape.pool.add_fractions(*_evaluate(tape, graph))[inverse]
    return result


def fold_smooth_constants(tape: Tape, outputs: Ints) -> None:
    """Keep a network piecewise linear if its only smooth units compute constants.

    Otherwise they stay, so that a term such as f(x) - f(0) is exactly zero at 0.
    """
    smooth = {
        index: tape.units_of(index)
        for index in needed_stages(tape, outputs)
        if not isinstance(tape.stages[index].unit, TwoSlope)
    }
    if smooth and not tape.varies(signals := np.concatenate(list(smooth.values()))).any():
        with suppress(InputError):  # A value that cannot be folded is right as it stands.
            values = np.split(folded(tape, signals), np.cumsum(list(map(len, smooth.values()))))
            for index, refs in zip(smooth, values, strict=False):
                tape.make_constant(index, refs)


def frozen(tape: Tape, refs: Ints) -> Ints:
    """Return `folded` references, for a use of their values that origins cannot follow."""
    refs = folded(tape, refs)
    tape.pool.freeze(refs)
    return refs


def exact_values(tape: Tape, refs: Ints) -> Rationals:
    """Return the values of rational constants."""
    refs = frozen(tape, refs)
    if tape.pool.irrational(refs):
        raise InputError(
            "it needs the exact value of an irrational number; store the result instead"
        )
    tape.fractions.spend(refs.size)
    return tape.pool.fractions(refs)


def reciprocal(tape: Tape, refs: Ints) -> Ints:
    """Return references to 1 / refs."""
    refs = frozen(tape, refs)
    distinct, inverse = np.unique(refs, return_inverse=True)
    tape.fractions.spend(distinct.size)
    numbers = tape.pool.fractions(distinct)
    if not numbers.all():
        raise InputError("it divides by zero; check the stored constants")
    inverses = tape.pool.add_fractions(1 / numbers, tape.pool.irrational(refs))
    return inverses[inverse.ravel()].reshape(refs.shape)


def square_root(tape: Tape, refs: Ints) -> Ints:
    """Return references to the square roots of constants."""
    squares = exact_values(tape, refs).ravel()
    if (squares < 0).any():
        raise InputError("it takes the root of a negative number; check the stored constants")
    roots = np.array([_root(square) for square in squares], object)
    return tape.pool.add_fractions(roots, roots * roots != squares).reshape(refs.shape)


def _root(square: Fraction) -> Fraction:
    numerator, denominator = square.as_integer_ratio()
    root = math.isqrt((numerator * denominator) << (2 * _ROOT_BITS))
    return Fraction(root, denominator << _ROOT_BITS)


def _evaluate(tape: Tape, graph: Graph) -> tuple[Rationals, Any]:
    """Return the outputs of a constant graph, and which are irrational. Freeze its numbers."""
    for stage in graph.stages:
        tape.fractions.spend(entries(stage.weight).size + stage.size)
        for origin in stage.origin.values():
            tape.pool.freeze(~origin)
    if graph.smooth:
        numbers, irrational = _in_balls(graph)
    elif _adds_to_a_root(graph):
        raise InputError(_INACCURATE)
    else:
        numbers, irrational = evaluate_exactly(piecewise_linear(graph), []), graph.irrational
    bits = max(number.denominator.bit_length() for number in numbers)
    limits.require(bits, limits.FRACTION_BITS, "bits in a computed constant")
    values, errors = rounding_errors(graph, np.empty((1, 0)), tape.coarsest, tape.constant_error)
    relative = errors / np.maximum(np.abs(values), float(tape.coarsest.tiny))
    tape.constant_error = max(tape.constant_error, float(relative.max()))
    return numbers, irrational


def _in_balls(graph: Graph) -> tuple[Rationals, Any]:
    """Return the outputs to `_ROOT_BITS` bits, and which of them are not exact."""
    domain = BallDomain()
    with ctx.workprec(_WORKING_BITS):
        outputs = propagate(graph, domain, np.empty(0, object))[1][graph.outputs]
        if domain.undefined is not None and not all(ball.is_finite() for ball in outputs):
            raise InputError(f"the {domain.undefined} is undefined; check the stored constants")
        if not all(ball.is_exact() or ball.rel_accuracy_bits() >= _ROOT_BITS for ball in outputs):
            raise InputError(_INACCURATE)
        numbers = np.array([_midpoint(ball) for ball in outputs], object)
    return numbers, np.array([not ball.is_exact() for ball in outputs])


def _midpoint(ball: arb) -> Fraction:
    """Return the centre of a finite ball."""
    mantissa, exponent = map(int, ball.mid().man_exp())
    limits.require(abs(exponent), limits.FRACTION_BITS, "bits in a computed constant")
    return mantissa * Fraction(2) ** exponent


def _adds_to_a_root(graph: Graph) -> bool:
    """Whether a sum could cancel the accurate digits of an approximated root. Products cannot."""
    rooted = np.zeros(graph.signals, bool)
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        rooted[span] = stage.irrational or rooted[stage.reads].any()
        if rooted[span.start] and _terms(stage).max() > 1:
            return True
    return False


def _terms(stage: Stage) -> Ints:
    return (stage.weight != 0).sum(axis=1) + (stage.bias != 0)
