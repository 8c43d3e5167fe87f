"""Running the stored model, to check that the graph read from it is the same function.

onnxruntime runs it where it can, and ONNX's reference evaluator otherwise.
"""

import os
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import EncodeError
from numpy.typing import ArrayLike
from onnxruntime.capi import onnxruntime_pybind11_state as native

from lyapcert.adapters.onnx import limits
from lyapcert.adapters.onnx.source import Source, source_of, updated_model
from lyapcert.core.arrays import Floats, entries, with_entries
from lyapcert.core.budget import applied_budget
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.network import Network
from lyapcert.core.propagate import Domain, FloatDomain, propagate
from lyapcert.core.rounding import longest_row
from lyapcert.core.units import Gated, Secant, Smooth, TwoSlope

_REFUSALS = (
    native.Fail,
    native.InvalidArgument,
    native.InvalidGraph,
    native.InvalidProtobuf,
    native.ModelLoadCanceled,
    native.NotImplemented,
    native.RuntimeException,
    RuntimeError,
    UnicodeDecodeError,
    EncodeError,
)
_PROBE_SCALES = np.array([[0.125], [1.0], [8.0], [512.0]])
_MANY_NODES = 5000
"""From about here on, onnxruntime takes a noticeable time to load a model."""
_SMOOTH_ERROR = 1e-5
"""onnxruntime approximates functions such as tanh, to about float32's precision."""


@dataclass(frozen=True)
class _Runtime:
    """A loaded model. `session` is onnxruntime's, or a `ReferenceEvaluator`."""

    name: str
    session: Any
    source: Source

    def __call__(self, x: Floats) -> Floats:
        """Return the flat outputs at the flat inputs `x`, a row for each sample."""
        batch = self.source.batch
        batches = np.resize(x, (-(-len(x) // batch), batch, x.shape[1]))
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return np.concatenate([self._batch(rows) for rows in batches])[: len(x)]

    def _batch(self, rows: Floats) -> Floats:
        limits.poll()
        feeds, start = {}, 0
        for port in self.source.inputs:
            shape = (len(rows), *port.shape[1:]) if len(rows) > 1 else port.shape
            feeds[port.name] = rows[:, start : start + port.size].astype(port.dtype).reshape(shape)
            start += port.size
        outputs = self.session.run([port.name for port in self.source.outputs], feeds)
        return np.hstack([np.reshape(output, (len(rows), -1)) for output in outputs], dtype=float)


_RUNTIMES: WeakKeyDictionary[Graph, _Runtime | None] = WeakKeyDictionary()


def runner(network: Network) -> Callable[[ArrayLike], Floats] | None:
    """Return the model as it runs, or None if neither runtime can run it.

    The function takes one flat input, rounds it to the model's dtype, and returns the flat output.
    """
    runtime = _runtime(network)
    return None if runtime is None else lambda x: runtime(np.reshape(x, (1, -1)))[0]


def check_import(graph: Graph, source: Source) -> None:
    """Refuse a graph just read that differs from its model on inputs of several sizes.

    The samples of a fixed batch differ, so a model that mixes them is refused too.
    """
    runtime = _RUNTIMES[graph] = _loaded(source.proto, source)
    if runtime is not None:
        x = _PROBE_SCALES * irregular(len(_PROBE_SCALES), graph.inputs)
        _compare(graph, runtime, _representable(x, source))


def check_states(network: Network, x: Floats) -> bool:
    """Refuse a network that differs from its model at the rows `x`. Return whether it ran."""
    source = source_of(network)
    x = _representable(x, source)
    if not len(x):
        return False
    with limits.reading(network.name):
        if source.module is not None and source.module(network, x):
            return True
        if (runtime := _runtime(network)) is not None:
            try:
                _compare(network.graph, runtime, x)
            except InputError as error:
                raise InputError(f"{network.name}: {error}") from None
    return runtime is not None


def irregular(rows: int, columns: int) -> Floats:
    """Return numbers in [-1, 1] with no pattern that a misread operator could share."""
    return np.sin(np.arange(1.0, rows * columns + 1) ** 2).reshape(rows, columns)


def discrepancy(
    graph: Graph, x: Floats, theirs: Floats, precision: np.finfo, constant_error: float
) -> tuple[str, str] | None:
    """Return what the graph gives and what `theirs` has, if rounding cannot explain their gap."""
    with np.errstate(all="ignore"):
        ours, errors = rounding_errors(graph, x, precision, constant_error)
        if ours.shape != theirs.shape:
            return f"{ours.shape[1]} outputs", str(theirs.shape[1])
        # A runtime may overflow inside a smooth function whose value is finite, as in softplus.
        wrong = np.argwhere((np.abs(ours - theirs) > errors) & ~(graph.smooth & np.isinf(theirs)))
    if not len(wrong):
        return None
    row, column = wrong[0]
    state = np.array2string(x[row], precision=6, threshold=12, separator=", ")
    return f"{ours[row, column]:.9g} at {state}", f"{theirs[row, column]:.9g}"


def _compare(graph: Graph, runtime: _Runtime, x: Floats) -> None:
    source = runtime.source
    try:
        theirs = runtime(x)
    except _REFUSALS as error:
        raise InputError(f"{runtime.name} fails on some of its inputs ({error})") from error
    if found := discrepancy(graph, x, theirs, np.finfo(source.precision), source.constant_error):
        raise InputError(
            f"the imported network gives {found[0]}, where {runtime.name} gives {found[1]}; if "
            "the model treats each sample of a batch alone, please report this as a bug"
        )


def rounding_errors(
    graph: Graph, x: Floats, precision: np.finfo, constant_error: float
) -> tuple[Floats, Floats]:
    """Return the outputs at the rows `x`, and how far from them a runtime's can lie.

    This is the running error bound of sums in any order, with room for the few extra operations
    that an operator may take. Weights are off by a relative `constant_error`. Overflow makes it
    infinite.
    """
    start = np.stack([x.T, np.abs(x.T) * float(precision.eps)], 1)
    outputs = propagate(graph, _RunningError(precision, constant_error), start)[1][graph.outputs]
    return outputs[:, 0].T, np.where(np.isnan(outputs[:, 1]), np.inf, outputs[:, 1]).T


class _RunningError(Domain[Floats]):
    """Arrays of shape (signals, 2, batch): each value, and a bound on a runtime's error in it."""

    def __init__(self, precision: np.finfo, constant_error: float) -> None:
        self._constant_error, self._eps = constant_error, float(precision.eps)
        self._least, self._most = float(precision.smallest_subnormal), float(precision.max)

    def allocate(self, signals: int, x: Floats) -> Floats:
        return np.empty((signals, *x.shape[1:]))

    def affine(self, stage: Stage, operand: Floats) -> Floats:
        limits.poll()
        weight = with_entries(stage.weight, np.abs(entries(stage.weight)))
        steps, carried = longest_row(weight) + 4, weight @ operand[:, 1]
        size = weight @ np.abs(operand[:, 0]) + np.abs(stage.bias)[:, None] + carried
        error = carried + size * (np.expm1(steps * self._eps) + 2 * self._constant_error)
        error += steps * self._least * (size > 0)
        return self._joined(FloatDomain().affine(stage, operand[:, 0]), error, size)

    def gated(self, unit: TwoSlope | Gated | Secant, z: Floats, gate: Floats) -> Floats:
        error = unit.steepest[:, None] * z[:, 1] + self._least * (z[:, 1] > 0)
        return self._joined(FloatDomain().gated(unit, z[:, 0], gate[:, 0]), error)

    def smooth(self, unit: Smooth, z: Floats) -> Floats:
        value = unit.function(z[:, 0])
        least, most = unit.function.enclose(z[:, 0] - z[:, 1], z[:, 0] + z[:, 1])
        size = np.maximum(np.abs(least), np.abs(most))
        error = np.maximum(most - value, value - least) + 4 * self._eps * size + self._least
        approximated = unit.function.name not in ("square", "sqrt", "reciprocal")
        return self._joined(value, error + approximated * _SMOOTH_ERROR * (1 + size))

    def product(self, z: Floats, factor: Floats) -> Floats:
        value = z[:, 0] * factor[:, 0]
        size = np.abs(z).sum(1) * np.abs(factor).sum(1)
        return self._joined(value, size - np.abs(value) + 4 * self._eps * size + self._least)

    def _joined(self, value: Floats, error: Floats, size: Floats | None = None) -> Floats:
        fits = (np.abs(value) + error if size is None else size) < self._most
        return np.stack([value, np.where(fits, error, np.inf)], 1)


def _representable(x: Floats, source: Source) -> Floats:
    """Return the rows of `x` rounded to the type of the inputs, but for any that overflow it."""
    with np.errstate(over="ignore"):
        rounded = x.astype(min(port.dtype for port in source.inputs)).astype(float)
    return rounded[np.isfinite(rounded).all(1)]


def _runtime(network: Network) -> _Runtime | None:
    if network.graph not in _RUNTIMES:
        _RUNTIMES[network.graph] = _loaded(updated_model(network), source_of(network))
    return _RUNTIMES[network.graph]


def _loaded(model: onnx.ModelProto, source: Source) -> _Runtime | None:
    """Return the first runtime that can run `model`."""
    choices = (
        ("onnxruntime", _session, _REFUSALS),
        # Its operators are plain NumPy code, which fails in any way on what it does not expect.
        ("ONNX's reference evaluator", _evaluator, Exception),
    )
    for name, load, refusals in choices:
        limits.poll()
        try:
            runtime = _Runtime(name, load(model), source)
            runtime(np.zeros((1, sum(port.size for port in source.inputs))))
        except refusals:
            continue
        return runtime
    limits.poll()
    return None


def _evaluator(model: onnx.ModelProto) -> Any:
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(model)


def _session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
        # The variable came too late if the program loaded onnxruntime before lyapcert.
        onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    seconds = min(max(applied_budget().remaining, limits.GRACE_SECONDS), threading.TIMEOUT_MAX)
    alarm = threading.Timer(seconds, options.set_load_cancellation_flag, [True])
    if len(model.graph.node) > _MANY_NODES:
        alarm.start()
    try:
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
        )
    finally:
        alarm.cancel()
