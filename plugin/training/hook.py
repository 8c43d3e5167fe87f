"""Adding a loss to a training loop through the optimizer's own hooks."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim import Optimizer

from lyapcert.core.errors import InputError
from lyapcert.training.loss import LyapunovLoss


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
        groups = optimizer.param_groups
        parameters = [p for group in groups for p in group["params"] if p.requires_grad]
        with torch.enable_grad():
            value = self._loss()
            if value.requires_grad and parameters:
                # A GradScaler leaves it to a fused optimizer to divide the gradients by this.
                scale = getattr(optimizer, "grad_scale", None)
                (value if scale is None else value * scale).backward(inputs=parameters)
        self.value = value.item()
        return value.detach()


def attach(optimizer: Optimizer, loss: Callable[[], Tensor]) -> Hook:
    """Make each `optimizer.step()` add the gradient of `loss()` to the optimizer's parameters."""
    if not isinstance(optimizer, Optimizer) or not callable(loss):
        raise InputError(
            "attach takes a torch optimizer and then a loss to call, such as a LyapunovLoss, "
            f"not a {type(optimizer).__name__} and a {type(loss).__name__}."
        )
    return Hook(optimizer, loss)
