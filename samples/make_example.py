"""Writes two small models and pictures for them, as `dla-toolkit example` does.

python samples/make_example.py FOLDER
"""

import sys
from pathlib import Path

from dla_toolkit import InputError
from dla_toolkit.example import write_example


def main(folder: Path) -> None:
    try:
        write_example(folder)
    except InputError as error:
        sys.exit(f"error: {error}")
    print(f"Wrote {folder}: model.onnx (--mean 0.5 --std 0.5), pictures/ and test.png, and the detector best.onnx.")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "example"))
