import os

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import lyapcert
from lyapcert import InputError, Problem
from lyapcert.cli import main
from lyapcert.core.builder import affine_graph
from lyapcert.core.network import Network
from lyapcert.inputs import check_outputs, load_lyapunov, load_network, load_problem
from tests.support.models import mlp_model


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["V.pt", "V.PTH", "V.pkl"])
def test_a_checkpoint_is_refused_with_the_remedy(name):
    with pytest.raises(InputError, match=r"torch\.onnx\.export"):
        load_network(name)


@pytest.mark.parametrize("load", [load_network, load_problem])
def test_an_argument_of_another_type_is_refused(load):
    with pytest.raises(InputError, match="not dict"):
        load({})


@pytest.mark.parametrize("network", ["V.onnx", "V.onnx.gz"])
def test_swapped_arguments_are_named_as_the_cause(network):
    with pytest.raises(InputError, match=r"the problem file belongs here.*order"):
        lyapcert.verify(network, "system.yaml")
    with pytest.raises(InputError, match=r"property belongs here.*order"):
        lyapcert.vnnlib("safe.vnnlib", network)


def test_a_flag_in_place_of_an_output_path_is_refused():
    with pytest.raises(InputError, match="must be a path, not True"):
        check_outputs(True)


@pytest.mark.parametrize("output", ["step.onnx", "./step.onnx", "soft", "hard"])
def test_a_file_that_the_problem_reads_is_no_output_under_any_name(tmp_path, output):
    (tmp_path / "step.onnx").touch()
    (tmp_path / "soft").symlink_to("step.onnx")
    os.link("step.onnx", "hard")
    problem = Problem(time="discrete", dynamics=Network(affine_graph(np.eye(1)), "step.onnx"))
    with pytest.raises(InputError, match="also an input"):
        check_outputs(output, inputs=(problem,))


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (["."], "it is a folder"),
        (["absent/V.onnx"], "no folder"),
        (["a", None, "./a"], "two outputs"),
        (["a" * 300], "too long"),
    ],
)
def test_an_unwritable_output_is_refused(outputs, message):
    with pytest.raises(InputError, match=message):
        check_outputs(*outputs)


def test_checking_good_outputs_touches_nothing(tmp_path):
    (tmp_path / "old").write_text("kept")
    check_outputs("old", "new", None, inputs=("the network",))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["kept"]


@pytest.mark.parametrize("verb", ["check", "export"])
def test_a_missing_path_is_named_before_any_work(verb):
    with pytest.raises(InputError, match="must be a path, not None"):
        getattr(lyapcert, verb)("system.yaml", "V.onnx", None)


def spiral(**keys):
    formulas = {"a": "k*a + 0.1*sin(b)", "b": "k*b"}
    return Problem(**{"time": "Discrete", "dynamics": formulas, "parameters": {"k": 0.5}} | keys)


@pytest.mark.parametrize(
    "form", [[[2, 1], [0, 3]], np.array([[2, 1], [0, 3]]), "[[2, 1], [0, 3]]", "P.yaml"]
)
def test_a_matrix_is_a_quadratic_about_the_equilibrium(tmp_path, form):
    (tmp_path / "P.yaml").write_text("P: [[2, 1], [0, 3]]")
    assert load_lyapunov(form, spiral(equilibrium=[1, 0])).graph([3, 5]) == 8 + 10 + 75


def test_a_formula_for_v_reads_states_and_constants_only():
    assert load_lyapunov("a^2 + k*abs(b)", spiral()).graph([3, -4]) == 11
    with pytest.raises(InputError, match="V reads k, but"):
        load_lyapunov("k*a^2", spiral(parameters={"k": (0.4, 0.5)}))
    with pytest.raises(InputError, match="P is 1 x 1, but must be 2 x 2"):
        load_lyapunov([[1]], spiral())
    with pytest.raises(InputError, match="no such file"):
        load_lyapunov("models/V.onnx", spiral())


@pytest.mark.parametrize(
    ("keys", "feature", "message"),
    [
        ({"disturbance": (-1, 1)}, "disturbance", "disturbance: this command does not"),
        ({"parameters": {"k": (0, 1)}}, "ranges", r"parameters\.k: this command does not"),
        (
            {"controller": {"lower": -1}, "inputs": "k", "parameters": None},
            "open_loop",
            "limits alone",
        ),
    ],
)
def test_a_key_that_changes_the_system_is_obeyed_or_refused(keys, feature, message):
    load_problem(spiral(**keys), {feature})
    with pytest.raises(InputError, match=message):
        load_problem(spiral(**keys))


def test_the_result_names_the_keys_that_played_no_part():
    result = lyapcert.reach(spiral(initial=(0, 1), steps=1, eps2=0.1, region=(-2, 2)))
    assert result.unused_keys == ["region", "eps2"]
    assert "not used: region, eps2" in result.summary


def test_the_nearest_equilibrium_is_found_used_by_the_gain_and_reported():
    problem = Problem(
        time="discrete",
        dynamics={"x": "0.5*x + u"},
        inputs="u",
        controller={"gain": 0.25, "offset": 1},
        equilibrium="nearest",
        initial=(6, 6),
        steps=1,
    )
    result = lyapcert.reach(problem)
    assert result.equilibrium == [2] and result.boxes[0].centre == pytest.approx(3 + 1 - 0.25 * 4)


def test_a_long_file_is_not_read_past_the_timeout(tmp_path):
    (tmp_path / "long.yaml").write_text(f"avoid: {[0] * 5000}")
    result = lyapcert.reach("long.yaml", timeout=1e-9)
    assert result.verdict == "unknown" and "while reading the problem file" in result.summary


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")  # noqa: PTH110
@pytest.mark.parametrize(
    "arguments",
    ["verify half.yaml abs(x1) --certificate /dev/full", "synthesize half.yaml -o /dev/full"],
)
def test_a_full_disk_does_not_lose_the_verdict(tmp_path, arguments):
    (tmp_path / "half.yaml").write_text("{time: discrete, modes: [{A: [[0.5]]}]}")
    outcome = CliRunner().invoke(main, arguments.split())
    assert outcome.stdout.startswith("proved") and "No space left" in outcome.stderr
    assert outcome.exit_code == 2


def test_no_output_replaces_the_external_weights_of_an_input(tmp_path):
    model = mlp_model([[[1.0]]])
    onnx.save(model, "V.onnx", save_as_external_data=True, location="V.data", size_threshold=0)
    half = Problem(time="discrete", modes=[{"A": [[0.5]]}])
    with pytest.raises(InputError, match="also an input"):
        lyapcert.verify(half, "V.onnx", certificate="V.data")
