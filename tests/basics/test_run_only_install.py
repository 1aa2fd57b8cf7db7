"""What docs/board.md promises of an install with few packages, tried with every other package hidden."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from dla_toolkit import build_loadable
from tests import models

# The virtual DLA, unlike a real one, needs ONNX Runtime's library.
RUN_ONLY = ["dla_toolkit", "numpy", "msgspec", "flatbuffers", "onnxruntime"]
HIDING = """
import sys

class Hider:
    def find_spec(self, name, *_):
        if "." not in name and name[0] != "_" and name not in {{*sys.stdlib_module_names, *{packages}}}:
            raise ModuleNotFoundError(f"No module named {{name!r}}", name=name)

sys.meta_path.insert(0, Hider())
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("product")
    build_loadable(models.classifier(folder / "m.onnx"), output=folder / "m.dla", mean=0.5, image_input="rgb")
    Image.fromarray(np.zeros((16, 16, 3), np.uint8)).save(folder / "a.png")

    def run_with(packages, code):
        script = HIDING.format(packages=packages) + code
        done = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run_with


def test_camera_frames_need_no_pillow_and_a_picture_file_says_that_it_does(run):
    code = """
import numpy, dla_toolkit
frame = numpy.zeros((16, 16, 3), "uint8")
with dla_toolkit.Context("m.dla", mode="standalone") as context:
    print(context.submit(frame).shape, dla_toolkit.run_loadable(context, [frame] * 2)["scores"].shape)
    try:
        dla_toolkit.run_loadable(context, "a.png")
    except dla_toolkit.MachineError as error:
        print(error)
with dla_toolkit.Pool("m.dla", mode="standalone") as pool:
    print(len(list(pool.map([frame] * 3))))
"""
    assert run(RUN_ONLY, code).splitlines() == [
        "(1, 10) (2, 10)",
        "Reading picture files needs Pillow. Run: pip install pillow",
        "3",
    ]


@pytest.mark.slow
def test_the_commands_that_only_run_need_no_compiler(run):
    code = """
from dla_toolkit.cli import main
for line in ("inspect m.dla", "run m.dla -i a.png -o out.npz", "verify m.dla", "bench m.dla --duration 0 --warm-up 0"):
    main(line.split(), standalone_mode=False)
"""
    printed = run([*RUN_ONLY, "click", "rich", "markdown_it", "mdurl", "pygments", "PIL", "typing_extensions"], code)
    assert all(word in printed for word in ("Wrote scores", "PASS", "Throughput"))


def test_a_command_that_needs_more_says_so(run):
    code = """
from dla_toolkit.cli import main
sys.stderr = sys.stdout
for line in ("predict m.dla a.png", "evaluate m.dla --model m.onnx --data a.png"):
    try:
        main(line.split())
    except SystemExit as stop:
        print(stop.code)
"""
    printed = run([*RUN_ONLY, "click", "rich", "markdown_it", "mdurl", "pygments", "typing_extensions"], code)
    assert printed.count("without --no-deps.\n3\n") == 2
