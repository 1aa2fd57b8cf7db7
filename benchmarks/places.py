"""Where the benchmarks find their models, their pictures and the packages of their peers."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SHARED_MODELS = ROOT.parent / "shared" / "data" / "models"
ZOO = Path(os.environ.get("DLA_TOOLKIT_ZOO", Path.home() / ".cache/dla_toolkit/zoo"))
ZOO_VENV = ZOO.parent / "zoo-venv"
ZOO_PYTHON = ZOO_VENV / "bin" / "python"
TRAINED_VARIABLE = "DLA_TOOLKIT_TRAINED"


def zoo_file(name: str) -> Path:
    for path in sorted(ZOO.glob(f"{name}.*.onnx")):
        return path
    raise SystemExit(f"{name} is not in {ZOO}: run make zoo")


def trained_folder() -> Path:
    """The folder of the trained models and labelled pictures that nothing here can make."""
    return Path(os.environ[TRAINED_VARIABLE])


def borrow_zoo_packages() -> None:
    """Makes PyTorch, OpenCV and Ultralytics importable as the integration tests do, with Ultralytics offline."""
    from tests.integrations.conftest import borrow_packages

    borrow_packages(ZOO_VENV)
