import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import lyapcert
from lyapcert.adapters.onnx import model_from_graph, write_model
from lyapcert.analyses.bounds import METHODS
from lyapcert.cli import main
from lyapcert.core.builder import affine_graph
from lyapcert.core.network import Network
from lyapcert.core.sets import Box
from lyapcert.engines.pwl import milp
from tests.support.models import mlp_model, saved
from tests.support.optima import exact_maximum
from tests.support.tangles import curved, perceptron, probes, random_box, tangle

GRAPH = perceptron(np.random.default_rng(3), 2, 6, 6, 1)
SQUARE = Box(-np.ones(2), np.ones(2))


def bound(graph, box, *arguments, **options):
    return lyapcert.bound(Network(graph), box.lower, box.upper, *arguments, threads=1, **options)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("method", METHODS)
def test_samples_and_the_exact_range_lie_inside(method, seed):
    rng = np.random.default_rng(seed)
    scale = 10.0 ** (3 * seed - 6)
    graph, box = tangle(rng, inputs=2, stages=3, scale=scale), random_box(rng, 2, scale)
    direction = rng.normal(size=2)
    result = bound(graph, box, direction, method=method)
    (lower,), (upper,) = result.lower, result.upper
    values = graph(probes(rng, box, 1000)) @ direction
    assert lower <= values.min() and values.max() <= upper
    least, most = -exact_maximum(graph, box, -direction), exact_maximum(graph, box, direction)
    assert lower <= least and most <= upper < np.inf
    if method == "search" or (method == "milp" and scale == 1):
        assert result.verdict == "proved"
        assert (lower, upper) == pytest.approx((least, most), rel=2e-3)


@pytest.mark.parametrize("method", METHODS)
def test_a_linear_network_and_a_flat_box_are_bounded_tightly(method):
    linear = bound(affine_graph(np.array([[1.0, -2.0]]), 0.5), SQUARE, method=method)
    assert [*linear.lower, *linear.upper] == pytest.approx([-2.5, 3.5])
    point = bound(GRAPH, Box(SQUARE.upper, SQUARE.upper), method=method)
    assert [*point.lower, *point.upper] == pytest.approx([GRAPH(SQUARE.upper)[0]] * 2)
    assert linear.verdict == point.verdict == "proved"


@pytest.mark.parametrize("method", ["interval", "crown", "alpha-crown", "search"])
def test_a_smooth_network_stays_inside(method):
    rng = np.random.default_rng(0)
    graph, box = curved(rng, "sin"), random_box(rng, 3)
    result, values = bound(graph, box, method=method), graph(probes(rng, box, 2000))
    assert result.verdict == "proved" and Box(result.lower, result.upper).contains(values).all()
    assert method != "search" or (result.upper - result.lower < 1.15 * np.ptp(values, 0)).all()


@pytest.mark.parametrize("method", ["admm", "sdp", "milp"])
def test_piecewise_linear_methods_name_the_smooth_unit_and_the_method_to_use(method):
    with pytest.raises(lyapcert.InputError, match=f"'{method}'.*has tanh.*'search'"):
        lyapcert.bound(mlp_model([np.eye(1)] * 2, activation="Tanh"), -1, 1, method=method)


def test_a_network_that_is_undefined_on_the_box_is_bad_input():
    with pytest.raises(lyapcert.InputError, match=r"log.*undefined"):
        lyapcert.bound(mlp_model([np.eye(1)] * 2, activation="Log"), -1, 2)


def test_the_command_bounds_the_directions_that_it_is_given(tmp_path):
    path = saved(mlp_model([np.array([[1.0, 2.0], [0.0, 1.0]])]), tmp_path / "net.onnx")
    flags = ["--lower", "-1", "--upper", "1,2", "--direction", "1,-1", "--direction", "0,2"]
    answer = json.loads(CliRunner().invoke(main, ["bound", str(path), *flags, "--json"]).stdout)
    assert [*answer["lower"], *answer["upper"]] == pytest.approx([-2, -2, 3, 4])


def test_dearer_methods_are_tighter():
    results = [bound(GRAPH, SQUARE, method=m) for m in ("interval", "crown", "admm", "sdp", "milp")]
    assert (np.diff([(result.upper - result.lower)[0] for result in results]) < 0).all()


def test_a_milp_with_many_inputs_is_confirmed_by_branching_on_units():
    rng = np.random.default_rng(0)
    result = bound(perceptron(rng, 20, 8, 8, 1), random_box(rng, 20), method="milp", side="upper")
    assert result.verdict == "proved"
    assert result.upper == pytest.approx(result.solver_upper, rel=2e-3)


def test_a_wrong_optimum_from_the_solver_is_reported_and_not_used(monkeypatch):
    solve = milp.maximize

    def understating(*arguments):
        optimum = solve(*arguments)
        return replace(optimum, bound=optimum.bound - 0.05)

    monkeypatch.setattr(milp, "maximize", understating)
    result = bound(GRAPH, SQUARE, method="milp", side="upper")
    assert result.verdict == "unknown" and "exceeds the solver's optimum" in result.summary
    assert result.solver_upper[0] < exact_maximum(GRAPH, SQUARE, [1]) <= result.upper[0]


@pytest.mark.parametrize("method", METHODS)
def test_a_timeout_leaves_valid_bounds(method):
    result = bound(GRAPH, SQUARE, method=method, timeout=1e-9)
    assert result.verdict == "unknown" and "the time ran out" in result.summary
    assert exact_maximum(GRAPH, SQUARE, [1]) <= result.upper[0] < np.inf


@pytest.mark.parametrize("method", METHODS)
def test_overflow_is_unknown(method):
    result = bound(GRAPH, Box(np.full(2, -1.7e308), np.full(2, 1.7e308)), method=method)
    assert result.verdict == "unknown" and "overflow" in result.summary


def test_one_side_leaves_the_other_infinite():
    both, lower = bound(GRAPH, SQUARE), bound(GRAPH, SQUARE, side="lower")
    assert lower.lower == pytest.approx(both.lower)
    assert json.loads(json.dumps(lower.to_json()))["upper"] == [None]
    assert f"[{float(both.lower[0])}, {float(both.upper[0])}]" in str(both)


def test_an_onnx_file_is_bounded_without_importing_torch(tmp_path):
    write_model(model_from_graph(GRAPH), tmp_path / "net.onnx")
    script = "import lyapcert, sys; print(*lyapcert.bound('net.onnx', -1, 1).upper, *sys.modules)"
    upper, *modules = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path).split()
    assert float(upper) == pytest.approx(bound(GRAPH, SQUARE).upper[0])
    assert b"torch" not in modules


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"lower": [0, 0, 0]}, "3 entries"),
        ({"lower": 2}, "above upper"),
        ({"upper": np.inf}, "finite"),
        ({"directions": [[1, 2]]}, "rows of 1"),
        ({"method": "deepsplit"}, "admm"),
        ({"side": "top"}, "both"),
        ({"tolerance": 0}, "tolerance"),
        ({"device": "cuda"}, "Only method 'admm'"),
        ({"method": "admm", "device": "abacus"}, "abacus"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(lyapcert.InputError, match=cause):
        lyapcert.bound(Network(GRAPH), **{"lower": -1, "upper": 1, **arguments})


def test_the_search_refuses_many_inputs():
    with pytest.raises(lyapcert.InputError, match="50 inputs"):
        lyapcert.bound(Network(affine_graph(np.ones((1, 50)))), -1, 1, method="search")
