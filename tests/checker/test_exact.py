import numpy as np
from scipy.optimize import linprog

from lyapcert.checker import exact
from lyapcert.checker.exact import contradictory


def rows(*values):
    return np.array(values, object)


def test_agrees_with_a_solver_on_small_degenerate_systems():
    rng, answers = np.random.default_rng(0), []
    for _ in range(150):
        size, strict = rng.integers(1, 5), rng.integers(1, 4)
        matrix = rng.integers(-2, 3, (strict + rng.integers(6), size))
        floors = np.arange(len(matrix)) < strict
        solved = linprog(np.zeros(size), -matrix, -1.0 * floors, bounds=(None, None))
        answers.append(
            contradictory(matrix[strict:].astype(object), matrix[:strict].astype(object))
        )
        assert answers[-1] == (solved.status == 2)
    assert 30 < sum(answers) < 120


def test_tells_a_sliver_from_a_line():
    huge = 10**40
    assert not contradictory([], rows([huge + 1, -huge], [-1, 1]))
    assert contradictory([], rows([huge, -huge], [-1, 1]))
    assert not contradictory(rows([huge, -huge], [-1, 1]), rows([1, 0]))


def test_does_not_trust_the_search_for_multipliers(monkeypatch):
    for lie in ([1, 1, 1], [0, 0, 0], [0, 1, 1], [1, -1, 0]):
        monkeypatch.setattr(exact, "_multipliers", lambda *_, lie=lie: rows(*lie))
        weak = rows([1, 0], [-1, 0]) if lie[1] >= 0 else rows([0, 1], [1, 0])
        assert not contradictory(weak, rows([0, 1]))
