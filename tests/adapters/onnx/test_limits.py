"""Small files that ask for huge resources are refused before they get them."""

import gzip
import tracemalloc

import numpy as np
import pytest
from onnx import TensorProto, helper

from lyapcert.adapters.onnx import limits, read_network, updated_model
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError, OutOfTime
from tests.support.sketches import Sketch, run_model

HUGE = 10**6


def assert_refused_in_little_memory(source):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="more than the limit"):
            read_network(source)
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()


def squared_again_and_again(s):
    number = s.store(1 + 2.0**-20)
    for _ in range(40):
        number = s.Mul(number, number)
    return s.Mul("x", number)


def image(s, side):
    return s.Expand("x", [1, 1, side, side])


BOMBS = {
    "ConstantOfShape": lambda s: s.ConstantOfShape([HUGE, HUGE]),
    "empty ConstantOfShape": lambda s: s.ConstantOfShape([0, HUGE, HUGE]),
    "Expand": lambda s: s.Expand("x", [HUGE, HUGE]),
    "Tile": lambda s: s.Tile("x", [HUGE, HUGE]),
    "Range": lambda s: s.Range(0, 2**60, 1),
    "Pad": lambda s: s.Pad("x", [0, HUGE**2, 0, -(HUGE**2)]),
    "Concat": lambda s: s.Concat(*[s.Expand("x", [HUGE, 1])] * 1000, axis=0),
    "Gather": lambda s: s.Gather(s.Expand("x", [1, HUGE]), s.Expand([0], [HUGE])),
    "broadcast": lambda s: s.Add(s.Expand("x", [HUGE, 1]), s.Expand("x", [1, HUGE])),
    "Relu": lambda s: s.Relu(image(s, 8000)),
    "Mul": lambda s: s.Mul(image(s, 8000), 2.0),
    "Max": lambda s: s.Max(image(s, 8000), 2.0),
    "MatMul": lambda s: s.MatMul(image(s, 2000), s.ConstantOfShape([2000, 2000])),
    "MaxPool": lambda s: s.MaxPool(image(s, 2000), kernel_shape=[500, 500]),
    "Conv": lambda s: s.Conv(image(s, 1), np.ones((1, 1, 1, 1)), pads=[HUGE] * 4),
    "digits": squared_again_and_again,
}


@pytest.mark.parametrize("build", BOMBS.values(), ids=BOMBS)
def test_an_operator_cannot_outgrow_the_limits(build):
    s = Sketch((1, 1))
    assert_refused_in_little_memory(s.model(build(s)))


@pytest.mark.parametrize("shape", [(1, HUGE, HUGE), (1, 8000, 8000)])
def test_a_huge_declared_input_is_refused(shape):
    assert_refused_in_little_memory(Sketch(shape).model("x"))


def test_a_huge_declared_tensor_is_refused():
    s = Sketch()
    model = s.model(s.Add("x", "w"))
    model.graph.initializer.add(name="w", dims=[HUGE, HUGE], data_type=TensorProto.FLOAT)
    assert_refused_in_little_memory(model)


def test_a_compressed_bomb_and_a_huge_file_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BYTES", 2**22)
    (tmp_path / "bomb.onnx.gz").write_bytes(gzip.compress(bytes(2**20)) * 500)
    assert_refused_in_little_memory(tmp_path / "bomb.onnx.gz")
    with (tmp_path / "huge.onnx").open("wb") as file:
        file.truncate(limits.BYTES + 1)
    assert_refused_in_little_memory(tmp_path / "huge.onnx")


@pytest.mark.parametrize("recursive", [False, True])
def test_functions_that_multiply_or_recurse_are_refused(recursive, monkeypatch):
    monkeypatch.setattr(limits, "NODES", 5000)
    s = Sketch()
    model = s.model(s.F0("x", domain="mine"))
    for level in range(40):
        callee = "F0" if recursive else f"F{level + 1}"
        body = [helper.make_node(callee, [a], [b], domain="mine") for a, b in ("ab", "bc")]
        model.functions.append(helper.make_function("mine", f"F{level}", "a", "c", body, []))
    assert_refused_in_little_memory(model)


def test_a_long_reading_stops_with_the_budget_and_a_short_one_ends(monkeypatch):
    s = Sketch()
    model = s.model(s.Relu("x"))
    with Budget(deadline=0).applied():
        monkeypatch.setattr(limits, "GRACE_SECONDS", 60)
        assert read_network(model).graph.kinks == 4
        monkeypatch.setattr(limits, "GRACE_SECONDS", -1)
        with pytest.raises(OutOfTime, match="time ran out while reading the ONNX model"):
            read_network(model)


@pytest.mark.parametrize("weight_first", [False, True])
def test_a_large_matrix_is_held_once_and_raises_the_limits(weight_first, monkeypatch):
    s = Sketch((1, 2, 512))
    weight, x = s.store(s.random(512, 512)), s.random(1, 2, 512).astype(np.float32)
    y = (
        s.MatMul(weight, s.Transpose("x", perm=[0, 2, 1]))
        if weight_first
        else s.MatMul("x", weight)
    )
    monkeypatch.setattr(limits, "WEIGHTS", 300_000)
    monkeypatch.setattr(limits, "ALL_ELEMENTS", 10_000)
    network = read_network(s.model(s.Relu(y)))
    first, second, _ = network.graph.stages
    assert first.weight is second.weight and network.tensors[0].trainable
    tuned = network.with_parameters(network.parameters[::-1])
    (theirs,) = run_model(updated_model(tuned), {"x": x})
    assert tuned.graph(x.ravel()) == pytest.approx(theirs.ravel(), abs=1e-3)
