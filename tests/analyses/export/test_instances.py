import numpy as np
import onnxruntime
import pytest

import lyapcert
from lyapcert.analyses.export.instances import narrowed, narrowing_error
from lyapcert.core.rational import evaluate_exactly
from lyapcert.inputs import load_lyapunov
from tests.support.models import mlp_model, norm_model
from tests.support.tangles import probes, random_box, tangle

ROWS = np.array([[1, 0.25], [-0.1, 1], [-0.9, -0.3], [0.2, -1.1]])
V = mlp_model([ROWS, np.ones((1, 4))], activation="LeakyRelu")
REGION = {"lower": [-1, -1], "upper": [1, 1]}


def switched(gain, q=0.0, **keys):
    modes = [{"A": [[0.5, 0.1], [0, 0.5]]}, {"A": [[0.5, 0], [0.1, gain]], "P": [[1, 1]], "q": [q]}]
    return lyapcert.Problem(**{"time": "discrete", "modes": modes, "eps1": 0.1, "eps2": 0.1} | keys)


CASES = [
    (switched(0.4), "proved"),
    (switched(1.1), "refuted"),
    (switched(0.4, -0.5, region=REGION), "proved"),
    (switched(1.1, -0.5, region=REGION), "refuted"),
]


@pytest.mark.parametrize(("problem", "verdict"), CASES)
def test_the_instances_together_give_the_verdict_of_verify(tmp_path, problem, verdict):
    lyapcert.export(problem, V, tmp_path, format="vnnlib")
    assert lyapcert.verify(problem, V).verdict == verdict
    assert lyapcert.vnnlib(tmp_path / "instances.csv").verdict == verdict


def test_a_violation_that_float32_rounds_away_is_still_sat(tmp_path):
    problem = lyapcert.Problem(time="discrete", modes=[{"A": [[0.7]]}], eps1=0.5, eps2=0.3 + 1e-12)
    lyapcert.export(problem, norm_model([[1.0]]), tmp_path, format="vnnlib")
    assert lyapcert.verify(problem, norm_model([[1.0]])).verdict == "refuted"
    assert lyapcert.vnnlib(tmp_path / "instances.csv").verdict != "proved"


def test_the_dv_chain_is_left_out_openly(tmp_path):
    result = lyapcert.export(switched(0.4, time="continuous"), V, tmp_path, format="vnnlib")
    assert (
        "NOT exported" in result.summary
        and "NOT exported" in (tmp_path / "equivalence.txt").read_text()
    )
    assert {path.name for path in tmp_path.glob("*.csv")} == {"positivity_only.csv"}
    run = lyapcert.vnnlib(tmp_path / "positivity_only.csv")
    assert {row.answer for row in run.rows} == {"unsat"}
    assert run.verdict == "unknown" and "leaves out the decrease" in run.summary


def test_exporting_into_a_project_folder_keeps_its_readme(tmp_path):
    (tmp_path / "README.txt").write_text("mine")
    lyapcert.export(switched(0.4), V, tmp_path, format="vnnlib")
    assert (tmp_path / "README.txt").read_text() == "mine"


def test_an_earlier_list_is_never_left_pointing_at_newer_networks(tmp_path):
    lyapcert.export(switched(0.4), V, tmp_path, format="vnnlib")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(lyapcert.InputError, match=r"instances\.csv is from another export"):
        lyapcert.export(switched(0.4, time="continuous"), V, tmp_path, format="vnnlib")
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


@pytest.mark.parametrize(("level", "verdict"), [(0.3, "proved"), (5.0, "refuted")])
def test_with_a_level_the_instances_state_invariance_too(tmp_path, level, verdict):
    modes = [{"A": [[0.3, 0.6], [0, 0.3]]}]
    problem = lyapcert.Problem(time="discrete", modes=modes, region=([-0.5, -1], [0.5, 1]))
    norm = norm_model([[1.0, 0], [0, 2]])
    lyapcert.export(problem, norm, tmp_path, format="vnnlib", level=level)
    assert lyapcert.verify(problem, norm, level=level).verdict == verdict
    assert lyapcert.vnnlib(tmp_path / "instances.csv").verdict == verdict


def pendulum(reach):
    dynamics = {"a": "b", "b": "-sin(a) - b"}
    return lyapcert.Problem(time="continuous", dynamics=dynamics, region=(-reach, reach))


@pytest.mark.parametrize(("reach", "verdict"), [(1, "unknown"), (4, "refuted")])
def test_a_smooth_continuous_decrease_is_exported_away_from_x_star(tmp_path, reach, verdict):
    result = lyapcert.export(pendulum(reach), [[1.5, 0.5], [0.5, 1]], tmp_path, format="vnnlib")
    assert "NOT exported" in result.summary and not (tmp_path / "instances.csv").exists()
    run = lyapcert.vnnlib(tmp_path / "away_from_equilibrium.csv")
    assert run.verdict == verdict and {row.answer for row in run.rows} <= {"sat", "unsat"}
    a, b = 0.3, -0.7
    session = onnxruntime.InferenceSession(tmp_path / "decrease_mode0_region.onnx")
    (y,) = session.run(None, {"x": np.array([[a, b]], np.float32)})
    assert y[0, 0] == pytest.approx((3 * a + b) * b + (a + 2 * b) * (-np.sin(a) - b), abs=1e-6)


def test_the_bound_on_rounding_covers_smooth_units_and_products():
    formula = "exp(1.1*a)*tanh(0.3*b + 0.1) + sin(7.7*a*b)/(2.1 + b^2)"
    problem = pendulum(1)
    graph, x = (
        load_lyapunov(formula, problem).graph,
        problem.region.sample(np.random.default_rng(0), 999),
    )
    moved = np.abs(narrowed(graph)(x) - graph(x)).max()
    assert 0 < moved <= narrowing_error(graph, problem.region)[0] < 100 * moved


@pytest.mark.parametrize("seed", range(10))
def test_rounding_moves_no_output_further_than_its_bound(seed):
    rng = np.random.default_rng(seed)
    graph, box = tangle(rng), random_box(rng, 3)
    bound, single = narrowing_error(graph, box), narrowed(graph)
    moves = [evaluate_exactly(single, x) - evaluate_exactly(graph, x) for x in probes(rng, box, 6)]
    assert (np.abs(moves) <= bound).all() and (bound < 1e-3).all()
