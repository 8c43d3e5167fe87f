"""Files as users save them, and damaged ones."""

import gzip

import onnx
import pytest

from lyapcert.adapters.onnx import read_network, updated_model, write_model
from lyapcert.core.errors import InputError
from tests.support.models import random_mlp, saved

MODEL = random_mlp([2, 3, 1])


def with_external_data(folder, **changes):
    folder.mkdir()
    model, path = random_mlp([2, 3, 1]), folder / "V.onnx"
    onnx.save(model, path, save_as_external_data=True, location="V.data", size_threshold=0)
    for entry in model.graph.initializer[0].external_data:
        entry.value = changes.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("name", ["V.onnx", "V.onnx.gz", "V.json"])
def test_a_written_model_reads_back(tmp_path, name):
    write_model(MODEL, tmp_path / name)
    network = read_network(tmp_path / name)
    assert updated_model(network) == MODEL
    assert network.name == str(tmp_path / name)


def test_external_data_is_read_and_written_back_inside_the_model(tmp_path):
    network = read_network(with_external_data(tmp_path / "model"))
    assert set(network.files) == set(map(str, (tmp_path / "model").iterdir()))
    write_model(updated_model(network), tmp_path / "whole.onnx")
    expected = read_network(MODEL).parameters.tolist()
    assert read_network(tmp_path / "whole.onnx").parameters.tolist() == expected


@pytest.mark.parametrize("route", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(tmp_path, route):
    outside = tmp_path / "other.data"
    outside.write_bytes(bytes(1000))
    location = {"relative": "../other.data", "absolute": str(outside), "link": "link"}[route]
    path = with_external_data(tmp_path / "model", location=location)
    (path.parent / "link").symlink_to(outside)
    with pytest.raises(InputError, match=r"'W0'.*outside the model's folder"):
        read_network(path)


@pytest.mark.parametrize(
    "changes", [{"location": "gone"}, {"length": str(2**50)}, {"offset": "-1"}, {"length": "x"}]
)
def test_unreadable_external_data_names_its_tensor(tmp_path, changes):
    with pytest.raises(InputError, match="external data of tensor 'W0'"):
        read_network(with_external_data(tmp_path / "model", **changes))


def test_a_model_without_its_external_data_asks_for_the_path(tmp_path):
    model = onnx.load(with_external_data(tmp_path / "model"), load_external_data=False)
    with pytest.raises(InputError, match="pass the model's path"):
        read_network(model)


@pytest.mark.parametrize("name", ["V.onnx", "V.onnx.gz"])
def test_a_file_cut_anywhere_is_called_truncated(tmp_path, name):
    path = tmp_path / name
    write_model(MODEL, path)
    data = path.read_bytes()
    for length in [0, *range(2, len(data))]:
        path.write_bytes(data[:length])
        with pytest.raises(InputError, match=f"{name}: .*truncated"):
            read_network(path)


def test_other_files_are_refused_with_the_cause(tmp_path):
    (tmp_path / "text.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "packed.onnx").write_bytes(gzip.compress(MODEL.SerializeToString()))
    saved(MODEL, tmp_path / "plain.onnx.gz")
    causes = {
        "missing.onnx": "no such file",
        ".": "cannot be read",
        "text.onnx": "not an ONNX model",
        "packed.onnx": "not an ONNX model",
        "plain.onnx.gz": "Not a gzipped file",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            read_network(tmp_path / name)
