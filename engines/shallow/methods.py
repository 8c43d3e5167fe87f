"""Which methods apply to a shallow query, and what each is expected to cost."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from flint import fmpz_mat

from lyapcert.core.arrangements import MOST_STATES
from lyapcert.core.arrays import Rationals
from lyapcert.core.budget import Budget
from lyapcert.core.query import Query
from lyapcert.engines.exact import replay, require_time
from lyapcert.engines.shallow.dominance import MOST_SHARES, Sharing, dominated
from lyapcert.engines.shallow.form import Method, Settled, Shallow
from lyapcert.engines.shallow.rays import Degenerate, failing_ray, states_near


def methods(query: Query, form: Shallow) -> Iterator[Method]:
    """Yield the methods for `query`, whose objective is `form`."""
    count, size = form.planes.shape
    if _spans(form.planes) and count * len(form.terms) <= MOST_SHARES:
        if count == size:
            yield 0.0, partial(_by_dominance, query, form, None)
        elif sharing := _sharing(form):
            yield 5e-6 * sharing.entries, partial(_by_dominance, query, form, sharing)
    if size <= MOST_STATES and _spans(form.walls):
        rays = math.comb(len(form.walls), size - 1)
        yield (
            5e-3 + 1e-8 * (rays * len(form.terms) + 2**size * count),
            partial(_on_rays, query, form),
        )


def _spans(rows: Rationals) -> bool:
    return len(rows) > 0 and fmpz_mat(rows.tolist()).rank() == rows.shape[1]


def _sharing(form: Shallow) -> Sharing | None:
    """Return the program for H, unless the planes are dependent as far as float64 can tell."""
    try:
        with np.errstate(all="raise", under="ignore"):
            return Sharing(form)
    except np.linalg.LinAlgError, FloatingPointError:
        return None


def _by_dominance(
    query: Query, form: Shallow, sharing: Sharing | None, budget: Budget
) -> Settled | None:
    """With as many planes as states there is only one H, so it needs no guess."""
    shape = len(form.terms), len(form.planes)
    shares = np.zeros(shape) if sharing is None else sharing.solve(budget)
    return (
        Settled(None, shares)
        if shares is not None and dominated(form, shares, query.strict, budget)
        else None
    )


def _on_rays(query: Query, form: Shallow, budget: Budget) -> Settled | None:
    """A ray on more kinks than it needs may seem to fail by slopes that no piece combines."""
    try:
        ray = failing_ray(form, query.strict, budget)
    except Degenerate:
        return None
    if ray is None:
        return Settled()
    for x in states_near(form, ray):
        if witness := replay(query, x):
            return Settled(witness)
        require_time(budget)
    return None
