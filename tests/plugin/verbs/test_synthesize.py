import json
import re
import signal

import numpy as np
import onnxruntime
import pytest
from click.testing import CliRunner
from scipy.linalg import block_diag

import lyapcert
from lyapcert.adapters.networks import load_network
from lyapcert.adapters.onnx import model_from_graph
from lyapcert.cli import main
from lyapcert.core.builder import Builder, affine_graph
from tests.support.switching import contracting, halves, problem, rotation, sampled_rate

SPIRALS = [[[-0.1, -1], [2, -0.1]], [[-0.1, -2], [1, -0.1]]]
"""Each half turn has a gain of exactly exp(-0.1 t), and no quadratic form falls under both."""


def spirals(**keys):
    return problem("continuous", SPIRALS, halves(2), **keys)


def loop(gain, **keys):
    """A saturated double integrator under a constant load, at rest at (0.5, 0)."""
    policy = model_from_graph(affine_graph(np.array([gain]), 0.25 - 0.5 * gain[0]))
    return lyapcert.Problem(
        time="discrete",
        modes=[{"A": [[1, 0.5], [0, 1]], "B": [[0], [0.5]], "c": [0, -0.125]}],
        controller={"onnx": policy, "lower": [-1], "upper": [1]},
        equilibrium=[0.5, 0],
        region={"lower": [-0.5, -0.5], "upper": [1.5, 0.5]},
        **{"eps1": 0.01, "eps2": 0.01} | keys,
    )


def in_onnxruntime(path):
    session = onnxruntime.InferenceSession(path)
    return lambda x: session.run(None, {session.get_inputs()[0].name: x})[0]


@pytest.mark.parametrize(
    "plant",
    [
        spirals(eps1=300.0),
        spirals(eps1=None, eps2=None),
        contracting("discrete", 4, seed=0),
        contracting("continuous", 3, seed=0, guarded=False),
        problem("discrete", [[[-0.5]], [[0.9]]], halves(1)),
        problem("discrete", [np.zeros((3, 3))], eps2=0.9),
        loop([-0.5, -1.25]),
    ],
)
def test_the_written_file_is_proved_and_decays_in_onnxruntime(plant, tmp_path):
    result = lyapcert.synthesize(plant, output=tmp_path / "V.onnx", threads=1)
    assert result.verdict == "proved"
    assert lyapcert.verify(plant, result.output, threads=1).verdict == "proved"
    assert sampled_rate(plant, in_onnxruntime(result.output)) >= result.eps2 - 1e-5


def test_the_best_rate_comes_near_the_true_one():
    plant = problem("continuous", [[[-5, -4], [-1, -2]], [[-2, -4], [20, -2]]], halves(2))
    assert 0.95 < lyapcert.synthesize(plant, best_rate=True, threads=1).rate.lower <= 1


def test_the_same_seed_gives_the_same_network():
    plant = contracting("discrete", 3, seed=0)
    first, second = (lyapcert.synthesize(plant, seed=3, threads=n).model for n in (1, 2))
    assert first.SerializeToString() == second.SerializeToString()


def test_widths_fix_the_hidden_layers():
    result = lyapcert.synthesize(contracting("discrete", 2, seed=0), widths=(5, 3), threads=1)
    shapes = {tuple(sorted(tensor.dims)) for tensor in result.model.graph.initializer}
    assert result.verdict == "proved"
    assert {(2, 5), (3, 5), (1, 3)} <= shapes


def test_a_controller_that_fails_is_tuned_with_v(tmp_path):
    plant, paths = loop([-0.5, -0.1]), (tmp_path / "V.onnx", tmp_path / "u.onnx")
    result = lyapcert.synthesize(plant, output=paths[0], controller_out=paths[1], threads=1)
    tuned = plant.replace(controller={"onnx": paths[1], "lower": [-1], "upper": [1]})
    assert result.verdict == "proved"
    assert lyapcert.verify(tuned, paths[0], threads=1).verdict == "proved"
    assert lyapcert.verify(plant, paths[0], threads=1).verdict == "refuted"


def test_a_rate_out_of_reach_is_unknown_with_the_best_rate(tmp_path):
    plant = problem("discrete", [[[0.9, 1], [0, 0.5]]], eps2=0.2)
    result = lyapcert.synthesize(plant, output=tmp_path / "V.onnx", threads=1)
    assert result.verdict == "unknown"
    assert 0.095 < result.rate.lower <= 0.1
    assert [path.name for path in tmp_path.iterdir()] == ["V.unproved.onnx"]


@pytest.mark.parametrize(
    "plant",
    [problem("discrete", [[[0, 1], [-1, 0]]]), problem("continuous", [np.zeros((3, 3))])],
)
def test_a_marginally_stable_system_is_not_refuted(plant):
    assert lyapcert.synthesize(plant, threads=1).verdict == "unknown"


@pytest.mark.parametrize(
    ("plant", "kind"),
    [
        (problem("discrete", [block_diag(1.0004 * rotation(1), 0.5)]), "switching"),
        (problem("discrete", [g * rotation(1) for g in (1.2, 0.95)], halves(2)), "expansion"),
        (loop([0.5, -1.25]), "switching"),
    ],
)
def test_an_unstable_system_is_refuted_and_nothing_is_written(plant, kind, tmp_path):
    result = lyapcert.synthesize(plant, output=tmp_path / "V.onnx", threads=1)
    assert (result.verdict, result.evidence.kind) == ("refuted", kind)
    assert not list(tmp_path.iterdir())


def test_instability_is_shown_at_the_equilibrium_of_the_stored_numbers():
    modes = [{"A": [[3.0]], "c": [-0.2]}]
    plant = lyapcert.Problem(time="discrete", modes=modes, equilibrium=[np.nextafter(0.1, 1)])
    result = lyapcert.synthesize(plant, threads=1)
    assert (result.verdict, result.evidence.rest.tolist()) == ("refuted", [0.1])


def test_a_contraction_whose_kinks_lie_within_rounding_of_rest_is_not_refuted():
    """The slope is 0.5 within one float32 step of x*, and 2 beyond."""
    builder, centre, step = Builder(1), 1024.0, 2.0**-13
    units = builder.affine(
        builder.input, np.array([[1.0], [-1.0]]), [-centre - step, centre - step], left=0.0
    )
    reads = np.append(builder.input, units)
    graph = builder.finish(builder.affine(reads, np.array([[0.5, 1.5, -1.5]]), centre / 2))
    plant = lyapcert.Problem(
        time="discrete",
        dynamics=model_from_graph(graph, dtype=np.float32),
        equilibrium=[centre],
        region={"lower": [centre - 1], "upper": [centre + 1]},
    )
    assert lyapcert.synthesize(plant, threads=1, timeout=5).verdict == "unknown"


def test_another_equilibrium_in_the_region_is_named():
    """Beyond the saturation x' = 1.2 x - 0.5, which rests at 2.5."""
    policy = model_from_graph(affine_graph(np.array([[-0.7]])))
    plant = lyapcert.Problem(
        time="discrete",
        modes=[{"A": [[1.2]], "B": [[1]]}],
        controller={"onnx": policy, "lower": [-0.5], "upper": [0.5]},
        region={"lower": [-1], "upper": [3]},
    )
    result = lyapcert.synthesize(plant, threads=1)
    assert result.other_equilibrium == pytest.approx([2.5])
    assert "another equilibrium, at (2.5)" in result.summary


def test_growth_that_cannot_be_checked_is_only_reported(monkeypatch):
    monkeypatch.setattr("lyapcert.analyses.instability.slowest.check", lambda _: None)
    monkeypatch.setattr("lyapcert.analyses.training.strategy._GROWTH", ())
    result = lyapcert.synthesize(problem("discrete", [[[1.5]], [[0.0]]]), threads=1)
    assert (result.verdict, result.evidence) == ("unknown", None)
    assert result.trajectory.exponent == pytest.approx(np.log(1.5))


def test_ctrl_c_keeps_the_best_network_under_another_name(tmp_path):
    presses = iter([signal.SIGINT])

    def press(_):
        for key in presses:
            signal.raise_signal(key)

    result = lyapcert.synthesize(spirals(), output=tmp_path / "V.onnx", progress=press)
    assert result.verdict == "unknown"
    assert "interrupted" in result.summary
    assert [path.name for path in tmp_path.iterdir()] == ["V.unproved.onnx"]


def test_progress_shows_the_worst_violation():
    lines = []
    lyapcert.synthesize(spirals(), threads=1, progress=lines.append)
    assert any("worst violation" in line for line in lines)


@pytest.mark.parametrize(
    ("plant", "keys", "cause"),
    [
        (spirals(), {"widths": (4, 0)}, "widths"),
        (spirals(), {"widths": "8,4"}, "widths"),
        (spirals(), {"widths": (10**6,)}, "limit"),
        (spirals(), {"method": "fast"}, "method"),
        (spirals(), {"controller_out": "u.onnx"}, "controller"),
        (problem("discrete", [2 * np.eye(2)], halves(2)[:1]), {}, "cover"),
        (problem("discrete", [np.eye(2) / 2], equilibrium=[1, 0]), {}, "equilibrium"),
        (problem("discrete", [1e200 * np.eye(2)]), {}, "Rescale"),
        (loop([0.5, -1.25]).replace(region=None), {}, "region"),
    ],
)
def test_bad_input_is_refused_with_its_cause(plant, keys, cause):
    with pytest.raises(lyapcert.InputError, match=cause):
        lyapcert.synthesize(plant, threads=1, **keys)


def test_the_command_prints_its_evidence_as_json(tmp_path):
    path = tmp_path / "plant.json"
    path.write_text(json.dumps({"time": "discrete", "modes": [{"A": [[2]]}]}))
    arguments = ["synthesize", str(path), "-o", str(tmp_path / "V.onnx"), "--json"]
    run = CliRunner().invoke(main, arguments)
    assert run.exit_code == 1
    assert json.loads(run.stdout)["evidence"]["exponent"] == pytest.approx(np.log(2))
    assert CliRunner().invoke(main, [*arguments, "--widths", "8x4"]).exit_code == 2


def test_a_chain_of_twelve_states_is_proved_and_checked(tmp_path):
    identity = np.eye(6)
    stiffness = 2 * identity - np.eye(6, k=1) - np.eye(6, k=-1)
    modes = [{"A": np.block([[0 * identity, identity], [-stiffness, -0.5 * identity]])}]
    chain = lyapcert.Problem(time="continuous", modes=modes, eps1=0.01, eps2=0.01)
    found = lyapcert.synthesize(chain, certificate=tmp_path / "proof", timeout=60)
    assert lyapcert.check(chain, found.model, tmp_path / "proof", timeout=60).verdict == "proved"


def swinging(gain=2.5, reach=0.4, **keys):
    dynamics = {"a": "b", "b": f"sin(a) - 0.2*b - clip({gain}*a + 1.5*b, -0.7, 0.7)"}
    return lyapcert.Problem(time="continuous", dynamics=dynamics, region=(-reach, reach), **keys)


def test_a_smooth_loop_with_a_disturbance_gets_a_network_that_verify_proves(tmp_path):
    loop = swinging(disturbance=([0, -0.002], [0, 0.002]))
    found = lyapcert.synthesize(loop, widths=(4,), output=tmp_path / "V.onnx", threads=1)
    assert found.verdict == "proved" and 0 < found.floor < 0.1 * found.level
    assert lyapcert.verify(loop, found.output).verdict == "proved"


@pytest.mark.parametrize(
    ("loop", "words"),
    [(swinging(reach=2), "another equilibrium.*attraction PROBLEM -o"), (swinging(0.2), "grows")],
)
def test_a_smooth_loop_that_can_have_no_network_says_why_at_once(loop, words):
    found = lyapcert.synthesize(loop)
    assert found.verdict == "unknown" and re.search(words, str(found), re.DOTALL)


def test_the_set_of_a_synthesized_v_stays_off_the_walls_and_verify_may_touch_them():
    region = {"lower": [-1, -2], "upper": [1, 2]}
    plant = lyapcert.Problem(time="discrete", modes=[{"A": 0.5 * np.eye(2)}], region=region)
    found = lyapcert.synthesize(plant)
    wall = np.column_stack([np.ones(99), np.linspace(-2, 2, 99)])
    assert 0 < found.level < load_network(found.model).graph(wall).min()
    assert lyapcert.verify(plant, found.model).level > 1.5 * found.level
