import json

import numpy as np
import pytest
from click.testing import CliRunner

import lyapcert
from lyapcert.cli import main
from tests.support.models import mlp_model, random_mlp, saved

RELU = mlp_model([np.eye(1), np.eye(1)])


def sector(lower, upper):
    """(dy - lower dx) (upper dx - dy) >= 0."""
    return [[-lower * upper, lower + upper], [0, -1]]


def test_the_command_reports_a_local_bracket(tmp_path):
    path = saved(mlp_model([2 * np.eye(2), np.array([[1.0, -3.0]])]), tmp_path / "net.onnx")
    flags = ["--norm", "inf", "--lower", "1,-2", "--upper", "2,-1", "--json"]
    answer = json.loads(CliRunner().invoke(main, ["lipschitz", str(path), *flags]).stdout)
    assert answer["verdict"] == "proved"
    assert answer["lipschitz"] == pytest.approx({"lower": 2, "upper": 2})


@pytest.mark.parametrize(("activation", "constant"), [("Tanh", 6.0), ("Sigmoid", 1.5)])
def test_smooth_networks_are_accepted(activation, constant):
    model = mlp_model([2 * np.eye(1), 3 * np.eye(1)], activation=activation)
    found = lyapcert.lipschitz(model).lipschitz
    assert 0.999 * constant < found.lower <= constant <= found.upper < 1.001 * constant


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"norm": 3}, "norm must be"),
        ({"lower": 0}, "both lower and upper"),
        ({"lower": [0, 0], "upper": 1}, "2 entries, for 1 inputs"),
        ({"lower": 2, "upper": 1}, "is above"),
        ({"lower": "a", "upper": 1}, "finite numbers"),
        ({"lower": -np.inf, "upper": 1}, "finite numbers"),
        ({"method": "network"}, "method must be"),
        ({"method": "search"}, "needs a box"),
    ],
)
def test_bad_arguments_are_named(keywords, message):
    with pytest.raises(lyapcert.InputError, match=message):
        lyapcert.lipschitz(RELU, **keywords)


def test_a_sector_that_holds_is_proved():
    result = lyapcert.incremental_constraint(RELU, sector(-0.01, 1.01))
    assert result.verdict == "proved"
    assert result.margin == pytest.approx(0.0101, rel=1e-4)


def test_a_sector_that_fails_is_refuted_by_two_points():
    result = lyapcert.incremental_constraint(RELU, sector(0.5, 1.5))
    x, y = result.points[:, 0]
    assert result.verdict == "refuted" and (max(x, 0) - max(y, 0)) / (x - y) < 0.5


def test_a_constraint_may_hold_only_on_a_box():
    result = lyapcert.incremental_constraint(RELU, sector(0.5, 1.5), lower=1, upper=2)
    assert result.verdict == "proved"


def test_a_lipschitz_bound_is_a_quadratic_constraint():
    model = random_mlp([3, 8, 2])
    found = lyapcert.lipschitz(model).lipschitz
    for constant, verdict in [(1.001 * found.upper, "proved"), (0.7 * found.lower, "refuted")]:
        matrix = np.diag([constant**2] * 3 + [-1] * 2)
        assert lyapcert.incremental_constraint(model, matrix).verdict == verdict
    with pytest.raises(lyapcert.InputError, match="must be 5 x 5"):
        lyapcert.incremental_constraint(model, np.eye(3))


def test_the_certified_radius_of_a_linear_classifier_is_its_distance_to_the_boundary():
    model = mlp_model([np.array([[3.0, 4.0], [0.0, 0.0]])])
    radii = lyapcert.certified_radii(model, [[3, 4], [3, 4]], [0, 1])
    assert 5 - 1e-9 < radii[0] <= 5 and radii[1] == 0
    with pytest.raises(lyapcert.InputError, match="from 0 to 1"):
        lyapcert.certified_radii(model, [[3, 4]], [2])
