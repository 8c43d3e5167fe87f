from itertools import combinations

import numpy as np
import pytest
from flint import fmpq, fmpq_mat

from lyapcert.core import arrangements
from lyapcert.core.rounding import growth


@pytest.mark.parametrize(("count", "size"), [(3, 2), (2, 3), (7, 4), (9, 7)])
def test_each_subset_comes_once_with_its_cofactors_to_the_stated_error(count, size, monkeypatch):
    monkeypatch.setattr(arrangements, "_BATCH", 40)
    whole = np.random.default_rng(size).integers(-(10**9), 10**9, (count, size)).tolist()
    exact = np.array([[fmpq(entry, sum(map(abs, row))) for entry in row] for row in whole])
    subsets, rays = map(np.vstack, zip(*arrangements.lines(exact.astype(float)), strict=True))
    assert sorted(map(tuple, subsets)) == [*combinations(range(count), size - 1)]
    for subset, ray in zip(subsets, rays, strict=True):
        cofactors = np.array(
            [
                fmpq_mat([*exact[subset].tolist(), axis]).det()
                for axis in np.eye(size, dtype=int).tolist()
            ]
        )
        found = np.array([fmpq(*entry.as_integer_ratio()) for entry in ray])
        assert float(min(abs(found - s * cofactors).sum() for s in (1, -1))) <= growth(size**2)
