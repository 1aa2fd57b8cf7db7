"""The pages of the manual that need PyTorch or Ultralytics run as written, with untrained weights."""

import shutil
from pathlib import Path

import pytest

from tests.integrations.conftest import needs
from tests.manual import PAGES, needs_packages, page_name, run_page

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def example_with_weights(example_folder, tmp_path_factory):
    folder = shutil.copytree(example_folder, tmp_path_factory.mktemp("weights") / "example")
    torch, model = needs("torch"), needs("ultralytics").YOLO("yolov8n.yaml").model
    torch.save({"model": model, "train_args": {"imgsz": 64}}, folder / "best.pt")
    return folder


@pytest.mark.parametrize("page", list(filter(needs_packages, PAGES)), ids=page_name)
def test_a_page_runs_as_written(page, tmp_path, example_with_weights):
    done = run_page(page, tmp_path, example_with_weights, packages=Path(needs("torch").__file__).parents[1])
    assert done.returncode == 0, done.stdout
