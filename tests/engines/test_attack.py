import numpy as np

from lyapcert.core.budget import Budget
from lyapcert.core.builder import Builder
from lyapcert.core.rational import evaluate_exactly
from lyapcert.core.sets import Box
from lyapcert.engines.attack import attack_group
from lyapcert.engines.joining import join
from tests.support.optima import at_most
from tests.support.tangles import perceptron, random_box

BOX = Box(-np.ones(40), np.ones(40))


def attack(queries, budget, level=0):
    (group,) = join(queries)
    return attack_group(queries, group, budget, level)


def closeness(centre):
    """Minus the 1-norm of x - centre, and then x[0]."""
    builder = Builder(len(centre))
    distances = builder.combine((1.0, builder.input), bias=-centre, left=-1.0)
    return builder.finish(builder.affine(distances, -np.ones((1, len(centre)))), builder.input[:1])


def test_gradients_find_a_region_that_samples_miss():
    graph = closeness(np.linspace(-0.5, 0.5, 40))
    queries = [at_most(graph, BOX, [1, 0], [level]) for level in (0.1, -0.2)]
    found = attack(queries, Budget())
    assert found.index == 1
    assert evaluate_exactly(queries[1].graph, found.witness.x)[0] == found.witness.value > 0


def test_constraints_are_respected():
    graph = closeness(np.zeros(40))
    reachable, out_of_reach = (at_most(graph, BOX, np.eye(2), [-0.6, x0]) for x0 in (-0.3, -0.7))
    assert attack([reachable], Budget()).witness.x[0] <= -0.3
    assert attack([out_of_reach], Budget(), level=1) is None


def test_queries_on_one_box_share_their_network():
    rng = np.random.default_rng(0)
    graph, other = perceptron(rng, 40, 7, 2), random_box(rng, 40)
    copy = Box(BOX.lower.copy(), BOX.upper.copy())
    boxes, rows = (BOX, other, copy), rng.normal(size=(3, 2, 2))
    queries = [at_most(graph, box, row, [1, 2]) for box, row in zip(boxes, rows, strict=True)]
    shared, alone = join(queries)
    assert (list(shared.conditions), list(alone.conditions)) == ([0, 2], [1])
    assert shared.graph.kinks == 7
    x = BOX.sample(rng, 5)
    for index, conditions in shared.conditions.items():
        np.testing.assert_allclose(
            shared.graph(x) @ conditions.T, queries[index].graph(x) * [1, -1]
        )
