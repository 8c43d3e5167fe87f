"""The basin of attraction by Monte Carlo simulation. It guides and illustrates; it proves nothing.

The basin is here the states whose trajectories arrive at x* without leaving the region or meeting
`avoid`. Ranges and disturbances take random extreme values, so it overstates their worst case.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lyapcert.core.arrays import Bools, Floats
from lyapcert.core.budget import Budget
from lyapcert.core.problem import Problem
from lyapcert.core.sets import Box
from lyapcert.encoders.dynamics import Flow, closed_loop

type Membership = Callable[[Floats], Bools]
"""Says which rows lie in a set."""

_MOST_STEPS = 20_000
_STEPS_PER_LOOK = 8
_STRAGGLERS = 0.002
"""The simulation ends once its second half has added less than this share to the arrivals."""
_QUIET_STEPS = 2000
"""It also ends if none arrives in this many."""
_LONGEST_MOVE = 0.03
"""The longest step in continuous time, as a share of the region's half-width."""
_MOVES = (1e-3, 0.2)
"""The range of its length as a share of the distance from x*."""
_LARGEST_TURN = 0.1
"""The step shortens where the velocity changes by more than this share of itself in half a step."""
_SCOUTS, _MOST_ENVELOPES, _INFLATION = 1000, 12, 1.3


@dataclass(frozen=True, eq=False)
class Envelope:
    """The states `centre + axes @ y` with |y| <= 1 that lie in `box`."""

    centre: Floats
    axes: Floats
    box: Box

    @classmethod
    def around(cls, states: Floats, box: Box) -> Envelope:
        """Return an ellipsoid of the shape of `states` that holds them with room to spare."""
        centre, unit = states.mean(0), np.ptp(states, axis=0)
        offsets = (states - centre) / unit
        axes = unit[:, None] * np.linalg.cholesky(offsets.T @ offsets + 1e-12 * np.eye(len(unit)))
        return cls(centre, _INFLATION * cls(centre, axes, box).reach(states).max() * axes, box)

    def reach(self, states: Floats) -> Floats:
        """Return the |y| of each row."""
        return np.linalg.norm(np.linalg.solve(self.axes, (states - self.centre).T), axis=0)

    def sample(self, rng: np.random.Generator, count: int) -> tuple[Floats, float]:
        """Return `count` uniform states, and an estimate of the volume."""
        size = len(self.centre)
        ball = math.pi ** (size / 2) / math.gamma(size / 2 + 1) * abs(np.linalg.det(self.axes))
        cuboid = self.box.volume
        kept, drawn = np.empty((0, size)), 0
        while len(kept) < count:
            drawn += (batch := max(count, drawn))
            if ball < cuboid:
                y = rng.normal(size=(batch, size))
                y *= rng.random((batch, 1)) ** (1 / size) / np.linalg.norm(y, axis=1, keepdims=True)
                x = self.centre + y @ self.axes.T
                x = x[self.box.contains(x)]
            else:
                x = self.box.sample(rng, batch)
                x = x[self.reach(x) <= 1]
            kept = np.vstack([kept, x])
        return kept[:count], min(ball, cuboid) * len(kept) / drawn


@dataclass(frozen=True, eq=False)
class Basin:
    """Uniform states of an `envelope` of the basin, `inside` it and `outside`, and its `volume`."""

    envelope: Envelope
    inside: Floats
    outside: Floats
    volume: float


def simulated_basin(
    problem: Problem, region: Box, arrived: Membership, count: int, budget: Budget
) -> Basin:
    """Simulate `count` states from an envelope that is fitted to the basin, however small that is.

    Args:
        arrived: A neighbourhood of x* whose states are known to converge, such as a proved set.
    """
    rng = np.random.default_rng(0)
    scouts, volume = region.sample(rng, _SCOUTS), 0.0
    known = drawn_into(arrived, scouts, problem.equilibrium)
    for _ in range(_MOST_ENVELOPES):
        known = np.vstack([known, scouts[converges(problem, scouts, arrived, budget)]])
        envelope = Envelope.around(known, region)
        before, (scouts, volume) = volume, envelope.sample(rng, _SCOUTS)
        if volume < _INFLATION * before or budget.expired:
            break
        # Only the outermost states go on, lest the first envelope's shape outweigh the later ones.
        known = known[np.argsort(-envelope.reach(known))[: _SCOUTS // 4]]
    states, volume = envelope.sample(rng, count)
    good = converges(problem, states, arrived, budget)
    return Basin(envelope, states[good], states[~good], volume * float(good.mean()))


def drawn_into(member: Membership, states: Floats, centre: Floats) -> Floats:
    """Move each of `states` towards `centre` until it lies in a set around that."""
    states, outside = states.copy(), np.arange(len(states))
    for _ in range(200):
        if not len(outside := outside[~member(states[outside])]):
            break
        states[outside] = centre + 0.8 * (states[outside] - centre)
    return states


@np.errstate(all="ignore")
def converges(problem: Problem, states: Floats, arrived: Membership, budget: Budget) -> Bools:
    """Return which rows of `states` reach the set `arrived` along allowed states."""
    rng, flows = np.random.default_rng(0), closed_loop(problem)
    uncertainty, region = flows[0].uncertainty, problem.region
    scale = region.radius if region else np.ptp(states, axis=0) / 2 + 1e-300
    good, rows, x = np.zeros(len(states), bool), np.arange(len(states)), states
    moves, counts = np.full((len(states), 1), _LONGEST_MOVE / 8), []
    for _ in range(_MOST_STEPS // _STEPS_PER_LOOK):
        there = arrived(x)
        good[rows[there]] = True
        going = ~there & np.isfinite(x).all(1)
        rows, x, moves = rows[going], x[going], moves[going]
        counts.append(good.sum())
        late = counts[-1] - counts[len(counts) // 2]
        settled = len(counts) > 16 and late < _STRAGGLERS * (counts[-1] - counts[0])
        quiet = len(counts) * _STEPS_PER_LOOK > _QUIET_STEPS and not late
        if not len(rows) or settled or quiet or budget.expired:
            break
        w = uncertainty.corners(rng, len(x))
        shuffled = [flows[index] for index in rng.permutation(len(flows))]
        for _ in range(_STEPS_PER_LOOK):
            if problem.discrete:
                x = _field(shuffled, x, w)
            else:
                distance = np.linalg.norm((x - problem.equilibrium) / scale, axis=1, keepdims=True)
                moves = np.minimum(
                    moves.clip(*(share * distance for share in _MOVES)), _LONGEST_MOVE
                )
                x, moves = _midpoint_step(shuffled, x, w, moves, scale)
            x[~_allowed(problem, x)] = np.nan
    return good


def _allowed(problem: Problem, x: Floats) -> Bools:
    allowed = problem.region.contains(x) if problem.region else np.ones(len(x), bool)
    for obstacle in problem.avoid:
        allowed &= ~obstacle.contains(x)
    return allowed


def _field(flows: Sequence[Flow], x: Floats, w: Floats) -> Floats:
    """Return x' under the first of the modes that hold each state, or NaN if none does."""
    result = np.full_like(x, np.nan)
    for flow in flows:
        rows = np.isnan(result[:, 0]) & (flow.guard(x) <= 0).all(1)
        result[rows] = flow.field(np.hstack([x, w])[rows])
    return result


def _midpoint_step(
    flows: Sequence[Flow], x: Floats, w: Floats, moves: Floats, scale: Floats
) -> tuple[Floats, Floats]:
    """Advance each state by about its distance in `moves`, and return the next distances too."""
    first = _field(flows, x, w)
    speed = np.linalg.norm(first / scale, axis=1, keepdims=True)
    second = _field(flows, x + 0.5 * moves / speed * first, w)
    turn = np.linalg.norm((second - first) / scale, axis=1, keepdims=True) / speed
    return x + moves / speed * second, moves * np.clip(_LARGEST_TURN / turn, 0.3, 1.5)
