import functools

import pytest

from dla_toolkit import build_loadable
from tests import yolos


@pytest.fixture(scope="package")
def built(tmp_path_factory):
    """Gives the folder of one of `yolos.HEADS`, built in FP16."""
    folder = tmp_path_factory.mktemp("detectors")

    @functools.cache
    def build(head):
        model = yolos.HEADS[head](folder / f"{head}.onnx")
        return build_loadable(model, allow_host=True, preprocess="yolo", target="virtual").save(f"{folder / head}/")

    return build
