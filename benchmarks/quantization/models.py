"""Where the trained models are. Those that the zoo lacks are made on first use, in the zoo's environment."""

import subprocess
from pathlib import Path

from benchmarks.places import ROOT, ZOO_PYTHON, zoo_file

CACHE = Path.home() / ".cache" / "dla_toolkit" / "trained"


def trained_model(name: str) -> Path:
    if name.startswith("resnet"):
        return zoo_file(name)
    path = CACHE / f"{name}.onnx"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        command = [ZOO_PYTHON, "-W", "ignore", "-m", "benchmarks.quantization.training", name, path]
        subprocess.run(command, check=True, cwd=ROOT)
    return path
