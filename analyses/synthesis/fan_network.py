"""Any positively homogeneous piecewise linear function of two states, as a network.

The first hidden layer is |u| and |v|, for two perpendicular axes that lie on no ray. With the
state itself they span the functions that are linear on each quadrant. The magnitude of one such
function bends once in a quadrant and once in the opposite one, by any two amounts. So each unit of
the second layer makes two of the kinks, and kinks that could cancel never coincide: rounding the
weights cannot open a sliver whose gradient the function does not have.
"""

import numpy as np

from lyapcert.core.arrays import Floats
from lyapcert.core.builder import Builder
from lyapcert.core.graph import Graph

_QUARTER = np.pi / 2
_FLAT = 1e-9
"""A kink below this share of the least value is no kink."""


def unit_vectors(angles: Floats) -> Floats:
    """Return the vectors (..., 2) of length 1 at `angles`."""
    return np.stack([np.cos(angles), np.sin(angles)], -1)


def fan_network(angles: Floats, values: Floats) -> Graph:
    """Return the function that takes `values` at the sorted `angles`, and is linear in between."""
    rays = unit_vectors(angles)
    sectors = np.stack([rays, np.roll(rays, -1, 0)], 1)
    ends = np.column_stack([values, np.roll(values, -1)])
    gradients = np.linalg.solve(sectors, ends[..., None])[..., 0]
    jumps = ((gradients - np.roll(gradients, 1, 0)) * unit_vectors(angles + _QUARTER)).sum(1)
    start = _free_angle(angles)
    axis_angles = start + _QUARTER * np.arange(4)
    axes = unit_vectors(axis_angles)
    on_axes = (gradients[np.searchsorted(angles, axis_angles % (2 * np.pi)) - 1] * axes).sum(1)
    units, signs = _paired((angles - start) % (2 * np.pi), jumps, _FLAT * values.min())
    # From values on the four half-axes to weights on the state and the first layer.
    to_weights = np.hstack([axes, np.tile(np.eye(2), (2, 1))]) / 2
    builder = Builder(2)
    features = np.append(builder.input, builder.affine(builder.input, axes[:2], left=-1.0))
    weight = (on_axes - signs @ np.abs(units)) @ to_weights
    if len(units):
        features = np.append(features, builder.affine(features, units @ to_weights, left=-1.0))
    return builder.finish(builder.affine(features, np.append(weight, signs)[None]))


def _free_angle(angles: Floats) -> float:
    """Return the angle of a pair of axes that lies as far as it can from every ray."""
    folded = np.sort(angles % _QUARTER)
    gaps = np.diff(folded, append=folded[0] + _QUARTER)
    return float(folded[gaps.argmax()] + gaps.max() / 2)


def _paired(angles: Floats, jumps: Floats, flat: float) -> tuple[Floats, Floats]:
    """Return each unit's input on the four half-axes, and the sign of its output weight."""
    quadrants, offsets = np.divmod(angles, _QUARTER)
    units, signs = [np.empty((0, 4))], []
    for quadrant in (0, 1):
        for sign in (1.0, -1.0):
            chosen = [(quadrants == q) & (sign * jumps > flat) for q in (quadrant, quadrant + 2)]
            count = max(int(kinks.sum()) for kinks in chosen)
            near, far = (_crossings(offsets[k], sign * jumps[k], count, flat) for k in chosen)
            units.append(np.roll(np.hstack([near, -far]), quadrant, 1))
            signs += [sign] * count
    return np.vstack(units), np.array(signs)


def _crossings(offsets: Floats, jumps: Floats, count: int, flat: float) -> Floats:
    """Return `count` linear functions whose magnitudes add up to the kinks of one quadrant.

    Each is given by its values on the quadrant's two edges. Kinks are shared out if there are too
    few, and if there is none, one too small to matter stands in.
    """
    if not len(offsets):
        offsets, jumps = np.array([_QUARTER / 2]), np.array([flat])
    kinks = np.arange(count) * len(offsets) // max(count, 1)
    heights = jumps[kinks] / np.bincount(kinks)[kinks] / 2
    return heights[:, None] * unit_vectors(offsets[kinks] + _QUARTER)
