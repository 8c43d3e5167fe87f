"""Smooth operators and products of signals: their values, and the size of their graphs."""

import os
from fractions import Fraction

import numpy as np
import pytest
from flint import arb, ctx, fmpq

from lyapcert.adapters.onnx import read_network, updated_model
from lyapcert.core.balls import Undefined, evaluate_in_balls
from lyapcert.core.errors import InputError
from lyapcert.core.units import Product, Smooth
from tests.support.sketches import Sketch, run_model

ACTIVATIONS = "Sin Cos Tan Atan Tanh Sigmoid Exp Erf Softplus Elu Selu Celu Gelu Mish HardSwish"


def positive(s):
    return s.Add(s.Mul("x", "x"), 0.5)


def cholesky_form(s):
    factor = s.Exp(s.random(4, 4))
    return s.Mul(s.MatMul("x", s.MatMul(factor, s.Transpose(factor))), "x")


FORMS = {
    kind: lambda s, kind=kind: getattr(s, kind)(s.Gemm("x", s.random(4, 3), s.random(3)))
    for kind in [*ACTIVATIONS.split(), "Softsign", "Sinh", "Cosh", "ReduceL2", "ReduceSumSquare"]
} | {
    "Log and Sqrt": lambda s: s.Log(s.Sqrt(positive(s))),
    "quotients": lambda s: s.Div(s.Reciprocal(positive(s)), s.Cosh("x")),
    "powers": lambda s: s.Pow(positive(s), [3.0, -2.0, 0.3, -1.25]),
    "whole powers": lambda s: s.Pow("x", [0, 1, 5, -1]),
    "a varying exponent": lambda s: s.Pow(positive(s), "x"),
    "Gelu by tanh": lambda s: s.Gelu("x", approximate="tanh"),
    "Elu and Celu": lambda s: s.Celu(s.Elu("x", alpha=0.3), alpha=1.7),
    "SiLU": lambda s: s.Mul("x", s.Sigmoid("x")),
    "outer product": lambda s: s.MatMul(s.Transpose("x"), s.Sin("x")),
    "inner product": lambda s: s.Einsum("x", s.Tanh("x"), equation="bi,bi->b"),
    "quadratic form": lambda s: s.Einsum("x", s.random(4, 4), "x", equation="bi,ij,bj->b"),
    "implicit sums": lambda s: s.Einsum(s.Sin("x"), s.random(4, 3), "x", equation="bj,jz,ba"),
    "lone indices": lambda s: s.Einsum("x", s.random(2, 3), "x", equation="bi,jk,bl->kl"),
    "a later factor": lambda s: s.Mul(s.MatMul("x", s.random(4, 4)), s.Relu("x")),
    "half constant": lambda s: s.Mul(
        s.Concat("x", [[2.0]], axis=1), s.Concat([[3.0]], "x", axis=1)
    ),
    "LayerNormalization": lambda s: s.LayerNormalization("x", s.random(4), s.random(4)),
    "ReduceProd": lambda s: s.ReduceProd("x"),
    "computed weights": cholesky_form,
}


def read(build, shape=(1, 4), **options):
    sketch = Sketch(shape, **options)
    return read_network(sketch.model(build(sketch)))


def kinds(graph):
    units = [stage.unit for stage in graph.stages]
    return [u.function.name if isinstance(u, Smooth) else type(u).__name__ for u in units]


@pytest.mark.parametrize("build", FORMS.values(), ids=FORMS)
def test_a_form_matches_onnxruntime_before_and_after_its_weights_change(build):
    s = Sketch(opset=20)
    network = read_network(s.model(build(s)))
    assert network.graph.smooth
    for version in (network, network.with_parameters(1.25 * network.parameters)):
        for x in s.random(3, 1, 4).astype(np.float32):
            theirs = run_model(updated_model(version), {"x": x})[0].ravel()
            assert version.graph(x[0]) == pytest.approx(theirs, rel=1e-4, abs=1e-5)


def test_no_stage_is_wasted():
    def layer(s):
        return s.Gemm("x", s.random(4, 4), s.random(4))

    assert kinds(read(lambda s: s.Sigmoid(s.Tanh(layer(s)))).graph) == ["tanh", "sigmoid"]
    assert kinds(read(lambda s: s.Pow(layer(s), 2.0)).graph) == ["square"]
    assert kinds(read(lambda s: s.Mul(*[layer(s)] * 2)).graph) == ["square"]
    assert kinds(read(lambda s: s.Mul("x", layer(s))).graph) == ["Product"]
    assert read(lambda s: s.Elu(layer(s))).graph.kinks == 4


def test_one_sample_of_a_fixed_batch_keeps_its_own_factors():
    graph = read(lambda s: s.Mul("x", s.Neg("x")), (3, 2)).graph
    assert graph([2, 3]).tolist() == [-4, -9]
    assert isinstance(graph.stages[-1].unit, Product)


def test_weights_computed_by_smooth_functions_leave_a_network_piecewise_linear():
    graph = read(lambda s: s.Add(s.Mul("x", s.Softplus(1.0)), s.Tanh(2.0)), (1, 1)).graph
    assert graph.irrational and not graph.smooth
    (weight,) = graph.stages[0].exact["weight"]
    with ctx.workprec(400):
        assert abs(arb(fmpq(*weight.as_integer_ratio())) - arb(1).exp().log1p()) < arb(2) ** -300
    assert graph([2]) == pytest.approx(2 * np.log1p(np.e) + np.tanh(2), 1e-15)
    exact = read(lambda s: s.Div("x", s.Sqrt(9.0)), (1, 1)).graph
    assert not exact.irrational and exact.stages[0].exact["weight"] == [Fraction(1, 3)]


def test_a_smooth_network_holds_its_value_at_zero_as_units_and_not_as_rounded_numbers():
    def build(s):
        return s.Sub(s.Sqrt(s.Add(s.Mul("x", "x"), 2.0)), s.Sqrt(2.0))

    assert not read(build).graph.irrational


def test_what_is_undefined_names_its_node():
    with pytest.raises(Undefined, match=r"division in node 't0_0' \(Div\) of the ONNX model"):
        evaluate_in_balls(read(lambda s: s.Div(1.0, "x"), (1, 1)).graph, [0])
    with pytest.raises(InputError, match=r"log in node 't0_0' .* is undefined"):
        read(lambda s: s.Mul("x", s.Log(-1.0)))


@pytest.mark.parametrize(("kind", "other"), [("Sin", "Tanh"), ("Mul", "Add"), ("Gelu", "Relu")])
def test_the_runtime_would_catch_a_misreading(kind, other, monkeypatch):
    from lyapcert.adapters.onnx.operators import OPERATORS

    monkeypatch.setitem(OPERATORS, kind, OPERATORS[other])
    with pytest.raises(InputError, match="where onnxruntime gives"):
        read(lambda s: getattr(s, kind)(*["x"] * (1 + (kind == "Mul"))), opset=20)


def random_model(seed):
    """Layers, activations and products that read any earlier tensors, constant ones included."""
    rng = np.random.default_rng(seed)
    s = Sketch((rng.choice([1, 3]).item(), 4), opset=20, seed=seed)
    tensors = ["x", s.store(s.random(1, 4))]
    for _ in range(8):
        a, b = (tensors[-1 - min(rng.geometric(0.4) - 1, len(tensors) - 1)] for _ in range(2))
        match rng.integers(6):
            case 0:
                tensors.append(s.Gemm(a, s.random(4, 4) / 2, s.random(4)))
            case 1 | 2:
                kind = rng.choice([*ACTIVATIONS.replace("Tan ", "").split(), "Relu", "Abs"])
                tensors.append(getattr(s, kind)(s.Clip(a, -3.0, 3.0) if kind == "Exp" else a))
            case 3:
                tensors.append(s.Div(a, s.Sqrt(s.Add(s.Pow(b, 2.0), 0.5))))
            case _:
                kind = rng.choice(["Mul", "Mul", "Sub", "Max"])
                tensors.append(getattr(s, kind)(a, s.Gather(b, rng.permutation(4), axis=1)))
    return s, s.model(s.Add(s.Mul(tensors[-1], tensors[-2]), s.Add(tensors[-3], "x")))


def test_random_smooth_models_match_onnxruntime_after_tuning():
    rounds, refused = 40 * int(os.environ.get("LYAPCERT_FUZZ", "1")), 0
    for seed in range(rounds):
        s, model = random_model(seed)
        try:
            network = read_network(model)
        except InputError as error:
            assert "cannot be found accurately" in str(error)  # A weight such as sin(1) - sin(1).
            refused += 1
            continue
        tuned = network.with_parameters(0.9 * network.parameters)
        x = s.random(*s.inputs["x"]).astype(np.float32)
        (theirs,) = run_model(updated_model(tuned), {"x": x})
        assert tuned.graph(x) == pytest.approx(theirs, rel=2e-3, abs=2e-3), seed
    assert refused <= rounds / 50
