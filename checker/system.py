"""V and the closed loop as lists of rational units, recentred on x*."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
from flint import fmpq

from lyapcert.checker.rejection import require
from lyapcert.core.arrays import ROUNDOFF, Floats, entries
from lyapcert.core.certificate import networks_in, require_rational
from lyapcert.core.graph import Graph
from lyapcert.core.network import Network
from lyapcert.core.problem import Controller, Problem

ZERO, ONE = fmpq(0), fmpq(1)
_ROUNDINGS = 8
_ALLOWANCE = 4
"""A miss may be this many times the estimate of what rounding does."""


def exact(number: Any) -> fmpq:
    """Return the value of a float, an integer or a `Fraction`."""
    return fmpq(*number.as_integer_ratio())


def fraction(number: fmpq) -> Fraction:
    return Fraction(int(number.p), int(number.q))


@dataclass(frozen=True)
class Unit:
    """With z = bias + the sum of weight * signal, it emits left * z if z < 0, else right * z."""

    terms: Sequence[tuple[fmpq, int]]
    bias: fmpq = ZERO
    left: fmpq = ONE
    right: fmpq = ONE


class Function:
    """Units in the order of evaluation. The signals are the inputs, and then the units."""

    def __init__(self, inputs: int) -> None:
        self.inputs = list(range(inputs))
        self.units: list[Unit] = []
        self.outputs: list[int] = []

    def add(self, unit: Unit) -> int:
        self.units.append(unit)
        return len(self.inputs) + len(self.units) - 1

    def affine(self, matrix: Floats, offsets: Floats, arguments: list[int]) -> list[int]:
        return [
            self.add(Unit(list(zip(map(exact, row), arguments, strict=True)), exact(offset)))
            for row, offset in zip(matrix, offsets, strict=True)
        ]

    def call(self, graph: Graph, arguments: list[int]) -> list[int]:
        signals = list(arguments)
        for stage in graph.stages:
            weights = stage.exact.get("weight", entries(stage.weight)).ravel().tolist()
            biases = stage.exact.get("bias", stage.bias).tolist()
            if isinstance(stage.weight, np.ndarray):
                reads = np.tile(stage.reads, stage.size)
                starts = np.arange(stage.size + 1) * len(stage.reads)
            else:
                reads, starts = stage.reads[stage.weight.indices], stage.weight.indptr
            for row in range(stage.size):
                span = range(starts[row], starts[row + 1])
                terms = [(exact(weights[i]), signals[reads[i]]) for i in span if weights[i]]
                numbers = biases[row], stage.unit.left[row], stage.unit.right[row]
                signals.append(self.add(Unit(terms, *map(exact, numbers))))
        return [signals[output] for output in graph.outputs]

    def lower(self, amounts: Iterable[fmpq]) -> None:
        """Subtract `amounts` from the outputs."""
        pairs = zip(self.outputs, amounts, strict=True)
        self.outputs = [self.add(Unit([(ONE, output)], -amount)) for output, amount in pairs]


@dataclass(frozen=True)
class Flow:
    """Wherever every output of `guard` is <= 0, x' may be `field(x)`."""

    field: Function
    guard: Function


class System:
    """A problem and its V, with V(x*) = 0, and with x* fixed by every flow that holds it.

    A miss at x* is set to zero if it is one of those `stated`, and rounding can explain it.

    Attributes:
        misses: The magnitudes of those that were.
    """

    def __init__(self, problem: Problem, network: Network, stated: frozenset[float]) -> None:
        require_rational(problem, network)
        shape = network.graph.inputs, len(network.graph.outputs)
        require(shape == (problem.states, 1), "the network is not a scalar function of the state")
        self.problem, self._stated = problem, stated
        self.centre = [exact(value) for value in problem.equilibrium]
        self.misses: list[Fraction] = []
        self.lyapunov = Function(problem.states)
        self.lyapunov.outputs = self.lyapunov.call(network.graph, self.lyapunov.inputs)
        self.lyapunov.lower(value for value, _ in self._snap(self.lyapunov, network.roundoff))
        self.flows = _closed_loop(problem)
        for mode, flow in enumerate(self.flows):
            self._fix(mode, flow)
        require(set(map(float, self.misses)) == stated, "rounding does not explain a stated miss")

    def _fix(self, mode: int, flow: Flow) -> None:
        """Move the mode's boundaries onto x*, and if it then holds x*, make it rest there."""
        rows = self._snap(flow.guard, ROUNDOFF)
        offsets = [self._miss(*row) for row in rows]
        flow.guard.lower(offsets)
        roundoff = max([ROUNDOFF] + [network.roundoff for network in networks_in(self.problem)])
        successor = self._snap(flow.field, roundoff)
        if all(value <= offset for (value, _), offset in zip(rows, offsets, strict=True)):
            rest = self.centre if self.problem.discrete else [ZERO] * len(self.centre)
            moves = [(y - x, error) for (y, error), x in zip(successor, rest, strict=True)]
            fixed = all(self._miss(move, error) == move for move, error in moves)
            require(fixed, f"mode {mode} moves the equilibrium")
            flow.field.lower(move for move, _ in moves)

    def _snap(self, function: Function, roundoff: float) -> list[tuple[fmpq, fmpq]]:
        """Move kinks onto x*. Return each output there, and the square of its rounding error."""
        relative = exact(roundoff)
        values, errors = list(self.centre), [(relative * x) ** 2 for x in self.centre]
        for index, unit in enumerate(function.units):
            terms = [unit.bias, *(weight * values[signal] for weight, signal in unit.terms)]
            error = (_ROUNDINGS * relative * sum(map(abs, terms))) ** 2
            error += sum(weight**2 * errors[signal] for weight, signal in unit.terms)
            z = sum(terms, ZERO)
            if unit.left != unit.right and self._miss(z, error):
                function.units[index], z = replace(unit, bias=unit.bias - z), ZERO
            slope = unit.left if z < 0 else unit.right
            values.append(slope * z)
            errors.append(error * (slope**2 if z else max(unit.left**2, unit.right**2)))
        return [(values[output], errors[output]) for output in function.outputs]

    def _miss(self, value: fmpq, squared_error: fmpq) -> fmpq:
        """Return `value` if it is to be set to zero, else 0."""
        if not 0 < value**2 <= _ALLOWANCE**2 * squared_error:
            return ZERO
        size = fraction(abs(value))
        if size > np.finfo(float).max or float(size) not in self._stated:
            return ZERO
        self.misses.append(size)
        return value


def _closed_loop(problem: Problem) -> list[Flow]:
    flows = []
    for mode in problem.modes or (None,):
        field, guard = Function(problem.states), Function(problem.states)
        arguments = field.inputs
        if problem.controller is not None:
            arguments = arguments + _control(field, problem.controller)
        if mode is not None:
            field.outputs = field.affine(np.hstack([mode.A, mode.B]), mode.c, arguments)
            guard.outputs = guard.affine(mode.domain.P, -mode.domain.q, guard.inputs)
        elif problem.dynamics is not None:
            field.outputs = field.call(problem.dynamics.graph, arguments)
        flows.append(Flow(field, guard))
    return flows


def _control(field: Function, controller: Controller) -> list[int]:
    """Add u, less whatever lies beyond its limits."""
    clipped = []
    policy = field.call(controller.network.graph, field.inputs)
    for u, lower, upper in zip(policy, controller.lower, controller.upper, strict=True):
        terms = [(ONE, u)]
        for limit, slopes in ((lower, (ONE, ZERO)), (upper, (ZERO, ONE))):
            if np.isfinite(limit):
                terms.append((-ONE, field.add(Unit([(ONE, u)], -exact(limit), *slopes))))
        clipped.append(field.add(Unit(terms)))
    return clipped
