"""Branch and bound on the signs of units, with optimisation-based bound tightening, compiled.

Each node solves its linear relaxation. Where a large subtree is expected, it also minimises and
maximises the input of each unit that loosens the bound, over the states that might still violate
the property (OBBT; Gleixner et al., 2017). That shrinks trees a thousandfold.

Only `apply_row` closes a node or moves a bound, and it holds for any multipliers.
"""

import math
from collections import Counter
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lyapcert.core.arrays import Floats, Ints, dense
from lyapcert.core.budget import Budget
from lyapcert.core.query import Decision
from lyapcert.core.rounding import FLOOR
from lyapcert.core.sets import Box
from lyapcert.encoders.relaxation import Layers, input_layer
from lyapcert.engines.compiling import Kernel
from lyapcert.engines.pwl.branching import simplex
from lyapcert.engines.pwl.branching.simplex import (
    MARGIN,
    OPTIMAL,
    PIVOTS,
    STALLED,
    TOLERANCE,
    DenseNetwork,
    Tableau,
    kernel,
    maximise,
    reset,
    value_of,
)

_CLOSED = 3
"""A node's status, beside those of the simplex method."""
_TIGHTENING_PIVOTS = 20
"""A node is tightened if its subtree is expected to take this many pivots for each unit."""
_WALK_PIVOTS = 150
"""The pivots for each unit after which a walk hands back its open nodes."""
_WALKS = 32
"""How many walks are queued at once. It does not follow the threads, so the answer does not."""
_POLL_SECONDS = 0.05


class Walk(NamedTuple):
    """A depth-first search of one node.

    Attributes:
        stack: (depth, 2, signals), the bounds of the nodes that wait.
        effort: (depth,). With the pivots so far added, the expected pivots in each one's subtree.
        coefficients, multipliers, peaks: (signals,), of the last backward pass.
        wanted: (2 signals,), 1 for each upper bound, and then each lower bound, still to tighten.
        best: (inputs,). Its first entry is the largest margin seen, and the others say where.
    """

    stack: Floats
    effort: Floats
    coefficients: Floats
    multipliers: Floats
    peaks: Floats
    wanted: Floats
    best: Floats


@kernel
def apply_row(net: DenseNetwork, lp: Tableau, walk: Walk) -> bool:
    """Tighten the bounds by the multipliers of `lp.row`. Return True if no state is left.

    As in `engines.bounds.crown`, at every state the sum over the signals of m b + (a value - m z)
    is zero, up to the rounding that the slack pays for. So no state is left if the brackets' maxima
    sum to less, and otherwise no bracket lies further below its maximum than that sum's excess.
    """
    n, a, m, peaks = len(lp.row), walk.coefficients, walk.multipliers, walk.peaks
    for signal in range(n):
        a[signal] = m[signal] = 0.0
    for column in range(n):
        m[lp.owner[column]] -= lp.row[column] * lp.on_q[column]
    m[int(lp.row_form[0])] += lp.row_form[1]
    total, error = 0.0, net.underflow
    for signal in range(n - 1, net.inputs - 1, -1):
        m[signal] = multiplier = m[signal] + a[signal] * net.left[signal]
        if multiplier != 0:
            total += multiplier * net.bias[signal]
            error += (abs(multiplier) + FLOOR) * net.slack[signal]
            for source in range(net.reach[signal]):
                a[source] += multiplier * net.weight[signal - net.inputs, source]
    for signal in range(1, n):
        m[signal] = m[signal] if signal >= net.inputs else 0.0
        lower, upper = lp.lower[signal], lp.upper[signal]
        left, right = _bracket_slopes(net, walk, signal)
        first, last = lower * (left if lower < 0 else right), upper * (left if upper < 0 else right)
        peaks[signal] = max(first, max(last, 0.0 if lower < 0 < upper else first))
        total += peaks[signal]
        error += 0 * (first + last)  # `max` may hide an overflow, and this makes it NaN.
    if not abs(total) + error < math.inf:
        return False
    if total + error < 0:
        return True
    for signal in range(1, net.hidden):
        # The spare errors pay for the rounding of these few operations.
        least = peaks[signal] - (total + 3 * error)
        lower, upper = lp.lower[signal], lp.upper[signal]
        left, right = _bracket_slopes(net, walk, signal)
        if upper * (left if upper < 0 else right) < least:
            slope = right if upper > 0 and (lower >= 0 or least <= 0) else left
            lp.upper[signal] = max(lower, min(upper, least / slope))
        if lower * (left if lower < 0 else right) < least:
            slope = left if lower < 0 and (upper <= 0 or least <= 0) else right
            lp.lower[signal] = min(lp.upper[signal], max(lower, least / slope))
    return False


@kernel
def _bracket_slopes(net: DenseNetwork, walk: Walk, signal: int) -> tuple[float, float]:
    a, m = walk.coefficients[signal], walk.multipliers[signal]
    return a * net.left[signal] - m, a * net.right[signal] - m


@kernel
def _bound(net: DenseNetwork, lp: Tableau, walk: Walk, signal: int, sign: float) -> int:
    """Maximise `sign` times a signal's z, and apply the result. A spoilt basis is rebuilt."""
    for _ in range(2):
        status = maximise(net, lp, signal, sign)
        if status != STALLED and apply_row(net, lp, walk):
            return _CLOSED
        if status == OPTIMAL:
            return OPTIMAL
        reset(net, lp)
    return STALLED


@kernel
def _tighten(net: DenseNetwork, lp: Tableau, walk: Walk) -> int:
    """Bound the units whose chords the objective leans on, each time the one nearest its end."""
    n = len(lp.row)
    for unit in range(net.inputs, net.hidden):
        weight = walk.coefficients[unit] * (net.right[unit] - net.left[unit])
        matters = weight * (lp.upper[unit] - lp.lower[unit]) > 1e-6 * value_of(lp, MARGIN)
        walk.wanted[unit] = walk.wanted[n + unit] = matters
    while not lp.abort[0]:
        chosen, nearest = -1, -math.inf
        for unit in range(net.inputs, net.hidden):
            lower, upper = lp.lower[unit], lp.upper[unit]
            if lower < 0 < upper:
                share = (value_of(lp, unit) - value_of(lp, n + unit) - lower) / (upper - lower)
                if walk.wanted[unit] and share > nearest:
                    chosen, nearest = unit, share
                if walk.wanted[n + unit] and 1 - share > nearest:
                    chosen, nearest = n + unit, 1 - share
        if chosen < 0:
            break
        walk.wanted[chosen] = False
        if _bound(net, lp, walk, chosen % n, 1.0 if chosen < n else -1.0) == _CLOSED:
            return _CLOSED
    return OPTIMAL


@kernel
def _try_optimum(net: DenseNetwork, lp: Tableau, walk: Walk) -> None:
    """Run the network itself at the relaxation's optimum, and keep that state if it is the best."""
    values, margin = walk.peaks, math.inf
    for signal in range(net.inputs):
        values[signal] = value_of(lp, signal)
    for signal in range(net.inputs, len(lp.row)):
        z = net.bias[signal]
        for source in range(net.reach[signal]):
            z += net.weight[signal - net.inputs, source] * values[source]
        values[signal] = z * (net.left[signal] if z < 0 else net.right[signal])
        if signal >= net.hidden:
            margin = min(margin, z / net.scale[signal])
    if margin > walk.best[MARGIN]:
        for signal in range(net.inputs):
            walk.best[signal] = values[signal]
        walk.best[MARGIN] = margin


@kernel
def _unit_to_split(net: DenseNetwork, lp: Tableau, walk: Walk, solved: bool) -> int:
    """Return the unit whose triangle costs the bound most, or -1 if the optimum is a real state."""
    chosen, most = -1, -1.0
    for unit in range(net.inputs, net.hidden):
        lower, upper = lp.lower[unit], lp.upper[unit]
        if lower < 0 < upper:
            cost = abs(net.right[unit] - net.left[unit]) * upper / (upper - lower) * -lower
            if solved:
                gap = min(value_of(lp, unit), value_of(lp, len(lp.row) + unit))
                cost = cost * abs(walk.coefficients[unit]) if gap > TOLERANCE * upper else -1.0
            if cost > most:
                chosen, most = unit, cost
    return chosen


def _search(
    net: DenseNetwork, lp: Tableau, walk: Walk, pivots: int, worthwhile: int
) -> tuple[int, int, int]:
    """Search the node on the stack for about so many `pivots`.

    A node is tightened if its subtree is expected to take more pivots than are `worthwhile`.
    Returns how many nodes wait, were bounded, and were ties.
    """
    n, waiting, nodes, ties = len(lp.row), 1, 0, 0
    reset(net, lp)
    while waiting and lp.counts[PIVOTS] + nodes < pivots and not lp.abort[0]:
        waiting, nodes = waiting - 1, nodes + 1
        for signal in range(n):
            lp.lower[signal] = walk.stack[waiting, 0, signal]
            lp.upper[signal] = walk.stack[waiting, 1, signal]
        expected = walk.effort[waiting] + lp.counts[PIVOTS]
        margin, sign = np.int64(MARGIN), 1.0  # A constant would get a compiled copy of its own.
        status = _bound(net, lp, walk, margin, sign)
        if status == OPTIMAL and expected > worthwhile:
            closed = _tighten(net, lp, walk) == _CLOSED
            status = _CLOSED if closed else _bound(net, lp, walk, margin, sign)
        if status == _CLOSED:
            continue
        _try_optimum(net, lp, walk)
        unit = _unit_to_split(net, lp, walk, status == OPTIMAL)
        if unit < 0:
            ties += 1
            continue
        # The child with the optimum goes first. What it takes predicts the work on the other.
        far = 1 if value_of(lp, unit) < value_of(lp, n + unit) else 0
        for child in range(2):
            for signal in range(n):
                walk.stack[waiting, 0, signal] = lp.lower[signal]
                walk.stack[waiting, 1, signal] = lp.upper[signal]
            walk.stack[waiting, (far + child + 1) % 2, unit] = 0.0
            walk.effort[waiting] = child * expected / 2 - lp.counts[PIVOTS]
            waiting += 1
    return waiting, nodes, ties


KERNEL = Kernel(_search, [Path(__file__), Path(simplex.__file__)])


def first_walk() -> None:
    """Search a trivial tree, which makes numba load or compile the kernel."""
    layer = input_layer(Box(np.zeros(1), np.ones(1)))
    net, root = dense_network((layer, layer), np.ones((1, 1)), np.ones(1))
    _run(net, np.zeros(1, np.int64), root, 0.0)


def dense_network(layers: Layers, conditions: Floats, upper: Floats) -> tuple[DenseNetwork, Floats]:
    """Lay out `layers`, and return the (2, signals) bounds of the root with them.

    Args:
        conditions: Each row picks one output, with a sign. They are at most `upper`.
    """
    *inner, last = layers
    starts = np.cumsum([1, *(layer.size for layer in inner)])
    inputs, hidden, ones = int(starts[1]), int(starts[-1]), np.ones(len(conditions))
    weight = np.zeros((hidden + len(conditions) - inputs, hidden + len(conditions)))
    for start, layer in zip(starts[1:] - inputs, layers[1:], strict=True):
        for source, link in layer.links.items():
            block = conditions @ dense(link) if layer is last else dense(link)
            weight[start : start + len(block), starts[source] : starts[source + 1]] = block

    def by_signal(of_margin: float, name: str, of_conditions: Floats) -> Floats:
        return np.concatenate([[of_margin], *map(attrgetter(name), inner), of_conditions])

    scale = np.abs(conditions) @ last.z.radius + FLOOR
    lower = by_signal(0.0, "z.lower", 0 * ones)
    root = np.array([lower, by_signal(2 * (upper / scale).min() + TOLERANCE, "z.upper", upper)])
    reach = ((weight != 0) * np.arange(1, weight.shape[1] + 1)).max(1)
    net = DenseNetwork(
        weight=weight,
        reach=np.append(np.zeros(inputs, np.int64), reach),
        bias=by_signal(0.0, "bias", conditions @ last.bias),
        slack=by_signal(0.0, "slack", np.abs(conditions) @ last.slack),
        left=by_signal(1.0, "left", ones),
        right=by_signal(1.0, "right", ones),
        scale=np.append(np.zeros(hidden), scale),
        width=root[1] - root[0] + FLOOR,
        inputs=inputs,
        hidden=hidden,
        underflow=FLOOR * sum(1 + layer.largest for layer in layers),
    )
    return net, root


class _Walked(NamedTuple):
    waiting: list[tuple[Floats, float]]
    nodes: int
    ties: int
    best: Floats


def _run(net: DenseNetwork, abort: Ints, bounds: Floats, expected: float) -> _Walked:
    """Walk from the node with `bounds`, whose subtree is `expected` to take that many pivots."""
    lp, units, n = simplex.allocate(net, abort), len(net.weight), len(net.bias)
    stack, effort = np.empty((units + 1, 2, n)), np.empty(units + 1)
    stack[0], effort[0] = bounds, expected
    a, m, peaks = np.zeros((3, n))
    walk = Walk(stack, effort, a, m, peaks, np.zeros(2 * n), np.full(net.inputs, -np.inf))
    pivots = _WALK_PIVOTS * (units + 8), _TIGHTENING_PIVOTS * units
    waiting, nodes, ties = KERNEL.run(net, lp, walk, *pivots)
    left = zip(stack[:waiting].copy(), (effort[:waiting] + lp.counts[PIVOTS]).tolist(), strict=True)
    return _Walked(list(left), nodes, ties, walk.best)


class SimplexTrees:
    """For each of several queries, the search for a state at which all its conditions are >= 0.

    Their walks share one pool of threads.

    Args:
        goals: By query, its conditions as for `dense_network`, and bounds on them.
        examine: Takes a query and states (count, inputs), and returns a refutation or None.

    Attributes:
        unclosed: By query, the nodes that wait, or that could be neither closed nor split.
    """

    def __init__(
        self,
        layers: Layers,
        goals: Mapping[int, tuple[Floats, Floats]],
        examine: Callable[[int, Floats], Decision | None],
    ) -> None:
        self._box, self._examine, self.nodes = layers[0].z, examine, 0
        self.unclosed = Counter(goals.keys())
        self._nets: dict[int, DenseNetwork] = {}
        self._stack: list[tuple[int, Floats, float]] = []
        for index, goal in goals.items():
            self._nets[index], root = dense_network(layers, *goal)
            self._stack.append((index, root, 0.0))

    def grow(self, budget: Budget) -> Generator[Decision | None]:
        """Yield refutations, and None between rounds of walks, until the trees or the time end."""
        while not KERNEL.ready(budget.within(_POLL_SECONDS)):
            if budget.expired:
                return
            yield None
        abort, pool = np.zeros(1, np.int64), ThreadPoolExecutor(budget.threads)
        try:
            while self._stack and not budget.expired:
                nodes, self._stack = self._stack[-_WALKS:], self._stack[:-_WALKS]
                futures = [pool.submit(_run, self._nets[i], abort, z, size) for i, z, size in nodes]
                for (index, *_), future in zip(nodes, futures, strict=True):
                    while not wait([future], _POLL_SECONDS).done:
                        if budget.expired:
                            return
                    if refutation := self._absorb(index, future.result()):
                        yield refutation
                    budget.progress(f"{self.nodes:,} nodes bounded, {self.unclosed.total():,} open")
                if self._stack:
                    yield None
        finally:
            abort[0] = 1
            pool.shutdown(cancel_futures=True)

    def _absorb(self, index: int, walked: _Walked) -> Decision | None:
        self._stack += [(index, *node) for node in walked.waiting]
        self.unclosed[index] += len(walked.waiting) + walked.ties - 1
        self.nodes += walked.nodes
        return self._examine(index, walked.best[None, 1:].clip(self._box.lower, self._box.upper))
