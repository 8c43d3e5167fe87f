"""A tiny kernel stands in for the search, and runs in processes of its own."""

import os
import subprocess
import sys

import pytest

KERNEL = """
from pathlib import Path

from lyapcert.core.budget import Budget
from lyapcert.engines.compiling import Kernel


def double(x):
    return 2 * x


KERNEL = Kernel(double, [Path(__file__).with_name("part.txt")])


def first_walk():
    KERNEL.run(1)


def main():
    print(KERNEL.load(), KERNEL.ready(Budget().within(60)), KERNEL.run(21))
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tiny.py").write_text(KERNEL)
    (tmp_path / "part.txt").write_text("first")
    return tmp_path


def run(folder, **variables):
    """Return whether the kernel was in the cache."""
    environment = {key: value for key, value in os.environ.items() if "NUMBA" not in key}
    command = [sys.executable, "-c", "import tiny; tiny.main()"]
    done = subprocess.run(
        command, cwd=folder, env=environment | variables, capture_output=True, text=True
    )
    cached, *rest = done.stdout.split() or [done.stderr]
    assert rest == ["True", "42"], done.stderr
    return cached == "True"


def test_a_damaged_or_outdated_cache_is_filled_again(folder):
    assert not run(folder)
    for file in folder.glob("__pycache__/*.nb?"):
        file.write_bytes(file.read_bytes()[:40])
    assert not run(folder)
    assert run(folder)
    (folder / "part.txt").write_text("second")
    assert not run(folder)


def test_it_runs_where_no_cache_can_be_written(folder):
    # A file in the place of each folder stops even root.
    blocked = folder / "__pycache__"
    blocked.touch()
    assert not run(folder, HOME=str(blocked), XDG_CACHE_HOME=str(blocked))
