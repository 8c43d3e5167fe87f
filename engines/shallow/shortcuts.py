"""Trying each method once the search has spent as long on the query as the method will take."""

from lyapcert.core.budget import Budget
from lyapcert.core.graph import piecewise_linear
from lyapcert.core.query import Query
from lyapcert.core.sets import Directions
from lyapcert.engines.shallow.form import Method, Settled, is_shallow, shallow_form

_MOST_ENTRIES = 2**24
"""Finding the form takes an integer for each signal and each unit that bends."""


class Shortcuts:
    """The methods that are left for one query."""

    def __init__(self, query: Query) -> None:
        self._query, graph = query, query.graph
        self._methods: list[Method] = []
        entries = graph.signals * int(graph.bends.sum())
        self._planning = 5e-3 + 1e-7 * (graph.signals * graph.inputs**2 + entries)
        homogeneous = isinstance(query.domain, Directions)
        if homogeneous and graph.inputs > 2 and entries <= _MOST_ENTRIES and not graph.irrational:
            self._methods.append((self._planning, self._plan))

    def within(self, seconds: float, budget: Budget) -> Settled | None:
        """Try the methods that take at most `seconds`, the quickest first."""
        while self._methods and self._methods[0][0] <= seconds and not budget.expired:
            if settled := self._methods.pop(0)[1](budget):
                return settled
        return None

    def _plan(self, budget: Budget) -> None:
        """Find the methods. That cannot be stopped, so it starts only if there is time for it."""
        graph = piecewise_linear(self._query.graph)
        if (
            self._planning <= budget.remaining
            and is_shallow(graph)
            and (form := shallow_form(graph))
        ):
            # Imported late: most proofs never get here, and do not need HiGHS.
            from lyapcert.engines.shallow.methods import methods

            self._methods = sorted(methods(self._query, form), key=lambda method: method[0])
