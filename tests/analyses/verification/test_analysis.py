import threading
from fractions import Fraction

import numpy as np
import pytest
from scipy.linalg import expm

import lyapcert
from lyapcert.adapters.onnx import read_network
from lyapcert.analyses.verification.analysis import verify
from lyapcert.core.budget import Budget
from lyapcert.core.rational import round_down
from tests.support.enumeration import largest_constants
from tests.support.models import mlp_model, norm_model

HALF = 0.5 * np.eye(2)
L1 = norm_model(np.eye(2))


def problem(*modes, time="discrete", **keys):
    modes = [mode if isinstance(mode, dict) else {"A": mode} for mode in modes]
    return lyapcert.Problem(time=time, modes=modes, **keys)


def random_case(seed):
    """A perturbed norm on a perturbed contraction. Coarse numbers make ties and shared kinks."""
    rng = np.random.default_rng(seed)
    size, discrete, slope = (
        (1, 2, 2, 2, 2, 3)[seed % 6],
        rng.random() < 0.5,
        rng.choice([0, 0.25, -1]),
    )
    coarse = rng.random() < 0.5

    def noise(scale, *shape):
        values = scale * rng.normal(size=shape)
        return np.round(4 * values) / 4 if coarse else values

    rows = np.eye(size) + noise(0.2, size, size)
    first = np.vstack([rows, -rows + noise(0.1, size, size) * (size < 3)])
    weights = [
        first,
        1 + noise(0.3, 2, 2 * size),
        np.array([[1.0, rng.choice([0.25, 0.25, -0.75])]]),
    ]
    weights[rng.integers(3)] *= 10.0 ** rng.integers(-9, 10)
    cut = noise(1.0, 1, size) + 0.25
    base = 0.5 if discrete else -(10.0 ** rng.integers(-9, 10))
    modes = [(base * (np.eye(size) + noise(0.3, size, size)), side * cut) for side in (1, -1)]
    return weights, slope, modes, discrete


@pytest.mark.parametrize("seed", range(36))
def test_verdicts_equal_brute_force_on_both_sides_of_the_exact_constants(seed):
    weights, slope, modes, discrete = random_case(seed)
    model = mlp_model(weights, activation="LeakyRelu", slope=slope)
    time = "discrete" if discrete else "continuous"
    system = problem(*({"A": A, "P": P} for A, P in modes), time=time)
    eps1, eps2 = largest_constants(weights, slope, modes, discrete)

    def answer(**eps):
        return lyapcert.verify(system.replace(**eps), model, threads=1)

    if eps2 is None or eps2 <= 0:
        found = answer().counterexample
        assert found.condition == ("positivity" if eps2 is None else "decrease")
        return
    some = answer()
    assert 0 < some.eps1 <= eps1 and 0 < some.eps2 <= eps2
    best = {"eps1": round_down(eps1), "eps2": round_down(eps2)}
    assert answer(**best).verdict == "proved"
    for name, condition in (("eps1", "positivity"), ("eps2", "decrease")):
        over = np.nextafter(best[name], np.inf)
        if name == "eps1" or not discrete or over < 1:
            assert answer(**best | {name: over}).counterexample.condition == condition
    rate = lyapcert.verify(system, model, best_rate=True, threads=1).rate
    assert rate.lower <= eps2 < rate.upper <= 1.001 * rate.lower


def test_the_random_cases_hold_every_kind_of_answer():
    answers = [largest_constants(*random_case(seed))[1] for seed in range(36) if seed % 6 < 5]
    assert {None if eps2 is None else eps2 > 0 for eps2 in answers} == {None, False, True}


def test_a_violation_is_reported_exactly():
    found = lyapcert.verify(problem(1.25 * np.eye(2), eps1=0.5, eps2=0.25), L1).counterexample
    assert (found.condition, found.mode) == ("decrease", 0)
    assert found.violation == float(abs(found.x_exact).sum() / 2)


def test_a_mode_that_acts_on_a_line_alone_is_checked():
    line = {"A": 1.5 * np.eye(2), "P": [[1, -3], [-1, 3]]}
    found = lyapcert.verify(problem(HALF, line, eps1=0.5, eps2=0.1), L1).counterexample
    assert found.mode == 1 and found.x_exact[0] == 3 * found.x_exact[1] != 0


def test_sliding_along_a_kink_is_checked():
    modes = [
        {"A": [[-1, -2 * a * b], [0, 0.5]], "P": [[-a, 0], [0, -b]]}
        for a in (1, -1)
        for b in (1, -1)
    ]
    found = lyapcert.verify(
        problem(*modes, time="continuous", eps1=0.5, eps2=0.1), L1
    ).counterexample
    assert found.x_exact[0] == 0


def test_slopes_that_no_piece_has_are_not_counted():
    split = np.vstack([np.eye(2), -np.eye(2)])
    rows = np.array([[1, 1], [0, 0.125]])
    model = mlp_model([split, np.vstack([rows, -rows]) @ split.T, np.ones((1, 4))])
    system = problem([[-1, 29], [0, -30]], time="continuous", eps1=0.01, eps2=1)
    assert lyapcert.verify(system, model).verdict == "proved"


def test_a_zero_of_v_refutes_when_eps1_is_omitted():
    found = lyapcert.verify(problem(HALF), norm_model([[1.0, -3.0]])).counterexample
    assert found.violation == 0 and found.x_exact[0] == 3 * found.x_exact[1] != 0


def test_a_gap_between_modes_is_refused_with_a_state_in_it():
    with pytest.raises(lyapcert.InputError, match=r"do not cover.*x = \[\d"):
        lyapcert.verify(problem({"A": HALF, "P": [[1, 0]]}), L1)


def test_a_bias_needs_a_region():
    model = mlp_model(
        [[[1, 0], [-1, 0], [0, 1], [0, -1], [1, 0]], [[1] * 5]], [[0, 0, 0, 0, -1], [0]]
    )
    with pytest.raises(lyapcert.InputError, match="Add a `region`"):
        lyapcert.verify(problem(HALF), model)
    region = {"lower": [-3, -3], "upper": [3, 3]}
    assert lyapcert.verify(problem(HALF, region=region), model).verdict == "proved"


@pytest.mark.parametrize("reach", [1e-12, 1e-3, 0.9])
def test_a_violation_next_to_the_equilibrium_is_found(reach):
    inner = {"A": [[1.5]], "P": [[1], [-1]], "q": [reach, 0]}
    system = problem([[0.5]], inner, region={"lower": [-1], "upper": [1]}, eps1=0.5, eps2=0.1)
    found = lyapcert.verify(system, norm_model([[1.0]])).counterexample
    assert found.mode == 1 and 0 < found.x_exact[0] <= Fraction(reach)


def test_the_piece_beyond_a_kink_on_the_boundary_of_the_region_counts():
    model = mlp_model([[[1.0], [-1], [1]], [[1.0, 1, -2]]], [[0, 0, -1], [0]])
    verdicts = [
        lyapcert.verify(
            problem([[-1]], time="continuous", region={"lower": [-1], "upper": [top]}), model
        ).verdict
        for top in (np.nextafter(1, 0), 1)
    ]
    assert verdicts == ["proved", "refuted"]


def test_kinks_that_miss_the_equilibrium_by_rounding_are_recentred():
    x, rows = np.array([0.7, -1.3]), np.array([[0.3, 0.7], [-0.9, 0.1]])
    rows = np.vstack([rows, -rows])
    model = mlp_model([rows, np.ones((1, 4))], [-rows @ x, None], dtype=np.float32)
    region = {"lower": x - 1, "upper": x + 1}
    result = lyapcert.verify(problem({"A": HALF, "c": x / 2}, equilibrium=x, region=region), model)
    assert result.verdict == "proved" and 0 < result.residual < 1e-6
    with pytest.raises(lyapcert.InputError, match="not an equilibrium"):
        lyapcert.verify(
            problem({"A": HALF, "c": x / 2 + 1e-9}, equilibrium=x, region=region), model
        )


def test_a_small_time_step_costs_about_as_many_nodes_as_continuous_time():
    rng = np.random.default_rng(0)
    spin = rng.normal(size=(4, 4))
    matrix, model = 0.1 * (spin - spin.T) - np.eye(4), norm_model(rng.normal(size=(24, 4)))
    smooth = lyapcert.verify(problem(matrix, time="continuous", eps1=1, eps2=0.1), model)
    sampled = problem(expm(1e-3 * matrix), eps1=1, eps2=1e-4)
    result = lyapcert.verify(sampled, model)
    assert smooth.verdict == result.verdict == "proved"
    assert result.nodes < 2 * smooth.nodes
    assert lyapcert.verify(sampled.replace(eps2=2e-3), model).verdict == "refuted"


def test_an_interrupt_ends_with_unknown_and_its_reason():
    rng, interrupt = np.random.default_rng(0), threading.Event()
    spin = np.linalg.qr(rng.normal(size=(9, 9)))[0]
    network = read_network(norm_model(rng.normal(size=(200, 9))))
    budget = Budget(threads=2, progress=lambda _: interrupt.set(), interrupt=interrupt)
    result = verify(problem(0.8 * spin, eps1=1, eps2=0.01), network, budget)
    assert (result.verdict, result.reason) == ("unknown", "it was interrupted")
    assert result.bounds.lower < 0 < result.bounds.upper


@pytest.mark.parametrize("states", [3, 6])
def test_a_tie_at_every_state_is_decided_in_few_nodes(states):
    result = lyapcert.verify(
        problem(0.5 * np.eye(states), eps1=1, eps2=0.5), norm_model(np.eye(states))
    )
    assert result.verdict == "proved" and result.nodes < 50_000
