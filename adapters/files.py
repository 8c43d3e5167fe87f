"""Reading a file that may be gzipped, and writing one so that it is complete or left as it was."""

import gzip
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from lyapcert.core.errors import OutputError

type PathLike = str | os.PathLike[str]

_CHUNK = 2**20


def chunks(path: Path) -> Iterator[bytes]:
    """Yield a file in pieces, so that a limit can stop it. A .gz file is unpacked."""
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
        while chunk := stream.read(_CHUNK):
            yield chunk


def write_atomically(path: PathLike, data: bytes | str) -> None:
    """Write `data` (text as UTF-8) beside `path`, then rename it into place.

    A symbolic link is followed, an existing file keeps its permissions, and a device or pipe is
    written to directly, since a rename would replace it.
    """
    content = data.encode() if isinstance(data, str) else data
    target = Path(path)
    try:
        if target.exists() and not target.is_file():
            target.write_bytes(content)
        else:
            _replace(Path(os.path.realpath(target)), content)
    except OSError as error:
        raise OutputError(f"{path}: cannot be written ({error.strerror}).") from error


def _replace(target: Path, content: bytes) -> None:
    draft = target.with_name(f".lyapcert-{secrets.token_hex(8)}")
    try:
        with draft.open("xb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
