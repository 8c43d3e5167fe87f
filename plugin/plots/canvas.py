"""Making and saving a figure, without pyplot and its global state."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from lyapcert.adapters.files import PathLike, write_atomically
from lyapcert.core.errors import InputError

FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")


def plot_format(path: PathLike) -> str:
    """Return the format that the suffix of `path` names. A verb calls this before its work."""
    suffix = Path(path).suffix.lower().removeprefix(".")
    if suffix not in FORMATS:
        choices = ", ".join(f".{name}" for name in FORMATS)
        raise InputError(f"{path}: the name of a plot must end in one of {choices}.")
    return suffix


@contextmanager
def canvas(path: PathLike, title: str, size: tuple[float, float] = (7, 6.5)) -> Iterator[Figure]:
    """Yield a figure to draw on, then add a legend of what has a label and write it to `path`."""
    suffix = plot_format(path)
    figure = Figure(size, dpi=130, layout="constrained")
    # Titles hold file names, which may have dollar signs or bytes that are not text.
    figure.suptitle(
        title.encode(errors="replace").decode(), parse_math=False, usetex=False, wrap=True
    )
    with np.errstate(all="ignore"):
        yield figure
        entries = {
            label: handle
            for axes in figure.axes
            for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
        }
        figure.legend(
            entries.values(),
            entries,
            loc="outside lower center",
            ncols=int(size[0] / 2.3),
            frameon=False,
        )
        image = io.BytesIO()
        figure.savefig(image, format=suffix)
    write_atomically(path, image.getvalue())
