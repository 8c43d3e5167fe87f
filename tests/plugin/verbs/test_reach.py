import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from matplotlib.image import imread

import lyapcert
from lyapcert.cli import main
from lyapcert.inputs import load_network

EXAMPLES = Path(__file__).parents[3] / "examples"
START = {"lower": [0.9, 0.0], "upper": [1.1, 0.1]}


def swing(x):
    """A damped pendulum, whose Lipschitz constant is below 1.2."""
    return np.stack([x[..., 0] + 0.1 * x[..., 1], 0.9 * x[..., 1] - 0.1 * np.sin(x[..., 0])], -1)


def black_box(constant=1.2, **keys):
    keys = {"initial": START, "steps": 3, "tolerance": 0.05, "vectorized": True} | keys
    return lyapcert.reach_black_box(swing, constant, **keys)


def test_the_command_proves_the_example_and_prints_a_set_for_each_step():
    run = CliRunner().invoke(main, ["reach", str(EXAMPLES / "reach.yaml"), "--json"])
    assert run.exit_code == 0
    assert [set(polytope) for polytope in json.loads(run.stdout)["sets"]] == [{"P", "q"}] * 5


def test_the_script_makes_the_bundled_policy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(EXAMPLES / "make_policy.py", run_name="__main__")
    made, bundled = (load_network(folder / "policy.onnx") for folder in (tmp_path, EXAMPLES))
    assert made.parameters == pytest.approx(bundled.parameters, abs=2e-3)


@pytest.mark.parametrize("states", [1, 2, 3])
def test_a_refutation_is_plotted_and_serialised(tmp_path, states):
    problem = lyapcert.Problem(
        time="discrete",
        modes=[{"A": 0.5 * np.eye(states)}],
        initial={"lower": 1, "upper": 2},
        steps=2,
        avoid=[{"upper": 0.3}],
        goal={"lower": 0, "upper": 1},
    )
    result = lyapcert.reach(problem, plot=tmp_path / "sets.png")
    assert json.loads(json.dumps(result.to_json()))["counterexample"]["step"] == 2
    orange = np.abs(imread(tmp_path / "sets.png")[:-60, :, :3] - [0.9, 0.62, 0]).max(-1) < 0.02
    assert orange.sum() > 100


@pytest.mark.parametrize(
    ("changes", "keywords", "message"),
    [
        ({"time": "continuous"}, {}, "time: discrete"),
        ({"steps": None}, {}, "`initial` and `steps`"),
        ({}, {"method": "hull"}, "method must be"),
        ({}, {"tolerance": 0}, "tolerance must be"),
        ({}, {"plot": "sets.txt"}, "must end in"),
    ],
)
def test_bad_input_is_named(changes, keywords, message):
    problem = lyapcert.Problem.load(EXAMPLES / "reach.yaml").replace(**changes)
    with pytest.raises(lyapcert.InputError, match=message):
        lyapcert.reach(problem, **keywords)


@pytest.mark.parametrize("vectorized", [False, True])
def test_a_black_box_is_enclosed(vectorized):
    result = black_box(vectorized=vectorized, avoid=[{"lower": [0, 0.2]}])
    assert result.verdict == "proved" and "stated Lipschitz constant" in result.summary
    x = np.random.default_rng(0).uniform(START["lower"], START["upper"], (5000, 2))
    for polytope in result.sets:
        x = swing(x)
        assert polytope.contains(x).all()
    assert (result.boxes[-1].upper - result.boxes[-1].lower < 1.6 * np.ptp(x, axis=0)).all()


def test_a_black_box_is_refuted_only_by_a_trajectory():
    noise = {"lower": -0.01, "upper": 0.01}
    found = black_box(goal={"lower": [0.9, -1]}, disturbance=noise).counterexample
    assert swing(found.states[:-1]) + found.disturbances == pytest.approx(found.states[1:])
    assert found.states[-1, 0] < 0.9
    assert black_box(1e3, goal={"lower": [0.8, -1]}).verdict == "unknown"


def test_a_black_box_that_contradicts_its_description_is_refused():
    with pytest.raises(lyapcert.InputError, match=r"constant is 0\.5"):
        black_box(0.5)
    with pytest.raises(lyapcert.InputError, match="must be the same"):
        lyapcert.reach_black_box(np.sum, 1, initial=START, steps=1)
