"""The Lyapunov conditions as a PyTorch loss."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lyapcert.analyses.training.loss import (
    CAPACITY,
    EngineName,
    Enlargement,
    Evaluation,
    Pools,
    Weights,
    WorstCaseSearch,
    evaluate,
)
from lyapcert.analyses.training.modules import Reading, Trainee
from lyapcert.analyses.verification.analysis import Verification
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError, LyapcertError
from lyapcert.core.result import Verdict
from lyapcert.encoders.conditions.lyapunov import Name
from lyapcert.encoders.milp.graph import encodable
from lyapcert.engines.pwl.milp.presolve import WarmSolver
from lyapcert.inputs import STABILITY, ProblemLike, load_problem
from lyapcert.session import checked_seed, session, verb
from lyapcert.verbs.verify import checked_level


class LyapunovLoss:
    """The loss of eq. 21 of Dai et al. (2020) on a module V. Calling it returns a scalar tensor.

    It sums the violations of both conditions over pools of states, and adds each condition's worst
    violation, with the true gradient of that optimum. Each counterexample joins its pool.

    From the first call on, the loss resets biases in place where they must keep V's kinks, and the
    controller's output, at the equilibrium. If V is smooth there, the weights of its last layer are
    reset to keep its gradient zero. It changes nothing else.

    Args:
        level: Train only on the states with V <= level, and so that no trajectory leaves them.
        floor: Under a disturbance, V need not fall below this. By default, half of the level.
        enlarge: The weight of a term that draws states under `level`. It may be set at any time.
        controller: A module to tune in place of the problem's controller, inside the same limits.
        weights: w1 to w4, on the positivity pool, the decrease pool, and the two worst violations.
        samples: How many random states the pools start with.
        closeness: The loss is multiplied by 1 + closeness * controller_change**2.
        engine: What finds the worst violations: "search" or "milp".
        solver, bounds: For "milp": "highs" or "gurobi", and the method for big-M constants.
        gap: The share by which a step's engine may fall short of the worst violation.
        timeout: The most seconds for one call or one proof.
    """

    def __init__(
        self,
        problem: ProblemLike,
        module: nn.Module,
        *,
        level: float | None = None,
        floor: float | None = None,
        enlarge: float = 0.0,
        controller: nn.Module | None = None,
        weights: Sequence[float] = (0.01, 0.01, 1.0, 1.0),
        samples: int = 500,
        closeness: float = 10.0,
        engine: EngineName = "search",
        solver: str = "highs",
        bounds: str = "auto",
        gap: float = 0.01,
        seed: int = 0,
        timeout: float | None = None,
        threads: int | None = None,
    ) -> None:
        _check_settings(weights, samples, closeness=closeness, gap=gap, enlarge=enlarge)
        _check_engine(engine, solver, bounds)
        self._level, self.enlarge = checked_level(level), enlarge
        if floor is not None and not (isinstance(floor, Real) and 0 < floor < (level or math.inf)):
            raise InputError(f"floor must be a positive number under the level, not {floor!r}.")
        with session(timeout, threads) as budget:
            self._threads, self._timeout = budget.threads, timeout or math.inf
        self._weights, self._closeness = Weights(*weights), closeness
        self._worst_case = WorstCaseSearch(engine, gap, solver, bounds)
        system = load_problem(problem, STABILITY | {"disturbance", "ranges"})
        self._trainee = Trainee(system, module, controller, self._level, floor)
        conditions = self._trainee.read().tuning.conditions
        self._pools = Pools(conditions)
        for term in conditions.terms if engine == "milp" else ():
            encodable(term.graph)
        self._pools.add_samples(np.random.default_rng(checked_seed(seed)), samples)
        self._enlargement: Enlargement | None = None
        if enlarge:
            self._enlarging(self._read())
        self._last: tuple[Reading, Evaluation] | None = None
        self._stale = False
        self.stall_warning = _StallWarning()
        self._verified: tuple[Reading, Verification] | None = None

    def __call__(self) -> Tensor:
        """Return the loss at the current weights."""
        self._trainee.holding = True
        reading = self._read()
        if self._last is None or self._stale or not reading.equals(self._last[0]):
            if self._last is not None:
                self._last[1].add_to(self._pools)
            arguments = self._weights, reading.parameters, self._worst_case, self._budget()
            self._last = reading, evaluate(self._pools, *arguments)
            self._stale = False
        evaluation = self._last[1]
        self.stall_warning.watch(reading.parameters, evaluation.value)
        change, slope = reading.tuning.change(reading.parameters)
        # An added penalty could outweigh the last violations; a factor vanishes with them.
        factor = 1 + self._closeness * change
        gradient = factor * evaluation.gradient + evaluation.value * self._closeness * slope
        value = factor * evaluation.value
        if self.enlarge:
            outside, inwards = self._enlarging(reading)
            value, gradient = value + self.enlarge * outside, gradient + self.enlarge * inwards
        gradient = reading.tuning.design.reduced_gradient(gradient, reading.parameters)
        return reading.differentiable(value, gradient)

    def worst_violation(self, condition: Name = "decrease") -> Tensor:
        """Return the largest violation of one condition, with the gradient of that optimum.

        It is taken over the region, under any level. Without a region it is taken over the boundary
        of the unit box about x*, where it is negative for a V with a margin. It is a float, and so
        no proof. It is -inf if the condition concerns no state.
        """
        if condition not in self._names:
            choices = " or ".join(map(repr, self._names))
            raise InputError(f"condition must be {choices}, not {condition!r}.")
        reading, budget = self._read(), self._budget()
        worst_case = replace(self._worst_case, gap=WorstCaseSearch.gap)
        worst = worst_case.find(
            reading.tuning.conditions.stated, condition, reading.parameters, budget
        )
        if worst is None and not budget.expired:
            return reading.differentiable(-math.inf, np.zeros(len(reading.parameters)))
        if worst is None or budget.expired:
            raise LyapcertError(f"The worst violation of {condition} was not found in time.")
        gradient = worst.gradient
        if self._trainee.holding:
            gradient = reading.tuning.design.reduced_gradient(gradient, reading.parameters)
        return reading.differentiable(worst.value, gradient)

    @property
    def proved(self) -> bool:
        """Whether `verify` proves the current weights. It is cheap while a pooled state fails."""
        reading = self._read()
        if self._pools.clearly_fail(reading.parameters, reading.roundoff):
            return False
        return self._verify(reading).verdict == Verdict.PROVED

    @verb
    def verify(self) -> Verification:
        """Return what `lyapcert.verify` says of the current weights."""
        return self._verify(self._read())

    @property
    def violations(self) -> dict[str, float]:
        """Each condition's worst violation at the last call, or 0; empty before the first."""
        if self._last is None:
            return {}
        found = self._last[1].worst
        return {name: found[name].value if name in found else 0.0 for name in self._names}

    @property
    def controller_change(self) -> float:
        """The root mean square change of the controller's output, relative to that of u - u*."""
        reading = self._read()
        return math.sqrt(reading.tuning.change(reading.parameters)[0])

    def hold(self) -> None:
        """Reset the biases now, as the next call would: before saving or running the modules."""
        if self._trainee.holds_anything:
            self._read()

    def state_dict(self) -> dict[str, Any]:
        """Return the pools and what is held at x*, as tensors that `torch.load` accepts."""
        pools = Pools(self._pools.conditions)
        pools.states = list(self._pools.states)
        if self._last is not None:
            self._last[1].add_to(pools)
        return {
            "pools": [torch.tensor(states) for states in pools.states],
            "kinks": [torch.tensor(kinks) for kinks in self._trainee.kinks],
            "holding": self._trainee.holding,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from the `state_dict` of a loss on the same problem and architecture."""
        widths = [states.shape[1] for states in self._pools.states]
        if state.keys() != {"pools", "kinks", "holding"} or widths != [
            pool.shape[1] for pool in state["pools"]
        ]:
            raise InputError("This is not the state_dict of a LyapunovLoss on the same problem.")
        self._trainee.resume([k.numpy(force=True) for k in state["kinks"]], state["holding"])
        self._pools.states = [pool.double().numpy(force=True) for pool in state["pools"]]
        self._last = None

    @property
    def _names(self) -> list[Name]:
        return list(dict.fromkeys(term.name for term in self._pools.conditions.terms))

    def _enlarging(self, reading: Reading) -> tuple[float, Floats]:
        design = reading.tuning.design
        if self._level is None:
            raise InputError("enlarge needs a set to enlarge. Give a level too, such as level=1.")
        if self._enlargement is None:
            tuned = len(design.parts) > 1
            self._enlargement = Enlargement(design.problem, self._level, tuned, self._budget())
        return self._enlargement(design.lyapunov, reading.parameters)

    def _read(self) -> Reading:
        reading = self._trainee.read()
        self._pools.conditions = reading.tuning.conditions
        return reading

    def _budget(self) -> Budget:
        return Budget(threads=self._threads).within(self._timeout)

    def _verify(self, reading: Reading) -> Verification:
        if self._verified is None or not reading.equals(self._verified[0]):
            result = reading.verify(self._budget())
            self._verified = reading, result
            if result.counterexample is not None:
                self._pools.add_counterexample(result.counterexample)
                self._stale = True
        return self._verified[1]


class _StallWarning:
    """Says so, once, if the weights are back where they were many calls ago, and still fail."""

    CALLS, SHARE = 60, 1e-3

    def __init__(self) -> None:
        self.silent = False
        self._earlier, self._since = np.empty(0), 0

    def watch(self, parameters: Floats, loss: float) -> None:
        self._since += 1
        if loss <= 0 or self._since > 2 * self.CALLS or len(parameters) != len(self._earlier):
            self._earlier, self._since = parameters, 0
        moved = np.linalg.norm(parameters - self._earlier)
        if self._since >= self.CALLS and moved <= self.SHARE * np.linalg.norm(parameters):
            if not self.silent:
                logging.getLogger(__name__).warning(
                    "The weights have hardly moved in %d calls of LyapunovLoss, and a condition "
                    "still fails. The loss has no gradient where two states tie for the worst "
                    "violation, so a line search such as strong_wolfe stops there. Use "
                    "lyapcert.attach, which steps past such points, or Adam.",
                    self._since,
                )
            self.silent = True


def _check_settings(weights: Sequence[float], samples: int, **numbers: float) -> None:
    if np.shape(weights) != (4,):
        raise InputError(f"weights must be four numbers, w1 to w4, not {weights!r}.")
    for name, value in [*numbers.items(), *(("weights", w) for w in weights)]:
        if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
            raise InputError(f"{name} must be finite and not negative, but found {value!r}.")
    if not isinstance(samples, Integral) or not 0 <= int(samples) <= CAPACITY:
        raise InputError(f"samples must be a whole number up to {CAPACITY:,}, not {samples!r}.")


def _check_engine(engine: str, solver: str, bounds: str) -> None:
    if engine not in ("search", "milp"):
        raise InputError(f"engine must be 'search' or 'milp', not {engine!r}.")
    if engine == "search" and (solver, bounds) != ("highs", "auto"):
        raise InputError('solver and bounds belong to the MILP engine. Add engine="milp".')
    WarmSolver(solver, bounds)
