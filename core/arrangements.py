"""The lines in which hyperplanes through the origin meet.

The line on n - 1 planes runs along the cofactors of their normals. Those are expanded one plane at
a time, so subsets share the minors of their common start, and nothing is divided.
"""

from collections.abc import Iterator
from functools import cache
from itertools import combinations

import numpy as np
from scipy.sparse import csr_array

from lyapcert.core.arrays import Floats, Ints

MOST_STATES = 12
"""The minors of one subset number 2**n."""
_BATCH = 2**16


def lines(normals: Floats) -> Iterator[tuple[Ints, Floats]]:
    """Yield each subset of n - 1 `normals` with its cofactors, as (batch, n - 1) and (batch, n).

    If no normal is longer than 1 in the 1-norm, neither are the cofactors, and they are off by at
    most `growth(n**2)` in that norm, even if each entry of a normal was rounded once.
    """
    count, size = normals.shape

    @cache
    def expansion(depth: int, plane: int) -> csr_array:
        axes, minors, signs = _laplace(size, depth)
        starts = np.arange(0, axes.size + 1, depth + 1)
        return csr_array(((signs * normals[plane][axes]).ravel(), minors.ravel(), starts))

    def extended(subsets: Ints, minors: Floats) -> Iterator[tuple[Ints, Floats]]:
        """The `subsets` come in the order of their last plane, and so do the longer ones."""
        depth = subsets.shape[1]
        if depth == size - 1:
            yield subsets, (minors[::-1] * (-1.0) ** np.arange(size)[:, None]).T
            return
        last = subsets.max(1, initial=-1)
        planes = range(last[0] + 1, count - (size - 2 - depth))
        if not planes:
            return
        steps = list(zip(planes, np.searchsorted(last, planes), strict=True))
        parents = np.vstack([subsets[:end] for _, end in steps])
        longer = np.column_stack([parents, np.repeat(planes, [end for _, end in steps])])
        larger = np.hstack([expansion(depth, plane) @ minors[:, :end] for plane, end in steps])
        batch = max(1, _BATCH // len(larger))
        for start in range(0, len(longer), batch):
            yield from extended(longer[start : start + batch], larger[:, start : start + batch])

    return extended(np.empty((1, 0), np.int64), np.ones((1, 1)))


@cache
def _laplace(size: int, depth: int) -> tuple[Ints, Ints, Floats]:
    """Return, for each minor of depth + 1 rows, the axes, smaller minors and signs of its terms."""
    smaller = {axes: index for index, axes in enumerate(combinations(range(size), depth))}
    larger = list(combinations(range(size), depth + 1))
    minors = [[smaller[axes[:i] + axes[i + 1 :]] for i in range(depth + 1)] for axes in larger]
    return np.array(larger), np.array(minors), np.resize([1.0, -1.0], depth + 1)
