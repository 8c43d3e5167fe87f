import numpy as np
import pytest

from lyapcert.core.sets import Box
from lyapcert.engines.search.linear.entry import search_box
from lyapcert.engines.search.linear.packing import allocate, pack
from lyapcert.engines.search.walks import OPEN, PROVE, Goal
from tests.support.tangles import perceptron, probes, random_box, tangle


def back_substitute(graph, box):
    """The same relaxation of a ReLU chain in plain NumPy, without rounding error."""

    def upper_bound(rows, depth):
        total = np.zeros(len(rows))
        for index in range(depth, -1, -1):
            total, rows = total + rows @ graph.stages[index].bias, rows @ graph.stages[index].weight
            if index:
                chord, rise, tangent = lines[index - 1]
                total, rows = total + rows.clip(0) @ rise, rows * np.where(rows > 0, chord, tangent)
        return total + rows @ box.centre + abs(rows) @ (box.upper - box.centre)

    lines = []
    for depth, stage in enumerate(graph.stages):
        above, below = (upper_bound(sign * np.eye(stage.size), depth) for sign in (1, -1))
        share = above.clip(0) / (above.clip(0) + below.clip(0))
        lines.append((share, share * below.clip(0), (0.5 + 6 * (share - 0.5)).clip(0, 1)))
    return above[0]


def walk(graph, box, threshold, nodes):
    program = pack(graph, graph.inputs)
    work = allocate([program], np.zeros(1, np.int64))
    return search_box(
        work, program, box, np.inf, Goal(threshold, -np.inf, 0.0, 0.0, PROVE, nodes, 10**9)
    )


@pytest.mark.parametrize("seed", range(8))
def test_the_root_bound_is_that_of_plain_numpy(seed):
    rng = np.random.default_rng(seed)
    graph, box = perceptron(rng, 1 + seed, 13, 7, 18, 1), random_box(rng, 1 + seed)
    expected = back_substitute(graph, box)
    assert expected < walk(graph, box, np.inf, 1).ceiling < expected + 1e-9


@pytest.mark.parametrize("seed", range(20))
def test_clipping_and_compaction_lose_no_state_above_the_threshold(seed):
    rng = np.random.default_rng(seed)
    graph, box = tangle(rng, width=9, outputs=1 + seed % 3), random_box(rng, 3)
    x = probes(rng, box, 4000)
    y = graph(x)
    threshold = np.quantile(y[:, 0], 0.9)
    leftovers = walk(graph, box, threshold, 60).leftovers
    for state, (value, *constraints) in zip(x, y, strict=True):
        if value > threshold and max(constraints, default=0) <= 0:
            assert any(left.box.contains(state) and value <= left.bound for left in leftovers)


def test_a_fixed_coordinate_is_never_split():
    graph = perceptron(np.random.default_rng(0), 3, 20, 20, 1)
    leftovers = walk(graph, Box(np.array([-1, 0.3, -1]), np.array([1, 0.3, 1])), -1e3, 5).leftovers
    assert {(left.kind, left.box.lower[1], left.box.upper[1]) for left in leftovers} == {
        (OPEN, 0.3, 0.3)
    }
