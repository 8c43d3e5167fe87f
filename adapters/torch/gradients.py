"""Handing torch a value whose gradient was computed outside it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lyapcert.adapters.torch.reader import Snapshot
from lyapcert.core.arrays import Floats


def differentiable(
    value: float, snapshots: Sequence[Snapshot], gradients: Sequence[Floats]
) -> Tensor:
    """Return `value` as a scalar whose gradient in each snapshot's parameters is the given one."""
    pairs = [
        (tensor, gradient[span])
        for snapshot, gradient in zip(snapshots, gradients, strict=True)
        for tensor, span in snapshot.tensors
    ]
    tensors = [tensor for tensor, _ in pairs]
    like = tensors[0] if tensors else torch.empty(0)
    dtype = torch.promote_types(like.dtype, torch.float32)
    scalar = torch.tensor(value, dtype=dtype, device=like.device)
    return _Linearised.apply(scalar, [gradient for _, gradient in pairs], *tensors)


class _Linearised(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Floats], *tensors: Tensor) -> Tensor:
        ctx.gradients = [
            torch.tensor(gradient, dtype=tensor.dtype, device=tensor.device).reshape(tensor.shape)
            for gradient, tensor in zip(gradients, tensors, strict=True)
        ]
        return value.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(outer.to(gradient.device) * gradient for gradient in ctx.gradients)
