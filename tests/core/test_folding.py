import numpy as np
import pytest
from scipy.sparse import diags_array

from lyapcert.core.arrays import dense
from lyapcert.core.builder import Builder, affine_graph, compose
from lyapcert.core.folding import fold
from lyapcert.core.rational import exact_trace, rationals
from lyapcert.encoders.transforms.tangent import call_with_tangent
from tests.support.tangles import tangle


@pytest.mark.parametrize("seed", range(12))
def test_each_true_input_is_within_the_stated_error_of_the_folded_one(seed):
    rng = np.random.default_rng(seed)
    graph = tangle(rng, stages=5)
    folded = fold(graph)
    before, values = exact_trace(graph, rng.normal(size=3))
    true = np.concatenate([before[folded.signals], values[graph.outputs]])
    parts = folded.graph.stages, folded.graph.spans, folded.weight_errors, folded.bias_errors
    for stage, span, weight_error, bias_error in zip(*parts, strict=True):
        operand = values[folded.signals[stage.reads]]
        z = rationals(dense(stage.weight)).dot(operand) + rationals(stage.bias)
        allowed = rationals(dense(weight_error)).dot(abs(operand)) + rationals(bias_error)
        assert (abs(z - true[span]) <= allowed).all()
        assert (allowed < 1e-9).all()
    assert all(stage.bends.all() for stage in folded.graph.stages[:-1])


@pytest.mark.parametrize("seed", range(4))
def test_a_gated_graph_keeps_its_function(seed):
    rng = np.random.default_rng(seed)
    builder = Builder(3)
    graph = builder.finish(*call_with_tangent(builder, tangle(rng), *[builder.input] * 2))
    x = rng.normal(size=(20, 3))
    np.testing.assert_allclose(fold(graph).graph(x), graph(x), atol=1e-10)


def test_weights_that_cancel_in_float64_keep_their_error():
    graph = compose(
        affine_graph(np.array([[1.0], [1e-20], [1.0]])), affine_graph(np.array([[1.0, 1.0, -1.0]]))
    )
    folded = fold(graph)
    assert abs(folded.graph.stages[0].weight[0, 0] - 1e-20) <= folded.weight_errors[0][0, 0]


def test_sparse_weights_stay_sparse():
    band = affine_graph(diags_array([1.0, 2.0], offsets=[0, 1], shape=(5000, 5000), format="csr"))
    (stage,) = fold(compose(band, band)).graph.stages
    assert stage.weight.nnz == 3 * 5000 - 3


def test_constants_and_inputs_may_be_outputs():
    builder = Builder(2)
    graph = builder.finish(builder.constant(np.array([3.0])), builder.input[::-1])
    assert fold(graph).graph([1.0, 2.0]).tolist() == [3.0, 2.0, 1.0]
