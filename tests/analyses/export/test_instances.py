import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import lyapcert
from tests.support.models import mlp_model, norm_model

MARABOU = Path(sys.executable).with_name("Marabou")
# Marabou's simplex method cycles if two rows are exact opposites.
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


@pytest.mark.skipif(not MARABOU.exists(), reason="maraboupy is not installed")
@pytest.mark.parametrize(("problem", "verdict"), CASES)
def test_marabou_gives_each_instance_our_answer(tmp_path, problem, verdict):
    lyapcert.export(problem, V, tmp_path, format="vnnlib")
    for row in lyapcert.vnnlib(tmp_path / "instances.csv").rows:
        command = [MARABOU, row.network, row.property, "--verbosity=0"]
        output = subprocess.run(command, capture_output=True, text=True, timeout=10).stdout
        assert row.answer in output.split(), row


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
