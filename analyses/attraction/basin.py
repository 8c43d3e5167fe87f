"""Fencing off a far dip of V, and the volume of a sublevel set. Nothing here proves."""

import numpy as np

from lyapcert.analyses.system.basin import Envelope
from lyapcert.analyses.verification.sampling import Outline, Rays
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


def fence(lyapunov: Graph, centre: Floats, box: Box, outlier: Floats) -> Box | None:
    """If V dips again at `outlier`, return a part of `box` without it, with V high on its walls."""
    path = lyapunov(centre + _SHARES[:, None] * (outlier - centre))[:, 0]
    if not path.max() > 1.02 * max(path[-1], 0.0):
        return None
    reach = (np.abs(outlier - centre) / (box.upper - box.lower)).max()
    axes, others = (
        np.eye(len(centre)),
        Directions(len(centre)).sample(np.random.default_rng(0), _RAYS),
    )
    stops = np.geomspace(1e-3 * reach * _SHARES[path.argmax()], 1, _STOPS)
    rays = Rays.cast(lyapunov, centre, box, np.vstack([axes, -axes, others]) * box.radius, stops)
    edges = map(rays.edge, path.max() * _LEVELS)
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
    for _ in range(_BATCHES):
        (near, close), far = envelope.sample(rng, _BATCH), box.sample(rng, _BATCH)
        beyond = (lyapunov(far)[:, 0] <= level) & (envelope.reach(far) > 1)
        volume += close * (lyapunov(near)[:, 0] <= level).mean() + box.volume * beyond.mean()
    return min(box.volume, float(volume) / _BATCHES)


def _lowest_on_walls(lyapunov: Graph, centre: Floats, box: Box) -> float:
    rng = np.random.default_rng(0)
    states = [wall.sample(rng, _WALL_SAMPLES) for wall in walls(box)]
    states += [centre.clip(wall.lower, wall.upper) for wall in walls(box)]
    return float(lyapunov(np.vstack(states)).min())
