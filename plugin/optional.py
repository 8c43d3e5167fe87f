"""The one message for an optional package that is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager

from lyapcert.core.errors import LyapcertError

_INSTALL = {
    "torch": "pip install torch",
    "gurobipy": "pip install gurobipy",
    "distributed": "pip install distributed",
}


class MissingPackageError(LyapcertError, ImportError):
    """A feature needs an optional package. The message gives the line that installs it."""


@contextmanager
def explaining_missing_packages() -> Iterator[None]:
    """Turn the failed import of an optional package into a `MissingPackageError`."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _INSTALL:
            raise
        message = f"This needs {package}, which is not installed. Run: {_INSTALL[package]}"
        raise MissingPackageError(message, name=package) from None
