"""Running auto_LiRPA on a current torch and NumPy, and undoing what it changes in the process."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from inspect import signature
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.onnx.utils import _optimize_graph

_OLD_NUMPY_MODULE = "numpy.lib.arraysetops"


@contextmanager
def auto_lirpa() -> Iterator[ModuleType]:
    """Yield the `auto_LiRPA` module. On a current torch it only works inside this block."""
    with warnings.catch_warnings(record=True), ExitStack() as undo:
        # auto_LiRPA resets the warning filters on import, so its warnings are recorded and dropped.
        warnings.simplefilter("ignore")
        _keep_settings(undo)
        _supply_removed_names(undo)
        _restore_clamp_gradient(undo)
        library = import_module("auto_LiRPA")
        _accept_new_keywords(library.BoundedModule, undo)
        yield library


def _keep_settings(undo: ExitStack) -> None:
    """auto_LiRPA configures the root logger, the recursion limit, torch's JIT and its exporter."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)  # This makes its `basicConfig` do nothing.
    undo.callback(logging.root.removeHandler, handler)
    extensions = logging.getLogger("torch.utils.cpp_extension")  # It warns of a missing GPU.
    undo.callback(extensions.setLevel, extensions.level)
    extensions.setLevel(logging.ERROR)
    undo.callback(sys.setrecursionlimit, sys.getrecursionlimit())
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 10_000))
    for switch in (torch._C._jit_set_profiling_executor, torch._C._jit_set_profiling_mode):
        undo.callback(switch, switch(False))
    undo.callback(_set_opset_version, _exporter().export_onnx_opset_version)


def _supply_removed_names(undo: ExitStack) -> None:
    if _OLD_NUMPY_MODULE not in sys.modules:
        sys.modules[_OLD_NUMPY_MODULE] = SimpleNamespace(isin=np.isin)  # type: ignore[assignment]
        undo.callback(sys.modules.pop, _OLD_NUMPY_MODULE)
    for owner, name, value in (
        (import_module("torch.onnx.symbolic_helper"), "_set_opset_version", _set_opset_version),
        (torch._C.Node, "__getitem__", lambda node, key: getattr(node, node.kindOf(key))(key)),
        (torch.jit, "script", lambda function: function),
    ):
        if not hasattr(owner, name):
            setattr(owner, name, value)
            undo.callback(delattr, owner, name)


def _restore_clamp_gradient(undo: ExitStack) -> None:
    """Let gradients through the ends of a clamp, as the torch that auto_LiRPA was written for did.

    alpha-CROWN clamps its slopes to [0, 1] and starts each at an end. Where the gradient is zero
    there, no slope ever moves, and the result is CROWN's.
    """
    clamp = torch.clamp

    def inclusive(x: torch.Tensor, *arguments: Any, **keywords: Any) -> torch.Tensor:
        clamped = clamp(x, *arguments, **keywords)
        if x.requires_grad and not torch.jit.is_tracing():
            return torch.where(clamped == x, x, clamped)
        return clamped

    torch.clamp = inclusive  # type: ignore[assignment]
    undo.callback(setattr, torch, "clamp", clamp)


def _accept_new_keywords(bounded: Any, undo: ExitStack) -> None:
    """Version 0.3 overrides a method of torch's that has since gained `remove_duplicate`."""
    override = bounded._named_members

    def members(*arguments: Any, remove_duplicate: bool = True, **keywords: Any) -> Any:
        return override(*arguments, **keywords)

    if "remove_duplicate" not in signature(override).parameters:
        bounded._named_members = members
        undo.callback(setattr, bounded, "_named_members", override)


def _set_opset_version(version: int) -> None:
    _exporter().export_onnx_opset_version = version


def _exporter() -> Any:
    """Return the exporter's global settings, whose module moves between versions of torch."""
    return sys.modules[_optimize_graph.__module__].GLOBALS
