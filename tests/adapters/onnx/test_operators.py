"""Operators in the forms that the fuzzer does not reach, and what must be exact or refused."""

from fractions import Fraction

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from scipy.sparse import issparse

from lyapcert.adapters.onnx import read_network
from lyapcert.core.errors import InputError
from lyapcert.core.rational import evaluate_exactly
from tests.support.sketches import Sketch, run_model


def read(build, shape=(1, 4), **options):
    sketch = Sketch(shape, **options)
    return read_network(sketch.model(build(sketch)))


def exactly(build, x, **options):
    return evaluate_exactly(read(build, (1, len(x)), **options).graph, x).tolist()


def branch(kind):
    output = helper.make_tensor_value_info(kind, TensorProto.FLOAT, None)
    return helper.make_graph([helper.make_node(kind, ["x"], [kind])], kind, [], [output])


def keras_normalisation(s):
    scale = s.Mul(s.Reciprocal(s.Sqrt(s.Add(s.rng.random(4), 1e-3))), s.random(4))
    return s.Add(s.Mul("x", scale), s.Sub(s.random(4), s.Mul(s.random(4), scale)))


def channels_last(s):
    image = s.Transpose(s.Reshape("x", [-1, 2, 1, 2]), perm=[0, 3, 1, 2])
    features = s.Transpose(s.Conv(image, s.random(3, 2, 2, 1)), perm=[0, 2, 3, 1])
    rows = s.Cast(s.Slice(s.Cast(s.Shape(features), to=TensorProto.INT32), [0], [1]), to=7)
    return s.Reshape(features, s.Concat(rows, [-1], axis=0))


def halved_by_float_arithmetic(s):
    half = s.Floor(s.Mul(s.Cast(s.Shape("x", start=1), to=TensorProto.FLOAT), 0.6))
    return s.Gather("x", s.Range(0, s.Squeeze(s.Cast(half, to=TensorProto.INT64)), 1), axis=1)


def filled(s):
    value = numpy_helper.from_array(np.float32([0.25]))
    return s.Max("x", s.ConstantOfShape(s.Shape("x"), value=value))


FORMS = {
    "Clip attributes": (7, lambda s: s.Clip("x", min=-0.5, max=0.25)),
    "Pad attributes": (7, lambda s: s.Pad("x", pads=[0, 2, 0, -1], value=1.5)),
    "Slice attributes": (9, lambda s: s.Slice("x", starts=[1], ends=[99], axes=[1])),
    "Split attribute": (11, lambda s: s.Split("x", axis=1, split=[1, 3], outputs=2)[1]),
    "Split unevenly": (
        18,
        lambda s: s.Split(s.Pad("x", [0, 0, 0, 1]), axis=1, num_outputs=2, outputs=2)[1],
    ),
    "Squeeze attributes": (11, lambda s: s.Squeeze(s.Unsqueeze("x", axes=[0, -1]), axes=[1])),
    "ReduceSum attribute": (11, lambda s: s.ReduceSum("x", axes=[1], keepdims=0)),
    "reduce everything": (18, lambda s: s.ReduceMin("x")),
    "reduce nothing": (18, lambda s: s.ReduceSum("x", noop_with_empty_axes=1)),
    "Pad wraps an axis": (19, lambda s: s.Pad("x", [2, 1], "", [-1], mode="wrap")),
    "crossed Clip limits": (13, lambda s: s.Clip("x", 1.0, -1.0)),
    "infinite Clip limits": (13, lambda s: s.Clip("x", -np.inf, np.inf)),
    "largest Clip limits": (13, lambda s: s.Clip("x", -3.4e38, 3.4e38)),
    "Constant attributes": (13, lambda s: s.Mul("x", s.Constant(value_floats=[1.0, 2, 3, 4]))),
    "CastLike": (19, lambda s: s.Add("x", s.CastLike(s.Size("x"), "x"))),
    "float Range": (13, lambda s: s.Mul("x", s.Range(0.5, 2.4, 0.5))),
    "integer Div": (13, lambda s: s.Gather("x", s.Div([-7, s.rng.integers(8)], 2), axis=1)),
    "Trilu and EyeLike": (
        14,
        lambda s: s.MatMul("x", s.Add(s.Trilu(s.random(4, 4), 1), s.EyeLike(s.random(4, 4)))),
    ),
    "If on a shape": (
        13,
        lambda s: s.If(
            s.Equal(s.Size("x"), 4), then_branch=branch("Abs"), else_branch=branch("Exp")
        ),
    ),
    "ConstantOfShape": (13, filled),
    "Keras normalisation": (13, keras_normalisation),
    "channels last": (13, channels_last),
    "float shape arithmetic": (15, halved_by_float_arithmetic),
    "Tanh and Sigmoid": (13, lambda s: s.Sigmoid(s.Tanh(s.MatMul("x", s.random(4, 3))))),
}


@pytest.mark.parametrize(("opset", "build"), FORMS.values(), ids=FORMS)
def test_a_form_matches_onnxruntime(opset, build):
    sketch = Sketch(opset=opset)
    model = sketch.model(build(sketch))
    graph = read_network(model).graph
    for x in sketch.random(5, 1, 4).astype(np.float32):
        assert graph(x[0]) == pytest.approx(run_model(model, {"x": x})[0].ravel(), abs=1e-5)


def test_opset_6_broadcasts_from_an_axis_and_flattens_an_image_for_gemm():
    def build(s):
        shifted = s.Sub("x", [1.0, 2.0], axis=1, broadcast=1)
        return s.Gemm(s.PRelu(shifted, [0.5, 0.25]), np.eye(4), np.zeros(4), broadcast=1)

    assert read(build, (1, 2, 2), opset=6).graph(np.zeros(4)).tolist() == [-0.5] * 4


def test_division_and_means_are_exact():
    assert exactly(lambda s: s.Div("x", 3.0), [1]) == [Fraction(1, 3)]
    assert exactly(lambda s: s.ReduceMean("x"), [1, 0, 0, 0, 1]) == [Fraction(2, 5)]


def test_products_of_constants_are_not_rounded():
    tenth, factor = Fraction(0.1), Fraction(float(np.float32(0.7)))
    scaled = exactly(lambda s: s.Gemm("x", [[0.1]], [0.1], alpha=0.7, beta=0.7), [3], dtype=float)
    assert scaled == [4 * factor * tenth]
    assert exactly(lambda s: s.MatMul("x", s.Mul([[0.1]], 0.1)), [1], dtype=float) == [tenth**2]


@pytest.mark.parametrize(("variance", "irrational"), [(1.5, True), (8.5, False)])
def test_a_normalisation_says_whether_its_root_is_irrational(variance, irrational):
    def build(s):
        return s.BatchNormalization("x", [1.0], [0.0], [0.0], [variance], epsilon=0.5)

    graph = read(build, (1, 1)).graph
    error = abs(evaluate_exactly(graph, [1])[0] ** 2 * Fraction(variance + 0.5) - 1)
    assert graph.irrational == irrational == (error > 0)
    assert error < Fraction(1, 2**200)


def test_a_narrowing_cast_rounds_constants_but_not_the_input():
    def build(s):
        total = s.Add(s.Cast("x", to=TensorProto.FLOAT16), s.Cast([0.1], to=TensorProto.FLOAT16))
        return s.Cast(total, to=TensorProto.DOUBLE)

    network = read(build, (1, 1), dtype=float)
    assert evaluate_exactly(network.graph, [0.1])[0] == Fraction(0.1) + Fraction(819, 8192)
    assert network.roundoff == 2.0**-11


def test_product_bias_and_activation_share_a_stage_unless_something_else_reads_them():
    def layer(s, skip):
        z = s.Add(s.MatMul("x", s.random(4, 4)), s.random(4))
        return s.Add(s.Relu(z), z) if skip else s.Relu(z)

    assert len(read(lambda s: layer(s, False)).graph.stages) == 1
    assert len(read(lambda s: layer(s, True)).graph.stages) == 3


@pytest.mark.parametrize(
    ("build", "kinks"),
    [
        (lambda s: s.ReduceMax("x"), 8),
        (lambda s: s.Clip("x", 0.0, 6.0), 18),
        (lambda s: s.Clip("x", 0.0, np.inf), 9),
        (lambda s: s.Where(s.Greater("x", 0.0), "x", s.Mul("x", 0.1)), 9),
        (lambda s: s.MaxPool("x", kernel_shape=[2, 2], strides=[2, 2], pads=[0, 0, 1, 1]), 5),
    ],
)
def test_no_kink_is_wasted(build, kinks):
    assert read(build, (1, 1, 3, 3)).graph.kinks == kinks


def test_a_convolution_is_sparse_and_in_scipys_canonical_order():
    def build(s):
        return s.Relu(s.Conv("x", s.random(15, 2, 3, 3), s.random(15), pads=[1] * 4))

    (stage,) = read(build, (1, 2, 64, 64)).graph.stages
    assert stage.size == 61_440
    assert issparse(stage.weight) and stage.weight.nnz <= 18 * stage.size
    assert stage.weight.has_canonical_format


def slightly_broken_step(s):
    return s.Where(s.Greater("x", 0.0), s.Add("x", 1e-30), s.Mul("x", 0.1))


REFUSED = [
    (lambda s: s.Softmax("x"), r"'t0_0' \(Softmax\).*not supported"),
    (lambda s: s.Relu("x", domain="custom"), "custom.Relu is not supported"),
    (lambda s: s.Relu("x", ceiling=6.0), "attribute 'ceiling'"),
    (lambda s: s.Div("x", 0.0), "divides by zero"),
    (lambda s: s.MatMul("x", s.random(3, 2)), r"\(1, 4\) and \(3, 2\) do not multiply"),
    (lambda s: s.Add("x", s.random(3)), r"\(Add\): malformed"),
    (lambda s: s.Add("x", [1, 2, 3, 4]), "found int64"),
    (lambda s: s.Add("x", "missing"), "'missing' is no input"),
    (lambda s: s.Mul("x", [1.0, np.nan, 1, 1]), "tensor 'c0' holds NaN"),
    (lambda s: s.Add("x", np.inf), "tensor 'c0' holds an infinity"),
    (lambda s: s.Clip("x", np.nan), "tensor 'c0' holds NaN"),
    (lambda s: s.Cast("x", to=TensorProto.INT64), "rounds a function of the input"),
    (lambda s: s.Cast("x", to=TensorProto.BFLOAT16), "BFLOAT16 is not supported"),
    (lambda s: s.Cast(s.Greater("x", 0.0), to=TensorProto.FLOAT), "into a step"),
    (lambda s: s.Greater("x", 0.0), "comparison of the input"),
    (lambda s: s.Where(s.Equal("x", 0.0), 0.0, "x"), "equality"),
    (lambda s: s.Where(s.Greater("x", 1.0), "x", 0.0), "may jump"),
    (lambda s: s.Where(s.Greater("x", 0.0), s.Gather("x", [0], axis=1), "x"), "may jump"),
    (lambda s: s.Where(s.Greater("x", 0.0), s.Relu(s.Add("x", 1.0)), "x"), "may jump"),
    (slightly_broken_step, "may jump"),
    (lambda s: s.BatchNormalization("x", *np.ones((4, 4)), outputs=5)[0], "statistics of a batch"),
    (lambda s: s.Dropout("x", 0.5, True), "evaluation mode"),
    (lambda s: s.BatchNormalization("x", *np.ones((4, 4)), training_mode=1), "evaluation mode"),
    (lambda s: s.Mul("x", s.Sub(s.Sqrt(2.0), s.Sqrt(2.0))), "cannot be found accurately"),
    (lambda s: s.ScatterND("x", [[0, 1], [0, 1]], [1.0, 2.0]), "writes an element twice"),
]


@pytest.mark.parametrize(("build", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_a_model_with_no_exact_form_is_refused_with_the_cause(build, message):
    with pytest.raises(InputError, match=message):
        read(build)
