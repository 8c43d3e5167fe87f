"""The entry point of the `lyapcert` process, and of `python -m lyapcert`."""

import gc

from lyapcert.cli import main


def run() -> None:
    """Run the program, sparing it the collector's passes over freshly imported modules."""
    gc.set_threshold(100_000)
    try:
        main()
    finally:
        gc.freeze()


if __name__ == "__main__":
    run()
