import numpy as np
import pytest
import torch
from scipy.sparse import csr_array

from lyapcert.adapters.torch.evaluation import GraphModule
from lyapcert.core.builder import Builder
from lyapcert.core.errors import InputError
from lyapcert.core.expressions import Expression
from lyapcert.core.functions import FUNCTIONS
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.units import TwoSlope
from lyapcert.encoders.transforms.tangent import call_with_tangent

COUNT = 20


def tunable_graph(rng):
    """A dense stage and a sparse one with a skip connection, with tied and frozen numbers."""

    def stage(reads, weight, size):
        stored = weight.size if isinstance(weight, np.ndarray) else weight.nnz
        sizes = {"weight": stored, "bias": size, "left": size}
        origin = {name: rng.integers(-1, COUNT, count) for name, count in sizes.items()}
        return Stage(
            reads,
            weight,
            rng.normal(size=size),
            TwoSlope(*rng.normal(size=(2, size))),
            origin=origin,
        )

    sparse = csr_array(rng.normal(size=(2, 7)) * (rng.random((2, 7)) < 0.7))
    stages = stage(np.arange(3), rng.normal(size=(4, 3)), 4), stage(np.arange(7), sparse, 2)
    return Graph(3, stages, np.array([8, 7]))


def with_derivative(graph):
    builder = Builder(graph.inputs)
    return builder.finish(*call_with_tangent(builder, graph, builder.input, builder.input[::-1]))


@pytest.mark.parametrize("seed", range(5))
def test_every_signal_matches_numpy_under_new_parameters(seed):
    rng = np.random.default_rng(seed)
    graph, x = with_derivative(tunable_graph(rng)), rng.normal(size=(6, 3))
    parameters = rng.normal(size=COUNT)
    traced = GraphModule(graph).trace(torch.tensor(x), torch.tensor(parameters))
    for ours, expected in zip(traced, graph.with_parameters(parameters).trace(x), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-12)


def test_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    module = GraphModule(with_derivative(tunable_graph(rng)))
    arguments = [torch.tensor(rng.normal(size=s), requires_grad=True) for s in [(2, 3), COUNT]]
    assert torch.autograd.gradcheck(module, arguments)


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_smooth_units_and_products_match_numpy_with_their_gradients(function):
    rng, builder = np.random.default_rng(1), Builder(3)
    y = Expression.of(builder, builder.call(tunable_graph(rng), builder.input))
    graph = builder.finish((y * (y * y / 50 + 0.5).apply(function)).signals)
    x, parameters = rng.normal(size=(2, 2, 3)) / 4, rng.normal(size=COUNT) / 4
    ours = GraphModule(graph).float()(torch.tensor(x).float())
    np.testing.assert_allclose(ours, graph(x), rtol=1e-3, atol=1e-5)
    arguments = [torch.tensor(array, requires_grad=True) for array in (x, parameters)]
    assert torch.autograd.gradcheck(GraphModule(graph), arguments, fast_mode=True)


def test_a_smooth_stage_gives_the_range_of_its_slopes_or_is_refused():
    builder = Builder(1)
    y = Expression.of(builder, builder.input).apply(FUNCTIONS["sigmoid"])
    module = GraphModule(builder.finish((y * y).signals))
    _, least, most = module.stage_numbers(0, torch.empty(0))
    assert -1e-9 < least <= 0 and 0.25 <= most < 0.25 + 1e-9
    with pytest.raises(InputError, match="slope of square has no bound"):
        module.stage_numbers(1, torch.empty(0))
