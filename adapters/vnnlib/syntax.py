"""From a file to nested lists of words."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from lyapcert.core.errors import InputError

MAX_BYTES = 64 * 2**20
MAX_DEPTH = 200

_TOKEN = re.compile(r';[^\r\n]*|([()]|"[^"]*"|[^\s()\[;]*\s*\[[^\]()]*\]|[^\s();]+)')

type Term = "str | list[Term]"


class Refusal(Exception):
    """What is wrong with one command. The reader adds the file and the line."""


def read_text(path: Path) -> str:
    """Return the text of a file, which may be gzipped, in UTF-8 or UTF-16."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: cannot be read ({cause}).") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path}: holds more than the limit of {MAX_BYTES >> 20} MiB.")
    return data.decode(json.detect_encoding(data), "replace")


def commands(text: str, path: Path) -> Iterator[tuple[int, list[Term]]]:
    """Yield each top-level list, with the offset at which it starts."""
    stack: list[list[Term]] = []
    start = 0
    for match in _TOKEN.finditer(text):
        word = match[1]
        if word == "(":
            start = start if stack else match.start()
            stack.append([])
            if len(stack) > MAX_DEPTH:
                raise located(text, path, start, f"it nests deeper than the limit of {MAX_DEPTH}")
        elif word is None:
            continue
        elif not stack:
            raise located(text, path, match.start(), f"{shown(word)} stands outside any command")
        elif word != ")":
            stack[-1].append(word)
        elif len(stack) > 1:
            closed = stack.pop()
            stack[-1].append(closed)
        else:
            yield start, stack.pop()
    if stack:
        raise located(text, path, start, "this bracket is never closed; is the file cut short?")


def located(text: str, path: Path, offset: int, problem: object) -> InputError:
    line = len(f"{text[:offset]}.".splitlines())
    return InputError(f"{path}, line {line}: {problem}")


def shown(term: Term) -> str:
    """Return the start of a term, for a message."""
    if isinstance(term, str):
        return repr(term[:40])
    return f"({term[0][:40]} ...)" if term and isinstance(term[0], str) else "(...)"
