"""Random ONNX graphs over every supported family of operators, for fuzzing the importer."""

import math

import numpy as np
from onnx import TensorProto

from tests.support.sketches import Sketch, run_model


def random_model(seed, steps=6):
    """Return a float32 model and the shape of its input. onnxruntime works out each shape."""
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 6, rng.integers(1, 6) % 5 or 4).tolist())
    sketch = Sketch(shape, seed=seed, opset=int(rng.choice([13, 18, 19, 22])))
    tensors = [("x", shape)]
    for _ in range(steps):
        name, sizes = tensors[-1] if rng.random() < 0.8 else _pick(rng, tensors)
        twins = [other for other, other_sizes in tensors if other_sizes == sizes]
        family = _pick(rng, _FAMILIES + [_windows] * 3 * (len(sizes) > 2))
        result = family(sketch, rng, name, sizes, _pick(rng, twins))
        (value,) = run_model(sketch.model(result), {"x": np.zeros(shape, np.float32)})
        if value.ndim and 0 < value.size <= 400:
            tensors.append((result, value.shape))
    outputs = dict.fromkeys([tensors[-1][0], _pick(rng, tensors)[0]])
    return sketch.model(*outputs), shape


def _pick(rng, options):
    return options[rng.integers(len(options))]


def _flag(rng):
    return int(rng.integers(2))


def _axis(rng, shape):
    return int(rng.integers(-len(shape), len(shape)))


def _constant(s, rng, shape):
    """Return a constant that broadcasts to `shape`: stored, or computed from stored ones."""
    sizes = [n if _flag(rng) else 1 for n in shape[rng.integers(len(shape) + 1) :]]
    stored = s.store(s.random(*sizes))
    choices = [
        lambda: stored,
        lambda: stored,
        lambda: s.Mul(stored, s.random(*sizes)),
        lambda: s.Div(s.LeakyRelu(s.Sub(stored, 0.3), alpha=0.3), 3.0),
    ]
    return _pick(rng, choices)()


def _activation(s, rng, x, shape, twin):
    choices = [
        lambda: s.Relu(x),
        lambda: s.Abs(x),
        lambda: s.Neg(x),
        lambda: s.LeakyRelu(x, alpha=float(rng.normal())),
        lambda: s.PRelu(x, s.random(shape[-1])),
        lambda: s.Clip(x, rng.normal() if _flag(rng) else "", rng.normal()),
        lambda: s.HardSigmoid(x, alpha=0.7),
        lambda: s.Dropout(s.Identity(x)),
        lambda: s.Cast(s.Cast(x, to=TensorProto.DOUBLE), to=TensorProto.FLOAT),
    ]
    return _pick(rng, choices)()


def _elementwise(s, rng, x, shape, twin):
    kind = _pick(rng, ["Add", "Sub", "Sum", "Mean", "Max", "Min", "Mul", "Div"])
    if kind == "Div":
        return s.Div(x, s.Add(s.Abs(_constant(s, rng, shape)), 0.5))
    other = twin if kind != "Mul" and _flag(rng) else _constant(s, rng, shape)
    return getattr(s, kind)(*([x, other] if _flag(rng) else [other, x]))


def _choice(s, rng, x, shape, twin):
    level = _constant(s, rng, shape)
    compare = getattr(s, _pick(rng, ["Greater", "Less", "GreaterOrEqual", "LessOrEqual"]))
    choices = [
        lambda: s.Where(compare(x, 0.0), x, s.Mul(x, level)),
        lambda: s.Where(s.Not(compare(x, twin)), x, twin),
        lambda: s.Where(compare(x, level), level, x),
        lambda: s.Where(compare(x, 1.0), 1.0, s.Where(s.Less(x, -1.0), -1.0, x)),
        lambda: s.Where(rng.random(shape) < 0.5, x, level),
    ]
    return _pick(rng, choices)()


def _product(s, rng, x, shape, twin):
    width = int(rng.integers(1, 5))
    if len(shape) == 2 and _flag(rng):
        first, second = _flag(rng), _flag(rng)
        weight = s.random(shape[1 - first], width)
        scales = {"alpha": _pick(rng, [1.0, -0.7]), "beta": _pick(rng, [1.0, 0.0, 1.3])}
        bias = [s.random(width)] * _flag(rng)
        return s.Gemm(
            x, weight.T if second else weight, *bias, transA=first, transB=second, **scales
        )
    choices = [
        lambda: s.Add(s.MatMul(x, s.random(shape[-1], width)), s.random(width)),
        lambda: s.MatMul(x, s.Transpose(s.Mul(s.random(width, shape[-1]), s.random(1)))),
        lambda: s.MatMul(x, s.random(shape[-1])),
        lambda: s.Einsum(s.random(width, shape[-1]), x, equation="ij,...j->i..."),
        lambda: s.MatMul(x, s.Pow(s.random(shape[-1], width), 2.0)),
        lambda: s.MatMul(x, s.random(2, 1, 1, shape[-1], width)),
        lambda: s.MatMul(s.random(width, shape[-2:][0]), x),
    ]
    return _pick(rng, choices)()


def _reduction(s, rng, x, shape, twin):
    kind = _pick(rng, ["ReduceSum", "ReduceMean", "ReduceL1", "ReduceMin", "ReduceMax"])
    axes = (rng.permutation(len(shape))[: rng.integers(1, 3)] - len(shape) * _flag(rng)).tolist()
    if kind == "ReduceSum" or s.opset >= 18:
        return getattr(s, kind)(x, axes, keepdims=_flag(rng))
    return getattr(s, kind)(x, axes=axes, keepdims=_flag(rng))


def _movement(s, rng, x, shape, twin):
    axis = _axis(rng, shape)
    size, rank = shape[axis], len(shape)
    start, end = rng.integers(-7, 7, (2, 1))
    margins = [int(rng.integers(n)) for n in shape * 2]
    choices = [
        lambda: s.Transpose(x, perm=rng.permutation(rank).tolist()),
        lambda: s.Flatten(x, axis=axis),
        lambda: s.Reshape(x, [0, 1, -1]),
        lambda: s.Reshape(s.Transpose(x), s.Shape(x)),
        lambda: s.Squeeze(s.Unsqueeze(x, [axis, rank + 1] if axis >= 0 else [-1, 0]), [-1]),
        lambda: s.Concat(x, s.random(*shape), twin, axis=axis),
        lambda: s.Split(x, [size // 2, size - size // 2], axis=axis, outputs=2)[1],
        lambda: s.Slice(x, start, end, [axis], [_pick(rng, [1, 2, -1, -2])]),
        lambda: s.Gather(x, rng.integers(-size, size, (2,) * rng.integers(3)), axis=axis),
        lambda: s.GatherElements(x, rng.integers(-size, size, shape), axis=axis),
        lambda: s.GatherND(x, rng.integers(shape[0], size=(3, 1))),
        lambda: s.ScatterND(x, [[shape[0] - 1]], s.Gather(twin, [0])),
        lambda: s.ScatterElements(x, np.argsort(s.random(*shape), axis), twin, axis=axis),
        lambda: s.CumSum(x, axis, exclusive=_flag(rng), reverse=_flag(rng)),
        lambda: s.Expand(x, [2] + [1] * rank),
        lambda: s.Tile(x, rng.integers(1, 3, rank)),
        lambda: s.Pad(x, margins, mode=_pick(rng, ["edge", "reflect"])),
        lambda: s.Pad(x, [1] * rank + [-m for m in margins[:rank]], rng.normal()),
    ]
    return _pick(rng, choices)()


def _windows(s, rng, x, shape, twin):
    channels, rank = shape[1], len(shape) - 2
    if rank > 3:
        return s.GlobalMaxPool(x)
    kernel = [int(rng.integers(1, min(n, 3) + 1)) for n in shape[2:]]
    options = {"kernel_shape": kernel, "strides": rng.integers(1, 4, rank).tolist()}
    padded = options | {"pads": [int(rng.integers(k)) for k in kernel * 2]}
    dilations = [2 if 2 * k - 1 <= n else 1 for k, n in zip(kernel, shape[2:], strict=True)]
    dilated = padded | {"dilations": dilations}
    same = options | {"auto_pad": _pick(rng, ["SAME_UPPER", "SAME_LOWER", "VALID"])}
    unstrided = same | {"strides": [1] * rank}
    group = _pick(rng, [1, channels, math.gcd(channels, 2)])
    weight, bias = s.random(2 * group, channels // group, *kernel), s.random(2 * group)
    spread = options | {"pads": [k // 2 for k in kernel] + [0] * rank, "dilations": dilations}
    ceil = int(s.opset >= 22)  # Before that, onnx and onnxruntime disagree about the last window.
    average = {"ceil_mode": ceil, "count_include_pad": _flag(rng)}
    choices = [
        lambda: s.Conv(x, weight, bias, group=group, **dilated),
        lambda: s.Conv(x, weight, group=group, **same),
        lambda: s.ConvTranspose(x, s.random(channels, 2, *kernel), bias, group=group, **spread),
        lambda: s.MaxPool(x, ceil_mode=ceil, **padded),
        lambda: s.MaxPool(x, dilations=dilations, **options),
        lambda: s.MaxPool(x, **unstrided),
        lambda: s.AveragePool(x, **average, **padded),
        lambda: s.AveragePool(x, **unstrided),
        lambda: s.GlobalAveragePool(x),
        lambda: s.BatchNormalization(x, *s.random(3, channels), 0.2 + rng.random(channels)),
    ]
    return _pick(rng, choices)()


_FAMILIES = [_activation, _elementwise, _choice, _product, _reduction, _movement, _movement]
