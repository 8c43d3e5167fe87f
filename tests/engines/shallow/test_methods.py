import math
from dataclasses import replace

import numpy as np
import pytest

import lyapcert
from lyapcert.core.budget import Budget
from lyapcert.core.rational import round_down
from lyapcert.engines.exact import OutOfReach, replay
from lyapcert.engines.shallow import Shortcuts, dominance, rays, shortcuts
from lyapcert.engines.shallow.dominance import dominated
from lyapcert.engines.shallow.form import is_shallow, shallow_form
from lyapcert.engines.shallow.methods import methods
from tests.support.certificates import small_steps
from tests.support.models import norm_model
from tests.support.norms import one_layer, queries, rotations


def answers(query):
    """Return what each method that applies makes of `query`: True, False or None."""
    found = [method(Budget()) for _, method in methods(query, shallow_form(query.graph))]
    for settled in filter(None, found):
        if settled.witness:
            assert replay(query, settled.witness.x).value == settled.witness.value
    return [settled and settled.witness is None for settled in found]


@pytest.mark.parametrize("seed", range(24))
def test_no_method_contradicts_brute_force_even_by_one_float(seed):
    problem, model, best = one_layer(seed)
    eps1, eps2 = map(round_down, best)
    for query in queries(problem, model, eps1, eps2):
        assert False not in answers(query)
    for query in queries(problem, model, eps1 / 2, eps2 / 2):
        assert True in answers(query)
    positivity, *modes = queries(
        problem, model, *(math.nextafter(e, math.inf) for e in (eps1, eps2))
    )
    assert set(answers(positivity)) - {None} == {False}
    assert any(set(answers(query)) - {None} == {False} for query in modes)


@pytest.mark.parametrize("time", ["discrete", "continuous"])
def test_a_tie_fails_only_a_strict_query(time):
    matrix = np.array([[0.5, 0.25, 0], [0.25, 0.5, 0], [0.25, 0, 0.5]])
    matrix -= (time == "continuous") * np.eye(3)
    case = lyapcert.Problem(time=time, modes=[{"A": matrix}]), norm_model(np.eye(3))
    strict = queries(*case, 0.5, None)[1]
    assert answers(replace(strict, strict=False)) == [True, True]
    assert answers(strict) == [None, False]


@pytest.mark.parametrize("seed", range(4))
def test_no_guess_makes_a_false_claim_dominated(seed):
    problem, model, rate = rotations(2)
    form = shallow_form(queries(problem, model, 0.1, 1.001 * rate)[1].graph)
    guess = np.random.default_rng(seed).normal(size=(len(form.terms), len(form.planes)))
    np.fill_diagonal(guess, -(10.0**seed))
    assert not dominated(form, guess, strict=False, budget=Budget())


def test_an_objective_of_zero_on_an_orthant_fails_only_a_strict_query():
    modes = [{"A": np.eye(3), "P": np.eye(3)}, {"A": np.eye(3) / 2}]
    case = lyapcert.Problem(time="discrete", modes=modes), norm_model(np.eye(3))
    strict = queries(*case, 0.5, None)[1]
    assert answers(replace(strict, strict=False)) == [True]
    assert answers(strict) == [False]


@pytest.mark.parametrize("axis", range(3))
def test_one_column_and_one_ray_at_a_time_miss_no_violation(axis, monkeypatch):
    monkeypatch.setattr(dominance, "_SOLVED_BITS", 1)
    monkeypatch.setattr(rays, "_MOST_VALUES", 1)
    matrix = -np.eye(3)
    matrix[axis - 1, axis] = 0.5
    problem = lyapcert.Problem(time="continuous", modes=[{"A": matrix}])
    for eps2, expected in ((0.5, [True, True]), (math.nextafter(0.5, 1), [None, False])):
        assert answers(queries(problem, norm_model(np.eye(3)), 0.5, eps2)[1]) == expected


def test_exact_work_stops_with_the_budget(monkeypatch):
    problem = lyapcert.Problem(
        time="continuous", modes=[{"A": -np.eye(3) / 2 + np.eye(3, k=1) / 4}]
    )
    form = shallow_form(queries(problem, norm_model(np.eye(3)), 0.5, 0.25)[1].graph)
    budget = Budget()
    monkeypatch.setattr(rays, "_fails_exactly", lambda *_: budget.interrupt.set())
    with pytest.raises(OutOfReach):
        rays.failing_ray(form, False, budget)
    with pytest.raises(OutOfReach):
        dominated(form, np.zeros((4, 3)), False, budget)


def test_a_wide_network_is_left_to_the_search_if_time_or_memory_is_short(monkeypatch):
    monkeypatch.setattr(shortcuts, "shallow_form", lambda _: pytest.fail("it was started"))
    problem = lyapcert.Problem(time="continuous", modes=[{"A": -np.eye(3)}])
    for units, budget in ((600, Budget().within(0.5)), (1500, Budget())):
        model = norm_model(np.random.default_rng(0).normal(size=(units, 3)))
        assert Shortcuts(queries(problem, model, 0.5, 0.5)[1]).within(math.inf, budget) is None


def test_two_layers_of_kinks_are_not_shallow():
    assert not any(is_shallow(query.graph) for query in queries(*small_steps(), 0.01, 1e-4))


def test_polygons_in_twenty_states_are_proved_up_to_their_rate():
    problem, model, rate = rotations(10)
    assert (
        lyapcert.verify(problem.replace(eps2=0.999 * rate), model, timeout=60).verdict == "proved"
    )


@pytest.mark.parametrize("time", ["discrete", "continuous"])
def test_a_violation_on_one_ray_of_ten_states_is_found_as_a_float(time):
    skew = np.eye(10) + 0.1 * np.random.default_rng(0).normal(size=(10, 10))
    inner = np.diag([0.9 + 1e-7, *[0.5] * 9]) - (time == "continuous") * np.eye(10)
    modes = [{"A": np.linalg.solve(skew, inner @ skew)}]
    problem = lyapcert.Problem(time=time, modes=modes, eps1=0.01, eps2=0.1)
    found = lyapcert.verify(problem, norm_model(skew), timeout=60).counterexample
    assert (found.x == found.x_exact).all() and abs(skew @ found.x)[1:].max() < 1e-6
    assert lyapcert.verify(problem.replace(eps2=0.0999998), norm_model(skew)).verdict == "proved"
