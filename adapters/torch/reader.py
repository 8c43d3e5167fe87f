"""Reading a torch module as a network, again after each training step, and returning gradients."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from lyapcert.adapters.onnx import read_network
from lyapcert.adapters.onnx.runtime import discrepancy, irregular
from lyapcert.adapters.torch.evaluation import OnnxModule
from lyapcert.adapters.torch.export import export
from lyapcert.adapters.torch.recording import Recording, audit, record, run
from lyapcert.core.arrays import Bools, Floats
from lyapcert.core.errors import InputError
from lyapcert.core.network import Inputs, Network

_PROBE_SCALES = np.array([[1.0], [0.125], [8.0], [4096.0]])
_OPERAND_ROUNDINGS = 8
"""A module may round a number this often where its export holds it exactly, as in x / 3."""
_PRECISIONS = {torch.float16: "float16", torch.float32: "float32", torch.float64: "float64"}


def read_module(
    module: nn.Module,
    inputs: Inputs = None,
    *,
    output: str | int | None = None,
) -> Network:
    """Return the function that `module` now computes on one sample, in evaluation mode.

    Without `inputs`, the size of a sample is that of the module's first linear layer.
    """
    if not isinstance(output, int | None):
        raise InputError(f"A module's outputs have no names. Give the position of {output!r}.")
    mirror = Mirror(module, inputs, output=output)
    snapshot = mirror.read()
    free = {span.start for tensor, span in snapshot.tensors if tensor.requires_grad}
    network = snapshot.network
    tensors = (replace(t, trainable=t.trainable and t.span.start in free) for t in network.tensors)
    source = replace(network.model, module=mirror.check_states)
    return replace(network, tensors=tuple(tensors), model=source)


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A module at one moment.

    Attributes:
        template: Its network, with earlier numbers. It stays the same object for as long as only
            `parameters` change.
        parameters: The current numbers, laid out like `template.parameters`.
        tensors: The live tensors that hold them, each with its span.
        untracked: The names of tensors that require gradients, but whose use no origin follows.
    """

    template: Network
    parameters: Floats
    tensors: tuple[tuple[Tensor, slice], ...]
    untracked: tuple[str, ...] = ()

    @cached_property
    def network(self) -> Network:
        return self.template.with_parameters(self.parameters)

    @cached_property
    def writable(self) -> Bools:
        """Which numbers belong to the module's own trainable parameters."""
        mask = np.zeros(len(self.parameters), bool)
        for tensor, span in self.tensors:
            mask[span] = isinstance(tensor, nn.Parameter) and tensor.requires_grad
        return mask

    def write(self, parameters: Floats) -> bool:
        """Copy into the module the tensors that `parameters` change, and say if there were any."""
        changed = False
        with torch.no_grad():
            for tensor, span in self.tensors:
                rounded = torch.tensor(parameters[span]).to(tensor.dtype)
                if not np.array_equal(rounded.double().numpy(), self.parameters[span]):
                    tensor.copy_(rounded.reshape(tensor.shape))
                    changed = True
        return changed


class Mirror:
    """Follows a module. Each `read` runs it once, and lowers it again only if it has to."""

    def __init__(
        self,
        module: nn.Module,
        inputs: Inputs = None,
        *,
        output: int | None = None,
    ) -> None:
        self._module, self._output = module, output
        # The wrapper of torch.compile is run, since it has hooks of its own, but not described.
        self._described: nn.Module = getattr(module, "_orig_mod", module)
        self._name = f"the module {type(self._described).__name__}"
        self._lowered: _Lowered | None = None
        if type(module) is OnnxModule:
            self._shapes: list[tuple[int, ...]] = [(module.source.graph.inputs,)]
        else:
            self._shapes = _sample_shapes(self._described, inputs, self._name)
        probes = _PROBE_SCALES * irregular(len(_PROBE_SCALES), sum(map(math.prod, self._shapes)))
        self._probes = np.vstack([probes, -probes[-1]])

    def read(self) -> Snapshot:
        """Return the module as it is now."""
        if isinstance(self._module, OnnxModule) and _is_plain_onnx(self._module):
            return self._snapshot(self._module.source, list(self._module.tensors.values()))
        recording = self._record(self._probes[0])
        if self._lowered is None or not self._lowered.fits(recording):
            self._lowered = self._lower(recording)
        operands = dict(zip(self._lowered.names, recording.operands, strict=True))
        network = self._lowered.network
        snapshot = self._snapshot(network, [operands.pop(t.name, None) for t in network.tensors])
        untracked = tuple(name for name, tensor in operands.items() if tensor.requires_grad)
        return replace(snapshot, untracked=untracked)

    def check_states(self, network: Network, x: Floats) -> bool:
        """Refuse `network` if the module differs from it at the rows `x`.

        Return False, and check nothing, if either has changed since it was read from the other.
        """
        if self._lowered is None or not self._lowered.fits(self._record(self._probes[0])):
            return False
        if not np.array_equal(self.read().parameters, network.parameters):
            return False
        self._compare(network, x)
        return True

    def _snapshot(self, template: Network, tensors: list[Tensor | None]) -> Snapshot:
        parameters, live = template.parameters.copy(), []
        for tensor, stored in zip(tensors, template.tensors, strict=True):
            if tensor is not None:
                parameters[stored.span] = tensor.numpy(force=True).ravel()
                live.append((tensor, stored.span))
                if not np.isfinite(parameters[stored.span]).all():
                    raise InputError(
                        f"{self._name}: {stored.name!r} is not finite. If training has diverged, "
                        "lower the learning rate."
                    )
        return Snapshot(template, parameters, tuple(live))

    def _arguments(self, x: Floats) -> list[Tensor]:
        """Return one flat sample as the module's arguments, each a batch of one."""
        stored = chain(self._module.parameters(), self._module.buffers())
        like = next((t for t in stored if t.is_floating_point()), torch.empty(0))
        if like.dtype not in _PRECISIONS:
            raise InputError(f"{self._name} is in {like.dtype}. Convert it with `.float()`.")
        parts = np.split(x, np.cumsum([math.prod(shape) for shape in self._shapes[:-1]], dtype=int))
        with torch.inference_mode(False):
            return [
                torch.tensor(part.reshape(1, *shape), dtype=like.dtype, device=like.device)
                for part, shape in zip(parts, self._shapes, strict=True)
            ]

    def _record(self, x: Floats) -> Recording:
        return record(self._module, self._arguments(x), self._name, self._output)

    def _compare(self, network: Network, x: Floats) -> None:
        """Refuse a network that differs from the module by more than the module's rounding."""
        samples = [self._arguments(row) for row in x]
        like, x = samples[0][0], np.array([_joined(inputs) for inputs in samples])
        outputs = run(self._module, samples, self._name, self._output)
        # A GPU may multiply float32 numbers in TF32, which has the precision of float16.
        coarse = like.is_cuda and like.dtype == torch.float32
        precision = np.finfo("float16" if coarse else _PRECISIONS[like.dtype])
        drift = _OPERAND_ROUNDINGS * max(float(precision.eps), network.roundoff)
        theirs = np.array([_joined([output]) for output in outputs])
        if found := discrepancy(network.graph, x, theirs, precision, drift):
            raise InputError(
                f"torch's ONNX export of {self._name} gives {found[0]}, where the module gives "
                f"{found[1]}. Rewrite it without in-place operations, and with its constants as "
                "tensors."
            )

    def _lower(self, recording: Recording) -> _Lowered:
        names = _operand_names(self._described, recording)
        audit(self._module, self._arguments(self._probes[0]), self._name, self._output)
        model = export(recording, names, self._name)
        network = read_network(model, name=self._name)
        # NaN spreads to all that depends on the input, even by ways that no recording sees.
        for other in map(self._record, [*self._probes[1:], np.nan * self._probes[0]]):
            if other.structure != recording.structure or not all(
                map(torch.equal, other.operands, recording.operands, strict=True)
            ):
                raise InputError(
                    f"{self._name} is not one fixed function of its input, even in evaluation "
                    "mode. Remove its randomness, its state, or its use of TorchScript."
                )
        self._compare(network, self._probes)
        tracked = {tensor.name for tensor in network.tensors}
        fixed = {
            index: operand.detach().clone()
            for index, (name, operand) in enumerate(zip(names, recording.operands, strict=True))
            if name not in tracked
        }
        return _Lowered(network, names, recording.structure, fixed)


@dataclass(frozen=True, eq=False)
class _Lowered:
    """The `network` of a recording. The `fixed` operands were folded into it."""

    network: Network
    names: list[str]
    structure: object
    fixed: dict[int, Tensor]

    def fits(self, recording: Recording) -> bool:
        """Whether new parameters are all that the network needs to equal `recording`."""
        return recording.structure == self.structure and all(
            torch.equal(recording.operands[index].to(old.device), old)
            for index, old in self.fixed.items()
        )


def _is_plain_onnx(module: nn.Module) -> bool:
    """Whether the module computes its source network and no more, so that it needs no lowering."""
    everywhere = nn.modules.module
    return type(module) is OnnxModule and not (
        everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
        or any(
            part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part)
            for part in (module, module.graph)
        )
    )


def _sample_shapes(module: nn.Module, inputs: Inputs, name: str) -> list[tuple[int, ...]]:
    """Return the shape of one sample of each of the module's arguments."""
    if isinstance(inputs, list):
        arguments = inspect.signature(module.forward).parameters.values()
        required = [
            a for a in arguments if a.default is a.empty and a.kind <= a.POSITIONAL_OR_KEYWORD
        ]
        return [(size,) for size in inputs] if len(required) == len(inputs) else [(sum(inputs),)]
    if inputs is not None:
        return [inputs if isinstance(inputs, tuple) else (inputs,)]
    weighted = (part for part in module.modules() if isinstance(getattr(part, "weight", 0), Tensor))
    first = next(weighted, None)
    if not isinstance(first, nn.Linear):
        raise InputError(
            f"{name} does not start with a Linear layer, so the shape of its input is unknown. "
            "Export it with torch.onnx.export, and pass that model."
        )
    return [(first.in_features,)]


def _operand_names(module: nn.Module, recording: Recording) -> list[str]:
    known = {id(tensor): name for name, tensor in module.named_parameters()}
    return [known.get(id(t), f"constant_{index}") for index, t in enumerate(recording.operands)]


def _joined(tensors: list[Tensor]) -> Floats:
    return np.concatenate([tensor.double().numpy(force=True).ravel() for tensor in tensors])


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
