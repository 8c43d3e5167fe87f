import io
import json
import os
import subprocess
import sys
import threading
from contextlib import redirect_stderr

import click
import pytest
from click.testing import CliRunner

from lyapcert import InputError, Result, Verdict, console

PROVED = Result(verdict=Verdict.PROVED, summary="it holds.")
NOISY_PROGRAM = """
import ctypes
from lyapcert import Result, console

program = console.CommandGroup()

@console.command(program)
def noisy(**_):
    print("from Python")
    ctypes.CDLL(None).puts(b"from C")
    return Result(verdict="proved", summary="")

program(["noisy", "--json"])
"""


def run(body, *flags):
    program = console.CommandGroup("program")

    @console.command(program)
    def job(**arguments):
        return body(**arguments)

    return CliRunner().invoke(program, ["job", *flags])


def raising(error):
    def body(**_):
        raise error

    return body


@pytest.mark.parametrize(("verdict", "status"), [("proved", 0), ("refuted", 1), ("unknown", 3)])
def test_the_verdict_is_printed_and_sets_the_status(verdict, status):
    outcome = run(lambda **_: Result(verdict=Verdict(verdict), summary="so."))
    assert (outcome.exit_code, outcome.stdout) == (status, f"{verdict}: so.\n")


def test_the_common_flags_reach_the_verb():
    def body(timeout, threads, progress):
        return Result(verdict=Verdict.PROVED, summary=f"{timeout} {threads}")

    outcome = run(body, "--json", "--timeout", "2.5", "--threads", "3")
    assert json.loads(outcome.stdout)["summary"] == "2.5 3"


def test_a_library_that_loads_during_the_run_sees_the_thread_limit(monkeypatch):
    def body(**_):
        return Result(verdict=Verdict.PROVED, summary=os.environ["OMP_NUM_THREADS"])

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    assert run(body, "--threads", "3").stdout == "proved: 3\n"
    assert "OMP_NUM_THREADS" not in os.environ


def test_bad_input_is_one_line_with_status_2():
    outcome = run(raising(InputError("a.yaml: no.")), "--json")
    assert (outcome.exit_code, outcome.stdout, outcome.stderr) == (2, "", "error: a.yaml: no.\n")


def test_a_misspelt_flag_gets_a_suggestion_and_status_2():
    outcome = run(lambda **_: PROVED, "--jsno")
    assert (outcome.exit_code, "--json" in outcome.stderr) == (2, True)


@pytest.mark.parametrize(
    "error", [ZeroDivisionError(), MemoryError(), EOFError(), SystemExit(0), SystemExit(1)]
)
def test_a_crash_is_never_taken_for_a_verdict(error):
    outcome = run(raising(error))
    assert (outcome.exit_code, outcome.stdout) == (4, "")
    assert type(error).__name__ in outcome.stderr


def test_an_interruption_ends_with_unknown():
    outcome = run(raising(KeyboardInterrupt()), "--json")
    assert (outcome.exit_code, json.loads(outcome.stdout)["verdict"]) == (3, "unknown")
    assert run(raising(click.Abort())).exit_code == 3


def test_what_libraries_print_stays_out_of_the_json():
    done = subprocess.run([sys.executable, "-c", NOISY_PROGRAM], capture_output=True, text=True)
    assert json.loads(done.stdout)["verdict"] == "proved"
    assert sorted(done.stderr.splitlines()) == ["from C", "from Python"]


def test_a_closed_pipe_is_never_taken_for_a_verdict():
    reader, writer = os.pipe()
    os.close(reader)
    line = [sys.executable, "-c", NOISY_PROGRAM]
    done = subprocess.run(line, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, "Traceback" in done.stderr) == (4, False)


def test_a_short_run_shows_no_progress(monkeypatch):
    monkeypatch.setattr(console, "_QUIET_SECONDS", 1000)
    outcome = run(lambda progress, **_: progress("searching") or PROVED)
    assert (outcome.exit_code, outcome.stderr) == (0, "")


@pytest.mark.parametrize("terminal", [False, True])
def test_a_status_set_before_a_long_step_is_shown_during_it(monkeypatch, terminal):
    shown = threading.Event()

    class Screen(io.StringIO):
        def isatty(self):
            return terminal

        def write(self, text):
            written = super().write(text)
            if "compiling" in text:
                shown.set()
            return written

    @console.command(console.CommandGroup())
    def job(progress, **_):
        progress("compiling")
        shown.wait(60)
        return PROVED

    monkeypatch.setattr(console, "_QUIET_SECONDS", 0)
    with redirect_stderr(Screen()) as screen:
        assert job.main([], standalone_mode=False) == 0
    assert shown.is_set()
    assert screen.getvalue().endswith("\r" if terminal else "compiling\n")
