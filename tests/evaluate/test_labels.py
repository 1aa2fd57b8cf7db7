"""Labels as people save them give the clean result, or a message that says where the fault is."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dla_toolkit.errors import InputError
from dla_toolkit.tasks.labels import read_labels
from dla_toolkit.tasks.labels.data_yaml import DataYaml
from dla_toolkit.tasks.metrics import tally_for
from tests.evaluate import scenes
from tests.evaluate.scenes import SIZE, task

pytestmark = pytest.mark.usefixtures("in_scratch")

CLEAN = "0 0.5 0.5 0.2 0.5\n2 0.25 0.25 0.5 0.5\n"
NAMED = task(names=("cat", "traffic light", "dog"))


def write(contents):
    for name, content in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, np.ndarray):
            Image.fromarray(content.astype(np.uint8)).save(name)
        else:
            Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def labels_of(source, *pictures, task=NAMED):
    labels = read_labels(source, list(map(Path, pictures)), task)
    return [labels.of(index, SIZE) for index in range(len(labels.pictures))]


def yolo(text, task=NAMED):
    write({"labels/a.txt": text})
    return labels_of("labels", "images/a.jpg", task=task)[0]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "\n  " + CLEAN.replace(" ", "\t").replace("\n", " \r\r"),
        CLEAN * 2,
        "0.0 5e-1 .5 0.2 0.5\n2 0 0 0.5 0 0.5 0.5",
        "0 0.5 0.5 0.2 0.5 0.4 0.4 2 0 0 0\n2 0.25 0.25 0.5 0.5 0.1 0.1 1 0.2 0.2 2",
    ],
)
def test_yolo_files_as_saved(text):
    found = yolo(text)
    np.testing.assert_allclose(found.xyxy, [[24, 11, 36, 33], [0, 0, 30, 22]])
    assert found.class_id.tolist() == [0, 2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 30 22 12 10", "30 is not a fraction.*pixels"),
        ("3 0.5 0.5 0.1 0.1", "class 3, but the model's classes are 0 to 2"),
        ("-1 0.5 0.5 0.1 0.1", "not a class's number"),
        ("0.5 0.5 0.1 0.1 1", "not a class's number"),
        ("cat 0.5 0.5 0.1 0.1", "'cat' is not a number"),
        ("1 0,5 0,5 0,1 0,1", "decimal point"),
        ("1 0.5 nan 0.1 0.1", "'nan' is not a number"),
        ("1 0.5 0.5 -0.1 0.1", "negative"),
        ("1 0.5 0.5 0.1", "4 values"),
        ("1", "1 value"),
        ("1 0.5 0.5 0.1 0.1 0.93", "confidence"),
    ],
)
def test_a_bad_line_is_named(line, message):
    with pytest.raises(InputError, match=rf"a\.txt, line 4: .*{message}"):
        yolo(f"{CLEAN}\n{line}")


def test_utf_16_is_refused_by_name():
    with pytest.raises(InputError, match=r"a\.txt is not UTF-8"):
        yolo(CLEAN.encode("utf-16"))


def test_polygons_corners_and_keypoints_are_read_for_their_tasks():
    square = "1 0 0 0.5 0 0.5 0.5 0 0.5"
    assert yolo(square, task("segment")).masks[0].pixels.sum() == 30 * 22
    assert yolo(square, task("obb")).corners.tolist() == [[[0, 0], [30, 0], [30, 22], [0, 22]]]
    pose = task("pose", keypoint_shape=(2, 3))
    assert yolo("0 0.5 0.5 1 1 0.5 0.25 2 0 0 0", pose).keypoints.tolist() == [[[30, 11, 1], [0, 0, 0]]]
    assert yolo(CLEAN, task("segment")).masks is None
    with pytest.raises(InputError, match="line 1: it has a box, and no polygon"):
        yolo(CLEAN + square, task("segment"))
    with pytest.raises(InputError, match="2 keypoints of 3"):
        yolo("0 0.5 0.5 1 1 0.5 0.25 2", pose)


@pytest.mark.parametrize("source", ["set", "set/labels", "set/labels/val", "set/data.yaml"])
def test_a_picture_without_a_file_is_empty_and_never_takes_another_splits(source):
    write({"set/labels/val/1.txt": CLEAN, "set/labels/train/2.txt": CLEAN, "set/data.yaml": "val: images/val"})
    assert list(map(len, labels_of(source, "set/images/val/1.jpg", "set/images/val/2.jpg"))) == [2, 0]


def test_labels_of_other_pictures_are_refused():
    write({"labels/b.txt": CLEAN})
    with pytest.raises(InputError, match=r"no file for any.*'b\.txt'"):
        labels_of("labels", "a.jpg")


@pytest.mark.parametrize(
    "names",
    [{"labels/classes.txt": "Dog\r\nno\r\nTraffic_Light\r\n"}, {"data.yaml": "names: [dog, no, traffic-light]"}],
)
def test_classes_are_matched_by_name(names, caplog):
    write(names)
    assert yolo(CLEAN + "1 0.5 0.5 0.1 0.1").class_id.tolist() == [2, 1]
    assert "no class named 'no'" in caplog.text


@pytest.mark.parametrize("text", ["val: ../valid/images", "path: /gone\nval: [valid/images]", "path:\nval: list.txt"])
def test_a_data_yaml_finds_its_pictures(text):
    write({"set/data.yaml": text, "set/valid/images/a.jpg": "", "set/list.txt": ".\\valid\\images\\a.jpg\r\n"})
    assert DataYaml.read(Path("set/data.yaml")).pictures() == [Path("set/valid/images/a.jpg")]


@pytest.mark.parametrize(("kind", "coco_kind"), [("detect", "bbox"), ("segment", "segm"), ("pose", "keypoints")])
def test_a_coco_file_scores_as_in_pycocotools(kind, coco_kind):
    labels, first, second = scenes.scenes(5)
    dataset, spec = scenes.document(labels, 4), task(kind, keypoint_shape=(17, 3))
    write({"c.json": "\ufeff" + json.dumps(dataset)})
    truth = labels_of("c.json", "val/3.png", "val/1.png", "val/unlisted.png", "val/0.png", "val/2.png", task=spec)
    tally = tally_for(spec)
    tally.add(*([scenes.sighting(rows, n) for n in range(4)] for rows in (first, second)), truth)
    assert tally.score(0).float == pytest.approx(scenes.by_pycocotools(dataset, first, coco_kind)[0])


def coco(categories, task=NAMED, image=None, **changes):
    rows = [{"image_id": 7, "category_id": n, "bbox": [1, 2, 3, 4]} | changes for n in categories if n]
    kinds = [{"id": n, "name": name, "supercategory": "all"} for n, name in categories.items()]
    images = [{"id": 7, "file_name": "C:\\set\\a.jpg"} | (image or {})]
    write({"c.json": json.dumps({"images": images, "annotations": rows, "categories": kinds})})
    return labels_of("c.json", "a.jpg", task=task)[0].class_id.tolist()


def test_category_ids_become_the_models_classes():
    assert coco({1: "x", 5: "y", 90: "z"}, task()) == [0, 1, 2]
    assert coco({0: "all", 1: "x", 2: "y", 3: "z"}, task()) == [0, 1, 2]
    assert coco({1: "x", 3: "y"}, task(classes=4)) == [1, 3]
    assert coco({1: "cat", 2: "lights", 3: "dog"}) == [0, 1, 2]
    assert coco({1: "dog", 2: "cat", 3: "bird"}) == [2, 0]
    with pytest.raises(InputError, match="nothing tells which is which"):
        coco({1: "x", 2: "y"}, task(classes=80))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bbox": [1, 2, 3]}, r"annotations\[0\]\.bbox"),
        ({"bbox": [0.1, 0.2, 0.3, 0.4]}, "fractions of the picture"),
        ({"category_id": 9}, r"annotations\[0\]: its category_id, 9"),
        ({"image": {"width": 44, "height": 60}}, "EXIF"),
        ({"image": {"file_name": "b.jpg"}}, "none of the pictures"),
        ({"segmentation": {"size": [44, 60], "counts": [3, 4]}}, r"annotations\[0\]: its run lengths"),
    ],
)
def test_a_fault_in_coco_is_located(changes, message):
    with pytest.raises(InputError, match=message):
        coco({1: "cat"}, task("segment", names=NAMED.names), **changes)


def test_broken_json_names_its_line():
    write({"c.json": '{\n"images": [],\n,}'})
    with pytest.raises(InputError, match="line 3"):
        labels_of("c.json", "a.jpg")


@pytest.mark.parametrize(
    ("folders", "names", "expected"),
    [(["b", "c", "a"], (), [1, 2, 0]), (["dog", "cat"], NAMED.names, [2, 0]), (["2", "0"], (), [2, 0])],
)
def test_class_folders(folders, names, expected):
    write(pictures := {f"val/{folder}/day/1.jpg": "" for folder in folders})
    assert labels_of("val", *pictures, task=task("classify", names=names)) == expected


def test_some_class_folders_of_a_nameless_model_are_ambiguous():
    write(pictures := {"val/a/1.jpg": "", "val/b/1.jpg": ""})
    with pytest.raises(InputError, match="names="):
        labels_of("val", *pictures, task=task("classify"))


def test_mask_pictures():
    def masks(*levels, classes):
        write({f"masks/{n}_mask.png": np.resize(each, SIZE[::-1]) for n, each in enumerate(levels)})
        found = labels_of("masks", *(f"{n}.jpg" for n in range(len(levels))), task=task("semantic", classes=classes))
        return [each[0, :2].tolist() for each in found]

    assert masks([0, 255], classes=2) == [[0, 1]]
    assert masks([0, 255], [0, 1], classes=2) == [[0, -1], [0, 1]]
    assert masks([2, 255], classes=3) == [[2, -1]]
    with pytest.raises(InputError, match=r"0_mask\.png has pixels of 7"):
        masks([0, 7], classes=2)


def test_a_masks_palette_is_not_applied_and_colours_are_refused():
    mask = Image.new("P", SIZE, 2)
    mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    Path("masks").mkdir()
    mask.save("masks/a.png")
    assert (labels_of("masks", "a.jpg", task=task("semantic"))[0] == 2).all()
    mask.convert("RGB").save("masks/a.png")
    with pytest.raises(InputError, match="in colours"):
        labels_of("masks", "a.jpg", task=task("semantic"))
