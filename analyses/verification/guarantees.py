"""What follows from the two conditions: which states stay in the region, and where they end.

**The level** is the lowest V at which a state can leave the region.

**The radius.** Rounding that keeps the stored loop from resting at x* is a small disturbance, so
trajectories end under a floor, and positivity turns that floor into a ball. For a loop that is
proved as stored, the neighbourhoods of x* give the floor. A recentred field differs from the stored
one by at most a constant, which adds at most a constant D to dV, and the floor is D / eps2.

A stored mode may also act just outside its recentred domain. Beyond a small core about x*, that
sliver lies in the domain widened by a small angle, on which the decrease is proved again at half
the rate. Intervals bound how high V gets from inside the core.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from lyapcert.analyses.system.centring import Centred, sizes, spread
from lyapcert.analyses.system.snapping import SnappedFlow
from lyapcert.analyses.verification.obligations import Claim
from lyapcert.analyses.verification.trials import Trials
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.builder import affine_graph, compose
from lyapcert.core.intervals import output_range
from lyapcert.core.query import Query
from lyapcert.core.rational import round_down, round_up
from lyapcert.core.rounding import growth, magnitude, shortened, upward
from lyapcert.core.sets import Box
from lyapcert.encoders.conditions.lyapunov import Condition
from lyapcert.encoders.conditions.sublevel import confined, lowest_violation, widened
from lyapcert.engines import search

LEVEL_TOLERANCE = 0.03
LARGEST_BALL = 0.01
"""The ball that trajectories end in may span this share of the set, on each axis."""

_GRACE_SECONDS = 0.4
_SHRINKINGS = 400
_EPS_TOLERANCE = 0.2
_CORES = (2.0**7, 2.0**20, 2.0**33)
"""The radii of the cores to try, as multiples of the farthest that a boundary was moved."""


def with_grace(budget: Budget) -> Budget:
    """Return `budget`, or a moment more if it has ended, in which to round off a proof."""
    return budget.at_least(_GRACE_SECONDS)


def exit_level(
    loop: Centred, exits: Sequence[Condition], budget: Budget, tolerance: float = LEVEL_TOLERANCE
) -> float:
    """Return a level under which all of `exits` hold strictly, or inf if they do everywhere.

    It is proved, and within a relative `tolerance` of the highest unless the budget ran out.
    """
    queries = [
        Query(lowest_violation(c.graph, loop.lyapunov), c.domain.times(c.uncertainty))
        for c in exits
        if c.domain is not None
    ]
    highest = search.maximize(queries, budget, 0.0, tolerance).upper
    return math.inf if highest == -math.inf else math.nextafter(-highest, -math.inf)


def invariant_level(loop: Centred, box: Box, exits: Sequence[Condition], budget: Budget) -> float:
    """Return a short number that is an `exit_level`, or covers `box` if no state leaves."""
    highest = exit_level(loop, exits, budget)
    if highest < math.inf:
        short = shortened(max(highest - 3 * loop.shift, 0.0), 3, up=False)
        return min(recentred_level(loop, short), highest)
    top = search.maximize([Query(loop.lyapunov, box)], budget, 0.0, LEVEL_TOLERANCE).upper
    top = min(top, output_range(loop.lyapunov, box).upper[0])
    return recentred_level(loop, shortened(top + loop.shift, 3, up=True))


def recentred_level(loop: Centred, level: float) -> float:
    """Return a level of the loop's V whose set holds that of the stored V at `level`."""
    return math.nextafter(level + 2 * loop.shift, math.inf) if loop.shift else level


def stored_level(loop: Centred, level: float) -> float:
    """Return a level of the stored V whose set lies in that of the loop's V at `level`."""
    if not loop.shift:
        return level
    return shortened(math.nextafter(level - loop.shift, -math.inf), 6, up=False)


def sure_level(claim: Claim, box: Box, exits: Sequence[Condition]) -> float:
    """Return a cruder `exit_level` that needs no search, given positivity on all of `box`.

    The states under it lie in a ball in which intervals show that all of `exits` hold.
    """
    x = claim.loop.problem.equilibrium
    radius = float(min((x - box.lower).min(), (box.upper - x).min()))
    jumps = exits if claim.loop.problem.discrete else ()
    for _ in range(_SHRINKINGS):
        radius *= 0.75
        ball = _ball_around(x, radius)
        ranges = (output_range(c.graph, ball.times(c.uncertainty)) for c in jumps)
        if all(found.upper[0] < 0 or (found.lower[1:] > 0).any() for found in ranges):
            return round_down(Fraction(claim.eps1 or 0) * Fraction(radius) ** claim.degree)
    return 0.0


def _ball_around(x: Floats, radius: float) -> Box:
    """Return a box that holds every state within `radius` of `x`."""
    return Box(-upward(radius - x), upward(x + radius))


def floor_extent(claim: Claim, box: Box, budget: Budget) -> Box:
    """Return a box that is proved to hold the states of `box` under the floor."""
    x, ends = claim.loop.problem.equilibrium, []
    for row in np.kron([[-1.0], [1.0]], np.eye(len(x))):
        offset = compose(affine_graph(np.eye(len(x)), -x), affine_graph(row[None]))
        query = Query(confined(offset, claim.loop.lyapunov, claim.floor), box)
        ends.append(search.maximize([query], budget, 0.0, LEVEL_TOLERANCE / 3).upper)
    below, above = np.reshape(ends, (2, -1))
    return Box(np.fmax(-upward(below - x), box.lower), np.fmin(upward(x + above), box.upper))


def with_radius(claim: Claim, extent: Box | None, budget: Budget) -> Claim:
    """Add the floor and the radius that rounding leaves. The radius is inf if none is proved.

    If the ball is not `small` in the set that spans `extent`, larger eps are proved to shrink it.
    """
    if claim.loop.disturbed:
        return claim
    if small(claim := _rounded(claim, budget), extent):
        return claim
    trials = Trials(claim.loop, claim.box, budget, math.inf if claim.throughout else claim.level)
    steeper, _ = trials.search(trials.positivity, _EPS_TOLERANCE)
    if steeper.proved and (steeper.eps or 0) > (claim.eps1 or 0):
        near = {**claim.neighbourhoods, **steeper.neighbourhoods}
        claim = replace(claim, eps1=steeper.eps, neighbourhoods=near)
    if not claim.loop.stored:
        faster, _ = trials.search(trials.decrease(), _EPS_TOLERANCE)
        claim = replace(claim, eps2=max(claim.eps2, faster.proved * (faster.eps or 0.0)))
    return _rounded(claim, budget)


def small(claim: Claim, extent: Box | None) -> bool:
    """Whether the ball that trajectories end in is small enough to stand for x*."""
    if extent is None or not claim.radius:
        return claim.radius < math.inf
    return bool((claim.radius < LARGEST_BALL * extent.radius).all())


def _rounded(claim: Claim, budget: Budget) -> Claim:
    near = claim.neighbourhoods.values()
    floor = max((found.floor for found in near), default=0.0)
    if claim.loop.originals:
        floor = _recentred_floor(claim, budget)
    if floor and not floor < claim.level:
        return replace(claim, floor=floor, radius=math.inf)
    ball = round_up(Fraction(floor) / Fraction(claim.eps1 or 0))
    if claim.degree == 2 and ball:
        ball = math.nextafter(math.sqrt(ball), math.inf)
    return replace(claim, floor=floor, radius=max([ball, *(found.radius for found in near)]))


def _recentred_floor(claim: Claim, budget: Budget) -> float:
    """Bound the recentred V that the stored system ends up under; inf if that is not proved."""
    loop, rate, height = claim.loop, claim.eps2, 0.0
    if not any(len(flow.misses) for flow in loop.originals):
        return 0.0
    push = float(np.max([spread(loop.lyapunov, _drift(flow))[0] for flow in loop.originals]))
    if any((flow.offsets < 0).any() for flow in loop.originals):
        rate /= 2
        height = _height_over_core(claim, rate, budget)
    if not math.isfinite(push + height):
        return math.inf
    exact = Fraction(push)
    after_core = Fraction(height) + exact if height else Fraction(0)
    return round_up(max(exact / Fraction(rate), after_core))


def _drift(flow: SnappedFlow) -> Floats:
    """Bound each entry of the stored field minus the recentred one, at every state."""
    graph = flow.field.graph
    kinks = spread(graph, np.zeros(graph.inputs), flow.field.shifts)
    return (kinks + sizes(flow.motion)) * (1 + growth(1))


def _height_over_core(claim: Claim, rate: float, budget: Budget) -> float:
    """Find a core outside which V decreases at `rate` on the stored domains, and bound V in it."""
    loop, problem = claim.loop, claim.loop.problem
    slivers = [sizes(np.minimum(flow.offsets, 0)) for flow in loop.originals]
    lengths = [np.abs(mode.domain.P).max(1, initial=0.0) for mode in problem.modes]
    moved = max(
        (sliver[sliver > 0] / length[sliver > 0]).max(initial=0.0)
        for sliver, length in zip(slivers, lengths, strict=True)
    )
    for core in moved * np.array(_CORES):
        flows = tuple(
            widened(flow, problem.equilibrium, magnitude(sliver / core) * (1 + growth(1)))
            for flow, sliver in zip(loop.flows, slivers, strict=True)
            if sliver.any()
        )
        trials = Trials(replace(loop, flows=flows), claim.box, budget, claim.level)
        if trials.decide(trials.decrease()(rate)).proved:
            return _height(loop, core)
    return math.inf


def _height(loop: Centred, core: float) -> float:
    """Bound V within `core` of x*, and at the recentred successors of those states."""
    boxes = [ball := _ball_around(loop.problem.equilibrium, core)]
    if loop.problem.discrete:
        for flow, original in zip(loop.flows, loop.originals, strict=True):
            if original.stored.may_act_in(ball):
                boxes.append(output_range(flow.field, ball))
    return float(max(output_range(loop.lyapunov, box).upper[0] for box in boxes))
