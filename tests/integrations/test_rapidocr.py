"""RapidOCR's own trained detector, through InferenceSession."""

from pathlib import Path

import numpy as np
import pytest
from skimage import data

from dla_toolkit import InferenceSession, build_loadable
from tests.integrations.conftest import needs

rapidocr, omegaconf = needs("rapidocr"), needs("omegaconf")
pytestmark = pytest.mark.slow

SETTINGS = {"Det.limit_side_len": 32, "Global.use_cls": False, "Global.use_rec": False}


def test_it_finds_the_boxes_that_onnx_runtime_finds():
    (model,) = (Path(rapidocr.__file__).parent / "models").glob("*_det_*.onnx")
    page = data.page()
    loadable = build_loadable(model, shape={"x": (1, 3, 192, 384)}, allow_host=True)
    expected = rapidocr.RapidOCR(params=SETTINGS | {"Det.model_path": str(model)})(page)
    with InferenceSession(loadable) as session:
        ocr = rapidocr.RapidOCR(params=SETTINGS | {"Det.model_path": str(model)})
        ocr.cfg.Det = omegaconf.DictConfig({**ocr.cfg.Det, "session": session}, flags={"allow_objects": True})
        found = ocr(page)
        assert len(found.boxes) == len(expected.boxes) >= 5
        np.testing.assert_allclose(found.boxes, expected.boxes, atol=1)
        np.testing.assert_allclose(found.scores, expected.scores, atol=0.01)
        with pytest.raises(Exception, match="got 1x3x128x384, but was built for 1x3x192x384"):
            ocr(page[:128])
