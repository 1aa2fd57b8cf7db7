"""Every command from a fresh process, at a usual size and at ten times that."""

import shutil
import tempfile
from pathlib import Path

import av
import numpy as np
from PIL import Image

import dla_toolkit
from benchmarks.check_speed import deep_model
from benchmarks.places import zoo_file
from benchmarks.timing import duration, least_costs, process_cost, side_by_side, table
from dla_toolkit.example import write_example
from tests import yolos

Times = dict[str, float]

PICTURES = 32
_TENFOLD_SIDE = 10**0.5
_BRIEFLY = ["--warm-up", 0, "--duration", 0, "--iterations", 1]
_CASE = '[[cases]]\nname = "sample-{}"\ndevice = "virtual"\n'


def timed(lines: dict[str, list[object]]) -> Times:
    """One run of each command, in order."""
    return {name: process_cost(["-m", "dla_toolkit", *line]).seconds for name, line in lines.items()}


def columns_table(columns: dict[str, Times]) -> str:
    labels = next(iter(columns.values()))
    return table(["", *columns], [[label, *(duration(each[label]) for each in columns.values())] for label in labels])


def start_up() -> str:
    lines = {
        "import numpy": ["-c", "import numpy"],
        "import dla_toolkit": ["-c", "import dla_toolkit"],
        "--help": ["-m", "dla_toolkit", "--help"],
        "build-loadable --help": ["-m", "dla_toolkit", "build-loadable", "--help"],
    }
    times = [cost.seconds for cost in least_costs([*lines.values()], rounds=9)]
    rows = [[f"`{name}`", duration(each), f"{each / times[0]:.2f}x"] for name, each in zip(lines, times, strict=True)]
    return table(["Fresh process", "Least of 9", "Against NumPy"], rows)


def on_model(model: Path, folder: Path) -> Times:
    ready, built, given = folder / "ready", folder / "built", folder / "in.npy"
    times = timed(
        {
            "`check`": ["check", model, "--allow-host"],
            "`estimate`": ["estimate", model, "--allow-host"],
            "`prepare`": ["prepare", model, "--allow-host", "-o", ready],
            "`build-loadable`, prepared": ["build-loadable", ready, "--target", "virtual", "-o", built],
            "`inspect`": ["inspect", built],
            "`verify`": ["verify", built],
        }
    )
    np.save(given, np.zeros(dla_toolkit.Loadable.open(built).manifest.interface.inputs[0].shape, np.float32))
    times |= timed(
        {
            "`run`": ["run", built, "--input", given, "-o", folder / "out.npz"],
            "`bench`, one iteration": ["bench", built, *_BRIEFLY],
        }
    )
    with dla_toolkit.virtual.configured(arithmetic=False):
        opening = {"`Loadable.open`": lambda: dla_toolkit.Loadable.open(built)}
        opening["`Context`, opened and closed"] = lambda: dla_toolkit.Context(built).close()
        return times | side_by_side(opening, rounds=2, summary=min)


def models_table(folder: Path) -> str:
    models = {
        "YOLOv8n": zoo_file("yolov8n"),
        "8x the weights": zoo_file("resnet50"),
        "10x the nodes": deep_model(250, folder),
        "10x the pixels": yolos.yolov8(folder / "large.onnx", classes=80, bins=16, size=(2048, 2048)),
    }
    return columns_table({name: on_model(model, folder / name) for name, model in models.items()})


def write_data(example: Path, folder: Path, count: int, enlarged: float) -> None:
    """The example's labelled pictures as JPEG files and as a video, repeated and enlarged."""
    for name in ("images", "labels"):
        (folder / name).mkdir(parents=True)
    originals = sorted((example / "images").iterdir())
    with av.open(folder / "clip.mp4", "w") as video:
        stream = video.add_stream("h264", 30, {"preset": "ultrafast"})
        for number in range(count):
            with Image.open(original := originals[number % len(originals)]) as small:
                picture = small.resize([2 * round(side * enlarged / 2) for side in small.size])
            picture.save(folder / f"images/{number}.jpg", quality=90)
            shutil.copy(example / f"labels/{original.stem}.txt", folder / f"labels/{number}.txt")
            if not number:
                stream.width, stream.height = picture.size
            video.mux(stream.encode(av.VideoFrame.from_image(picture)))
        video.mux(stream.encode(None))


def on_data(model: Path, folder: Path) -> Times:
    built, images, int8 = folder / "built", folder / "images", ["--allow-host", "--precision", "int8"]
    beside = [built, "--model", model, "--data", images]
    return timed(
        {
            "`build-loadable`, INT8": ["build-loadable", model, *int8, "--calibration-data", images, "-o", built],
            "`verify --data`": ["verify", *beside],
            "`verify --layers`": ["verify", *beside, "--layers"],
            "`run`": ["run", built, "--input", images, "-o", folder / "out.npz"],
            "`predict`": ["predict", built, images, "-o", folder / "found"],
            "`predict`, as a video": ["predict", built, folder / "clip.mp4", "-o", folder / "filmed"],
            "`evaluate --labels --html`": [
                "evaluate",
                *beside,
                "--labels",
                folder / "labels",
                "--html",
                folder / "e.html",
            ],
        }
    )


def data_table(folder: Path) -> str:
    sizes = {
        f"{PICTURES} pictures": (PICTURES, 1),
        "10x the pictures": (10 * PICTURES, 1),
        "10x the pixels": (PICTURES, _TENFOLD_SIDE),
    }
    write_example(example := folder / "example")
    for name, size in sizes.items():
        write_data(example, folder / name, *size)
    return columns_table({name: on_data(example / "best.onnx", folder / name) for name in sizes})


def others_table(folder: Path) -> str:
    lines = {"`example`": ["example", folder / "example"], "`doctor`": ["doctor"]}
    for count in (1, 10):
        path = folder / f"{count}.toml"
        path.write_text("[bench]\nduration_s = 0\nwarm_up_ms = 0\n" + "".join(map(_CASE.format, range(count))))
        lines[f"`suite` of {count}"] = ["suite", path, "-o", path.with_suffix(".json"), "--cache", folder / f"{count}"]
    times = timed(lines)
    return table([*times], [[*map(duration, times.values())]])


def report() -> str:
    tables = []
    for make in (models_table, data_table, others_table):
        with tempfile.TemporaryDirectory() as folder:
            tables.append(make(Path(folder)))
    return f"""## Commands

{start_up()}

Each time below is of one run, with start-up and the virtual DLA's arithmetic. In FP16, the larger models are ResNet-50,
2,500 small layers, and a YOLO's head at 2048x2048.

{tables[0]}

The example's small detector on 640x384 JPEG files, so that the time is mostly ours and not the model's:

{tables[1]}

{tables[2]}
"""
