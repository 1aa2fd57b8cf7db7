"""`python -m dla_toolkit`, and the `dla-toolkit` script."""

import atexit
import gc

from dla_toolkit.cli import main


def run(prog_name: str | None = None) -> None:
    """The command line, as a process of its own."""
    # Imports and graphs make many objects that live to the end. Searching them for garbage slows `check` by a fifth.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    main(prog_name=prog_name)


if __name__ == "__main__":
    run("python -m dla_toolkit")
