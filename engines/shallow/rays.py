"""Deciding a shallow objective on the rays where n - 1 of its walls meet.

The walls span, so they cut the feasible states into pointed cones. On each the objective is convex
and homogeneous, so it is at most a sum of its values on those rays. Floats with a bound on their
error settle most rays, and integers the rest.
"""

from collections.abc import Iterator

import numpy as np
from flint import fmpz_mat

from lyapcert.core.arrangements import lines
from lyapcert.core.arrays import Floats, Ints, Rationals
from lyapcert.core.budget import Budget
from lyapcert.core.rational import integers, rationals
from lyapcert.core.rounding import growth
from lyapcert.engines.exact import require_time
from lyapcert.engines.shallow.form import Shallow

_MOST_DOUBTS = 2000
"""How many rays may need integers. More mean nearly dependent planes, which suit the search."""
_MOST_VALUES = 2**21
"""How many values of rows on rays are held at once."""


class Degenerate(Exception):
    """Floats settle too few of the rays."""


def failing_ray(form: Shallow, strict: bool, budget: Budget) -> Rationals | None:
    """Return a feasible ray on which the objective may fail, or None if it holds on all."""
    size, count = form.planes.shape[1], len(form.planes)
    basis = _rounding_basis(form.walls)
    walls, guards = (_unit_rows(rows.dot(basis)) for rows in (form.walls, form.guards))
    terms = form.terms.dot(basis)
    terms = (terms / (abs(terms).sum() or 1)).astype(float)
    # Each wall, each guard and all terms together have a 1-norm of 1, and no ray has more.
    error, doubts = growth(size**2) + growth(size + len(terms)), 0
    for subsets, rays in _batches(walls, max(1, _MOST_VALUES // (len(terms) + len(guards)))):
        require_time(budget)
        heights = guards @ rays.T
        feasible = np.array([(heights <= error).all(0), (heights >= -error).all(0)])
        held = np.flatnonzero(feasible.any(0))
        peaks = _peaks(walls[:count] @ rays[held].T, terms @ rays[held].T, error)
        peaks = np.where(feasible[:, held], peaks, -np.inf).max(0)
        doubtful = np.flatnonzero(peaks >= -error)
        for subset in subsets[held[doubtful[np.argsort(-peaks[doubtful])]]]:
            require_time(budget)
            if (ray := _fails_exactly(form, form.walls[subset], strict)) is not None:
                return ray
            if (doubts := doubts + 1) > _MOST_DOUBTS:
                raise Degenerate
    return None


def states_near(form: Shallow, ray: Rationals) -> Iterator[Floats | Rationals]:
    """Yield floats ever closer to a failing `ray`, inside its worst piece, and then the ray."""
    on, inside = form.planes.dot(ray) == 0, form.guards.dot(ray) == 0
    rising = np.where(form.terms[: len(on)][on].dot(ray) > 0, 1.0, -1.0)
    rows = _unit_rows(np.vstack([form.planes[on], form.guards[inside]]))
    away = np.linalg.lstsq(rows, np.append(rising, -np.ones(inside.sum())))[0]
    x = rationals(ray) / abs(ray).max()
    for step in (1e-3, 1e-6, 1e-9, 1e-12):
        near = x.astype(float) + step * away / (np.abs(away).max() or 1.0)
        yield near / np.abs(near).max()
    yield x


def _batches(walls: Floats, most: int) -> Iterator[tuple[Ints, Floats]]:
    for subsets, rays in lines(walls):
        for start in range(0, len(rays), most):
            yield subsets[start : start + most], rays[start : start + most]


def _peaks(sides: np.ndarray, values: np.ndarray, error: float) -> np.ndarray:
    """Bound the objective on each ray and on its opposite, (2, batch).

    A term counts in magnitude wherever its plane is within `error` of the ray.
    """
    count, sizes = len(sides), np.abs(values[:-1])
    falling = np.where(values[:count] > 0, sides < -error, sides > error)
    even = sizes.sum(0) - 2 * (sizes[:count] * falling).sum(0)
    return np.array([even + values[-1], even - values[-1]])


def _fails_exactly(form: Shallow, walls: Rationals, strict: bool) -> Rationals | None:
    """Return a failing ray on all `walls`. If they are dependent, others define each ray."""
    kernel, dimension = fmpz_mat(walls.tolist()).nullspace()
    if dimension > 1:
        return None
    ray = np.array([int(row[0]) for row in kernel.tolist()], object)
    peaks = _peaks(form.planes.dot(ray)[:, None], form.terms.dot(ray)[:, None], 0)
    for state, (peak,) in zip((ray, -ray), peaks, strict=True):
        if (peak >= 0 if strict else peak > 0) and (form.guards.dot(state) <= 0).all():
            return state
    return None


def _rounding_basis(walls: Rationals) -> Rationals:
    """Return a nonsingular matrix of integers that spreads the walls evenly."""
    triangle = np.linalg.qr(_unit_rows(walls), mode="r")
    basis = np.triu(np.linalg.pinv(triangle))
    if not basis.diagonal().all():
        raise Degenerate
    return integers(basis)[0]


def _unit_rows(rows: Rationals) -> Floats:
    return (rows / abs(rows).sum(1, keepdims=True)).astype(float)
