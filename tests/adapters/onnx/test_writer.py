"""Graphs written as ONNX are the same function, to other tools and to us."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from scipy.sparse import eye_array

from lyapcert.adapters.onnx import model_from_graph, read_network
from lyapcert.core.builder import Builder, affine_graph
from lyapcert.core.errors import InputError
from lyapcert.core.expressions import Expression, functions
from lyapcert.core.functions import FUNCTIONS
from lyapcert.core.graph import Graph
from lyapcert.core.rational import evaluate_exactly
from lyapcert.core.units import Gated
from tests.support.models import random_mlp
from tests.support.sketches import run_model
from tests.support.tangles import tangle


def assert_written_exactly(graph):
    model = model_from_graph(graph)
    onnx.checker.check_model(model, full_check=True)
    x = np.random.default_rng(0).standard_normal((5, graph.inputs))
    for (y,) in (run_model(model, {"x": x}), ReferenceEvaluator(model).run(None, {"x": x})):
        np.testing.assert_allclose(y, graph(x), rtol=1e-9, atol=1e-9)
    again = read_network(model).graph
    assert evaluate_exactly(again, x[0]).tolist() == evaluate_exactly(graph, x[0]).tolist()


@pytest.mark.parametrize("seed", range(15))
def test_a_graph_with_skips_and_any_slopes_is_written_exactly(seed):
    assert_written_exactly(tangle(np.random.default_rng(seed)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_chain_is_written_as_a_chain(dtype):
    graph = read_network(random_mlp([2, 4, 3, 1], activation="LeakyRelu")).graph
    model = model_from_graph(graph, dtype)
    assert [node.op_type for node in model.graph.node] == ["Gemm", "LeakyRelu"] * 2 + ["Gemm"]
    network = read_network(model)
    assert {tensor.dtype for tensor in network.tensors} == {np.dtype(dtype)}
    assert network.graph([1, -2]) == pytest.approx(graph([1, -2]), abs=100 * network.roundoff)


def test_a_slope_that_float32_cannot_hold_is_not_rounded():
    builder = Builder(1)
    assert_written_exactly(builder.finish(builder.affine(builder.input, -np.eye(1), left=0.1)))


def test_constants_fractions_and_repeated_outputs_are_written_exactly():
    builder = Builder(2)
    constants = builder.constant(np.array([Fraction(1, 3), 1 + Fraction(1, 2**200)], object))
    assert_written_exactly(builder.finish(builder.input[::-1], constants, builder.input))
    assert_written_exactly(Graph(2, (), np.arange(2)))


def test_a_large_sparse_stage_stays_small():
    graph = affine_graph((eye_array(1100) + 2 * eye_array(1100, k=1)).tocsr(), 0.5)
    assert model_from_graph(graph).ByteSize() < 100_000
    assert_written_exactly(graph)


@pytest.mark.parametrize("change", [{"unit": Gated(*np.ones((2, 1)), [0])}, {"irrational": True}])
def test_a_graph_with_no_exact_form_is_refused(change):
    graph = affine_graph(np.eye(1))
    with pytest.raises(InputError, match="no exact form"):
        model_from_graph(replace(graph, stages=(replace(graph.stages[0], **change),)))


@pytest.mark.parametrize("elementary", [False, True])
@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_smooth_units_and_products_are_written(function, elementary):
    builder = Builder(2)
    x, y = (Expression.of(builder, signals) for signals in (builder.input, builder.input[::-1]))
    graph = builder.finish(((x * x + 0.25).apply(function) * (x - y) / 3 - y).signals)
    model, states = model_from_graph(graph, elementary=elementary), np.array([[0.5, -1], [0, 0.25]])
    onnx.checker.check_model(model, full_check=True)
    np.testing.assert_allclose(read_network(model).graph(states), graph(states), 1e-14)
    (theirs,) = ReferenceEvaluator(model).run(None, {"x": states})
    np.testing.assert_allclose(theirs, graph(states), 1e-6)


def test_a_sum_of_squares_stays_zero_at_the_origin_when_it_is_read_back_and_trained():
    features, builder = read_network(random_mlp([2, 4, 3], activation="Tanh")).graph, Builder(2)
    here, there = (
        Expression.of(builder, builder.call(features, x))
        for x in (builder.input, builder.constant(np.zeros(2)))
    )
    graph = builder.finish(
        builder.affine(functions().square(here - there).signals, np.ones((1, 3)))
    )
    model = model_from_graph(graph)
    x = np.array([[0, 0], [1, -2.0]])
    np.testing.assert_allclose(run_model(model, {"x": x})[0], graph(x), atol=1e-14)
    network = read_network(model)
    assert len(network.graph.stages) == len(graph.stages)
    assert [t.shape for t in network.tensors if t.trainable] == [(4, 2), (4,), (3, 4), (3,)]
    trained = network.with_parameters(network.parameters**3).graph(x)
    assert trained[0] == 0 < trained[1]
