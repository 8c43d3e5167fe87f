"""Reading a torch module as a network, once or again after every training step."""

import inspect
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from lyapcert.adapters.networks import Inputs
from lyapcert.adapters.onnx import read_network
from lyapcert.adapters.onnx.runtime import rounding_errors
from lyapcert.adapters.torch.export import export
from lyapcert.adapters.torch.recording import Recording, record
from lyapcert.adapters.torch.trainable import OnnxModule
from lyapcert.core.arrays import Bools, Floats
from lyapcert.core.errors import InputError
from lyapcert.core.network import Network

_PROBE_SCALES = (1.0, 0.125, 8.0)
_PRECISIONS = {torch.float16: "float16", torch.float32: "float32", torch.float64: "float64"}


def read_module(module: nn.Module, inputs: Inputs = None, *, smooth: bool = False) -> Network:
    """Return the function that `module` now computes on one sample, in evaluation mode.

    Without `inputs`, the size of a sample is that of the module's first linear layer.
    """
    snapshot = Mirror(module, inputs, smooth=smooth).read()
    free = {span.start for tensor, span in snapshot.tensors if tensor.requires_grad}
    network = snapshot.network
    tensors = (replace(t, trainable=t.trainable and t.span.start in free) for t in network.tensors)
    return replace(network, tensors=tuple(tensors))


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

    def __init__(self, module: nn.Module, inputs: Inputs = None, *, smooth: bool = False) -> None:
        # torch.compile wraps a module, and would try to compile the recorder too.
        module = getattr(module, "_orig_mod", module)
        self._module, self._smooth = module, smooth
        self._name = f"the module {type(module).__name__}"
        self._lowered: _Lowered | None = None
        if not _is_plain_onnx(module):
            shapes = _sample_shapes(module, inputs, self._name)
            rng = np.random.default_rng(0)
            self._probes = [
                [scale * rng.normal(size=(1, *shape)) for shape in shapes]
                for scale in _PROBE_SCALES
            ]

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

    def _record(self, probe: list[Floats]) -> Recording:
        stored = chain(self._module.parameters(), self._module.buffers())
        like = next((t for t in stored if t.is_floating_point()), torch.empty(0))
        if like.dtype not in _PRECISIONS:
            raise InputError(f"{self._name} is in {like.dtype}. Convert it with `.float()`.")
        with torch.inference_mode(False):
            inputs = [torch.tensor(x, dtype=like.dtype, device=like.device) for x in probe]
            return record(self._module, inputs, self._name)

    def _lower(self, recording: Recording) -> _Lowered:
        names = _operand_names(self._module, recording)
        model = export(recording, names, self._name)
        try:
            network = replace(read_network(model, smooth=self._smooth), name=self._name)
        except InputError as error:
            raise InputError(str(error).replace("the ONNX model", self._name, 1)) from error
        others = [self._record(probe) for probe in self._probes[1:]]
        for other in others:
            if other.structure != recording.structure or not all(
                map(torch.equal, other.operands, recording.operands, strict=True)
            ):
                raise InputError(
                    f"{self._name} is not one fixed function of its input, even in evaluation "
                    "mode. Remove its randomness, its state, or its use of TorchScript."
                )
        _compare(network, [recording, *others])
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
    return type(module) is OnnxModule and not (module._forward_hooks or module._forward_pre_hooks)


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


def _compare(network: Network, recordings: list[Recording]) -> None:
    """Refuse a network that differs from the module by more than the module's rounding."""
    x = np.array([_joined(recording.inputs) for recording in recordings])
    theirs = np.array([_joined((recording.output,)) for recording in recordings])
    like = recordings[0].inputs[0]
    # A GPU may multiply float32 numbers in TF32, which has the precision of float16.
    coarse = like.is_cuda and like.dtype == torch.float32
    precision = np.finfo("float16" if coarse else _PRECISIONS[like.dtype])
    drift = 8 * max(float(precision.eps), network.roundoff)
    with np.errstate(all="ignore"):
        ours, errors = rounding_errors(network.graph, x, precision, drift)
    if ours.shape != theirs.shape or (np.abs(ours - theirs) > errors).any():
        raise InputError(
            f"{network.name} gives {theirs[0]}, but torch's ONNX export of it gives {ours[0]}. "
            "Rewrite it without in-place operations, and with its constants as tensors."
        )


def _joined(tensors: tuple[Tensor, ...]) -> Floats:
    return np.concatenate([tensor.double().numpy(force=True).ravel() for tensor in tensors])
