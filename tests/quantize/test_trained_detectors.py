"""Floors for default INT8 builds of the trained detectors in ../shared, on photographs that they were not fitted to."""

import numpy as np
import pytest
from PIL import Image

from dla_toolkit import Context, build_loadable, evaluate_loadable
from dla_toolkit.data.samples import read_samples
from dla_toolkit.onnx_session import open_session
from dla_toolkit.runtime.arrays import as_tuple

pytestmark = [pytest.mark.shared, pytest.mark.slow]


def scenes(folder, count, seed):
    """Four crops to a picture, of photographs with a person, a cat, a cup and a motorcycle in them."""
    source = pytest.importorskip("skimage.data")
    photos = [source.astronaut(), source.chelsea(), source.coffee(), source.stereo_motorcycle()[0]]
    random = np.random.default_rng(seed)
    folder.mkdir()
    for number in range(count):
        scene = Image.new("RGB", (416, 416))
        for place, photo in enumerate(Image.fromarray(photos[index]) for index in random.permutation(4)):
            left, top, right, bottom = random.uniform(0, 0.15, 4) * np.tile(photo.size, 2)
            tile = photo.resize((208, 208), box=(left, top, photo.width - right, photo.height - bottom))
            scene.paste(tile, (place % 2 * 208, place // 2 * 208))
        scene.save(folder / f"{number}.bmp")
    return folder


def built(model, folder, **options):
    """The loadable, and the folder of other pictures."""
    calibration = scenes(folder / "calibration", 8, seed=0)
    loadable = build_loadable(
        model, target="virtual", precision="int8", calibration_data=calibration, allow_host=True, **options
    )
    assert loadable.manifest.int8.ms <= 1.15 * loadable.manifest.int8.plain_ms
    return loadable, scenes(folder / "scoring", 8, seed=1)


def test_yolox_nano_keeps_its_detections(shared_data, tmp_path):
    model = shared_data / "models" / "yolox_nano.onnx"
    loadable, pictures = built(model, tmp_path, preprocess="yolox")
    evaluation = evaluate_loadable(loadable, model, pictures, device="virtual")
    assert evaluation.difference > -2
    assert abs(evaluation.detections.confidence_shift) < 0.02


def confident_cells(model, loadable, pictures, read):
    """`read` gives the scores and boxes of all cells. Returns the errors in both, where the float model is sure."""
    interface, errors = loadable.manifest.interface, []
    session = open_session(str(model))
    with Context(loadable, device="virtual") as context:
        for feeds in read_samples(pictures, interface):
            wanted, got = read(session.run(None, feeds)), read(as_tuple(context.submit(feeds)))
            errors.append([(other - own)[wanted[0] > 0.5] for own, other in zip(wanted, got, strict=True)])
    return map(np.concatenate, zip(*errors, strict=True))


def yunet_cells(outputs):
    classes, objectness, boxes = (np.concatenate(outputs[start : start + 3], axis=1)[0] for start in (0, 3, 6))
    return np.sqrt(classes * objectness)[:, 0], boxes


def fastestdet_cells(outputs):
    rows = outputs[0].reshape(85, -1).T
    return rows[:, 0] ** 0.6 * rows[:, 5:].max(axis=1) ** 0.4, rows[:, 1:5]


@pytest.mark.parametrize(
    ("name", "options", "read"),
    [
        ("fastestdet", {"resize": "stretch", "channels": "bgr"}, fastestdet_cells),
        ("yunet_n_320", {"preprocess": "yolox"}, yunet_cells),
    ],
)
def test_an_unknown_head_keeps_its_confident_cells(name, options, read, shared_data, tmp_path):
    model = shared_data / "models" / f"{name}.onnx"
    scores, boxes = confident_cells(model, *built(model, tmp_path, **options), read)
    assert len(scores) >= 8
    assert abs(scores.mean()) < 0.02
    assert scores.std() < 0.05
    assert boxes.std() < 0.1
