"""The dual simplex method on the triangle relaxation of a network, compiled.

Each unit's input is z = p - q with p, q >= 0, and its value is right * p - left * q. With bounds on
z, (p, q) lies in a triangle; the network has p q = 0 as well. An input is a p alone. Splitting a
unit or tightening its bounds only shrinks its triangle, so one basis serves a whole tree.

The tableau is dense. Each of its columns is a *form* a p + b q of one signal, held at an end of its
range: the variable p or q itself, or the triangle's chord. Chords have no rows, and are added as
cutting planes when they are violated. Since every column has two finite ends, any basis is dual
feasible for any objective. The ratio test flips bounds (Kostina, 2002).

Nothing here is trusted: `tightening.apply_row` derives each consequence anew from the weights.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import njit

from lyapcert.core.arrays import Floats, Ints

kernel = njit(
    error_model="numpy",
    fastmath={"contract"},
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
    _nrt=False,
)
"""The decorator of functions that only compiled code calls. They allocate nothing."""

OPTIMAL, INFEASIBLE, STALLED = range(3)
MARGIN = 0
"""The signal t. Each condition must be at least t times its scale, and t is maximised."""
TOLERANCE = 1e-9
"""A violation below this share of a unit's range is ignored, and so is such a pivot."""
_PERTURBATION = 1e-7
"""The relative size of the costs that break ties between columns."""
_NEGLIGIBLE = 1e-12
_FREE = -1
_LEAST, _MOST, _CHORD_P, _CHORD_Q, _CHORD_LIMIT = range(5)


class DenseNetwork(NamedTuple):
    """A relaxation and its conditions. The signals are t, the inputs, the units, the conditions.

    Attributes:
        weight: (units and conditions, signals). Row i is zero from column `reach[inputs + i]` on.
        bias, slack, left, right: (signals,), as in a `RelaxedLayer`.
        scale: (signals,), the multiple of t that is taken from each condition.
        width: (signals,), the positive width of each range at the root.
        inputs, hidden: The signals before the first unit, and before the first condition.
        underflow: Bounds what underflow can cost a backward pass.
    """

    weight: Floats
    reach: Ints
    bias: Floats
    slack: Floats
    left: Floats
    right: Floats
    scale: Floats
    width: Floats
    inputs: int
    hidden: int
    underflow: float


class Tableau(NamedTuple):
    """A basis. With n signals, variable j is the p of signal j, and variable n + j is its q.

    Attributes:
        lower, upper: (n,), the present bounds on each z.
        entries: (columns, rows), the derivative of each basic variable in each column's form.
        values, basic: By row, the value of its variable, and that variable or `_FREE`.
        place: By variable, its row, or -1 - its column.
        owner, on_p, on_q: By column, the signal and the two factors of its form.
        at, span, cost: By column, its value, the step to its other end, and its reduced cost.
        limits: By variable, the bounds and the chord that it must keep to.
        row: A form of the variables, in terms of the columns. `row_form` says which.
        row_form: Its signal, and its factor on that signal's q.
        counts: The rows in use, the pivots so far, and a flag that aborts the work.
    """

    lower: Floats
    upper: Floats
    entries: Floats
    values: Floats
    basic: Ints
    place: Ints
    owner: Ints
    on_p: Floats
    on_q: Floats
    at: Floats
    span: Floats
    cost: Floats
    limits: Floats
    row: Floats
    row_form: Floats
    column: Floats
    ratios: Floats
    order: Ints
    counts: Ints
    abort: Ints


ROWS, PIVOTS = range(2)


def allocate(net: DenseNetwork, abort: Ints) -> Tableau:
    """Return room for a basis. Each unit has at most two chords in it, and so three rows."""
    n, rows = len(net.bias), 3 * len(net.weight) + 1
    by_column = ("lower", "upper", "on_p", "on_q", "at", "span", "cost", "row", "ratios")
    return Tableau(
        **{name: np.zeros(n) for name in by_column},
        entries=np.zeros((n, rows)),
        values=np.zeros(rows),
        basic=np.zeros(rows, np.int64),
        place=np.zeros(2 * n, np.int64),
        owner=np.zeros(n, np.int64),
        limits=np.zeros((2 * n, 5)),
        row_form=np.zeros(2),
        column=np.zeros(rows),
        order=np.zeros(n, np.int64),
        counts=np.zeros(2, np.int64),
        abort=abort,
    )


@kernel
def value_of(lp: Tableau, variable: int) -> float:
    place = lp.place[variable]
    return lp.at[-1 - place] if place < 0 else lp.values[place]


@kernel
def _add_variable(lp: Tableau, variable: int, factor: float) -> None:
    """Add a multiple of a variable to `row`."""
    place = lp.place[variable]
    if place < 0:
        lp.row[-1 - place] += factor
    elif factor != 0:
        for column in range(len(lp.row)):
            lp.row[column] += factor * lp.entries[column, place]


@kernel
def load_row(lp: Tableau, signal: int, on_p: float, on_q: float) -> None:
    """Make `row` that of a form of one signal."""
    for column in range(len(lp.row)):
        lp.row[column] = 0.0
    _add_variable(lp, signal, on_p)
    _add_variable(lp, len(lp.row) + signal, on_q)
    lp.row_form[0], lp.row_form[1] = signal, on_q


@kernel
def _range(
    net: DenseNetwork, lp: Tableau, signal: int, on_p: float, on_q: float
) -> tuple[float, float]:
    """Return the least and the greatest value of a form on its signal's triangle."""
    lower, upper, is_input = lp.lower[signal], lp.upper[signal], signal < net.inputs
    first = lower * (on_p if lower > 0 or is_input else -on_q)
    last = upper * (on_p if upper > 0 or is_input else -on_q)
    corner = 0.0 if lower < 0 < upper else first
    return min(first, min(last, corner)), max(first, max(last, corner))


@kernel
def reset(net: DenseNetwork, lp: Tableau) -> None:
    """Build the basis in which each p is a column at zero, and each q a row."""
    n = len(lp.row)
    lp.counts[ROWS] = n - net.inputs
    for place in range(len(lp.basic)):
        lp.basic[place] = _FREE
    for signal in range(n):
        lp.place[signal] = lp.place[n + signal] = -1 - signal
        lp.owner[signal], lp.on_p[signal], lp.on_q[signal], lp.at[signal] = signal, 1.0, 0.0, 0.0
    for signal in range(net.inputs, n):
        load_row(lp, signal, 1.0, 0.0)
        place, value = signal - net.inputs, -net.bias[signal]
        lp.row[MARGIN] = net.scale[signal]
        for source in range(net.reach[signal]):
            weight = net.weight[place, source]
            lp.row[source] -= weight * net.right[source]
            if source >= net.inputs and weight * net.left[source] != 0:
                _add_variable(lp, n + source, weight * net.left[source])
                value += weight * net.left[source] * lp.values[source - net.inputs]
        lp.basic[place], lp.place[n + signal], lp.values[place] = n + signal, place, value
        for column in range(n):
            lp.entries[column, place] = lp.row[column]


@kernel
def maximise(net: DenseNetwork, lp: Tableau, signal: int, sign: float) -> int:
    """Maximise `sign` times the z of `signal`, from the present basis, and return the status.

    `row` is then that of minus the objective or, if INFEASIBLE, of a form that is too large.
    """
    n, on_q = len(lp.row), -sign if signal >= net.inputs else 0.0
    load_row(lp, signal, sign, on_q)
    for column in range(n):
        noise = _PERTURBATION * (1 + (column * 0.618) % 1)
        lp.cost[column] = lp.row[column] - noise * net.width[signal] / net.width[lp.owner[column]]
    _follow_bounds(net, lp)
    for _ in range(50 + 10 * len(lp.basic)):
        leaving, p, q = _most_violated(net, lp)
        if leaving < 0:
            load_row(lp, signal, -sign, -on_q)
            return OPTIMAL
        load_row(lp, leaving, p, q)
        least, most = _range(net, lp, leaving, p, q)
        excess = p * value_of(lp, leaving) + q * value_of(lp, n + leaving) - most
        entering = _ratio_test(lp, excess)
        if entering < 0:
            return INFEASIBLE
        if lp.abort[0]:
            break
        _pivot(net, lp, leaving, p, q, entering)
        # A column that is a plain variable holds it with the factor 1, not -1.
        lp.at[entering] = most if p + q > 0 else -most
        lp.span[entering] = least - most if p + q > 0 else most - least
    return STALLED


@kernel
def _move(lp: Tableau, column: int, step: float) -> None:
    lp.at[column] += step
    if step != 0:
        for place in range(lp.counts[ROWS]):
            lp.values[place] += step * lp.entries[column, place]


@kernel
def _follow_bounds(net: DenseNetwork, lp: Tableau) -> None:
    """Put each column at the end that its cost favours, and note each variable's limits."""
    n = len(lp.row)
    for column in range(n):
        here, there = _range(net, lp, lp.owner[column], lp.on_p[column], lp.on_q[column])
        if lp.cost[column] > 0:
            here, there = there, here
        _move(lp, column, here - lp.at[column])
        lp.span[column] = there - here
    for variable in range(2 * n):
        signal, on_p = variable % n, 1.0 if variable < n else 0.0
        lower, upper = lp.lower[signal], lp.upper[signal]
        tolerance = TOLERANCE * (upper - lower) + net.slack[signal]
        least, most = _range(net, lp, signal, on_p, 1 - on_p)
        bends = signal >= net.inputs and lower < 0 < upper
        share = upper / (upper - lower) if bends else 0.0
        lp.limits[variable, _LEAST] = least - tolerance
        lp.limits[variable, _MOST] = math.inf if bends else most + tolerance
        lp.limits[variable, _CHORD_P] = -lower / (upper - lower) if bends else 0.0
        lp.limits[variable, _CHORD_Q] = share
        lp.limits[variable, _CHORD_LIMIT] = tolerance - share * lower


@kernel
def _most_violated(net: DenseNetwork, lp: Tableau) -> tuple[int, float, float]:
    """Return the signal and the factors of the form that is furthest too large, or signal -1.

    A negative margin comes first, since it usually ends the work at once.
    """
    n = len(lp.row)
    if value_of(lp, MARGIN) < lp.limits[MARGIN, _LEAST] and lp.place[MARGIN] >= 0:
        return MARGIN, -1.0, 0.0
    worst, found = 0.0, (-1, 0.0, 0.0)
    for place in range(lp.counts[ROWS]):
        variable = lp.basic[place]
        if variable == _FREE:
            continue
        signal, on_p = (variable, 1.0) if variable < n else (variable - n, 0.0)
        below = lp.limits[variable, _LEAST] - lp.values[place]
        above = lp.values[place] - lp.limits[variable, _MOST]
        p, q = lp.limits[variable, _CHORD_P], lp.limits[variable, _CHORD_Q]
        beyond = p * value_of(lp, signal) + q * value_of(lp, n + signal)
        excess = max(below, max(above, beyond - lp.limits[variable, _CHORD_LIMIT]))
        if excess > worst * net.width[signal]:
            worst = excess / net.width[signal]
            if excess == below:
                p, q = -on_p, on_p - 1
            elif excess == above:
                p, q = on_p, 1 - on_p
            found = signal, p, q
    return found


@kernel
def _ratio_test(lp: Tableau, excess: float) -> int:
    """Lower the form in `row` by `excess`, through the cheapest columns first.

    Those whose whole range is not enough are flipped. Return the one that is, or -1.
    """
    count = 0
    for column in range(len(lp.row)):
        if lp.row[column] * lp.span[column] < -TOLERANCE * excess:
            lp.order[count], lp.ratios[count] = column, abs(lp.cost[column] / lp.row[column])
            count += 1
    while count:
        best, least = 0, lp.ratios[0]
        for index in range(count):
            if lp.ratios[index] < least:
                best, least = index, lp.ratios[index]
        column, count = lp.order[best], count - 1
        lp.order[best], lp.ratios[best] = lp.order[count], lp.ratios[count]
        room = -lp.row[column] * lp.span[column]
        if room >= excess * (1 - TOLERANCE):
            _move(lp, column, -excess / lp.row[column])
            return column
        _move(lp, column, lp.span[column])
        lp.span[column], excess = -lp.span[column], excess - room
    return -1


@kernel
def _pivot(net: DenseNetwork, lp: Tableau, signal: int, p: float, q: float, entering: int) -> None:
    """Give the column `entering` to the form in `row`. A variable that held it gets a row."""
    n, owner = len(lp.row), lp.owner[entering]
    lp.counts[PIVOTS] += 1
    if p == 0 or q == 0:
        variable = signal if q == 0 else n + signal
        lp.basic[lp.place[variable]], lp.place[variable] = _FREE, -1 - entering
    if lp.on_p[entering] == 0 or lp.on_q[entering] == 0:
        variable, place = owner if lp.on_q[entering] == 0 else n + owner, 0
        while lp.basic[place] != _FREE:
            place += 1
        lp.basic[place], lp.place[variable], lp.values[place] = variable, place, lp.at[entering]
        lp.counts[ROWS] = max(lp.counts[ROWS], place + 1)
        for column in range(n):
            lp.entries[column, place] = 1.0 if column == entering else 0.0
    rows, inverse, sign = lp.counts[ROWS], 1 / lp.row[entering], 1.0 if p + q > 0 else -1.0
    for place in range(rows):
        lp.column[place] = (
            0.0 if lp.basic[place] == _FREE else lp.entries[entering, place] * inverse
        )
        lp.entries[entering, place] = sign * lp.column[place]
    cost = lp.cost[entering] * inverse
    negligible = _NEGLIGIBLE * abs(lp.row[entering]) * net.width[owner]
    for column in range(n):
        factor = lp.row[column]
        if column != entering and abs(factor) * net.width[lp.owner[column]] > negligible:
            lp.cost[column] -= factor * cost
            for place in range(rows):
                lp.entries[column, place] -= factor * lp.column[place]
    lp.owner[entering], lp.cost[entering] = signal, sign * cost
    lp.on_p[entering], lp.on_q[entering] = sign * p, sign * q
