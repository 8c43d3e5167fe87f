"""How the smooth search holds a graph and its own state in flat arrays.

A graph is a list of *instructions*, each of which fills the *record* of one signal, or of eight for
a PANEL. Every field of a record is a vector of lanes, one for each box. A box is
x = centre + radius * t, for t in [-1, 1]^n.
"""

from typing import Any, NamedTuple

from lyapcert.engines.search.simd import Pointer, as_lanes, at, inlined

ROW, PANEL, KINK, GATE, SECANT, PRODUCT, FUNCTION, TIGHTEN = range(8)
"""The kinds of instruction. The first two are affine: one sparse row, and eight dense ones."""

KIND, TARGET, FIRST, SECOND, THIRD, FOURTH, INSTRUCTION_FIELDS = range(7)
"""The operands of each kind:

    ROW, PANEL  its range of `columns`, where its `weights` start, and its number of rows
    KINK        z
    GATE        z, and the gate's input
    SECANT      z, the gate's input, and their sum
    PRODUCT     the two factors, which may be one
    FUNCTION    z, z again, the function's code, and whether it is monotone
    TIGHTEN     the range of `columns` that lists the signals whose ERROR it lowers
"""

BIAS = LEFT = LEAST = 0
RIGHT = MOST = 1
"""The two `numbers` of a signal: a row's bias, a unit's slopes, or the limits of a function."""

CENTRE, MIDDLE, RADIUS, ERROR, SIZE, LOWER, UPPER, SPAN = range(8)
OFFSET, FIRST_SLOPE, SECOND_SLOPE, CURVATURE, REMAINDER, DEPARTURE, RESIDUE, LINEAR = range(8, 16)
"""The fields of a record. LINEAR is the first of n coefficients a, and SPAN is their 1-norm.

The signal lies within ERROR of CENTRE + a t, and from LOWER to UPPER, which is also within RADIUS
of MIDDLE. SIZE is |CENTRE| + SPAN + ERROR. Write u for a signal less its CENTRE. For a unit with
operands p and q, u lies within DEPARTURE of FIRST_SLOPE u_p + SECOND_SLOPE u_q, and within
REMAINDER of that plus OFFSET + CURVATURE (u_p u_q - d_p d_q), where d is u - a t. For a row, u lies
within REMAINDER of its weights times the u that it reads. A CENTRE of NaN says that nothing is
known. For a curved unit, u also lies within RESIDUE of the same with (a_p t) (a_q t) in the
brackets. After a come the signal's `adjoints`.
"""

CONSTANT, DOUBT, GRADIENT = range(3)
"""A *quadratic* in t is CONSTANT + g t + t' H t. It lies above its function, and by at most DOUBT.
After g come n shares of the doubt, one for each axis, and then H, if there are few enough axes."""

FLOOR = 2.0**-400
"""Added to every error, this covers what underflow loses in numbers up to `LARGEST`."""
LARGEST = 2.0**300


class Context(NamedTuple):
    """A graph, and the arrays of one walk on it."""

    code: Any
    columns: Any
    weights: Any
    magnitudes: Any  # of the weights
    numbers: Any
    outputs: Any  # the signal of each
    ends: Any  # by output: the number of instructions up to its own
    partial: Any  # the signals of units that may be undefined
    fixed: Any  # the constant signals that the other instructions read, or that are outputs
    records: Any
    quadratics: Any  # one for each output, and then scratch space
    cubic: Any  # the third-order terms of a backward pass
    vectors: Any  # scratch space for vectors of length n
    free: Any  # the input that each axis is
    finest: Any  # by input: the width at which splitting stops
    boxes: Any  # by node: lower corner, upper corner
    ceilings: Any  # by node: the bound on the objective that it inherits
    entries: Any  # by node: its entry of the log
    children: Any  # by node: the first of its two
    rests: Any  # by instruction: how many more batches a TIGHTEN skips
    stack: Any  # the nodes that wait; in the end, all nodes in preorder
    path: Any  # scratch space for putting them in that order
    batch: Any  # by lane: its node
    best: Any  # the best point
    abort: Any  # one flag, shared by the threads
    inputs: int
    signals: int
    constants: int  # the first so many instructions read no input
    instructions: int
    output_count: int
    partial_count: int
    fixed_count: int
    axes: int  # n
    curved_axes: int  # n, or 0 if H is not kept
    cubic_axes: int  # n, or 0 if the third-order terms are not kept
    stride: int  # of a record
    length: int  # of a quadratic
    gamma: float  # four times the relative rounding error of the longest sum


@inlined
def record(c: Context, signal: int) -> Pointer:
    return at(as_lanes(c.records), c.stride * signal)


@inlined
def adjoints(c: Context, y: Pointer) -> Pointer:
    """The coefficient of a signal's u in an output, and then the n of t times its d."""
    return at(y, LINEAR + c.axes)


@inlined
def quadratic(c: Context, index: int) -> Pointer:
    return at(as_lanes(c.quadratics), c.length * index)


@inlined
def vector(c: Context, index: int) -> Pointer:
    return at(as_lanes(c.vectors), c.axes * index)


@inlined
def shares_of(c: Context, q: Pointer) -> Pointer:
    return at(q, GRADIENT + c.axes)


@inlined
def hessian_row(c: Context, q: Pointer, row: int) -> Pointer:
    return at(q, GRADIENT + (2 + row) * c.axes)


BENDING, POINT, ANCHOR, TRIAL, SHIFT, INVERSE, RESIDUAL, SCORE, VECTORS = range(9)
"""The uses of `vectors`."""
