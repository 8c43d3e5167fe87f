import subprocess
import sys

import pytest
from click.testing import CliRunner

import lyapcert
from lyapcert.cli import main


def test_help_imports_nothing_heavy():
    line = [sys.executable, "-X", "importtime", "-m", "lyapcert", "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {row.split("|")[-1].strip() for row in done.stderr.splitlines()}
    assert "click" in imported
    assert imported.isdisjoint({"numpy", "pydantic", "onnx", "torch", "matplotlib"})


@pytest.mark.parametrize("name", main.list_commands(None))
def test_each_command_has_the_common_flags_and_a_function_of_its_name(name):
    outcome = CliRunner().invoke(main, [name, "--help"])
    assert outcome.exit_code == 0
    assert all(flag in outcome.stdout for flag in ("--json", "--timeout", "--threads"))
    assert callable(getattr(lyapcert, name))


@pytest.mark.parametrize("arguments", [[], ["prove"]])
def test_a_missing_or_unknown_command_is_bad_input(arguments):
    outcome = CliRunner().invoke(main, arguments)
    assert (outcome.exit_code, outcome.stdout, "--help" in outcome.stderr) == (2, "", True)


@pytest.mark.parametrize("name", lyapcert.__all__)
def test_each_public_name_resolves(name):
    assert getattr(lyapcert, name).__name__ == name
