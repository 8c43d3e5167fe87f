"""Running the stored model in onnxruntime, as a second opinion on each import."""

import os
from collections.abc import Callable

import numpy as np
import onnx
import onnxruntime
from numpy.typing import ArrayLike
from onnxruntime.capi import onnxruntime_pybind11_state as native

from lyapcert.adapters.onnx.source import Source, source_of, updated_model
from lyapcert.core.arrays import Floats, entries, with_entries
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph
from lyapcert.core.network import Network
from lyapcert.core.rounding import longest_row
from lyapcert.core.units import Smooth

_REFUSALS = (
    native.Fail,
    native.InvalidArgument,
    native.InvalidGraph,
    native.InvalidProtobuf,
    native.NotImplemented,
    native.RuntimeException,
    RuntimeError,
    UnicodeDecodeError,
)
_PROBE_SCALES = np.array([[0.125], [1.0], [8.0]])
_SMOOTH_ERROR = 1e-5
"""onnxruntime approximates tanh and the sigmoid, to about float32's precision."""


def runner(network: Network) -> Callable[[ArrayLike], Floats] | None:
    """Return the model as onnxruntime runs it, or None if onnxruntime cannot.

    The function takes one flat input, rounds it to the model's dtype, and returns the flat output.
    """
    source = source_of(network)

    def run(x: ArrayLike) -> Floats:
        return _run(session, source, np.tile(np.ravel(x), (source.batch, 1)))[0]

    try:
        session = _session(updated_model(network))
        run(np.zeros(network.graph.inputs))
    except _REFUSALS:
        return None
    return run


def compare(graph: Graph, source: Source, precision: np.finfo, drift: float) -> None:
    """Refuse an import that differs from onnxruntime by more than rounding can explain.

    The samples of a fixed batch differ, so a model that mixes them is refused too.
    """
    count = len(_PROBE_SCALES)
    x = np.resize(
        _probes(graph.inputs), (source.batch if source.batch > 1 else count, graph.inputs)
    )
    try:
        session = _session(source.proto)
        batches = x.reshape(-1, source.batch, graph.inputs)
        theirs = np.concatenate([_run(session, source, batch) for batch in batches])[:count]
    except _REFUSALS:
        return
    ours, errors = rounding_errors(graph, x[:count], precision, drift)
    if ours.shape != theirs.shape:
        found = f"{ours.shape[1]} outputs where onnxruntime gives {theirs.shape[1]}"
    elif (wrong := np.abs(ours - theirs) > errors).any():
        found = f"{ours[wrong][0]:.9g} where onnxruntime gives {theirs[wrong][0]:.9g}"
    else:
        return
    raise InputError(
        f"the imported network gives {found}; if the model treats each sample of a batch alone, "
        "please report this as a bug"
    )


def rounding_errors(
    graph: Graph, x: Floats, precision: np.finfo, drift: float
) -> tuple[Floats, Floats]:
    """Return the outputs at the rows `x`, and how far from them a runtime's can lie.

    This is the running error bound of sums in any order, with room for the few extra operations
    that an operator may take. Weights are off by a relative `drift`. Overflow makes it infinite.
    """
    _, values = graph.trace(x)
    errors = np.abs(values) * float(precision.eps)
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        weight = with_entries(stage.weight, np.abs(entries(stage.weight)))
        steps = longest_row(weight) + 4
        carried = weight @ errors[stage.reads]
        size = weight @ np.abs(values[stage.reads]) + np.abs(stage.bias)[:, None] + carried
        error = carried + size * (np.expm1(steps * float(precision.eps)) + 2 * drift)
        smooth = isinstance(stage.unit, Smooth)
        slope = 1.0 if smooth else stage.unit.steepest[:, None]
        underflow = steps * float(precision.smallest_subnormal) * (1 + slope)
        error = slope * error + underflow * (size > 0) + (_SMOOTH_ERROR if smooth else 0)
        errors[span] = np.where(size * np.maximum(slope, 1) < float(precision.max), error, np.inf)
    return values[graph.outputs].T, errors[graph.outputs].T


def _probes(inputs: int) -> Floats:
    """Return irregular rows of numbers that every floating-point type holds."""
    waves = np.sin(np.arange(1.0, len(_PROBE_SCALES) * inputs + 1) ** 2).reshape(-1, inputs)
    return (_PROBE_SCALES * waves).astype(np.float16).astype(float)


def _session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
        # The variable came too late if the program loaded onnxruntime before lyapcert.
        onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
    )


def _run(session: onnxruntime.InferenceSession, source: Source, rows: Floats) -> Floats:
    """Return the flat outputs of one batch of flat inputs."""
    feeds, start = {}, 0
    for port in source.inputs:
        shape = (source.batch, *port.shape[1:]) if source.batch > 1 else port.shape
        feeds[port.name] = rows[:, start : start + port.size].astype(port.dtype).reshape(shape)
        start += port.size
    outputs = session.run([port.name for port in source.outputs], feeds)
    return np.hstack([output.reshape(source.batch, -1) for output in outputs], dtype=float)
