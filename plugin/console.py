"""What every command shares: common flags, progress, printing and the exit status.

Nothing heavy is imported at the top of this module or of a command, which keeps `--help` fast.
"""

import ctypes
import functools
import json
import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from typing import TYPE_CHECKING, Any, NoReturn

import click

from lyapcert.core.errors import LyapcertError, OutputError

if TYPE_CHECKING:
    from lyapcert.core.result import Result

STATUS = {"proved": 0, "refuted": 1, "bad input": 2, "unknown": 3, "crashed": 4}

_QUIET_SECONDS = 1.0
_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_BETWEEN_LOG_LINES = 5.0

_COMMON_OPTIONS = (
    click.Option(["--json", "as_json"], is_flag=True, help="Print the result as one JSON object."),
    click.Option(
        ["--timeout"], type=float, metavar="SECONDS", help="Stop then, with the best result so far."
    ),
    click.Option(["--threads"], type=int, metavar="N", help="Threads to use. [default: all cores]"),
)


class CommandGroup(click.Group):
    """A group of commands in which only a verdict exits with 1, and no failure exits with 0."""

    def main(  # type: ignore[override]
        self, args: Sequence[str] | None = None, prog_name: str | None = None, **extra: Any
    ) -> NoReturn:
        """Replace click's own, which exits with 1 on Ctrl-C, a broken pipe and other errors."""
        arguments = list(sys.argv[1:] if args is None else args)
        try:
            with self.make_context(prog_name or self.name, arguments, **extra) as context:
                self.invoke(context)
        except click.exceptions.Exit as ending:
            sys.exit(ending.exit_code)
        except BaseException as error:
            status, message = _diagnosis(error)
            with suppress(OSError):
                click.echo(message, err=True)
            sys.exit(STATUS[status])
        sys.exit(0)


def _diagnosis(error: BaseException) -> tuple[str, str]:
    if isinstance(error, click.exceptions.NoArgsIsHelpError):
        return "bad input", error.format_message()
    if isinstance(error, click.UsageError) and error.ctx is not None:
        hint = f"See '{error.ctx.command_path} --help'."
        return "bad input", f"error: {error.format_message()}\n{hint}"
    if isinstance(error, LyapcertError | click.ClickException):
        return "bad input", f"error: {error}"
    if isinstance(error, KeyboardInterrupt | click.Abort):
        return "unknown", "unknown: it was interrupted."
    if isinstance(error, BrokenPipeError):
        return "crashed", "error: the output was closed before the result was written."
    trace = "".join(traceback.format_exception(error))
    return "crashed", f"{trace}lyapcert crashed, and reached no verdict."


def command(program: CommandGroup) -> Callable[[Callable[..., Result]], click.Command]:
    """Return a decorator that adds to `program` a function which calls a verb.

    Beside its own click parameters, the function is passed `timeout`, `threads` and `progress`.
    """
    return functools.partial(_add_command, program)


def _add_command(program: CommandGroup, function: Callable[..., Result]) -> click.Command:
    @functools.wraps(function)
    def run(as_json: bool, **arguments: Any) -> None:
        start = time.perf_counter()
        try:
            with (
                diverted_stdout(),
                _pool_sizes(arguments["threads"]),
                _progress_display() as progress,
            ):
                result = function(progress=progress, **arguments)
        except KeyboardInterrupt:
            result = _interrupted(time.perf_counter() - start)
        except OutputError as error:
            if error.result is not None:
                _print(error.result, as_json)
            raise
        _print(result, as_json)
        raise click.exceptions.Exit(0 if result.verdict == "written" else STATUS[result.verdict])

    made = program.command()(run)
    made.params.extend(_COMMON_OPTIONS)
    return made


def _interrupted(seconds: float) -> Result:
    from lyapcert.core.result import Result, Verdict

    return Result(verdict=Verdict.UNKNOWN, summary="it was interrupted.", seconds=seconds)


def _print(result: Result, as_json: bool) -> None:
    click.echo(json.dumps(result.to_json(), allow_nan=False) if as_json else _styled(result))


def _styled(result: Result) -> str:
    colour = {"proved": "green", "refuted": "red", "unknown": "yellow"}.get(result.verdict)
    label = f"{result.verdict}:"
    return str(result).replace(label, click.style(label, fg=colour, bold=True), 1)


@contextmanager
def diverted_stdout() -> Iterator[None]:
    """Send to standard error whatever is printed, by Python or by a solver's C code."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        ctypes.CDLL("ucrtbase" if os.name == "nt" else None).fflush(None)
        os.dup2(original, 1)
        os.close(original)


@contextmanager
def _pool_sizes(threads: int | None) -> Iterator[None]:
    """Limit the libraries that load during the run, which a session cannot yet see."""
    limited = threads is not None and 0 < threads < (os.cpu_count() or 1)
    with ExitStack() as cleanup:
        for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
            if limited and name not in os.environ:
                os.environ[name] = str(threads)
                cleanup.callback(os.environ.pop, name)
        yield


@contextmanager
def _progress_display() -> Iterator[Callable[[str], None]]:
    """Yield a function that takes the status of the run.

    A thread shows the latest one, so a status set just before a long step is seen during it.
    """
    latest: deque[str] = deque(maxlen=1)
    done = threading.Event()
    display = threading.Thread(target=_show_progress, args=(latest, done), daemon=True)
    display.start()
    try:
        yield latest.append
    finally:
        done.set()
        display.join()


def _show_progress(latest: deque[str], done: threading.Event) -> None:
    """Once the run is long, rewrite one line of a terminal, or add each change to a log."""
    start = time.monotonic()
    if done.wait(_QUIET_SECONDS):
        return

    def line() -> str:
        return f"[{time.monotonic() - start:.0f} s] {latest[-1] if latest else 'working'}"

    if sys.stderr.isatty():
        from tqdm import tqdm

        with tqdm(desc=line(), bar_format="{desc}", leave=False, dynamic_ncols=True) as bar:
            while not done.wait(_SECONDS_BETWEEN_LOOKS):
                bar.set_description_str(line())
        return
    logged = None
    while not done.is_set():
        if latest and latest[-1] != logged:
            logged = latest[-1]
            click.echo(line(), err=True)
            done.wait(_SECONDS_BETWEEN_LOG_LINES)
        done.wait(_SECONDS_BETWEEN_LOOKS)
