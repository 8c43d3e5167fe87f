"""The exceptions that lyapcert raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_OPTIONAL_PACKAGES = ("torch", "gurobipy", "distributed")


class LyapcertError(Exception):
    """The base of every error that lyapcert raises on purpose."""


class InputError(LyapcertError, ValueError):
    """Bad input. The message names the file, key or node, what was found and what to do."""


class OutputError(InputError):
    """A file could not be written. If a verdict had been reached by then, it is in `result`."""

    result: Any = None


class OutOfTime(LyapcertError):
    """The time ran out, or Ctrl-C came, before there was any partial result to return."""


class MissingPackageError(LyapcertError, ImportError):
    """A feature needs an optional package. The message gives the line that installs it."""


@contextmanager
def explaining_missing_packages() -> Iterator[None]:
    """Turn the failed import of an optional package into a `MissingPackageError`."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _OPTIONAL_PACKAGES:
            raise
        message = f"This needs {package}, which is not installed. Run: pip install {package}"
        raise MissingPackageError(message, name=package) from None
