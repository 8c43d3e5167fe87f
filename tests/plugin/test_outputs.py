import numpy as np
import pytest

from lyapcert.inputs import load_network
from lyapcert.outputs import Destination
from tests.support.models import norm_model, saved
from tests.support.switching import problem

SYSTEM = problem("discrete", [np.eye(2) / 2])


@pytest.mark.parametrize(
    ("name", "marked"),
    [
        ("V.onnx", "V.unproved.onnx"),
        ("V.1.onnx.gz", "V.1.unproved.onnx.gz"),
        ("V", "V.unproved"),
    ],
)
def test_an_unproved_network_leaves_an_earlier_result_alone(tmp_path, name, marked):
    (tmp_path / name).write_text("earlier")
    destination = Destination.checked(tmp_path / name, None, problem=SYSTEM)
    written = destination.write(load_network(norm_model(np.eye(2))), None, proved=False)
    assert written.output == tmp_path / marked
    assert load_network(written.output).graph([3, -4]) == 7
    assert (tmp_path / name).read_text() == "earlier"


def test_going_on_from_an_unproved_file_does_not_overwrite_it(tmp_path):
    network = load_network(saved(norm_model(np.eye(2)), tmp_path / "V.unproved.onnx"))
    destination = Destination.checked(tmp_path / "V.onnx", None, problem=SYSTEM, inputs=(network,))
    assert destination.write(network, None, False).output == tmp_path / "V.unproved-2.onnx"
    assert destination.write(network, None, True).output == tmp_path / "V.onnx"
