import numpy as np
import pytest
import yaml
from click.testing import CliRunner
from flint import arb, ctx

import lyapcert
from lyapcert.cli import main
from tests.support.loops import random_loop
from tests.support.models import mlp_model, norm_model, saved

ABS = norm_model([[1.0]])


def refusal(problem, model=ABS):
    with pytest.raises(lyapcert.InputError) as caught:
        lyapcert.verify(problem, model)
    return str(caught.value)


@pytest.mark.parametrize("seed", range(12))
def test_the_equilibrium_in_the_message_is_accepted_when_pasted(seed):
    time, dtype = ("discrete", "continuous")[seed % 2], (np.float64, np.float32)[seed // 2 % 2]
    loop = random_loop(seed, 1 + seed % 3, time, dtype=dtype, modes=1 + seed // 6, width=0.2)
    wrong = loop.problem.replace(equilibrium=loop.problem.equilibrium + 0.01)
    line = refusal(wrong, loop.model).splitlines()[-1]
    pasted = wrong.replace(**yaml.safe_load(line))
    assert pasted.equilibrium == pytest.approx(loop.problem.equilibrium, abs=1e-6)
    assert lyapcert.verify(pasted, loop.model).degree == 1


@pytest.mark.parametrize(("guess", "nearest"), [(0.3, 0.0), (1.7, 2.0), (-40.0, -2.0)])
def test_the_nearest_of_several_is_found(guess, nearest):
    controller = {"onnx": mlp_model([[[-1.0]]]), "lower": -1, "upper": 1}
    modes = [{"A": [[0.5]], "B": [[1.0]]}]
    keys = {"modes": modes, "controller": controller, "equilibrium": [guess]}
    assert lyapcert.equilibrium(lyapcert.Problem(time="continuous", **keys)).x == [nearest]


def test_a_velocity_at_rest_is_exactly_zero():
    modes = [{"A": [[0, 1], [-0.7, -0.3]], "c": [0, 0.1]}]
    problem = lyapcert.Problem(time="continuous", modes=modes, equilibrium=[0.3, 0.9])
    assert lyapcert.equilibrium(problem).x.tolist() == [pytest.approx(1 / 7), 0]


def test_a_system_that_never_rests_is_said_to_have_none():
    problem = lyapcert.Problem(time="discrete", modes=[{"A": [[1.0]], "c": [1e-9]}])
    assert "No equilibrium was found" in refusal(problem)
    assert lyapcert.equilibrium(problem).verdict == "unknown"


def test_a_zero_outside_its_mode_is_not_offered():
    modes = [{"A": [[-1.0]], "c": [1.0], "P": [[1.0]], "q": [0.5]}]
    modes.append({"A": [[-1.0]], "c": [3.0], "P": [[-1.0]], "q": [-0.5]})
    assert refusal(lyapcert.Problem(time="continuous", modes=modes)).endswith("equilibrium: [3.0]")


def test_a_relay_is_named_as_sliding():
    modes = [{"A": [[0.0]], "c": [side], "P": [[side]]} for side in (1.0, -1.0)]
    assert "only sliding" in refusal(lyapcert.Problem(time="continuous", modes=modes))


@pytest.mark.parametrize(
    ("region", "words"), [("1, upper: 3", "must lie in the interior"), ("-1, upper: 1", "`region`")]
)
def test_a_region_that_misses_the_stated_or_the_true_one_is_named(tmp_path, region, words):
    path, model = tmp_path / "p.yaml", saved(ABS, tmp_path / "V.onnx")
    path.write_text(f"time: discrete\nmodes: [{{A: [[0.5]], c: [1]}}]\nregion: {{lower: {region}}}")
    refused = CliRunner().invoke(main, ["verify", str(path), str(model)])
    assert refused.exit_code == 2 and words in refused.stderr
    found = CliRunner().invoke(main, ["equilibrium", str(path)])
    assert found.exit_code == 0
    assert "\nequilibrium: [2.0]\n" in refused.stderr and "\nequilibrium: [2.0]\n" in found.stdout


def test_a_smooth_equilibrium_is_enclosed_though_the_origin_is_undefined():
    dynamics = {"x": "y - 1", "y": "1 - log(x) - y^2/2"}
    found = lyapcert.equilibrium(
        lyapcert.Problem(time="continuous", dynamics=dynamics, equilibrium="nearest")
    )
    with ctx.workprec(200):
        true = [arb(0.5).exp(), arb(1)]
        assert all(
            a <= x <= b for a, x, b in zip(found.box.lower, true, found.box.upper, strict=True)
        )
    assert found.verdict == "proved" and found.box.radius.max() < 1e-13


def test_a_root_that_only_rounding_makes_is_not_proved():
    dynamics = {"x": "x^2 - 2*x + 1 + 1e-17"}
    found = lyapcert.equilibrium(lyapcert.Problem(time="continuous", dynamics=dynamics))
    assert found.verdict == "unknown" and found.box is None


def test_a_gain_is_centred_on_the_state_that_its_offset_holds():
    keys = {"inputs": ["u"], "controller": {"gain": [[2.0]], "offset": [0.5]}}
    problem = lyapcert.Problem(time="continuous", dynamics={"x": "u - sin(x)"}, **keys)
    found = lyapcert.equilibrium(problem)
    assert found.x == pytest.approx([np.pi / 6], rel=1e-14) and found.box.radius < 1e-14


@pytest.mark.parametrize("count", [1, 2])
def test_a_drift_within_rounding_is_no_proved_equilibrium(count):
    modes = [{"A": [[1]], "c": [1e-17]}] * count
    plant = lyapcert.Problem(time="discrete", modes=modes, equilibrium=[1])
    assert lyapcert.equilibrium(plant).verdict == "unknown"


@pytest.mark.parametrize("seed", range(12))
def test_an_equilibrium_is_found_whatever_the_units_of_the_states(seed):
    rng, units = np.random.default_rng(seed), np.geomspace(1e-3, 1e3, 5)
    A = units[:, None] * (0.95 * np.eye(5) + 0.01 * rng.normal(size=(5, 5))) / units
    x = 10 * units * rng.normal(size=5)
    problem = lyapcert.Problem(
        time="discrete",
        modes=[{"A": A, "c": x - A @ x}],
        equilibrium=x + 1e-6 * units,
        region={"lower": x - units, "upper": x + units},
    )
    assert lyapcert.equilibrium(problem).x == pytest.approx(x, rel=1e-9)
