"""The part of a sublevel set that surrounds x*, as rays from x* sample it. Nothing here proves."""

from dataclasses import astuple, dataclass

import numpy as np

from lyapcert.core.arrays import Floats
from lyapcert.core.graph import Graph
from lyapcert.core.intervals import intersection
from lyapcert.core.sets import Box, Directions
from lyapcert.encoders.conditions.sublevel import walls

_RAYS = 384
_STOPS = 192
_SHARES = np.append(np.geomspace(1e-12, 1e-2, 100), np.linspace(1e-2, 1, 200))
"""Where a ridge is looked for on the way to a dip."""
_LEVELS = np.append(np.geomspace(1e-4, 0.1, 16), np.sqrt(np.linspace(0.01, 1, 64)))
"""The shares of its height at which a fence is tried."""
_WALL_SAMPLES = 256
_BATCHES, _BATCH = 20, 1000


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
    def cast(cls, lyapunov: Graph, centre: Floats, box: Box, nearest: float = 1e-6) -> Rays:
        """Sample V from the share `nearest` of each segment on."""
        size = len(centre)
        directions = Directions(size).sample(np.random.default_rng(0), _RAYS)
        directions = np.vstack([np.eye(size), -np.eye(size), directions])
        offsets = directions * np.where(directions > 0, box.upper - centre, centre - box.lower)
        stops = np.append(0.0, np.geomspace(nearest, 1, _STOPS))
        values = np.array([lyapunov(centre + stop * offsets)[:, 0] for stop in stops]).T
        return cls(centre, centre + offsets, stops, np.maximum.accumulate(values, 1))

    def extent(self, level: float) -> Box:
        """Return the box around the states at which the rays first reach `level`."""
        shares = np.array([np.interp(level, heights, self.stops) for heights in self.heights])
        states = self.centre + shares[:, None] * (self.ends - self.centre)
        return Box(states.min(0), states.max(0))


def fence(lyapunov: Graph, centre: Floats, box: Box, outlier: Floats) -> Box | None:
    """If V dips again at `outlier`, return a part of `box` without it, with V high on its walls."""
    path = lyapunov(centre + _SHARES[:, None] * (outlier - centre))[:, 0]
    if not path.max() > 1.02 * max(path[-1], 0.0):
        return None
    reach = (np.abs(outlier - centre) / (box.upper - box.lower)).max()
    rays = Rays.cast(lyapunov, centre, box, 1e-3 * reach * _SHARES[path.argmax()])
    fences = [
        intersection(found, box)
        for found in map(rays.extent, path.max() * _LEVELS)
        if ((found.lower < centre) & (centre < found.upper)).all() and not found.contains(outlier)
    ]
    return max(fences, key=lambda found: _lowest_on_walls(lyapunov, centre, found), default=None)


def share(lyapunov: Graph, centre: Floats, level: float, box: Box, region: Box) -> float:
    """Estimate how much of the volume of `region` lies in its part `box` and has V <= level.

    Half of the samples come from a box close around the set, so that a small set is measured too.
    """
    rng, extent = np.random.default_rng(0), Rays.cast(lyapunov, centre, box).extent(level)
    close = intersection(box, Box(*(centre + 1.2 * (end - centre) for end in astuple(extent))))
    counts = np.zeros(2)
    for _ in range(_BATCHES):
        near, far = close.sample(rng, _BATCH), box.sample(rng, _BATCH)
        counts += [(lyapunov(x) <= level).sum() for x in (near, far[~close.contains(far)])]
    volumes = [np.prod((b.upper - b.lower) / (region.upper - region.lower)) for b in (close, box)]
    return min(1.0, float(counts @ volumes) / (_BATCHES * _BATCH))


def _lowest_on_walls(lyapunov: Graph, centre: Floats, box: Box) -> float:
    rng = np.random.default_rng(0)
    states = [wall.sample(rng, _WALL_SAMPLES) for wall in walls(box)]
    states += [centre.clip(wall.lower, wall.upper) for wall in walls(box)]
    return float(lyapunov(np.vstack(states)).min())
