import onnx
import pytest
from click.testing import CliRunner

from dla_toolkit.cli import main


@pytest.fixture
def command(tmp_path):
    """Runs `check` on an ONNX model, or on a `Tiny` and its output."""

    def run(model, *arguments):
        path = tmp_path / "model.onnx"
        if isinstance(model, tuple):
            model[0].save(path, model[1])
        else:
            onnx.save(model, path)
        return CliRunner().invoke(main, ["check", str(path), *arguments], catch_exceptions=False)

    return run
