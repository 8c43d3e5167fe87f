"""Template polytopes: the directions of a reachable set's faces, chosen from simulated states.

Each direction bounds a slab, so it gives two faces. No choice of them can make a set unsound.
"""

from dataclasses import dataclass

import numpy as np

from lyapcert.core.arrays import Floats
from lyapcert.core.intervals import extent
from lyapcert.core.rounding import FLOOR, growth, orthogonality_error, upward
from lyapcert.core.sets import Box, Polytope

_PLANAR_PROBES = 24
_THINNEST = 1e-7


@dataclass(frozen=True, eq=False)
class RotatedBox:
    """The states `axes.T @ y` for y in `box`. Only those that also lie `within` matter."""

    axes: Floats
    box: Box
    within: Polytope

    @classmethod
    def around(cls, directions: Floats, supports: Floats) -> RotatedBox:
        """Cover `slabs(directions, supports)`. Rows n to 2 n must be nearly orthonormal axes.

        With x = axes.T @ y, y differs from axes @ x by (I - axes @ axes.T) y.
        """
        size = directions.shape[1]
        axes, (upper, against) = (
            directions[size : 2 * size],
            supports.reshape(2, -1)[:, size : 2 * size],
        )
        along = Box(-against, upper)
        skew = orthogonality_error(axes)
        pad = 2 * skew * extent(along).max() if skew < 0.25 else np.inf
        return cls(axes, Box(along.lower - pad, along.upper + pad), slabs(directions, supports))

    def pulled_back(self, polytope: Polytope) -> Polytope:
        """Return a polytope that holds every y of the box whose state lies in `polytope`."""
        sizes = np.abs(polytope.P) @ (np.abs(self.axes.T) @ extent(self.box))
        limits = upward(polytope.q + growth(len(self.axes)) * sizes + FLOOR)
        return Polytope(polytope.P @ self.axes.T, limits)


def principal_axes(points: Floats) -> tuple[Floats, Floats]:
    """Return orthonormal rows along the axes of (count, n) points, and their relative lengths."""
    size = points.shape[1]
    centred = _centred(points)
    if not centred.any():
        return np.eye(size), np.ones(size)
    variances, axes = np.linalg.eigh(centred.T @ centred)
    return axes.T, np.sqrt(np.maximum(variances / variances[-1], _THINNEST**2))


def template(starts: Floats, points: Floats) -> Floats:
    """Return unit directions for the set that takes `starts` to `points`.

    The coordinates come first, and then the principal axes. Their count depends only on the size.
    """
    size = points.shape[1]
    axes, lengths = principal_axes(points)
    if size == 2:
        fitted = _outline(_centred(points), axes / lengths[:, None])
    else:
        # Where the dynamics are affine, these are the images of the faces of the initial box.
        fitted = (np.linalg.pinv(_centred(points), _THINNEST) @ _centred(starts)).T
    directions = np.vstack([np.eye(size), axes, fitted])
    norms = np.linalg.norm(directions, axis=1, keepdims=True)
    return np.where(norms > 0, directions / norms, directions[0])


def attained(directions: Floats, points: Floats) -> Floats:
    """Return how far `points` reach along `directions`, and then against them."""
    along = directions @ points.T
    return np.fmax.reduce(np.vstack([along, -along]), axis=1, initial=-np.inf)


def widths(supports: Floats, states: int) -> Floats:
    """Return the positive length against which each of the (..., faces) `supports` is judged.

    It is the width of the slab, but a set that is nearly flat need not be resolved across.
    """
    across = np.add(*np.split(supports, 2, axis=-1))
    narrowest = across[..., :states].min(-1, keepdims=True)
    floor = np.maximum(1e-3 * narrowest, 1e-9 * np.abs(supports).max(-1, keepdims=True))
    return np.tile(np.maximum(across, floor + 1e-250), 2)


def slabs(directions: Floats, supports: Floats) -> Polytope:
    """Return the polytope whose `supports` are along `directions`, and then against them."""
    rows = np.vstack([directions, -directions]) + 0.0
    order = np.argsort(supports, kind="stable")
    kept = np.sort(order[np.unique(rows[order], axis=0, return_index=True)[1]])
    return Polytope(rows[kept], supports[kept])


def extent_of(polytope: Polytope) -> Box:
    """Return the box of a polytope that has a face along and against each coordinate."""
    upright = np.count_nonzero(polytope.P, axis=1) == 1
    rows, limits = polytope.P[upright], polytope.q[upright, None]
    against, along = (np.where(rows == side, limits, np.inf).min(0) for side in (-1, 1))
    return Box(-against, along)


def _centred(points: Floats) -> Floats:
    """Return the points about their mean and scaled to about 1; one that is lost becomes zero."""
    known = np.isfinite(points).all(1, keepdims=True)
    points = np.where(known, points, 0.0)
    points = points / (np.abs(points).max() or 1.0)
    centred = known * (points - points.sum(0) / max(int(known.sum()), 1))
    return centred / (np.abs(centred).max() or 1.0)


def _outline(points: Floats, whitening: Floats) -> Floats:
    """Return the edge normals of a polygon inscribed in the hull of planar `points`."""
    angles = np.linspace(0, 2 * np.pi, _PLANAR_PROBES, endpoint=False)
    probes = np.column_stack([np.cos(angles), np.sin(angles)]) @ whitening
    corners = points[(probes @ points.T).argmax(1)]
    edges = np.roll(corners, -1, axis=0) - corners
    normals = np.column_stack([edges[:, 1], -edges[:, 0]])
    return np.where(edges.any(1, keepdims=True), normals, probes)
