"""Reading YAML or JSON into plain data, within limits on size and nesting."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from lyapcert.core.budget import checkpoint
from lyapcert.core.errors import InputError

MAX_BYTES = 16 * 2**20
MAX_VALUES = 500_000
MAX_DEPTH = 16

_VALUES_BETWEEN_POLLS = 4096
_TAG = "tag:yaml.org,2002:"
_PLAIN_SCALAR = re.compile(
    r"(?P<int>[-+]?[0-9]{1,18})"
    r"|(?P<decimal>[-+]?(?:\.[0-9]+|[0-9]++(?:\.[0-9]*+)?)(?:[eE][-+]?[0-9]+)?)"
    r"|(?P<float>[-+]?\.(?i:inf|nan))"
    r"|(?P<bool>true|True|TRUE|false|False|FALSE)"
    r"|(?P<merge><<)"
    r"|(?P<null>~|null|Null|NULL|)"
)


class _Loader(yaml.CSafeLoader):
    """libyaml with the scalars of YAML 1.2, in which 1e-3 is a number and 010 is ten."""

    _constructed = 0

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        self._constructed += 1
        _poll(self._constructed)
        return super().construct_object(node, deep)

    def resolve(self, kind: type[yaml.Node], value: Any, implicit: Any) -> str:
        if kind is not yaml.ScalarNode:
            return _TAG + ("seq" if kind is yaml.SequenceNode else "map")
        unquoted = implicit[0]
        match = _PLAIN_SCALAR.fullmatch(value) if unquoted else None
        return f"{_TAG}{match.lastgroup if match else 'str'}"


_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value))
_Loader.add_constructor(_TAG + "decimal", lambda _, node: float(node.value))


def read_document(path: Path) -> Any:
    """Return the data in a file. libyaml decodes UTF-8, and UTF-16 with a byte-order mark."""
    try:
        with path.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from None
    return parse_document(content, str(path))


def parse_document(content: bytes, path: str) -> Any:
    """Return the data in `content`. Errors start with `path`."""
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
    """Say where the fault is. The lines quoted show tabs and invisible characters as escapes."""
    mark, opening = error.problem_mark or error.context_mark, error.context_mark
    row, column = (mark.line, mark.column) if mark else (0, 0)
    text = f"line {row + 1}, column {column + 1}: {error.problem}"
    if error.context and opening:
        text += f" ({error.context} at line {opening.line + 1})"
    lines = content.decode(errors="replace").replace("\0", "").splitlines()
    quoted = [
        f"\n{number + 1:>5} | {lines[number][max(column - 60, 0) : column + 60]!r}"
        for number in range(max(row - 1, 0), min(row + 1, len(lines)))
    ]
    hint = " Indent with spaces, not tabs." if quoted and "\\t" in quoted[-1] else ""
    return f"{text}.{hint}{''.join(quoted)}"


@dataclass
class _Extent:
    """How many values a node holds and how deep they nest, with every alias expanded."""

    anchor: str | None = None
    values: int = 1
    depth: int = 0
    keys: set[str] | None = None
    at_key: bool = True

    def admit(self, event: yaml.NodeEvent) -> None:
        """Look at the start of an item. In a mapping, keys and values alternate."""
        if getattr(event, "tag", None):
            raise _refusal(event, "tags are not read. Write plain lists, such as array.tolist()")
        if self.keys is not None and self.at_key:
            if not isinstance(event, yaml.ScalarEvent):
                raise _refusal(event, "a key must be a plain name")
            if event.value in self.keys:
                raise _refusal(event, f"the key {event.value!r:.60} appears twice. Keep one")
            self.keys.add(event.value)
        self.at_key = not self.at_key


_SCALAR, _NOTHING = _Extent(), _Extent(values=0)


def _check_structure(content: bytes) -> None:
    """Refuse repeated keys, tags, and data past the limits, before anything is built."""
    anchored: dict[str | None, _Extent] = {}
    stack = [_Extent()]
    for count, event in enumerate(yaml.parse(content, _Loader), 1):
        _poll(count)
        if isinstance(event, yaml.NodeEvent):
            stack[-1].admit(event)
        if isinstance(event, yaml.ScalarEvent):
            item = anchored[event.anchor] = _SCALAR
        elif isinstance(event, yaml.CollectionStartEvent):
            keys = set[str]() if isinstance(event, yaml.MappingStartEvent) else None
            stack.append(_Extent(event.anchor, keys=keys))
            item = _NOTHING
        elif isinstance(event, yaml.CollectionEndEvent):
            item = stack.pop()
            anchored[item.anchor] = item
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchored:
                raise _refusal(event, "an alias must come after the whole value that it repeats")
            item = anchored[event.anchor]
        else:
            continue
        parent = stack[-1]
        parent.values += item.values
        parent.depth = max(parent.depth, item.depth + 1)
        if len(stack) - 1 + item.depth > MAX_DEPTH:
            raise _refusal(event, f"lists and mappings may nest {MAX_DEPTH} deep at most")
        if parent.values > MAX_VALUES:
            raise _refusal(event, f"a file may hold {MAX_VALUES:,} values, counting each alias")


def _poll(count: int) -> None:
    if count % _VALUES_BETWEEN_POLLS == 0:
        checkpoint("reading the problem file")


def _refusal(event: yaml.Event, problem: str) -> yaml.MarkedYAMLError:
    mark: Any = event.start_mark  # libyaml has a class of its own for marks.
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
