"""The backward pass: one output as a quadratic in the box's coordinates, by reverse accumulation.

A signal's first adjoint is the coefficient of its u in the output (see `layout`). Putting a unit's
model in its place moves that coefficient to the operands, and leaves a remainder and a curvature
times u_p u_q - d_p d_q = (a_p t) (a_q t) + (a_p t) d_q + (a_q t) d_p. The first term goes to the
Hessian, and the others make a coefficient of d that is linear in t: the other n adjoints. These
move back in the same way, and pay each unit's DEPARTURE, or leave third-order terms and pay its
RESIDUE. So every error counts with the signed sum of its paths to the output, where the forward
pass adds up their magnitudes.

All adjoints are zero before and after a pass. It ends at the inputs and the `fixed` signals.
"""

from lyapcert.engines.search.quadratic.layout import (
    BENDING,
    CENTRE,
    CONSTANT,
    CURVATURE,
    DEPARTURE,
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
    LARGEST,
    LINEAR,
    OFFSET,
    PANEL,
    PRODUCT,
    REMAINDER,
    RESIDUE,
    ROW,
    SECOND,
    SECOND_SLOPE,
    SPAN,
    TARGET,
    THIRD,
    TIGHTEN,
    Context,
    adjoints,
    hessian_row,
    quadratic,
    record,
    shares_of,
    vector,
)
from lyapcert.engines.search.simd import (
    Lanes,
    Pointer,
    any_lane,
    as_lanes,
    at,
    inlined,
    kernel,
    magnitude,
    maximum,
    minimum,
    splat,
    where,
)

_WORTH_WHILE = 2.0
"""The least factor by which `tighten` should lower some error."""


@kernel
def backward(c: Context, output: int, q: Pointer) -> None:
    """Write to `q` a quadratic above the objective, or above a constraint's negative."""
    signal, sign = c.outputs[output], -1.0 if output else 1.0
    for entry in range(c.length):
        q[entry] = splat(0.0)
    cubic = as_lanes(c.cubic)
    for entry in range(c.cubic_axes**3):
        cubic[entry] = splat(0.0)
    adjoints(c, record(c, signal))[0] = splat(sign)
    for index in range(c.ends[output] - 1, c.constants - 1, -1):
        instruction = at(c.code, INSTRUCTION_FIELDS * index)
        kind, used, bent = instruction[KIND], splat(0.0), splat(0.0)
        rows = instruction[FOURTH] if kind == PANEL else int(kind != TIGHTEN)
        doubt = splat(0.0)
        for row in range(rows):
            y = record(c, instruction[TARGET] + row)
            plain, tilted = _sizes(c, y)
            used, bent = used + plain, bent + tilted
            departure = y[DEPARTURE]
            if kind >= PRODUCT and c.cubic_axes and any_lane(tilted != 0.0):
                departure = _expand(c, instruction, q)
            own = plain * y[REMAINDER] + tilted * departure
            doubt += where(plain + tilted != 0.0, own, 0.0)
        if any_lane(used + bent != 0.0):
            q[DOUBT] += doubt
            if kind > PANEL:
                _collect(c, instruction, doubt, q)
            _pass_on(c, instruction, 1 + c.curved_axes * any_lane(bent != 0.0))
    for index in range(c.fixed_count):
        y = record(c, c.fixed[index])
        plain, tilted = _sizes(c, y)
        q[DOUBT] += where(plain + tilted != 0.0, (plain + tilted) * y[ERROR], 0.0)
        _clear(c, y, 1 + c.curved_axes)
    for axis in range(c.axes):
        x = record(c, c.free[axis])
        q[GRADIENT + axis] += adjoints(c, x)[0] * x[LINEAR + axis]
    for index in range(c.inputs):
        _clear(c, record(c, index), 1 + c.curved_axes)
    _bound_cubic(c, q)
    _finish(c, q, sign * record(c, signal)[CENTRE])


@inlined
def _sizes(c: Context, y: Pointer) -> tuple[Lanes, Lanes]:
    """Return the magnitudes of the coefficients of a signal's u and of its d, on the box."""
    tilted = splat(0.0)
    for axis in range(c.curved_axes):
        tilted += magnitude(adjoints(c, y)[1 + axis])
    return magnitude(adjoints(c, y)[0]), tilted


@inlined
def _clear(c: Context, y: Pointer, fields: int) -> None:
    for field in range(fields):
        adjoints(c, y)[field] = splat(0.0)


@inlined
def _pass_on(c: Context, instruction: Pointer, fields: int) -> None:
    """Move the first `fields` adjoints of an instruction's signals to its operands."""
    y = record(c, instruction[TARGET])
    source = adjoints(c, y)
    if instruction[KIND] == PANEL:
        for field in range(fields):
            _panel(c, instruction, field)
    elif instruction[KIND] == ROW:
        offset = instruction[THIRD] - instruction[FIRST]
        for entry in range(instruction[FIRST], instruction[SECOND]):
            target, weight = adjoints(c, record(c, c.columns[entry])), c.weights[offset + entry]
            for field in range(fields):
                target[field] += weight * source[field]
        _clear(c, y, fields)
    else:
        first = adjoints(c, record(c, instruction[FIRST]))
        second = adjoints(c, record(c, instruction[SECOND]))
        first_slope, second_slope = y[FIRST_SLOPE], y[SECOND_SLOPE]
        for field in range(fields):
            adjoint, source[field] = source[field], splat(0.0)
            first[field] += adjoint * first_slope
            second[field] += adjoint * second_slope


@inlined
def _panel(c: Context, instruction: Pointer, field: int) -> None:
    step = c.stride
    for row in range(0, instruction[FOURTH], 4):
        y = at(adjoints(c, record(c, instruction[TARGET] + row)), field)
        a0, a1, a2, a3 = y[0], y[step], y[2 * step], y[3 * step]
        y[0] = y[step] = y[2 * step] = y[3 * step] = splat(0.0)
        w = at(c.weights, instruction[THIRD] + row)
        for entry in range(instruction[FIRST], instruction[SECOND]):
            p = adjoints(c, record(c, c.columns[entry]))
            p[field] = p[field] + w[0] * a0 + w[1] * a1 + w[2] * a2 + w[3] * a3
            w = at(w, 8)


@inlined
def _collect(c: Context, instruction: Pointer, doubt: Lanes, q: Pointer) -> None:
    """Add a unit's curvature to `q`, and share its `doubt` among the axes."""
    y, kind = record(c, instruction[TARGET]), instruction[KIND]
    first, second = record(c, instruction[FIRST]), record(c, instruction[SECOND])
    source, to_first, to_second = adjoints(c, y), adjoints(c, first), adjoints(c, second)
    if kind >= PRODUCT:
        q[CONSTANT] += source[0] * y[OFFSET]
        factor = source[0] * y[CURVATURE]
        for row in range(c.curved_axes):
            a, b = factor * first[LINEAR + row], factor * second[LINEAR + row]
            to_first[1 + row] += b
            to_second[1 + row] += a
            a, b, entries = 0.5 * a, 0.5 * b, hessian_row(c, q, row)
            for column in range(row + 1):
                entries[column] = (
                    entries[column] + a * second[LINEAR + column] + b * first[LINEAR + column]
                )
    # The doubt shrinks when the operands' ranges do; a gate's, only when the gate's range does.
    share, shares = 0.0 if kind == GATE else 0.5, shares_of(c, q)
    of_first = share * doubt / (first[SPAN] + first[ERROR] + FLOOR)
    of_second = (1 - share) * doubt / (second[SPAN] + second[ERROR] + FLOOR)
    for axis in range(c.axes):
        moves = of_first * magnitude(first[LINEAR + axis])
        shares[axis] += moves + of_second * magnitude(second[LINEAR + axis])


@inlined
def _expand(c: Context, instruction: Pointer, q: Pointer) -> Lanes:
    """Keep t times the curved part of a unit's d as third-order terms. Return what is left of d."""
    y, n = record(c, instruction[TARGET]), c.cubic_axes
    a, b = at(record(c, instruction[FIRST]), LINEAR), at(record(c, instruction[SECOND]), LINEAR)
    tilt, closer = at(adjoints(c, y), 1), y[RESIDUE] < y[DEPARTURE]
    if not any_lane(closer):
        return y[DEPARTURE]
    curvature, offset = where(closer, y[CURVATURE], 0.0), where(closer, y[OFFSET], 0.0)
    for row in range(n):
        q[GRADIENT + row] += offset * tilt[row]
        first, second = curvature * a[row], curvature * b[row]
        for column in range(row + 1):
            term = first * b[column] if column == row else first * b[column] + second * a[column]
            entries = at(as_lanes(c.cubic), (row * n + column) * n)
            for axis in range(n):
                entries[axis] += term * tilt[axis]
    return where(closer, y[RESIDUE], y[DEPARTURE])


@inlined
def _bound_cubic(c: Context, q: Pointer) -> None:
    """Move the third-order terms to the doubt, less their best linear parts.

    t^3 is within 1/4 of 3 t / 4, and s t^2 within 1/2 of s / 2.
    """
    cubic, n, shares = as_lanes(c.cubic), c.cubic_axes, shares_of(c, q)
    for i in range(n):
        for j in range(i + 1):
            for k in range(j + 1):
                term, linear, single = cubic[(i * n + j) * n + k], 0.0, i
                if j > k:
                    term += cubic[(i * n + k) * n + j]
                if i > j:
                    term += cubic[(j * n + k) * n + i]
                if i == k:
                    linear = 0.75
                elif i == j or j == k:
                    linear, single = 0.5, k if i == j else i
                q[GRADIENT + single] += linear * term
                doubt = (1 - linear) * magnitude(term)
                q[DOUBT] += doubt
                for axis in (i, j, k):
                    shares[axis] += doubt * (1 / 3)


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


@kernel
def tighten(c: Context, signals: Pointer, count: int, stop: int) -> bool:
    """Lower the ERROR of up to `curved_axes` + 1 signals. Return whether that was worth while.

    Each gets one field of the adjoints. Only the instructions before `stop` have been run.
    """
    errors = quadratic(c, 0)
    for field in range(count):
        adjoints(c, record(c, signals[field]))[field], errors[field] = splat(1.0), splat(0.0)
    for index in range(stop - 1, (c.constants if stop >= c.constants else 0) - 1, -1):
        instruction = at(c.code, INSTRUCTION_FIELDS * index)
        kind, used = instruction[KIND], splat(0.0)
        rows = instruction[FOURTH] if kind == PANEL else int(kind != TIGHTEN)
        for row in range(rows):
            y = record(c, instruction[TARGET] + row)
            # Only its dependants may suffer from a signal that is unknown.
            departure = minimum(y[DEPARTURE], LARGEST)
            for field in range(count):
                size = magnitude(adjoints(c, y)[field])
                used, errors[field] = used + size, errors[field] + size * departure
        if any_lane(used != 0.0):
            _pass_on(c, instruction, count)
    for index in range(c.fixed_count if stop >= c.constants else 0):
        y = record(c, c.fixed[index])
        for field in range(count):
            errors[field] += magnitude(adjoints(c, y)[field]) * minimum(y[ERROR], LARGEST)
        _clear(c, y, count)
    gain = splat(0.0)
    for field in range(count):
        y = record(c, signals[field])
        error = minimum(errors[field] * (1 + c.gamma) + FLOOR, y[ERROR])
        gain, y[ERROR] = maximum(y[ERROR] - _WORTH_WHILE * error, gain), error
    for index in range(c.inputs):
        _clear(c, record(c, index), count)
    return any_lane(gain > 0.0)
