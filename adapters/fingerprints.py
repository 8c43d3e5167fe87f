"""Digests that bind a certificate to what a problem and a network say, not to how they are saved.

They tell a user that the files have changed. Soundness does not rest on them: a proof is checked
against the problem and the network that are given.
"""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from lyapcert.core.balls import ball_trace
from lyapcert.core.network import Network
from lyapcert.core.problem import FormulaMode, Problem
from lyapcert.core.rational import evaluate_exactly


def network_fingerprint(network: Network) -> str:
    """Digest the stored tensors, in any order, and the outputs at one state, exact if rational.

    The outputs stand for the operators and their attributes. A digest of the graph would change
    whenever the importer improves.
    """
    tensors = sorted(_numbers(network.parameters[tensor.span]) for tensor in network.tensors)
    state = [(-1) ** axis * (2 * axis + 3) / 16 for axis in range(network.graph.inputs)]
    if network.graph.smooth or network.graph.irrational:
        values = ball_trace(network.graph, state)[1][network.graph.outputs]
        return _digest([*tensors, *(f"{0.0 if y.contains(0) else float(y):.12e}" for y in values)])
    outputs = evaluate_exactly(network.graph, state)
    return _digest([*tensors, *(f"{y.numerator:x}/{y.denominator:x}" for y in outputs)])


def problem_fingerprint(problem: Problem) -> str:
    """Digest every key that the Lyapunov conditions depend on."""
    parts = [problem.time, _numbers(problem.equilibrium)]
    parts += [_numbers(eps or ()) for eps in (problem.eps1, problem.eps2)]
    ranges = problem.ranges if problem.range_names else None
    boxes = {"region": problem.region, "ranges": ranges, "disturbance": problem.disturbance}
    for name, box in boxes.items():
        parts += [name, _numbers(box.lower), _numbers(box.upper)] if box else []
    for mode in problem.modes:
        if isinstance(mode, FormulaMode):
            parts += ["mode", network_fingerprint(mode.dynamics)]
        else:
            parts += ["mode", *map(_numbers, (mode.A, mode.B, mode.c))]
        parts += [_numbers(mode.domain.P), _numbers(mode.domain.q)]
    if problem.dynamics is not None:
        parts += ["dynamics", network_fingerprint(problem.dynamics)]
    if (controller := problem.controller) is not None:
        limits = _numbers(controller.lower), _numbers(controller.upper)
        parts += ["controller", network_fingerprint(controller.network), *limits]
    return _digest(parts)


def _numbers(values: ArrayLike) -> str:
    """Adding zero turns -0.0 into 0.0."""
    return hashlib.sha256((np.asarray(values, float) + 0.0).astype("<f8").tobytes()).hexdigest()


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()
