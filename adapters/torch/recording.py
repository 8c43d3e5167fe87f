"""Recording what a module does to its input, apart from how it prepares its weights.

One forward pass yields the torch calls that depend on the input, and their *operands*: the other
floating-point tensors that those calls read. An operand is a parameter, a buffer, or anything
computed from them (a normalised weight, `R.T @ R`), and it keeps its autograd history. So only the
recorded calls need be supported, and a new recording shows at once what has changed.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from lyapcert.core.errors import InputError

_LAYOUT_QUESTIONS = frozenset({
    "__len__", "device", "dim", "dtype", "is_contiguous", "is_cuda", "is_floating_point",
    "is_nested", "ndim", "ndimension", "numel", "requires_grad", "shape", "size",
})  # fmt: skip
_CONSTRUCTORS = frozenset({"as_tensor", "asarray", "new_tensor", "tensor"})
_TRANSPOSES = frozenset({"T", "t", "transpose"})
_TRACEABLE: dict[str, Callable[..., Any]] = {
    "data": Tensor.detach,
    "__deepcopy__": lambda x, memo: x.clone(),
}
"""Equivalents of the calls whose results torch's exporter would take for constants."""


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor: one of the "input"s, the "operand"s or the calls' "result"s."""

    kind: str
    index: int


@dataclass(frozen=True)
class RecordedCall:
    """One torch call, with slots in place of tensors."""

    function: Callable[..., Any]
    arguments: Any
    keywords: Any


@dataclass(frozen=True, eq=False)
class Recording:
    """One forward pass. Its output is held in the slot `answer`."""

    inputs: tuple[Tensor, ...]
    operands: tuple[Tensor, ...]
    calls: tuple[RecordedCall, ...]
    answer: Slot

    @cached_property
    def structure(self) -> Any:
        """A value that is equal for two recordings that differ in their operands' numbers alone."""
        calls = [(c.function, _mapped(_listed, (c.arguments, c.keywords))) for c in self.calls]
        return calls, self.answer, [(t.shape, t.dtype) for t in (*self.inputs, *self.operands)]

    def replay(
        self,
        inputs: Sequence[Tensor],
        operands: Sequence[Tensor],
        substitutes: dict[Callable[..., Any], Callable[..., Any]],
    ) -> Tensor:
        """Repeat the calls on other tensors, with some functions replaced."""
        results: list[Tensor] = []
        held = {"input": inputs, "operand": operands, "result": results}

        def fetch(item: Any) -> Any:
            return held[item.kind][item.index] if isinstance(item, Slot) else item

        for call in self.calls:
            function = substitutes.get(call.function, call.function)
            arguments = _mapped(fetch, call.arguments)
            result = function(*arguments, **_mapped(fetch, call.keywords))
            results.extend(_tensors(arguments[0] if result is None else result))
        return fetch(self.answer)


def record(
    module: nn.Module, inputs: Sequence[Tensor], name: str, position: int | None = None
) -> Recording:
    """Run `module` in evaluation mode and record it. `position` picks one of several outputs."""
    with _evaluating(module, inputs[0].device.type, name), torch.enable_grad():
        copies = [x.clone() for x in inputs]
        with _Recorder(copies, name) as recorder:
            output = _called(module, copies, name, position)
    if id(output) not in recorder.bound:
        raise InputError(
            f"{name} does not compute its output from its input by torch calls. If it is "
            "TorchScript, give the original module, or export it to ONNX."
        )
    answer = recorder.slot(output)
    return Recording(tuple(inputs), tuple(recorder.operands), tuple(recorder.calls), answer)


def audit(module: nn.Module, inputs: Sequence[Tensor], name: str, position: int | None) -> None:
    """Refuse a module in which a function of the input could pass for a constant.

    Sampling would miss one that is constant but on a small part of the region.
    """
    with _evaluating(module, inputs[0].device.type, name), torch.enable_grad():
        copies = [x.clone() for x in inputs]
        with _Taint(copies, name) as taint, _Recorder(copies, name, taint):
            _called(module, copies, name, position)


def run(
    module: nn.Module, samples: Sequence[Sequence[Tensor]], name: str, position: int | None = None
) -> list[Tensor]:
    """Return the outputs of `module` as a deployed program gets them, with nothing recording."""
    with _evaluating(module, samples[0][0].device.type, name), torch.no_grad():
        return [_called(module, inputs, name, position).clone() for inputs in samples]


def _called(module: nn.Module, inputs: Sequence[Tensor], name: str, position: int | None) -> Tensor:
    try:
        output = module(*inputs)
    except InputError:
        raise
    except Exception as error:
        shapes = " and ".join(str(tuple(x.shape)) for x in inputs)
        raise InputError(
            f"{name} fails on a {inputs[0].dtype} batch of shape {shapes}: {error}"
        ) from error
    if position is not None:
        outputs = output if isinstance(output, tuple | list) else [output]
        if not 0 <= position < len(outputs):
            raise InputError(f"{name} has no output {position}, but {len(outputs)}, from 0.")
        output = outputs[position]
    if not isinstance(output, Tensor):
        raise InputError(
            f"{name} returns a {type(output).__name__}. Return one tensor, or set `output`."
        )
    return output


class _Taint(TorchDispatchMode):
    """Taint analysis of torch's primitive operations: which memory depends on the input."""

    busy = False
    """Whether the torch calls being made are the analysis's own, and not the module's."""

    def __init__(self, inputs: Sequence[Tensor], name: str) -> None:
        super().__init__()
        self._name, self._tainted = name, {_storage(x): x for x in inputs}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and torch would take seconds to import it.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.busy = True
        try:
            return self._follow(func, args, kwargs or {})
        finally:
            self.busy = False

    def _follow(self, func: Any, args: Any, kwargs: Any) -> Any:
        read = [tensor for tensor in _tensors((args, kwargs)) if self.holds(tensor)]
        if read and torch.Tag.data_dependent_output in func.tags:
            self.refuse("takes a value that depends on its input out of torch")
        masked = func is not torch.ops.aten.index.Tensor or any(t.dtype == torch.bool for t in read)
        if read and masked and torch.Tag.dynamic_output_shape in func.tags:
            self.refuse("makes a tensor whose size depends on its input")
        result = func(*args, **kwargs)
        if read:
            self._tainted |= {_storage(made): made for made in _tensors(result) if made.numel()}
        return result

    def holds(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and _storage(tensor) in self._tainted

    def refuse(self, cause: str) -> NoReturn:
        raise InputError(
            f"{self._name} {cause}. One pass cannot follow that: keep to the tensor itself, with "
            "torch.where, max, min or clamp."
        )


class _Recorder(TorchFunctionMode):
    """Follows the input through every torch call.

    Tensors are known by `id`, so each table also holds the tensor, which keeps its id unique.
    """

    def __init__(self, inputs: Sequence[Tensor], name: str, taint: _Taint | None = None) -> None:
        super().__init__()
        self.name, self._taint = name, taint
        self.calls: list[RecordedCall] = []
        self.operands: list[Tensor] = []
        self.bound = {id(x): (x, Slot("input", index), 0) for index, x in enumerate(inputs)}
        self._constants: dict[tuple[int, int], tuple[Tensor, Slot]] = {}
        self._transposes: dict[int, tuple[Tensor, RecordedCall]] = {}
        self._writes: Counter[int] = Counter()
        self._results = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, word = kwargs or {}, _name_of(func)
        read = list(_tensors((args, kwargs)))
        if self._taint is not None:
            if self._taint.busy:
                return func(*args, **kwargs)
            # Constructors run no primitive operation, and nor does wrapping a tensor's memory.
            copied = read[word == "new_tensor" :] if word in _CONSTRUCTORS else []
            if word.startswith("as") and args and isinstance(args[0], Tensor):
                copied = []
            if any(map(self._taint.holds, copied + [t for t in read if id(t) not in self.bound])):
                self._taint.refuse("copies a function of its input into a new tensor")
        if word in _LAYOUT_QUESTIONS or not any(id(tensor) in self.bound for tensor in read):
            result = func(*args, **kwargs)
            if word in _TRANSPOSES and read and isinstance(read[0], nn.Parameter):
                self._transposes[id(result)] = result, RecordedCall(func, args, kwargs)
            return result
        arguments, keywords = _mapped(self.slot, (args, kwargs))
        versions = [tensor._version for tensor in read]
        result = func(*args, **kwargs)
        written = [t for t, version in zip(read, versions, strict=True) if t._version != version]
        for tensor in written:
            self._writes[_storage(tensor)] += 1
        # Assigning to a slice returns nothing, and changes its first argument.
        made = list(_tensors(args[0] if word == "__setitem__" else result))
        if not made:
            raise InputError(
                f"{self.name} takes a value that depends on its input out of torch, by `{word}`. "
                "One pass cannot show every branch: use torch.where, max, min or clamp instead."
            )
        self.calls.append(RecordedCall(_TRACEABLE.get(word, func), arguments, keywords))
        for tensor in made:
            self.bound[id(tensor)] = tensor, self._new_result(), self._writes[_storage(tensor)]
        return result

    def slot(self, item: Any) -> Any:
        """Return what stands for `item` in a recorded call."""
        if not isinstance(item, Tensor):
            return item
        _, slot, writes = self.bound.get(id(item), (item, None, 0))
        if self._writes and self._writes[_storage(item)] != writes:
            raise InputError(
                f"{self.name} reads a tensor after changing it in place through a view or a slice. "
                "Build a new tensor instead, with torch.cat or torch.stack."
            )
        if slot is not None:
            return slot
        return self._operand(item) if item.is_floating_point() else item.clone()

    def _operand(self, tensor: Tensor) -> Slot:
        key = id(tensor), tensor._version
        if key not in self._constants:
            if id(tensor) in self._transposes:
                # Recording the transposition keeps a weight tied to its transpose.
                _, call = self._transposes[id(tensor)]
                self.calls.append(
                    RecordedCall(call.function, _mapped(self.slot, call.arguments), call.keywords)
                )
                slot = self._new_result()
            else:
                slot = Slot("operand", len(self.operands))
                # The module may go on to overwrite a tensor of its own making.
                self.operands.append(tensor if isinstance(tensor, nn.Parameter) else tensor.clone())
            self._constants[key] = tensor, slot
        return self._constants[key][1]

    def _new_result(self) -> Slot:
        self._results += 1
        return Slot("result", self._results - 1)


@contextmanager
def _evaluating(module: nn.Module, device: str, name: str) -> Iterator[None]:
    """Put `module` in evaluation mode for the block, uncompiled and in its own precision."""
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # Otherwise nothing is compiled, and its import is slow.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autocast(device, enabled=False))
        # A policy's distribution would branch on its mean, only to check that it is a number.
        stack.callback(Distribution.set_default_validate_args, Distribution._validate_args)
        Distribution.set_default_validate_args(False)
        modes = [(part, part.training) for part in module.modules()]
        if any(training for _, training in modes):
            # A module's own `train` may change more than the flag.
            custom = any(type(part).train is not nn.Module.train for part, _ in modes)
            weights = [(p, p.detach().clone()) for p in module.parameters()] if custom else []
            stack.callback(_restore, modes)
            module.eval()
            if not all(torch.allclose(p, old, 0, 0, equal_nan=True) for p, old in weights):
                raise InputError(
                    f"{name} changes its parameters when it leaves training mode. Call its "
                    "`.eval()` first."
                )
        yield


def _restore(modes: list[tuple[nn.Module, bool]]) -> None:
    for part, training in modes:  # Parents come first, and `train` sets their children too.
        if part.training != training:
            part.train(training)


def _name_of(function: Any) -> str:
    """Return the name of a function, or of the property that it reads."""
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _listed(item: Any) -> Any:
    return item.tolist() if isinstance(item, (Tensor, np.ndarray)) else item


def _mapped(function: Callable[[Any], Any], item: Any) -> Any:
    """Apply `function` to the leaves of nested lists, tuples and dictionaries."""
    if isinstance(item, dict):
        return {key: _mapped(function, value) for key, value in item.items()}
    if isinstance(item, (list, tuple)):
        mapped = [_mapped(function, value) for value in item]
        return mapped if isinstance(item, list) else tuple(mapped)
    return function(item)


def _tensors(item: Any) -> Iterator[Tensor]:
    if isinstance(item, Tensor):
        yield item
    elif isinstance(item, (list, tuple, dict)):
        for value in item.values() if isinstance(item, dict) else item:
            yield from _tensors(value)
