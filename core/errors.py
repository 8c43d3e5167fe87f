"""The exceptions that lyapcert raises on purpose."""

from typing import Any


class LyapcertError(Exception):
    """The base of every error that lyapcert raises on purpose."""


class InputError(LyapcertError, ValueError):
    """Bad input. The message names the file, key or node, what was found and what to do."""


class OutputError(InputError):
    """A file could not be written. If a verdict had been reached by then, it is in `result`."""

    result: Any = None


class OutOfTime(LyapcertError):
    """The time ran out, or Ctrl-C came, before there was any partial result to return."""
