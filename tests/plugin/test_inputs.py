import os

import numpy as np
import pytest

import lyapcert
from lyapcert import InputError, Problem
from lyapcert.core.builder import affine_graph
from lyapcert.core.network import Network
from lyapcert.inputs import check_outputs, load_network, load_problem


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
