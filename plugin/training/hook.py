"""Adding a loss to a training loop through the optimizer's own hooks."""

import math
from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim import Optimizer

from lyapcert.core.errors import InputError
from lyapcert.training.loss import LyapunovLoss

_PROGRESS = 0.95
"""An L-BFGS step has stalled unless it ends under this share of where the last one ended."""
_PATIENCE = 3
"""Escapes begin after this many stalled steps in a row."""
_ESCAPE_STEPS = 20
_ESCAPE_SIZES = (0.04, 0.04, 0.01, 0.002)
"""The sizes of Adam's steps in successive escapes, as shares of each tensor's root mean square."""


class Hook:
    """A loss attached to an optimizer, until `remove` or the end of a `with` block.

    Attributes:
        value: The loss at the last step; None before the first.
    """

    def __init__(self, optimizer: Optimizer, loss: Callable[[], Tensor]) -> None:
        self.value: float | None = None
        self._loss = loss
        self._handles = [optimizer.register_step_pre_hook(self._before_step)]
        if isinstance(loss, LyapunovLoss):
            if isinstance(optimizer, torch.optim.LBFGS):
                self._handles.append(optimizer.register_step_post_hook(_Escape(optimizer, loss)))
            self._handles.append(optimizer.register_step_post_hook(lambda *_: loss.hold()))

    def remove(self) -> None:
        """Leave the optimizer as it was."""
        for handle in self._handles:
            handle.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A closure clears the gradients, perhaps many times a step, so the loss must follow it."""
        if len(args) > 1 and args[1] is not None:
            return (args[0], partial(self._after_closure, optimizer, args[1]), *args[2:]), kwargs
        if (closure := kwargs.get("closure")) is not None:
            return args, kwargs | {"closure": partial(self._after_closure, optimizer, closure)}
        self._add_gradient(optimizer)
        return args, kwargs

    def _after_closure(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        value = closure()
        added = self._add_gradient(optimizer)
        return added if value is None else value + added.item()

    def _add_gradient(self, optimizer: Optimizer) -> Tensor:
        parameters = _trained(optimizer)
        with torch.enable_grad():
            value = self._loss()
            if value.requires_grad and parameters:
                # A GradScaler leaves it to a fused optimizer to divide the gradients by this.
                scale = getattr(optimizer, "grad_scale", None)
                (value if scale is None else value * scale).backward(inputs=parameters)
        self.value = value.item()
        return value.detach()


class _Escape:
    """After an L-BFGS step that has stalled, takes a few steps of Adam on the same closure.

    A worst violation is a maximum, and has no gradient where two states tie for it. L-BFGS runs
    into such a tie, where no step along its direction falls. Adam steps on regardless.
    """

    def __init__(self, optimizer: Optimizer, loss: LyapunovLoss) -> None:
        self._loss, self._last, self._stalls = loss, math.inf, 0
        loss.stall_warning.silent = True
        self._sizes = cycle(_ESCAPE_SIZES)
        self._scales = {p: p.detach().square().mean().sqrt().item() for p in _trained(optimizer)}
        groups = [{"params": [parameter]} for parameter in self._scales]
        self._adam = torch.optim.Adam(groups) if groups else None

    def __call__(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        value = self._loss().item()
        self._stalls = self._stalls + 1 if value > _PROGRESS * self._last else 0
        self._last = value
        if self._adam is None or self._stalls < _PATIENCE:
            return
        size = next(self._sizes)
        for group, scale in zip(self._adam.param_groups, self._scales.values(), strict=True):
            group["lr"] = size * scale
        for _ in range(_ESCAPE_STEPS):
            if self._loss.proved:
                break
            self._adam.step(kwargs.get("closure") or args[1])
        optimizer.state.clear()  # Its curvature pairs describe another place.
        self._last = self._loss().item()


def _trained(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]


def attach(optimizer: Optimizer, loss: Callable[[], Tensor]) -> Hook:
    """Make each `optimizer.step()` add the gradient of `loss()` to the optimizer's parameters."""
    if not isinstance(optimizer, Optimizer) or not callable(loss):
        raise InputError(
            "attach takes a torch optimizer and then a loss to call, such as a LyapunovLoss, "
            f"not a {type(optimizer).__name__} and a {type(loss).__name__}."
        )
    return Hook(optimizer, loss)
