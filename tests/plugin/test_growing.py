"""`attraction` as it trains V. The files are judged by onnxruntime and by simulation in NumPy."""

import os
import signal

import numpy as np
import onnx
import onnxruntime
import pytest
from scipy.linalg import solve_continuous_lyapunov

import lyapcert
from lyapcert.adapters.onnx import model_from_graph
from lyapcert.analyses.training.fitting import perceptron
from lyapcert.analyses.training.growth import analysis
from lyapcert.analyses.training.growth.trainer import Schedule
from lyapcert.core.builder import affine_graph

VAN_DER_POL = {
    "time": "continuous",
    "dynamics": {"a": "-b", "b": "a + (a^2 - 1)*b"},
    "region": {"lower": [-2.5, -3.5], "upper": [2.5, 3.5]},
}
PENDULUM = {
    "time": "discrete",
    "inputs": ["u"],
    "dynamics": {"a": "a + 0.1*b", "b": "b + 0.1*(sin(a) + u)"},
    "controller": {"lower": -0.7, "upper": 0.7},
    "region": {"lower": -2, "upper": 2},
}


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    """One short round of each network."""
    monkeypatch.setattr(analysis, "_QUADRATIC", Schedule(50, pace=0.02))
    monkeypatch.setattr(analysis, "_FIRST_ROUND", Schedule(250, pace=0.02))
    for name, value in {
        "_MOST_ROUNDS": 1,
        "_CHEAP": 0,
        "_SIMULATED": 3000,
        "_GENERATIONS": 30,
    }.items():
        monkeypatch.setattr(analysis, name, value)


def run(path, x):
    return onnxruntime.InferenceSession(path).run(None, {"x": x})[0][:, 0]


def states_of_the_set(result, problem):
    x = problem.region.sample(np.random.default_rng(0), 20_000)
    x = x[run(result.output, x) <= result.level]
    assert len(x) / 20_000 * problem.region.volume == pytest.approx(result.volume, rel=0.06)
    return x


def pendulum_ends(result, problem):
    x = states_of_the_set(result, problem)[:300]
    for _ in range(400):
        u = run(result.controller_output, x).clip(-0.7, 0.7)
        x = x + 0.1 * np.column_stack([x[:, 1], np.sin(x[:, 0]) + u])
        assert problem.region.contains(x).all()
    return x


def test_the_set_outgrows_the_ellipsoid_avoids_obstacles_and_holds_for_the_file(tmp_path):
    obstacle = {"lower": [1.2, 1.0], "upper": [1.5, 1.5]}
    initial = {"lower": [-0.9, -0.9], "upper": [0.6, 0.6]}
    problem = lyapcert.Problem(
        **VAN_DER_POL, avoid=[obstacle], initial=initial, eps1=3.0, eps2=0.01
    )
    result = lyapcert.attraction(problem, output=tmp_path / "V.onnx", certificate=tmp_path / "c")
    assert result.verdict == "proved" and result.covers_initial and "estimated" in result.summary
    assert 7 < result.volume <= result.basin_volume < 13.8
    x = states_of_the_set(result, problem)[:500]
    for _ in range(3000):
        x = x + 0.005 * np.column_stack([-x[:, 1], x[:, 0] + (x[:, 0] ** 2 - 1) * x[:, 1]])
        assert not problem.avoid[0].contains(x).any()
    assert np.abs(x).max() < 0.05
    assert lyapcert.check(problem, result.output, result.certificate).verdict == "proved"


def test_ctrl_c_keeps_the_ellipsoid(tmp_path):
    lines = []

    def interrupt(line):
        if "training" in line and not lines:
            lines.append(line)
            os.kill(os.getpid(), signal.SIGINT)

    problem = lyapcert.Problem(**VAN_DER_POL)
    result = lyapcert.attraction(problem, output=tmp_path / "V.onnx", progress=interrupt)
    assert "of the basin" in lines[0] and "interrupted" in result.summary
    assert lyapcert.verify(problem, tmp_path / "V.onnx", level=result.level).verdict == "proved"
    P = solve_continuous_lyapunov(np.array([[0.0, 1], [-1, -1]]), -np.eye(2))
    assert result.volume > 0.97 * lyapcert.attraction(problem, P).volume


def test_a_controller_is_designed_from_its_limits(tmp_path):
    problem = lyapcert.Problem(**PENDULUM)
    files = {"output": tmp_path / "V.onnx", "controller_out": tmp_path / "u.onnx"}
    result = lyapcert.attraction(problem, **files, certificate=tmp_path / "c")
    closed = problem.replace(controller=PENDULUM["controller"] | {"onnx": files["controller_out"]})
    assert lyapcert.check(closed, result.output, result.certificate).verdict == "proved"
    assert result.volume > 2.5 and result.control_change is None
    assert np.abs(pendulum_ends(result, problem)).max() < 1e-3


def test_a_policy_that_rests_off_the_equilibrium_is_corrected(tmp_path):
    policy = model_from_graph(affine_graph(np.array([[-2.5, -2.0]]), 0.01))
    problem = lyapcert.Problem(
        **PENDULUM | {"controller": {"onnx": policy, "lower": -0.7, "upper": 0.7}}
    )
    with pytest.raises(lyapcert.InputError, match="not an equilibrium"):
        lyapcert.attraction(problem)
    result = lyapcert.attraction(
        problem, output=tmp_path / "V.onnx", controller_out=tmp_path / "u.onnx"
    )
    assert np.abs(pendulum_ends(result, problem)).max() < 1e-3
    assert result.controller_model.graph.node == policy.graph.node
    x = states_of_the_set(result, problem)
    old, new = (
        u.clip(-0.7, 0.7) for u in (x @ [-2.5, -2.0] + 0.01, run(result.controller_output, x))
    )
    (change,) = result.control_change
    assert 0.8 * change.upper < np.abs(new - old).max() <= change.upper


def test_a_given_v_keeps_its_graph_and_gets_a_larger_set(tmp_path):
    problem = lyapcert.Problem(**VAN_DER_POL)
    angles = np.linspace(0, np.pi, 8, endpoint=False)
    rows = np.column_stack([np.cos(angles), np.sin(angles)]) @ [[1.2, -0.4], [0, 0.9]]
    given = model_from_graph(perceptron([rows, np.ones((1, 8))], [-1.0]))
    result = lyapcert.attraction(problem, given, output=tmp_path / "V.onnx")
    assert onnx.load(result.output).graph.node == given.graph.node
    assert result.volume > 1.1 * (lyapcert.attraction(problem, given).volume or 0)


def test_a_disturbed_loop_ends_under_a_floor_near_the_least(tmp_path):
    keys = {"region": {"lower": -3, "upper": 3}, "disturbance": {"lower": -0.05, "upper": 0.05}}
    problem = lyapcert.Problem(time="discrete", dynamics={"x": "0.5*x + 0.25*x^2"}, **keys)
    result = lyapcert.attraction(problem)
    # The fixed points under the largest push are 1 -+ sqrt(0.8).
    assert 1 - 0.8**0.5 < result.floor_extent["x"].upper < 0.14
    assert 1.6 < result.extent["x"].upper < 1 + 0.8**0.5


def test_modes_with_no_common_quadratic_get_a_piecewise_linear_v():
    modes = [{"A": [[-1, -1], [1, -1]]}, {"A": [[-1, -10], [0.1, -1]]}]
    problem = lyapcert.Problem(time="continuous", modes=modes, region={"lower": -1, "upper": 1})
    result = lyapcert.attraction(problem)
    assert (result.verdict, result.degree) == ("proved", 1)


def test_an_unstable_loop_is_named_and_nothing_is_written(tmp_path):
    keys = PENDULUM | {"controller": {"gain": [[0.5, 1.0]]}}
    result = lyapcert.attraction(lyapcert.Problem(**keys), output=tmp_path / "V.onnx")
    assert result.verdict == "unknown" and "eigenvalue" in result.summary
    assert "--controller-out" in result.advice and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"equilibrium": [1.5, 0]}, "no input strictly within"),
        ({"dynamics": {"a": "1.1*a", "b": "b + u"}}, "no stabilising gain"),
        ({"region": None}, "no `region`"),
    ],
)
def test_what_cannot_be_designed_is_refused(keys, message, tmp_path):
    keys = {name: value for name, value in (PENDULUM | keys).items() if value}
    with pytest.raises(lyapcert.InputError, match=message):
        lyapcert.attraction(lyapcert.Problem(**keys), controller_out=tmp_path / "u.onnx")
