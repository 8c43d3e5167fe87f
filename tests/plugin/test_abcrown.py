import ast
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

from lyapcert import abcrown
from tests.support.models import mlp_model
from tests.support.properties import declared, instance

FIRST = mlp_model([[[1.0, 0.0]]], dtype=np.float32)
BOX = [[0.5, 1.0], [2.0, 3.0]]
TEXT = declared(2, 1) + "(assert (and (<= 0.5 X_0 1) (<= 2 X_1 2) (<= Y_0 0.5)))"
MARABOU = 'Customized("custom_model_loader", "customized_Marabou_loader")'


@pytest.fixture
def settings(tmp_path, monkeypatch):
    network, asked = instance(tmp_path, FIRST, TEXT)
    settings = {
        "bab": {"timeout": 60},
        "general": {"save_adv_example": True},
        "attack": {"cex_path": tmp_path / "cex"},
        "model": {"onnx_path": network, "onnx_loader": "default_onnx_and_vnnlib_loader"},
        "specification": {"vnnlib_path": str(asked), "vnnlib_path_prefix": ""},
    }
    monkeypatch.setitem(sys.modules, "arguments", SimpleNamespace(Config=settings))
    return settings


def answer(settings, box, *limits, verify=abcrown.verify, **keywords):
    disjuncts = [(np.array([[1.0]]), np.array([limit])) for limit in limits]
    return verify(None, [(box, disjuncts)], str(settings["model"]["onnx_path"]), **keywords)


def test_the_default_loaders_specification_is_decided(settings):
    assert answer(settings, BOX, -1e-5, 0.25) == "safe"
    assert answer(settings, BOX, 0.25, 0.5) == "unsafe"


def test_a_permuted_box_is_never_paired_with_the_file(settings):
    settings["model"]["onnx_loader"] = MARABOU
    assert answer(settings, BOX[::-1], 0.5) == "unsafe"
    assert settings["attack"]["cex_path"].read_text() == "((X_0 0.5)\n (X_1 2.0)\n (Y_0 0.5))\n"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": {"onnx_loader": 'Customized("mine.py", "load")'}}, "as_written=True"),
        ({"specification": {"rhs_offset": 0.1}}, "rhs_offset"),
        ({"model": {"onnx_loader": MARABOU}, "specification": {"vnnlib_path_prefix": "a"}}, "file"),
        ({"model": {"onnx_path": "gone.onnx"}}, "gone.onnx"),
    ],
)
def test_an_instance_that_may_differ_from_its_files_is_unknown(settings, caplog, changes, cause):
    for section, keys in changes.items():
        settings[section] |= keys
    assert answer(settings, BOX[::-1], 0.5) == "unknown" and cause in caplog.text


def test_the_file_runs_alone_on_the_tools_python(settings):
    tree = ast.parse(Path(abcrown.__file__).read_text(), feature_version=(3, 11))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    names = {getattr(node, "module", node.names[0].name).split(".")[0] for node in imports}
    assert names <= sys.stdlib_module_names
    settings["model"]["onnx_loader"] = 'Customized("mine.py", "load")'
    verify = runpy.run_path(abcrown.__file__)["verify"]
    command = str(Path(sys.executable).with_name("lyapcert"))
    assert (
        answer(settings, BOX[::-1], 0.5, verify=verify, command=command, as_written=True)
        == "unsafe"
    )


def test_the_printed_setting_finds_the_hook_from_any_root_path(settings):
    def customized(file, name, **keywords):
        """As the tool's own function of this name does."""
        return runpy.run_path(str(Path("/some/root_path") / file))[name], keywords

    call = yaml.safe_load(abcrown.setting())["general"]["complete_verifier"]
    verify, keywords = eval(call, {"Customized": customized})
    assert answer(settings, BOX, 0.25, verify=verify, **keywords) == "safe"
