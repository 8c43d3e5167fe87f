"""The checkpoint file: a zip of NumPy arrays, whose own checksums reveal damage."""

import io
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from lyapcert.adapters.files import PathLike, write_atomically
from lyapcert.core.errors import InputError

VERSION = 1
MAX_BYTES = 2**31
"""The most that a checkpoint may unpack to."""
_MARK = "lyapcert-checkpoint"
_DAMAGE = (OSError, ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error)


def write_checkpoint(path: PathLike, arrays: Mapping[str, np.ndarray]) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **{_MARK: np.array(VERSION), **arrays})
    write_atomically(path, buffer.getvalue())


def read_checkpoint(path: PathLike) -> dict[str, np.ndarray]:
    """Return the arrays of a checkpoint, or none if there is no such file yet."""
    if not Path(path).exists():
        return {}
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise ValueError(f"it unpacks to more than {MAX_BYTES:,} bytes")
            arrays = {
                name.removesuffix(".npy"): np.load(
                    io.BytesIO(archive.read(name)), allow_pickle=False
                )
                for name in archive.namelist()
            }
        if arrays.pop(_MARK, np.array(0)).tolist() != VERSION:
            raise ValueError(f"it lacks the mark of format {VERSION}")
    except _DAMAGE as error:
        raise InputError(
            f"{path} is not a checkpoint that this release can read ({error}). Give another path."
        ) from None
    return arrays
