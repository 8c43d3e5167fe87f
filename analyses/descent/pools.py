"""The pools of states of eq. 21, and the sums of their violations."""

import numpy as np

from lyapcert.analyses.descent.conditions import Conditions
from lyapcert.analyses.verification.obligations import Condition
from lyapcert.analyses.verification.trials import Counterexample
from lyapcert.core.arrays import Floats
from lyapcert.core.graph import Graph
from lyapcert.engines.pwl.pieces import held, linearise, parameter_gradients

CAPACITY = 10_000
"""A full pool drops its oldest states."""
_ROUNDINGS = 64


class Pools:
    """One array of `states` for each of `conditions.graphs`."""

    def __init__(self, conditions: Conditions) -> None:
        self.conditions = conditions
        self.states = [np.empty((0, graph.inputs)) for graph in conditions.graphs]

    def add(self, index: int, states: Floats) -> None:
        """Add `states` to one pool."""
        self.states[index] = np.vstack([self.states[index], states])[-CAPACITY:]

    def add_samples(self, states: Floats) -> None:
        """Add each state to the pool of positivity, and to that of every mode that holds it."""
        self.add(0, states)
        for index, flow in enumerate(self.conditions.flows, 1):
            self.add(index, states[(flow.guard(states) <= 0).all(1)])

    def add_counterexample(self, found: Counterexample | None) -> None:
        """Add what a failed proof found: a search with a gap can miss a shallow violation."""
        if found is not None:
            self.add(0 if found.mode is None else 1 + found.mode, found.x[None])

    def violation(self, condition: Condition, parameters: Floats) -> tuple[float, Floats]:
        """Return the sum of one condition's violations, and its gradient."""
        graph, rows = self._batch(condition, parameters)
        failing = np.flatnonzero(graph(rows)[:, 0] > 0)
        if not len(failing):
            return 0.0, np.zeros(len(parameters))
        emphasis = self.conditions.emphasis(rows[failing, : self.conditions.problem.states])
        terms = held(graph, rows[failing], emphasis[:, None])
        gradient = parameter_gradients(graph, terms, len(parameters), summed=True)
        if condition == "decrease" and self.conditions.tunes_flows:
            forms = linearise(graph, rows[failing])[0][graph.outputs[0]]
            pulls = np.zeros((len(rows), self.conditions.problem.states))
            pulls[failing] = emphasis[:, None] * forms[:, -pulls.shape[1] :]
            gradient += self._through_flows(pulls, parameters)
        return float(terms.value.sum()), gradient

    def clearly_fail(self, parameters: Floats, roundoff: float) -> bool:
        """Whether some state violates a condition by far more than rounding could explain."""
        for condition in ("decrease", "positivity"):
            graph, rows = self._batch(condition, parameters)
            _, values = graph.trace(rows)
            if (values[graph.outputs[0]] > _ROUNDINGS * roundoff * np.abs(values).max(0)).any():
                return True
        return False

    def _batch(self, condition: Condition, parameters: Floats) -> tuple[Graph, Floats]:
        """Return a graph and its inputs. All modes share one, which is handed x' beside x."""
        if condition == "positivity":
            return self.conditions.graphs[0].with_parameters(parameters), self.states[0]
        pairs = [np.hstack([states, field(states)]) for field, states in self._fields(parameters)]
        return self.conditions.paired.with_parameters(parameters), np.vstack(pairs)

    def _fields(self, parameters: Floats) -> list[tuple[Graph, Floats]]:
        fields = [flow.field for flow in self.conditions.flows]
        if self.conditions.tunes_flows:
            fields = [field.with_parameters(parameters) for field in fields]
        return list(zip(fields, self.states[1:], strict=True))

    def _through_flows(self, pulls: Floats, parameters: Floats) -> Floats:
        """Return the gradient of the sum of `pulls` times x', over the rows of the batch."""
        gradient, start = np.zeros(len(parameters)), 0
        for field, states in self._fields(parameters):
            own, start = pulls[start : start + len(states)], start + len(states)
            if (pulled := own.any(1)).any():
                terms = held(field, states[pulled], own[pulled])
                gradient += parameter_gradients(field, terms, len(parameters), summed=True)
        return gradient
