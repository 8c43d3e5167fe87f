"""Random graphs with every feature of the normal form, and plain ReLU networks."""

from dataclasses import replace
from fractions import Fraction
from itertools import pairwise, product

import numpy as np
from scipy.sparse import csr_array, eye_array, kron

from lyapcert.core.builder import Builder
from lyapcert.core.expressions import Expression, functions
from lyapcert.core.functions import FUNCTIONS
from lyapcert.core.rational import rationals
from lyapcert.core.sets import Box

SLOPES = np.array([(0, 1), (0.1, 1), (-1, 1), (1, 0), (1.7, -0.3), (1, 1), (-0.7, -0.7)])


def tangle(rng, inputs=3, stages=4, width=4, outputs=2, scale=1.0):
    """Skip connections, repeated reads, mixed slopes, linear and sparse stages, and thirds."""
    builder = Builder(inputs)
    signals = builder.input
    for index in range(stages + 1):
        size = width if index < stages else outputs
        reads = np.concatenate([signals[-width:], rng.choice(signals, 2)])
        weight = rng.normal(size=(size, len(reads)))
        if rng.random() < 0.4:
            weight = csr_array(weight * (rng.random(weight.shape) < 0.6))
        linear = index == stages or rng.random() < 0.3
        left, right = np.ones((2, size)) if linear else rng.choice(SLOPES, size).T
        bias = rationals(scale * rng.normal(size=size)) * Fraction(1, 3)
        signals = np.concatenate([signals, builder.affine(reads, weight, bias, left, right)])
    graph = builder.finish(signals[-outputs:])
    first, *rest = graph.stages
    if isinstance(first.weight, np.ndarray):
        thirds = rationals(first.weight.ravel()) / 3
        weight = thirds.astype(float).reshape(first.weight.shape)
        first = replace(first, weight=weight, exact={**first.exact, "weight": thirds})
    return replace(graph, stages=(first, *rest))


def curved(rng, name, inputs=3, width=4):
    """The function `name` of a ReLU layer, its product with a tanh layer, and two outputs."""
    builder, f = Builder(inputs), functions()

    def layer(reads, size=width, left=1.0):
        weight = rng.normal(size=(size, len(reads))) / np.sqrt(len(reads))
        return Expression.of(builder, builder.affine(reads, weight, rng.normal(size=size), left))

    z, gain = layer(layer(builder.input, left=0.0).signals), f.tanh(layer(builder.input))
    if name in ("sqrt", "log", "reciprocal", "tan"):
        z = 0.2 + f.sigmoid(z)
    y = getattr(f, name)(z)
    return builder.finish(layer(np.append((y * gain).signals, y.signals), 2).signals)


def smooth_tangle(rng, inputs=3, stages=4, width=4, outputs=2):
    """A tangle with smooth functions and products. Each function is kept inside its domain."""
    builder, f = Builder(inputs), functions("a test")
    signals = np.concatenate([builder.input, builder.constant(rng.normal(size=1))])
    for _ in range(stages):
        reads = np.concatenate([signals[-width:], rng.choice(signals, 2)])
        weight = rng.normal(size=(width, len(reads))) / 2
        if rng.random() < 0.3:
            weight = csr_array(weight * (rng.random(weight.shape) < 0.6))
        z = Expression.of(builder, builder.affine(reads, weight, rng.normal(size=width) / 2))
        kind, name = rng.random(), rng.choice(list(FUNCTIONS))
        if kind < 0.2:
            y = z.bent(*rng.choice(SLOPES))
        elif kind < 0.4:
            y = z * Expression.of(builder, rng.choice(signals, width))
        elif name in ("tan", "exp"):
            y = getattr(f, name)(f.tanh(z) * Fraction(4, 3))
        else:
            y = getattr(f, name)(z * z + 0.25 if FUNCTIONS[name].partial else z)
        signals = np.concatenate([signals, y.signals])
    reads = signals[-2 * width :]
    return builder.finish(builder.affine(reads, rng.normal(size=(outputs, len(reads)))))


def changing(graph, rng, call):
    """The change of `graph` along an affine field, as a tangent or a secant `call` gives it."""
    builder, size = Builder(graph.inputs), graph.inputs
    step = builder.affine(
        builder.input, rng.normal(size=(size, size)) / 8, rng.normal(size=size) / 8
    )
    return builder.finish(call(builder, graph, builder.input, step)[1])


def perceptron(rng, *widths):
    """A ReLU network with the given widths, from inputs to outputs."""
    builder = Builder(widths[0])
    signals = builder.input
    for index, (fan, size) in enumerate(pairwise(widths), 2):
        weight = rng.normal(size=(size, fan)) * np.sqrt(2 / fan)
        left = float(index == len(widths))
        signals = builder.affine(signals, weight, 0.1 * rng.normal(size=size), left)
    return builder.finish(signals)


def random_box(rng, size, radius=1.0):
    centre, half = radius * rng.normal(size=size), radius * rng.uniform(0.2, 1, size)
    return Box(centre - half, centre + half)


def probes(rng, box, count):
    """States of `box`, half of them corners."""
    corners = np.where(rng.random((count // 2, len(box.lower))) < 0.5, box.lower, box.upper)
    return np.vstack([corners, box.sample(rng, count - count // 2)])


def convolution(rng, channels, filters, side, kernel, stride):
    """The CSR matrix of a random convolution with a padding of one, and its output's side."""
    out = (side + 2 - kernel) // stride + 1
    taps = [eye_array(side + 2, side, k=-1, format="csr")[k::stride][:out] for k in range(kernel)]
    weights = rng.normal(size=(kernel, kernel, filters, channels)) / np.sqrt(channels * kernel**2)
    pairs = product(range(kernel), repeat=2)
    return sum(kron(weights[i, j], kron(taps[i], taps[j], "csr"), "csr") for i, j in pairs), out


def convolutional(rng, side, layers, head):
    """A ReLU network on 3-channel images: (filters, kernel, stride) `layers`, then dense `head`."""
    builder, channels = Builder(3 * side * side), 3
    signals = builder.input
    for filters, kernel, stride in layers:
        weight, side = convolution(rng, channels, filters, side, kernel, stride)
        bias = np.repeat(0.1 * rng.normal(size=filters), side * side)
        signals, channels = builder.affine(signals, csr_array(weight), bias, left=0.0), filters
    return builder.finish(builder.call(perceptron(rng, len(signals), *head), signals))
