"""Convolution and pooling, in any number of dimensions, as sparse stages."""

import math
from dataclasses import dataclass

import numpy as np

from lyapcert.adapters.onnx import limits
from lyapcert.adapters.onnx.operators.arithmetic import over, plus
from lyapcert.adapters.onnx.operators.layers import layer
from lyapcert.adapters.onnx.operators.reductions import tournament
from lyapcert.adapters.onnx.tape import Tape
from lyapcert.adapters.onnx.values import MINUS_INFINITY, ONE, Value
from lyapcert.core.arrays import Ints

Integers = list[int] | None


@dataclass(frozen=True)
class _Axis:
    """How a window slides along one axis."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def taps(self, ceil_mode: int = 0) -> Ints:
        """Return the (outputs, kernel) coordinates that are read, inside the tensor or not."""
        room = self.size + self.before + self.after - self.reach
        count = (-(-room // self.stride) if ceil_mode else room // self.stride) + 1
        if ceil_mode and (count - 1) * self.stride >= self.size + self.before:
            count -= 1
        limits.elements([count, self.kernel])
        starts = np.arange(count) * self.stride - self.before
        return starts[:, None] + np.arange(self.kernel) * self.dilation

    def transposed_taps(self, extra: int) -> Ints:
        """Return the `taps` of the transposed convolution, for the reversed kernel."""
        count = (self.size - 1) * self.stride + self.reach + extra - self.before - self.after
        limits.elements([count, self.kernel])
        offsets = np.arange(self.kernel)[::-1] * self.dilation
        source, missed = np.divmod(np.arange(count)[:, None] + self.before - offsets, self.stride)
        return np.where(missed, -1, source)


def _axes(
    x: Value, kernel: Integers, strides: Integers, dilations: Integers, pads: Integers, auto: str
) -> list[_Axis]:
    rank = x.data.ndim - 2
    ones, pads = [1] * rank, pads or [0] * (2 * rank)
    columns = (
        x.shape[2:],
        kernel or [],
        strides or ones,
        dilations or ones,
        pads[:rank],
        pads[rank:],
    )
    axes = []
    for size, width, stride, dilation, before, after in zip(*columns, strict=True):
        if min(width, stride, dilation) < 1:
            raise ValueError("kernel sizes, strides and dilations must be positive")
        if auto in ("SAME_UPPER", "SAME_LOWER"):
            total = max((size - 1) // stride * stride + (width - 1) * dilation + 1 - size, 0)
            before = total // 2 if auto == "SAME_UPPER" else total - total // 2
            after = total - before
        elif auto == "VALID":
            before = after = 0
        elif auto not in ("NOTSET", ""):
            raise ValueError(f"unknown auto_pad {auto!r}")
        axes.append(_Axis(size, width, stride, dilation, before, after))
    return axes


def _windows(x: Value, taps: list[Ints]) -> Ints:
    """Return positions in the flat `x`, or -1 outside it: (batch, channel, outputs, kernel)."""
    limits.elements([*x.shape[:2], *(tap.size for tap in taps)])
    flat = np.arange(math.prod(x.shape[:2])).reshape(-1, 1, 1)
    for size, tap in zip(x.shape[2:], taps, strict=True):
        outer, inner = flat[:, :, None, :, None], tap[:, None, :]
        flat = np.where((outer >= 0) & (inner >= 0) & (inner < size), outer * size + inner, -1)
        flat = flat.reshape(len(flat), math.prod(flat.shape[1:3]), math.prod(flat.shape[3:]))
    return flat.reshape(*x.shape[:2], *flat.shape[1:])


def _image(refs: Ints, taps: list[Ints]) -> Ints:
    return refs.reshape(len(refs), -1, *map(len, taps))


def _convolve(
    tape: Tape, x: Value, weights: Ints, bias: Value | None, taps: list[Ints], group: int
) -> Value:
    """Apply weights of shape (output channels, input channels of a group, *kernel)."""
    if weights.shape[1] * group != x.shape[1]:
        raise ValueError(f"weights of shape {weights.shape} do not fit {x.shape[1]} channels")
    windows = _windows(x, taps)
    batch, _, outputs, kernel = windows.shape
    columns = windows.reshape(batch, group, -1, outputs, kernel).swapaxes(2, 3)
    columns = columns.reshape(batch, group, 1, outputs, -1)
    filters = weights.reshape(group, len(weights) // group, 1, columns.shape[-1])
    result = _image(layer(tape, x.refs, columns, filters), taps)
    if bias is None:
        return x.like(result)
    return x.like(plus(tape, result, bias.refs.reshape(-1, *[1] * len(taps))))


def conv(
    tape: Tape,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = None,
    group: int = 1,
    kernel_shape: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Value:
    axes = _axes(x, _kernel(weights, kernel_shape), strides, dilations, pads, auto_pad)
    return _convolve(tape, x, weights.refs, bias, [axis.taps() for axis in axes], group)


def conv_transpose(
    tape: Tape,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = None,
    group: int = 1,
    kernel_shape: Integers = None,
    output_padding: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Value:
    if auto_pad.startswith("SAME"):
        raise ValueError("its padding must be explicit")
    kernel = _kernel(weights, kernel_shape)
    axes = _axes(x, kernel, strides, dilations, pads, auto_pad)
    extras = output_padding or [0] * len(axes)
    taps = [axis.transposed_taps(extra) for axis, extra in zip(axes, extras, strict=True)]
    grouped = weights.refs.reshape(group, -1, weights.shape[1], math.prod(kernel))
    filters = grouped.swapaxes(1, 2)[..., ::-1].reshape(-1, grouped.shape[1], *kernel)
    return _convolve(tape, x, filters, bias, taps, group)


def _kernel(weights: Value, declared: Integers) -> list[int]:
    kernel = list(weights.shape[2:])
    if declared not in (None, kernel):
        raise ValueError(f"kernel_shape {declared} does not fit weights of shape {weights.shape}")
    return kernel


def max_pool(
    tape: Tape,
    x: Value,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Integers = None,
    kernel_shape: Integers = None,
    pads: Integers = None,
    storage_order: int = 0,
    strides: Integers = None,
) -> Value:
    axes = _axes(x, kernel_shape, strides, dilations, pads, auto_pad)
    taps = [axis.taps(ceil_mode) for axis in axes]
    candidates = np.append(x.refs, MINUS_INFINITY)[_windows(x, taps)]
    return x.like(_image(tournament(tape, candidates), taps))


def average_pool(
    tape: Tape,
    x: Value,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Integers = None,
    kernel_shape: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Value:
    axes = _axes(x, kernel_shape, strides, dilations, pads, auto_pad)
    taps = [axis.taps(ceil_mode) for axis in axes]
    totals = _image(tape.linear(x.refs, _windows(x, taps), ONE), taps)
    counts = np.ones((), np.int64)
    for axis, tap in zip(axes, taps, strict=True):
        before, after = (axis.before, axis.after) if count_include_pad else (0, 0)
        counts = np.multiply.outer(counts, ((tap >= -before) & (tap < axis.size + after)).sum(1))
    return x.like(over(tape, totals, tape.pool.add(counts)))


OPERATORS = {
    "AveragePool": average_pool,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "MaxPool": max_pool,
}
