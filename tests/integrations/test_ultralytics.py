"""`dla_toolkit.ultralytics.YOLO` on a loadable, against Ultralytics itself on the ONNX file."""

import importlib
import shutil
import sys

import numpy as np
import onnx
import pytest
from PIL import Image
from skimage import data

import dla_toolkit
from dla_toolkit import InputError, MachineError, build_loadable
from tests.integrations.conftest import needs

torch, ultralytics = needs("torch"), needs("ultralytics")
YOLO = dla_toolkit.ultralytics.YOLO
pytestmark = pytest.mark.slow

PICTURES = [np.ascontiguousarray(each[..., ::-1]) for each in (data.astronaut(), data.coffee(), data.chelsea())]
SUFFIXES = {"detect": "", "segment": "-seg", "pose": "-pose", "obb": "-obb", "classify": "-cls"}
HEADS = {
    "detect": "Detect, [nc]",
    "segment": "Segment, [nc, 8, 16]",
    "pose": "Pose, [nc, [5, 3]]",
    "obb": "OBB, [nc, 1]",
}
QUIET = {"verbose": False, "device": "cpu"}


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """Exports a few seeded layers under Ultralytics' own head, whose scores are spread to give some detections."""
    folder = tmp_path_factory.mktemp("exports")

    def exported(task, name="", **options):
        path = folder / f"net{name}{SUFFIXES[task]}.yaml"
        if not path.with_suffix(".onnx").exists():
            head = "[-1, 1, Classify, [nc]]" if task == "classify" else f"[[2, 3, 4], 1, {HEADS[task]}]"
            backbone = "[-1, 1, Conv, [16, 3, 2]], " * 5
            path.write_text(f"{{nc: 3, kpt_shape: [5, 3], backbone: [{backbone}], head: [{head}]}}")
            torch.manual_seed(0)
            model = ultralytics.YOLO(path, task=task)
            for layer in model.model.modules():
                if isinstance(layer, torch.nn.Conv2d) and layer.weight.requires_grad:
                    torch.nn.init.kaiming_normal_(layer.weight)
                    if layer.bias is not None:
                        torch.nn.init.constant_(layer.bias, 0)
                elif isinstance(layer, torch.nn.BatchNorm2d):
                    layer.momentum = 1
            for boxes in getattr(model.model.model[-1], "cv2", []):
                boxes[-1].bias.data = -torch.arange(16.0).repeat(4)  # Small boxes, which lie inside the picture.
            model.model.train()(torch.from_numpy(PICTURES[0][::2, ::2] / np.float32(255)).permute(2, 0, 1)[None])
            model.model.names = {0: "cat", 1: "cup", 2: "person"}
            with pytest.MonkeyPatch.context() as patch:
                patch.chdir(folder)
                model.export(format="onnx", simplify=False, opset=17, **{"imgsz": 96} | options)
        return path.with_suffix(".onnx")

    return exported


def build(model, output=None, **options):
    return build_loadable(model, output=output, allow_host=True, **options)


def assert_same(found, expected):
    """Each confident result of either is one of the other's."""
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.names == theirs.names == {0: "cat", 1: "cup", 2: "person"}
        if theirs.probs is not None:
            np.testing.assert_allclose(ours.probs.data, theirs.probs.data, atol=0.01)
            continue
        mine, others = (each.boxes if each.obb is None else each.obb for each in (ours, theirs))
        assert len(others) >= 3
        assert abs(len(mine) - len(others)) <= 1
        for index in range(3):
            match = int((mine.data - others.data[index]).abs().sum(1).argmin())
            np.testing.assert_allclose(mine.xyxy[match], others.xyxy[index], atol=4)
            np.testing.assert_allclose(mine.data[match, -2:], others.data[index, -2:], atol=0.02)
            if theirs.masks is not None:
                assert (ours.masks.data[match] != theirs.masks.data[index]).float().mean() < 0.01
            if theirs.keypoints is not None:
                np.testing.assert_allclose(ours.keypoints.xy[match], theirs.keypoints.xy[index], atol=4)


def on_onnx(path, task):
    model = ultralytics.YOLO(path, task=task)
    return [model(picture, imgsz=96, max_det=20, **QUIET)[0] for picture in PICTURES]


@pytest.mark.parametrize("task", SUFFIXES)
def test_predict_gives_what_the_onnx_file_gives(task, export, tmp_path):
    frames = {"preprocess": "yolo", "image_input": "bgr"} if task in ("segment", "obb", "classify") else {}
    build(export(task), tmp_path / "best.pt.dla", **frames)
    model = YOLO(tmp_path / "best.pt.dla")
    assert model.task == task
    for _ in range(2):
        assert_same(model.predict(PICTURES, max_det=20, **QUIET), on_onnx(export(task), task))


def test_a_dynamic_export_takes_the_size_and_batch_of_its_build(export):
    loadable = build(
        export("detect", "-any", dynamic=True, imgsz=64), shape={"images": (2, 3, 96, 96)}, preprocess="yolo"
    )
    model, expected = YOLO(loadable, core=1), on_onnx(export("detect"), "detect")
    assert model.context.core == 1
    assert_same(model(PICTURES, max_det=20, **QUIET), expected)
    assert_same(model(PICTURES[0], max_det=20, **QUIET), expected[:1])
    with pytest.raises(InputError, match="takes pictures of 3x96x96, but Ultralytics gave it 3x64x64"):
        model(torch.zeros(1, 3, 64, 64), **QUIET)


@pytest.mark.parametrize("options", [{"preprocess": "imagenet"}, {"preprocess": "yolo", "channels": "bgr"}])
def test_the_model_gets_ultralytics_pixels_whatever_the_builds_preprocessing(options, export):
    found = YOLO(build(export("detect"), **options))(PICTURES, max_det=20, **QUIET)
    assert_same(found, on_onnx(export("detect"), "detect"))


def test_track_keeps_identities(export):
    needs("lap")
    model = YOLO(build(export("detect")))
    first, *later = (model.track(PICTURES[0], persist=True, max_det=5, **QUIET)[0].boxes.id for _ in range(3))
    assert len(first) == 5
    assert all(sorted(each) == sorted(first) for each in later)


def write_labels(folder, task, results):
    """A data set whose labels are these results, in Ultralytics' layout."""
    for index, (picture, result) in enumerate(zip(PICTURES, results, strict=True)):
        if task == "classify":
            places = [folder / split / result.names[result.probs.top1] for split in ("train", "val")]
            for empty in (place.parent / name for place in places for name in result.names.values()):
                empty.mkdir(parents=True, exist_ok=True)
        else:
            places = [folder / "images"]
            places[0].mkdir(exist_ok=True)
            inside = slice(None) if task != "obb" else ((result.obb.xyxyxyxyn - 0.5).abs() < 0.5).flatten(1).all(1)
            result[inside].save_txt(folder / "labels" / f"{index}.txt")
        for place in places:
            Image.fromarray(picture[..., ::-1]).save(place / f"{index}.bmp")
    (folder / "data.yaml").write_text(
        f"{{path: {folder}, train: images, val: images, names: [cat, cup, person], kpt_shape: [5, 3]}}"
    )
    return folder if task == "classify" else folder / "data.yaml"


@pytest.mark.parametrize("task", SUFFIXES)
def test_val_scores_as_the_onnx_file_does(task, export, tmp_path, monkeypatch):
    monkeypatch.setattr("ultralytics.data.utils.check_font", lambda *_: None)  # It would download one.
    labelled = write_labels(tmp_path, task, on_onnx(export(task), task))
    options = {"data": str(labelled), "project": tmp_path, "plots": False, **QUIET}
    expected = ultralytics.YOLO(export(task), task=task).val(imgsz=96, **options).results_dict
    assert max(expected.values()) > 0.2
    assert YOLO(build(export(task))).val(**options).results_dict == pytest.approx(expected, abs=0.05)


def test_other_files_are_left_to_ultralytics(export, tmp_path):
    other = shutil.copy(export("detect"), tmp_path / "m.dla.onnx")
    (tmp_path / "m.dla.onnx.json").write_text("{}")
    model = YOLO(other, "detect")
    assert_same(model(PICTURES[0], imgsz=96, max_det=20, **QUIET), on_onnx(other, "detect")[:1])
    assert (model.context, model.predictor.model.format) == (None, "onnx")
    assert isinstance(YOLO(export("detect").with_suffix(".yaml"), "detect").model, torch.nn.Module)
    with pytest.raises(InputError, match="'core' can apply only to a loadable"):
        YOLO(other, core=1)


def test_what_ultralytics_would_misread_is_refused(export, tmp_path):
    model = onnx.load(export("pose"))
    boxes = next(node for node in model.graph.node if model.graph.output[0].name in node.output).input[0]
    with pytest.raises(InputError, match="gives 1x4x189, unlike an Ultralytics model for pose"):
        YOLO(build(model, outputs=[boxes]))
    with pytest.raises(InputError, match="is for pose, not detect"):
        YOLO(build(model), task="detect")
    with pytest.raises(InputError, match="Cannot read the loadable"):
        YOLO(tmp_path / "yolov8n.dla")
    with pytest.raises(InputError, match=r'export\(format="onnx"\)'):
        build(YOLO(export("detect").with_suffix(".yaml"), "detect"), example_inputs=torch.zeros(1, 3, 96, 96))
    model = onnx.load(export("detect"))
    del model.metadata_props[:]
    with pytest.raises(InputError, match="no metadata of an Ultralytics export"):
        YOLO(bare := build(model))
    assert len(YOLO(bare, task="detect")(PICTURES[0], max_det=5, **QUIET)[0]) == 5


@pytest.mark.parametrize("name", ["_BACKEND_MAP", "_model_type"])
def test_a_name_that_has_moved_is_named(name, monkeypatch):
    monkeypatch.delattr(ultralytics.nn.autobackend.AutoBackend, name)
    monkeypatch.delitem(sys.modules, "dla_toolkit.ultralytics")
    with pytest.raises(MachineError, match=f"has no AutoBackend.{name}.*pip install"):
        importlib.import_module("dla_toolkit.ultralytics")
