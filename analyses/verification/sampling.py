"""Exploring a sublevel set of V in float64: its outline and volume, and a random search in it.

Nothing here proves. It gives the proofs good guesses, so that few of them are wasted.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lyapcert.analyses.system.basin import Envelope
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.graph import Graph
from lyapcert.core.intervals import intersection
from lyapcert.core.sets import Box, Directions
from lyapcert.encoders.conditions.sublevel import walls

type Score = Callable[[Floats], Floats]
"""From rows (x, w) to numbers: higher is better, and -inf is out of bounds."""

_ROUNDS, _STOPS = 3, 24
"""How often the rays of an outline are cast, and at how many places V is read along each."""
_BATCH = 2048
_PARENTS, _CHILDREN = 12, 24
_PATIENCE, _MOST_GENERATIONS = 3, 100
"""A search ends after `_PATIENCE` generations, plus one for each state, with no gain."""
_GAIN = 5e-4
_FENCE_RAYS, _FENCE_STOPS = 384, 192
_RIDGE_SHARES = np.append(np.geomspace(1e-12, 1e-2, 100), np.linspace(1e-2, 1, 200))
"""Where a ridge is looked for on the way to a dip."""
_FENCE_LEVELS = np.append(np.geomspace(1e-4, 0.1, 16), np.sqrt(np.linspace(0.01, 1, 64)))
"""The shares of its height at which a fence is tried."""
_WALL_SAMPLES = 256
_VOLUME_BATCHES, _VOLUME_BATCH = 20, 1000


@dataclass(frozen=True, eq=False)
class Rays:
    """Segments from `centre` to `ends` on the walls of a box.

    Attributes:
        stops: Shares of a segment, from 0 to 1.
        heights: (rays, stops), the highest V met so far.
    """

    centre: Floats
    ends: Floats
    stops: Floats
    heights: Floats

    @classmethod
    @np.errstate(all="ignore")
    def cast(
        cls, lyapunov: Graph, centre: Floats, box: Box, directions: Floats, shares: Floats
    ) -> Rays:
        """Read V at the `shares` of the way to the wall in each of the `directions`."""
        room = np.where(directions > 0, box.upper - centre, centre - box.lower)
        offsets = directions / np.abs(directions / room).max(1, keepdims=True)
        stops = np.append(0.0, shares)
        batches = np.array_split(stops, 1 + stops.size * len(offsets) // _BATCH)
        values = [lyapunov(centre + batch[:, None, None] * offsets) for batch in batches]
        heights = np.concatenate(values)[..., 0].T
        return cls(centre, centre + offsets, stops, np.fmax.accumulate(heights, 1))

    @np.errstate(all="ignore")
    def shares(self, level: float) -> Floats:
        """Return the share of each segment at which V first passes `level`."""
        rows = np.arange(len(self.ends))
        after = (self.heights <= level).sum(1).clip(1, len(self.stops) - 1)
        low, high = self.heights[rows, after - 1], self.heights[rows, after]
        part = np.nan_to_num((level - low) / (high - low), nan=1.0).clip(0, 1)
        return self.stops[after - 1] + part * np.diff(self.stops)[after - 1]

    def edge(self, level: float) -> Floats:
        """Return the states at which the rays first reach `level`, or a wall."""
        return self.centre + self.shares(level)[:, None] * (self.ends - self.centre)


@dataclass(frozen=True, eq=False)
class Outline:
    """States on the edge of the part of a sublevel set that surrounds `centre`.

    Attributes:
        shape: It maps the unit ball to about the set, less `centre`.
    """

    centre: Floats
    box: Box
    edge: Floats
    shape: Floats

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, lyapunov: Graph, centre: Floats, box: Box, level: float) -> Outline:
        """Cast rays several times, each in coordinates in which the last outline was round."""
        rng, size = np.random.default_rng(0), len(centre)
        count, unit = min(16 * size * size, 512), box.radius
        shape, stops = np.eye(size), np.geomspace(1e-12, 1, _STOPS if level < math.inf else 2)
        for _ in range(_ROUNDS if level < math.inf else 1):
            # On an ellipsoid, the rows of shape @ shape.T lead to the farthest state on each axis.
            extremes = shape @ shape.T
            directions = np.vstack([extremes, -extremes, rng.normal(size=(count, size)) @ shape.T])
            rays = Rays.cast(lyapunov, centre, box, directions * unit, stops)
            edge, shares = rays.edge(level), rays.shares(level).clip(1e-300)
            stops = np.geomspace(shares.min() / 3, min(3 * shares.max(), 1), _STOPS)
            _, sizes, axes = np.linalg.svd((edge[2 * size :] - centre) / unit, False)
            shape = axes.T * np.maximum(sizes, 1e-9 * sizes[0] + 1e-150) * math.sqrt(size / count)
        return cls(centre, box, edge.clip(box.lower, box.upper), unit[:, None] * shape)

    @property
    def extent(self) -> Box:
        return Box.around(self.edge)

    def sizes(self, x: Floats) -> Floats:
        """Return how far out the states are: about 1 on the edge."""
        return np.linalg.norm((x - self.centre) @ np.linalg.inv(self.shape).T, axis=-1)

    def sample(self, rng: np.random.Generator, count: int, nearest: float) -> Floats:
        """Return states of every size, down to the share `nearest` of the way to the edge."""
        offsets = self.edge[rng.integers(len(self.edge), size=(2, count))] - self.centre
        blend = rng.random((count, 1)) ** 4
        shares = np.where(rng.random(count) < 0.5, rng.random(count), nearest ** rng.random(count))
        return self.centre + shares[:, None] * ((1 - blend) * offsets[0] + blend * offsets[1])


@np.errstate(all="ignore")
def set_extent(lyapunov: Graph, centre: Floats, box: Box, level: float) -> Box:
    """Estimate the box around the states of `box` with V <= `level`.

    Rays find a small or thin set, and uniform samples the parts of a bent one that rays miss.
    """
    states = draw(box, np.random.default_rng(0), _BATCH)
    edge = Outline.of(lyapunov, centre, box, level).edge
    states = np.vstack([edge, states[lyapunov(states)[:, 0] <= level]])
    return Box.around(states)


def draw(box: Box, rng: np.random.Generator, count: int) -> Floats:
    """Return points of `box`, half of whose coordinates lie at an end, as the worst often do."""
    points = box.centre + 2 * box.radius * rng.uniform(-1, 1, (count, len(box.lower)))
    return points.clip(box.lower, box.upper)


@np.errstate(all="ignore")
def climb(
    score: Score, starts: Floats, outline: Outline, domain: Box, budget: Budget
) -> tuple[Floats, float]:
    """Return the best point (x, w) of `domain` that is found from the best `starts`, and its score.

    It is a (1 + lambda) evolution strategy from several starts. Each step has a random length, as a
    share of the distance from x*, so that every scale is searched and no step size is tuned.
    """
    rng, size = np.random.default_rng(0), len(outline.centre)
    scores = np.nan_to_num(score(starts), nan=-np.inf, neginf=-np.inf)
    fittest = np.argsort(-scores, kind="stable")[:_PARENTS]
    fittest = fittest[: max(1, (scores > -np.inf).sum())]
    points, scores, stale = starts[fittest], scores[fittest], 0
    if scores[0] == -np.inf:
        return points[0], -np.inf
    brood = (len(points), _PARENTS * _CHILDREN // len(points), 1)
    uncertainty = Box(domain.lower[size:], domain.upper[size:])
    for _ in range(_MOST_GENERATIONS):
        if stale >= _PATIENCE + size or budget.expired:
            break
        x, w = points[:, None, :size], points[:, None, size:]
        lengths = 0.7 * 300.0 ** -rng.random(brood)
        steps = rng.normal(size=(*brood[:2], size)) @ outline.shape.T / math.sqrt(size)
        outwards = rng.normal(size=brood) * (x - outline.centre)
        x = x + lengths * (outline.sizes(x)[..., None] * steps + outwards)
        fresh = draw(uncertainty, rng, math.prod(brood)).reshape(*brood[:2], -1)
        w = w + (rng.random(brood) < 0.2) * (fresh - w)
        children = np.concatenate([x, w], -1).clip(domain.lower, domain.upper)
        found = score(children.reshape(math.prod(brood), -1)).reshape(brood[:2])
        chosen = np.arange(len(points)), np.nan_to_num(found, nan=-np.inf).argmax(1)
        best, better = scores.max(), found[chosen] > scores
        points[better], scores[better] = children[chosen][better], found[chosen][better]
        stale = 0 if scores.max() - best > _GAIN * abs(best) else stale + 1
    return points[scores.argmax()], float(scores.max())


def fence(lyapunov: Graph, centre: Floats, box: Box, outlier: Floats) -> Box | None:
    """If V dips again at `outlier`, return a part of `box` without it, with V high on its walls."""
    path = lyapunov(centre + _RIDGE_SHARES[:, None] * (outlier - centre))[:, 0]
    if not path.max() > 1.02 * max(path[-1], 0.0):
        return None
    reach = (np.abs(outlier - centre) / (box.upper - box.lower)).max()
    axes = np.eye(len(centre))
    others = Directions(len(centre)).sample(np.random.default_rng(0), _FENCE_RAYS)
    stops = np.geomspace(1e-3 * reach * _RIDGE_SHARES[path.argmax()], 1, _FENCE_STOPS)
    rays = Rays.cast(lyapunov, centre, box, np.vstack([axes, -axes, others]) * box.radius, stops)
    edges = map(rays.edge, path.max() * _FENCE_LEVELS)
    fences = [
        intersection(found, box)
        for found in map(Box.around, edges)
        if ((found.lower < centre) & (centre < found.upper)).all() and not found.contains(outlier)
    ]
    return max(fences, key=lambda found: _lowest_on_walls(lyapunov, centre, found), default=None)


@np.errstate(all="ignore")
def set_volume(lyapunov: Graph, centre: Floats, box: Box, level: float) -> float:
    """Estimate the volume of the states of `box` with V <= `level`.

    Half of the samples come from an ellipsoid close around the set, so that a small or thin set is
    measured too.
    """
    rng, volume = np.random.default_rng(0), 0.0
    edge = Outline.of(lyapunov, centre, box, level).edge
    if not np.ptp(edge, axis=0).all():
        return 0.0
    envelope = Envelope.around(edge, box)
    for _ in range(_VOLUME_BATCHES):
        (near, close), far = envelope.sample(rng, _VOLUME_BATCH), box.sample(rng, _VOLUME_BATCH)
        beyond = (lyapunov(far)[:, 0] <= level) & (envelope.reach(far) > 1)
        volume += close * (lyapunov(near)[:, 0] <= level).mean() + box.volume * beyond.mean()
    return min(box.volume, float(volume) / _VOLUME_BATCHES)


def _lowest_on_walls(lyapunov: Graph, centre: Floats, box: Box) -> float:
    rng = np.random.default_rng(0)
    states = [wall.sample(rng, _WALL_SAMPLES) for wall in walls(box)]
    states += [centre.clip(wall.lower, wall.upper) for wall in walls(box)]
    return float(lyapunov(np.vstack(states)).min())
