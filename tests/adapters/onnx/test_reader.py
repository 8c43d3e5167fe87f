"""Inputs, batches, types and provenance."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from lyapcert.adapters.onnx import read_network, runner, updated_model
from lyapcert.core.errors import InputError
from tests.support.models import random_mlp
from tests.support.sketches import Sketch, run_model


def with_batch(shape):
    s = Sketch(shape)
    hidden = s.Max(s.Gemm("x", s.random(2, 6), s.random(6)), np.zeros((8, 6)))
    return s.model(s.ReduceMean(s.Reshape(hidden, [8, 3, 2]), [1], keepdims=0))


@pytest.mark.parametrize(("dtype", "bits"), [(np.float16, 11), (np.float32, 24), (float, 53)])
def test_a_perceptron_has_one_stage_for_each_layer_in_any_type(dtype, bits):
    model = random_mlp([3, 8, 4, 2], activation="LeakyRelu", slope=-1.5, dtype=dtype)
    network = read_network(model)
    x = np.random.default_rng(0).standard_normal((9, 3)).astype(dtype)
    assert [stage.size for stage in network.graph.stages] == [8, 4, 2]
    assert network.roundoff == 2.0**-bits
    assert network.graph(x) == pytest.approx(run_model(model, {"x": x})[0], abs=2.0 ** (7 - bits))


@pytest.mark.parametrize(
    ("shape", "inputs"),
    [([4], None), (["N", 4], None), ([-1, 4], 7), ([None, 1, 4], None), (["n"], 4), (None, 4)],
)
def test_the_batch_axis_may_be_absent_or_symbolic(shape, inputs):
    s = Sketch()
    s.inputs["x"] = shape
    graph = read_network(s.model(s.MatMul("x", np.ones((4, 1)))), inputs=inputs).graph
    assert graph([1, 2, 3, 4]).tolist() == [10]


def test_an_open_size_needs_the_hint():
    s = Sketch(("N", "n"))
    model = s.model(s.Abs("x"))
    assert read_network(model, inputs=3).graph.inputs == 3
    with pytest.raises(InputError, match=r"input 'x'.*size is open"):
        read_network(model)


@pytest.mark.parametrize("inputs", [None, 2])
def test_a_fixed_batch_is_read_as_one_sample(inputs):
    model = with_batch((8, 2))
    network = read_network(model, inputs=inputs)
    x = np.random.default_rng(0).standard_normal((8, 2)).astype(np.float32)
    assert (network.graph.kinks, network.model.batch) == (6, 8)
    assert network.graph(x) == pytest.approx(run_model(model, {"x": x})[0], abs=1e-6)
    tuned = network.with_parameters(2 * network.parameters)
    assert tuned.graph(x) == pytest.approx(run_model(updated_model(tuned), {"x": x})[0], abs=1e-5)


def test_the_hint_can_ask_for_the_whole_tensor():
    assert read_network(with_batch((8, 2)), inputs=16).graph.inputs == 16


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s: s.Sub("x", s.Mul(s.ReduceMean("x", [0]), 1e-30)), "mixes the samples"),
        (lambda s: s.Add("x", s.random(3, 2)), "treats each sample"),
    ],
)
def test_an_axis_whose_rows_are_not_samples_is_no_batch(build, message):
    s = Sketch((3, 2))
    model = s.model(build(s))
    assert read_network(model).graph.inputs == 6
    with pytest.raises(InputError, match=message):
        read_network(model, inputs=2)


def test_inputs_and_outputs_are_flattened_and_joined_in_order():
    s = Sketch(("N", 2))
    s.inputs["u"] = ["N", 1, 1]
    network = read_network(s.model(s.Neg("u"), "x"))
    assert network.graph([1, 2, 3]).tolist() == [-3, 1, 2]
    ports = [(port.name, port.shape) for port in network.model.inputs + network.model.outputs]
    assert ports == [("x", (1, 2)), ("u", (1, 1, 1)), ("t0_0", (1, 1, 1)), ("x", (1, 2))]


def test_a_local_function_is_inlined():
    s = Sketch()
    model = s.model(s.Twice(s.Twice("x", domain="mine"), domain="mine"))
    body = [helper.make_node("Add", ["a", "a"], ["b"])]
    model.functions.append(
        helper.make_function("mine", "Twice", "a", "b", body, model.opset_import)
    )
    model.opset_import.append(helper.make_opsetid("mine", 1))
    network = read_network(model)
    assert network.graph([1, 2, 3, 4]).tolist() == [4, 8, 12, 16]
    assert updated_model(network) == model


def shifted_network():
    """Return clip(2 (f(x) - f(centre))) / 3, where both calls share the weights."""
    s = Sketch(("N", 2))
    stored = s.Constant(value=numpy_helper.from_array(s.random(3, 2).astype(np.float16)))
    weight = s.Transpose(s.Cast(stored, to=TensorProto.FLOAT))
    names = {"weight": stored} | {
        role: s.store(numbers)
        for role, numbers in {
            "bias": np.zeros(3),
            "slope": np.ones(3),
            "centre": s.random(1, 2),
            "scale": 2.0,
            "limit": -9.0,
            "divisor": 3.0,
        }.items()
    }
    here, there = (
        s.PRelu(s.Add(s.MatMul(x, weight), names["bias"]), names["slope"])
        for x in ("x", names["centre"])
    )
    clipped = s.Clip(s.Mul(s.Sub(here, there), names["scale"]), names["limit"])
    return s.model(s.Div(clipped, names["divisor"])), names


def test_tensors_say_what_is_a_layer_and_omit_what_cannot_be_tuned():
    model, names = shifted_network()
    roles = {name: role for role, name in names.items()}
    found = {roles[tensor.name]: tensor.trainable for tensor in read_network(model).tensors}
    assert found == {"weight": True, "bias": True, "slope": False, "centre": False, "scale": False}


def test_tuning_keeps_shared_weights_tied_and_the_model_otherwise_unchanged():
    model, names = shifted_network()
    stored = model.SerializeToString()
    network = read_network(model)
    rng = np.random.default_rng(1)
    tuned = network.with_parameters(rng.standard_normal(len(network.parameters)))
    (centre,) = (tuned.parameters[t.span] for t in tuned.tensors if t.name == names["centre"])
    updated = updated_model(tuned)
    x = rng.standard_normal((7, 2)).astype(np.float32)

    assert tuned.graph(centre).tolist() == [0, 0, 0]
    assert tuned.graph(x) == pytest.approx(run_model(updated, {"x": x})[0], abs=1e-5)
    assert read_network(updated).parameters.tolist() == tuned.parameters.tolist()
    assert updated.graph.node[1:] == model.graph.node[1:]
    assert model.SerializeToString() == updated_model(network).SerializeToString() == stored


def test_a_tensor_stored_as_a_list_of_floats_can_be_updated():
    s = Sketch((1, 1))
    model = s.model(s.Mul("x", "w"))
    model.graph.initializer.append(helper.make_tensor("w", TensorProto.FLOAT, [1], [2.0]))
    updated = updated_model(read_network(model).with_parameters(np.array([5.0])))
    assert run_model(updated, {"x": np.ones((1, 1), np.float32)})[0].item() == 5


def test_gemm_keeps_leading_axes_from_opset_29_and_a_later_opset_is_refused():
    s = Sketch((1, 1, 2), opset=29)
    model = s.model(s.ReduceSum(s.Gemm("x", [[1.0, 0.0], [-1.0, 0.0]], transB=1), [1]))
    assert read_network(model).graph([1, 0]).tolist() == [1, -1]
    model.opset_import[0].version = 30
    with pytest.raises(InputError, match="opset 30 of ONNX is newer"):
        read_network(model)


def test_an_unsupported_node_matters_only_if_an_output_needs_its_numbers():
    s = Sketch((1, 2))
    noise = s.Add("x", s.RandomNormalLike("x"))
    action = s.Expand(s.Neg("x"), s.Shape(noise))
    model = s.model(action, s.Relu(noise))
    for output in (0, action):
        assert read_network(model, output=output).graph([1, 2]).tolist() == [-1, -2]
    with pytest.raises(InputError, match=r"^the ONNX model: node 't0_0' \(RandomNormalLike\)"):
        read_network(model)
    with pytest.raises(InputError, match=f"no output 'u'; choose one of '{action}'"):
        read_network(model, output="u")


def test_a_scikit_learn_pipeline_is_read():
    s = Sketch(("N", 2))
    scaled = s.Scaler("x", offset=[1.0, 2.0], scale=[2.0, 0.5], domain="ai.onnx.ml")
    line = {"coefficients": [1.0, 2.0, 3.0, 4.0], "intercepts": [0.5, 0.0], "targets": 2}
    model = s.model(s.LinearRegressor(scaled, domain="ai.onnx.ml", **line))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    network = read_network(model)
    assert network.graph([3, 4]).tolist() == runner(network)([3, 4]).tolist() == [6.5, 16]


def test_declared_shapes_size_open_axes_and_must_match_the_others():
    s = Sketch(("N", 2))
    s.inputs["u"] = [1, 1]
    model = s.model(s.Add("x", "u"))
    graph = read_network(model, shapes=[(2, 2), (1, 1)]).graph
    assert graph([1, 2, 3, 4, 10]).tolist() == [11, 12, 13, 14]
    for shapes in ([(1, 1), (1, 2)], [(2,), (1, 1)], [(1, 3)]):
        with pytest.raises(InputError, match="shape"):
            read_network(model, shapes=shapes)
