from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import linprog
from scipy.sparse import csr_array

from lyapcert.core.builder import Builder, affine_graph
from lyapcert.core.derivatives import weighted_gradient
from lyapcert.encoders.conditions.lyapunov import decrease
from lyapcert.encoders.dynamics import Flow
from lyapcert.engines.pwl.pieces import climb, maximize_ratios, parameter_gradients

COUNT = 15 + 5 + 20 + 4 + 4 + 1


def condition(rng, discrete, ratio):
    """A decrease graph with biases, a sparse stage, a shared slope and one guard row."""
    builder, parameters = Builder(3), rng.normal(size=COUNT)
    first = builder.affine(builder.input, np.ones((5, 3)), left=0.1)
    second = builder.affine(first, csr_array(np.ones((4, 5))), left=0.5)
    graph = builder.finish(builder.affine(second, np.ones((1, 4))))
    origins = [
        {"weight": np.arange(15), "bias": np.arange(15, 20)},
        {"weight": np.arange(20, 40), "bias": np.arange(40, 44), "left": np.full(4, 48)},
        {"weight": np.arange(44, 48)},
    ]
    stages = tuple(replace(s, origin=o) for s, o in zip(graph.stages, origins, strict=True))
    lyapunov = replace(graph, stages=stages)
    flow = Flow(0, affine_graph(rng.normal(size=(3, 3))), affine_graph(np.array([[1.0, 1, 0]])))
    builder = Builder(3)
    outputs = builder.call(decrease(lyapunov, flow, discrete, 0.1), builder.input)
    divisor = builder.affine(builder.call(lyapunov, builder.input), np.ones((1, 1)), 3, left=-1)
    divisor = builder.combine((1.0, divisor), bias=1.0)
    graph = builder.finish(outputs[:1], divisor[: int(ratio)], outputs[1:])
    x = rng.uniform(-1, 1, (40, 3))
    return graph.with_parameters(parameters), parameters, x[x[:, 0] + x[:, 1] < 0]


@pytest.mark.parametrize("size", [1, 2, 5])
def test_the_simplex_method_agrees_with_highs_on_optima_and_duals(size):
    rng = np.random.default_rng(size)
    walls = np.tile(np.vstack([np.eye(size), -np.eye(size)]), (10, 1, 1))
    normals = np.concatenate([rng.normal(size=(10, 20, size)), walls], 1)
    slack, top = rng.random(normals.shape[:2]), rng.normal(size=(10, 1 + size))
    moves, duals = maximize_ratios(top, np.eye(1, 1 + size).repeat(10, 0), normals, slack)
    for i in range(10):
        expected = linprog(-top[i, 1:], normals[i], slack[i], bounds=(None, None))
        assert moves[i] == pytest.approx(expected.x, abs=1e-8)
        assert duals[i] == pytest.approx(-expected.ineqlin.marginals, abs=1e-8)


@pytest.mark.parametrize("ratio", [False, True])
def test_a_climb_ends_higher_at_a_feasible_state_with_the_value_that_it_reports(ratio):
    graph, _, x = condition(np.random.default_rng(0), True, ratio)
    vertices = climb(graph, x, -np.ones(3), np.ones(3), ratio=ratio)
    start, end = (y[:, 0] / (y[:, 1] if ratio else 1) for y in (graph(x), graph(vertices.x)))
    assert vertices.value == pytest.approx(end)
    assert (end > start).all()
    assert (graph(vertices.x)[:, -1] < 1e-12).all()


@pytest.mark.parametrize("ratio", [False, True])
@pytest.mark.parametrize("discrete", [False, True])
def test_gradients_match_central_differences_of_the_maxima(discrete, ratio):
    rng = np.random.default_rng(1)
    graph, parameters, x = condition(rng, discrete, ratio)
    step = 1e-7 * rng.normal(size=COUNT)
    above, vertices, below = (
        climb(graph.with_parameters(parameters + s), x, -np.ones(3), np.ones(3), ratio=ratio)
        for s in (step, 0, -step)
    )
    predicted = parameter_gradients(graph, vertices, COUNT) @ step
    assert predicted == pytest.approx((above.value - below.value) / 2, rel=1e-4, abs=1e-13)


def test_the_summed_gradient_at_held_states_matches_central_differences():
    rng = np.random.default_rng(2)
    graph, parameters, x = condition(rng, False, True)
    weights, step = rng.normal(size=(len(x), 3)), 1e-7 * rng.normal(size=COUNT)
    gradient = weighted_gradient(graph, x, weights, COUNT)
    above, below = (graph.with_parameters(parameters + s)(x) for s in (step, -step))
    assert gradient @ step == pytest.approx(((above - below) * weights).sum() / 2, rel=1e-5)
