"""Sending a problem down its routes, and recording what came of each."""

import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from unittest import mock

OUTCOMES = "proved", "refuted", "unknown", "refused", "wrong", "crashed"

type Routes[Trial] = Mapping[str, tuple[Callable[[Trial], str], int]]
"""Each route, and the period of the problems that take it. It returns an outcome, or "" if it has
nothing to do with the problem."""


class Wrong(Exception):
    """An answer contradicts the truth."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Wrong(complaint)


@dataclass(frozen=True)
class Run:
    """What one route made of one problem. `detail` says what was wrong, or what crashed."""

    route: str
    outcome: str
    features: frozenset[str]
    detail: str = ""


def run_routes[Trial](
    routes: Routes[Trial], trial: Trial, index: int, features: frozenset[str]
) -> Iterator[Run]:
    """Run the routes whose period divides `index`."""
    for name in (name for name, (_, period) in routes.items() if index % period == 0):
        try:
            # Timeouts count CPU time, so that a busy machine adds no unknown verdicts.
            clock = mock.patch("time.monotonic", time.process_time)
            with clock, warnings.catch_warnings(action="error"):
                outcome, detail = routes[name][0](trial), ""
        except Wrong as error:
            outcome, detail = "wrong", str(error)
        except Exception:
            outcome, detail = "crashed", traceback.format_exc(-3)
        if outcome:
            yield Run(name, outcome, features, detail)
