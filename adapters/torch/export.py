"""A recording as an ONNX model that stores each operand as a tensor of its own."""

import io
import warnings
from collections.abc import Sequence

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from lyapcert.adapters.onnx.source import stored_tensors
from lyapcert.adapters.torch.recording import Recording
from lyapcert.core.errors import InputError

_OPSET = 17


def export(recording: Recording, names: Sequence[str], name: str) -> onnx.ModelProto:
    """Return the recorded calls as a model whose initializers, `names`, are the operands.

    They are exported as inputs, so that the exporter neither folds them nor merges equal ones.
    The true inputs are NaN, which shows wherever it takes a function of them for a constant.
    """
    inputs = [f"input_{index}" for index in range(len(recording.inputs))]
    arguments = (
        *(torch.full_like(x, torch.nan) for x in recording.inputs),
        *(operand.detach().clone() for operand in recording.operands),
    )
    file = io.BytesIO()
    with warnings.catch_warnings(), torch.autocast(arguments[0].device.type, enabled=False):
        # This exporter is deprecated, but takes milliseconds where its successor takes seconds.
        warnings.simplefilter("ignore")
        try:
            torch.onnx.export(
                _Replay(recording),
                arguments,
                file,  # type: ignore[arg-type]
                input_names=[*inputs, *names],
                opset_version=_OPSET,
                do_constant_folding=False,
                dynamo=False,
                verbose=False,
            )
        except RuntimeError as error:
            raise InputError(
                f"{name} uses an operation that torch cannot export. Build it from those that "
                f"docs/networks.md lists. {str(error).splitlines()[0]}"
            ) from error
    model = onnx.load_from_string(file.getvalue())
    constants = map(onnx.numpy_helper.to_array, stored_tensors(model.graph).values())
    if any(array.dtype.kind == "f" and np.isnan(array).any() for array in constants):
        raise InputError(
            f"{name} copies a function of its input into a new tensor, which torch exports as a "
            "constant. Use the tensor itself, or its `.clone()`."
        )
    operands = dict(zip(names, recording.operands, strict=True))
    for info in [info for info in model.graph.input if info.name in operands]:
        stored = onnx.numpy_helper.from_array(operands[info.name].numpy(force=True), info.name)
        model.graph.initializer.append(stored)
        model.graph.input.remove(info)
    return model


class _Replay(nn.Module):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording

    def forward(self, *tensors: Tensor) -> Tensor:
        count = len(self.recording.inputs)
        substitutes = _WITHOUT_ATTRIBUTES if tensors[0].dtype == torch.float64 else {}
        substitutes = substitutes | {functional.softplus: _softplus}
        return self.recording.replay(tensors[:count], tensors[count:], substitutes)


def _leaky_relu(x: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return torch.prelu(x, torch.tensor([negative_slope], dtype=x.dtype, device=x.device))


def _softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """The exporter would drop the threshold, above which torch returns x."""
    z = x if beta == 1 else x * beta
    value = torch.where(z > threshold, z, functional.softplus(z))
    return value if beta == 1 else value / beta


def _elu(x: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return functional.elu(x) if alpha == 1 else _selu(x, alpha=alpha, scale=1.0)


def _celu(x: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return _selu(x, alpha=alpha, scale=1.0, divisor=alpha)


def _selu(
    x: Tensor,
    inplace: bool = False,
    alpha: float = 1.6732632423543772,
    scale: float = 1.0507009873554805,
    divisor: float = 1.0,
) -> Tensor:
    positive = x.relu()
    return scale * (positive + alpha * (torch.exp((x - positive) / divisor) - 1))


def _hard_sigmoid(x: Tensor, inplace: bool = False) -> Tensor:
    return (x + 3).clamp(0, 6) / 6


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    axes = tuple(range(-len(shape), 0))
    centred = x - x.mean(axes, keepdim=True)
    y = centred / torch.sqrt(centred.square().mean(axes, keepdim=True) + eps)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    **unused: object,
) -> Tensor:
    shape = (-1,) + (1,) * (x.ndim - 2)
    y = (x - mean.reshape(shape)) / torch.sqrt(variance + eps).reshape(shape)
    y = y if weight is None else y * weight.reshape(shape)
    return y if bias is None else y + bias.reshape(shape)


_WITHOUT_ATTRIBUTES: dict = {
    functional.leaky_relu: _leaky_relu,
    functional.leaky_relu_: _leaky_relu,
    functional.batch_norm: _batch_norm,
    functional.layer_norm: _layer_norm,
    functional.elu: _elu,
    functional.elu_: _elu,
    functional.celu: _celu,
    functional.celu_: _celu,
    torch.celu: _celu,
    functional.selu: _selu,
    functional.selu_: _selu,
    torch.selu: _selu,
    functional.hardsigmoid: _hard_sigmoid,
    functional.hardswish: lambda x, inplace=False: x * _hard_sigmoid(x),
}
"""ONNX holds these calls' numbers in float32 attributes, which would change a float64 module."""
