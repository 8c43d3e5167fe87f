"""The comparison with onnxruntime can fail, and does so only for a wrong import."""

import numpy as np
import pytest

from lyapcert.adapters.networks import cross_check
from lyapcert.adapters.onnx import read_network, runner
from lyapcert.adapters.onnx.operators import OPERATORS, activations
from lyapcert.core.errors import InputError
from lyapcert.core.sets import Box
from tests.support.models import mlp_model, random_mlp
from tests.support.sketches import Sketch


@pytest.mark.parametrize(
    ("dtype", "slope", "scale"),
    [(np.float16, 0.5, 1), (np.float32, 0.11, 1e-9), (np.float32, 0.11, 1e9), (float, 0.100001, 1)],
)
def test_a_wrong_operator_is_caught_at_any_scale(monkeypatch, dtype, slope, scale):
    def wrong(tape, x, *, alpha=0.0):
        return activations.leaky_relu(tape, x, alpha=slope)

    monkeypatch.setitem(OPERATORS, "LeakyRelu", wrong)
    model = random_mlp([2, 4, 1], activation="LeakyRelu", bias=False, dtype=dtype, scale=scale)
    with pytest.raises(InputError, match="where onnxruntime gives"):
        read_network(model)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, float])
def test_overflow_underflow_and_cancellation_reject_no_import(dtype):
    limits, rng = np.finfo(dtype), np.random.default_rng(0)
    for _ in range(25):
        scales = 2.0 ** rng.uniform(limits.minexp - limits.nmant, limits.maxexp - 3, 2)
        first = np.tile(scales[0] * rng.uniform(-1, 1, (3, 2)), (2, 1))
        second = scales[1] * np.array([[1, 1, 1, -1, -1, -1 + limits.eps]])
        assert read_network(mlp_model([first, second], dtype=dtype)).graph.kinks == 6


def test_cancellation_inside_a_folded_weight_rejects_no_import():
    s = Sketch((1, 1))
    weight = s.Sub(s.Add([[1.0]], 1e9), 1e9)
    assert read_network(s.model(s.MatMul("x", weight))).graph([2.0]).tolist() == [2]


def test_the_runner_rounds_to_the_models_type_and_follows_tuning():
    network = read_network(mlp_model([[[1.0, 0.0]]], dtype=np.float32))
    assert runner(network)([0.1, 7]).tolist() == [float(np.float32(0.1))]
    assert runner(network.with_parameters(np.array([0.0, 2.0])))([0.1, 7]).tolist() == [14]


def test_the_runner_takes_one_sample_of_a_fixed_batch():
    s = Sketch((8, 2))
    assert runner(read_network(s.model(s.Neg("x"))))([1, 2]).tolist() == [-1, -2]


def test_a_model_that_no_runtime_runs_is_still_read_and_in_silence(capfd):
    s = Sketch((1, 1, 2, 1), opset=6)
    network = read_network(s.model(s.Gemm("x", [[1.0], [2.0]], [0.5], broadcast=1)))
    assert network.graph([1, 1]).tolist() == [3.5]
    assert runner(network) is None and not cross_check(network, np.ones(2))
    assert capfd.readouterr() == ("", "")


def test_the_reference_evaluator_checks_what_onnxruntime_cannot_load(monkeypatch):
    s = Sketch((1, 1, 3), float)
    model = s.model(s.Relu(s.Conv("x", np.ones((1, 1, 2)))))
    assert runner(read_network(model))([1, 2, -7]).tolist() == [3, 0]
    monkeypatch.setitem(OPERATORS, "Relu", OPERATORS["Abs"])
    with pytest.raises(InputError, match="where ONNX's reference evaluator gives"):
        read_network(model)


def test_a_misreading_far_from_the_origin_is_caught_on_the_region(monkeypatch):
    monkeypatch.setitem(OPERATORS, "Min", lambda tape, x, limit: x)
    s = Sketch((1, 2))
    network = read_network(s.model(s.Min("x", 1e4)))
    assert cross_check(network, Box(np.full(2, -1e4), np.full(2, 1e4)))
    for where in (Box(np.zeros(2), np.array([1, 1.1e4])), np.array([2e4, 0])):
        with pytest.raises(InputError, match="where onnxruntime gives 10000;"):
            cross_check(network, where)
