"""The backward pass: one output as a quadratic in the box's coordinates, by reverse accumulation.

Each signal's ADJOINT is its coefficient in the output. Putting a unit's model in its place moves
that coefficient to the operands, and leaves a quadratic term and a remainder. Remainders thus count
with the signed sum of their paths to the output, where the forward pass adds up magnitudes.
"""

from lyapcert.engines.search.quadratic.layout import (
    ADJOINT,
    BENDING,
    CENTRE,
    CONSTANT,
    CURVATURE,
    DOUBT,
    ERROR,
    FIRST,
    FIRST_SLOPE,
    FLOOR,
    FOURTH,
    GATE,
    GRADIENT,
    INSTRUCTION_FIELDS,
    KIND,
    LINEAR,
    OFFSET,
    PANEL,
    PRODUCT,
    REMAINDER,
    ROW,
    SECOND,
    SECOND_SLOPE,
    SPAN,
    TARGET,
    THIRD,
    Context,
    hessian_row,
    record,
    shares_of,
    vector,
)
from lyapcert.engines.search.simd import (
    Lanes,
    Pointer,
    any_lane,
    at,
    inlined,
    kernel,
    magnitude,
    splat,
    where,
)


@kernel
def backward(c: Context, signal: int, sign: float, q: Pointer) -> None:
    """Write to `q` a quadratic above `sign` times a signal. It leaves every ADJOINT at zero."""
    for entry in range(c.length):
        q[entry] = splat(0.0)
    record(c, signal)[ADJOINT] = splat(sign)
    for index in range(c.instructions - 1, -1, -1):
        instruction = at(c.code, INSTRUCTION_FIELDS * index)
        if instruction[KIND] == PANEL:
            _panel(c, instruction, q)
            continue
        y = record(c, instruction[TARGET])
        adjoint = y[ADJOINT]
        if any_lane(adjoint != 0.0):
            y[ADJOINT] = splat(0.0)
            q[DOUBT] += magnitude(adjoint) * y[REMAINDER]
            if instruction[KIND] == ROW:
                _row(c, instruction, adjoint)
            else:
                _unit(c, instruction, adjoint, q)
    for axis in range(c.axes):
        x = record(c, c.free[axis])
        q[GRADIENT + axis] = x[ADJOINT] * x[LINEAR + axis]
    for index in range(c.inputs):
        record(c, index)[ADJOINT] = splat(0.0)
    _finish(c, q, sign * record(c, signal)[CENTRE])


@inlined
def _row(c: Context, instruction: Pointer, adjoint: Lanes) -> None:
    offset = instruction[THIRD] - instruction[FIRST]
    for entry in range(instruction[FIRST], instruction[SECOND]):
        record(c, c.columns[entry])[ADJOINT] += c.weights[offset + entry] * adjoint


@inlined
def _panel(c: Context, instruction: Pointer, q: Pointer) -> None:
    y, step = at(record(c, instruction[TARGET]), ADJOINT), c.stride
    a0, a1, a2, a3 = y[0], y[step], y[2 * step], y[3 * step]
    a4, a5, a6, a7 = y[4 * step], y[5 * step], y[6 * step], y[7 * step]
    used = splat(0.0)
    for row in range(instruction[FOURTH]):
        z = record(c, instruction[TARGET] + row)
        size = magnitude(z[ADJOINT])
        q[DOUBT] += where(size != 0.0, size * z[REMAINDER], 0.0)
        used, z[ADJOINT] = used + size, splat(0.0)
    if any_lane(used != 0.0):
        w = at(c.weights, instruction[THIRD])
        for entry in range(instruction[FIRST], instruction[SECOND]):
            p = record(c, c.columns[entry])
            first = p[ADJOINT] + w[0] * a0 + w[1] * a1 + w[2] * a2 + w[3] * a3
            p[ADJOINT] = first + (w[4] * a4 + w[5] * a5 + w[6] * a6 + w[7] * a7)
            w = at(w, 8)


@inlined
def _unit(c: Context, instruction: Pointer, adjoint: Lanes, q: Pointer) -> None:
    y, kind = record(c, instruction[TARGET]), instruction[KIND]
    first, second = record(c, instruction[FIRST]), record(c, instruction[SECOND])
    first[ADJOINT] += adjoint * y[FIRST_SLOPE]
    second[ADJOINT] += adjoint * y[SECOND_SLOPE]
    if kind >= PRODUCT:
        q[CONSTANT] += adjoint * y[OFFSET]
        half = 0.5 * adjoint * y[CURVATURE]
        for row in range(c.curved_axes):
            a, b, entries = (
                half * first[LINEAR + row],
                half * second[LINEAR + row],
                hessian_row(c, q, row),
            )
            for column in range(row + 1):
                entries[column] = (
                    entries[column] + a * second[LINEAR + column] + b * first[LINEAR + column]
                )
    # The remainder shrinks when the operands' ranges do; a gate's, only when the gate's does.
    doubt, shares = magnitude(adjoint) * y[REMAINDER], shares_of(c, q)
    share = 0.0 if kind == GATE else 0.5
    of_first = share * doubt / (first[SPAN] + first[ERROR] + FLOOR)
    of_second = (1 - share) * doubt / (second[SPAN] + second[ERROR] + FLOOR)
    for axis in range(c.axes):
        shares[axis] = (
            shares[axis]
            + of_first * magnitude(first[LINEAR + axis])
            + of_second * magnitude(second[LINEAR + axis])
        )


@inlined
def _finish(c: Context, q: Pointer, centre: Lanes) -> None:
    """Add the errors to the constant, with room for the rounding of later sums of quadratics."""
    size = magnitude(centre) + magnitude(q[CONSTANT]) + q[DOUBT]
    for row in range(c.curved_axes):
        for column in range(row + 1):
            entry = hessian_row(c, q, column)[row] = hessian_row(c, q, row)[column]
            size += 2 * magnitude(entry)
    shares, bending = shares_of(c, q), vector(c, BENDING)
    rest = q[DOUBT]
    for axis in range(c.axes):
        size, rest = size + magnitude(q[GRADIENT + axis]), rest - shares[axis]
    for axis in range(c.axes):
        shares[axis] += magnitude(rest) * bending[axis]
    doubt = q[DOUBT] + c.gamma * size + FLOOR
    q[CONSTANT], q[DOUBT] = centre + q[CONSTANT] + doubt, 2 * doubt
