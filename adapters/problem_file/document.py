"""Reading YAML or JSON into plain data, within limits on size and nesting."""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from lyapcert.core.errors import InputError

MAX_BYTES = 16 * 2**20
MAX_VALUES = 500_000
MAX_DEPTH = 16

_TAG = "tag:yaml.org,2002:"
_PLAIN_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]{1,18}",
    "float": r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?|[-+]?\.(?i:inf|nan)",
    "merge": r"<<",
}


class _Loader(yaml.CSafeLoader):
    """libyaml with the scalars of YAML 1.2, in which 1e-3 is a number and 010 is ten."""

    yaml_implicit_resolvers: ClassVar = {
        None: [(_TAG + tag, re.compile(f"({form})$")) for tag, form in _PLAIN_SCALARS.items()]
    }

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Resolve `<<`, keeping only the value that wins, so that merges cannot pile up."""
        super().flatten_mapping(node)
        node.value = list({key.value: (key, value) for key, value in node.value}.values())


_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value))


def read_document(path: Path) -> Any:
    """Return the data in a file. libyaml decodes UTF-8, and UTF-16 with a byte-order mark."""
    try:
        with path.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path}: a problem file may hold {MAX_BYTES >> 20} MiB at most.")
    try:
        _check_structure(content)
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        raise InputError(f"{path}, {_explanation(error, content)}") from None
    except yaml.reader.ReaderError as error:
        raise InputError(
            f"{path}: byte {error.position} is not text ({error.reason}). "
            "A problem file is YAML or JSON, saved as UTF-8."
        ) from None


def _explanation(error: yaml.MarkedYAMLError, content: bytes) -> str:
    mark, opening = error.problem_mark, error.context_mark
    text = f"line {mark.line + 1}, column {mark.column + 1}: {error.problem}" if mark else ""
    if error.context and opening:
        text += f" ({error.context} at line {opening.line + 1})"
    if mark and b"\t" in b"".join(content.splitlines()[mark.line : mark.line + 1]):
        text += ". Indent with spaces, not tabs"
    return text + "."


class _Collection:
    """A list or mapping that is being read."""

    def __init__(self, start: yaml.CollectionStartEvent, values_before: int) -> None:
        self.anchor = start.anchor
        self.values_before = values_before
        self.keys: set[str] | None = set() if isinstance(start, yaml.MappingStartEvent) else None
        self.at_key = True

    def admit(self, event: yaml.NodeEvent) -> None:
        """Take the next item of a mapping, in which keys and values alternate."""
        if self.keys is not None and self.at_key:
            if not isinstance(event, yaml.ScalarEvent):
                raise _refusal(event, "a key must be a plain name")
            if event.value in self.keys:
                raise _refusal(event, f"the key {event.value!r} appears twice. Keep one")
            self.keys.add(event.value)
        self.at_key = not self.at_key


def _check_structure(content: bytes) -> None:
    """Refuse repeated keys, tags, and data past the limits, without expanding any alias."""
    values, sizes, stack = 0, dict[str | None, int](), list[_Collection]()
    for event in yaml.parse(content, _Loader):
        if isinstance(event, yaml.CollectionEndEvent):
            closed = stack.pop()
            sizes[closed.anchor] = values - closed.values_before
        if not isinstance(event, yaml.NodeEvent):
            continue
        if stack:
            stack[-1].admit(event)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in sizes:
                raise _refusal(event, f"*{event.anchor} must come after the value that it repeats")
            values += sizes[event.anchor]
        elif getattr(event, "tag", None):
            raise _refusal(event, "tags are not read. Write plain lists, such as array.tolist()")
        else:
            if isinstance(event, yaml.CollectionStartEvent):
                stack.append(_Collection(event, values))
            else:
                sizes[event.anchor] = 1
            values += 1
        if len(stack) > MAX_DEPTH:
            raise _refusal(event, f"lists and mappings may nest {MAX_DEPTH} deep at most")
        if values > MAX_VALUES:
            raise _refusal(event, f"a file may hold {MAX_VALUES:,} values, counting each alias")


def _refusal(event: yaml.Event, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
