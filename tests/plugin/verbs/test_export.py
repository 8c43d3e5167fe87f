import json
import shutil

import highspy
import pytest
from click.testing import CliRunner

import lyapcert
from lyapcert.cli import main
from tests.support.programs import norm_network


@pytest.fixture(autouse=True)
def examples(pytestconfig, tmp_path, monkeypatch):
    shutil.copytree(pytestconfig.rootpath / "examples", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    return CliRunner().invoke(main, ["export", "system.yaml", *arguments])


def optimum(path):
    model = highspy.Highs()
    model.silent()
    model.readModel(path)
    model.run()
    return model.getObjectiveValue()


@pytest.mark.parametrize(("network", "format"), [("V.onnx", "mps"), ("V_flawed.onnx", "lp")])
def test_the_files_have_the_optima_that_verify_reports(network, format):
    done = run(network, "-o", "new/folder", "--format", format, "--json")
    answer = json.loads(done.stdout)
    reported = [r.value for r in lyapcert.verify("system.yaml", network, engine="milp").milp]
    assert (done.exit_code, answer["verdict"]) == (0, "written")
    assert [optimum(path) for path in answer["files"]] == pytest.approx(reported, rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["-o", "system.yaml"], "folder"), (["-o", "out", "--bounds", "tight"], "interval")],
)
def test_bad_input_exits_with_2_and_writes_nothing(arguments, cause, tmp_path):
    before = sorted(tmp_path.iterdir())
    done = run("V.onnx", *arguments)
    assert (done.exit_code, sorted(tmp_path.iterdir())) == (2, before)
    assert cause in done.stderr


def test_modes_that_leave_a_gap_are_refused():
    problem = lyapcert.Problem(time="discrete", modes=[{"A": [[0.5]], "P": [[1]]}])
    with pytest.raises(lyapcert.InputError, match="cover"):
        lyapcert.export(problem, norm_network([[1]]), "out")
