"""The host's whole cost from a camera's frame to a YOLO's results, beside Ultralytics' own."""

import math
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path

import numpy as np
import onnx_ir as ir
import skimage.data

import dla_toolkit
from benchmarks.places import borrow_zoo_packages, zoo_file
from benchmarks.timing import duration, table
from dla_toolkit import Frame, virtual
from dla_toolkit.compiler.execute.session import OrtSession
from dla_toolkit.compiler.frontend import load_model
from dla_toolkit.compiler.heads.recognition import recognize
from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.ir.query import constant
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.data.resizing import to_input
from dla_toolkit.loadable.manifest import Tensor
from dla_toolkit.loadable.preprocess import PRESETS
from dla_toolkit.tasks.decoding import candidates

borrow_zoo_packages()
cv2, torch, ultralytics = map(import_module, ("cv2", "torch", "ultralytics"))

FULL_HD = (1920, 1080)
OTHER_SIZES = ((640, 480), (1366, 768), (3840, 2160))
USUAL = 100
WARM_FRAMES = 4
ROUNDS, TURN_S = 10, 0.08


def photograph(size: tuple[int, int]) -> np.ndarray:
    return cv2.resize(skimage.data.astronaut()[..., ::-1], size, interpolation=cv2.INTER_CUBIC)


def letterboxed() -> np.ndarray:
    tensor = Tensor(name="images", shape=(1, 3, 640, 640), dtype="float32")
    return to_input(Frame(photograph(FULL_HD), "bgr"), tensor, PRESETS["yolo"])


def with_trained_scores(stock: Path, path: Path) -> Path:
    """Saves the model with logits that spread as a trained head's do. An untrained one scores every cell alike."""
    task, model = recognize(load_model(stock, ModelOptions())), ir.load(stock)
    names = [level.scores.tensor for level in task.head.levels]
    logits = OrtSession(model, names)({"images": letterboxed()})
    for node in (node for node in model.graph if node.outputs[0].name in names):
        weights, bias = (constant(value) for value in node.inputs[1:])
        own = logits[node.outputs[0].name][0] - bias[:, None, None]
        gain = 2 / own.std()
        shift = -1 - gain * np.quantile(own.max(axis=0), 1 - USUAL / 8400)
        for index, values in ((1, weights * gain), (2, np.full_like(bias, shift))):
            Editor(model).set_input(node, index, values.astype(np.float32))
    ir.save(model, path)
    return path


def build(model: Path, precision: str) -> dla_toolkit.Loadable:
    """Builds the model. Its accuracy is not what is timed, so INT8 is only calibrated."""
    int8 = {"calibration_data": [letterboxed()], "repair": False, "accept_loss": True} if precision == "int8" else {}
    return dla_toolkit.build_loadable(model, precision=precision, preprocess="yolo", allow_host=True, **int8)


def threshold_for(count: int, scores: np.ndarray) -> tuple[float, int]:
    """The confidence that lets the nearest number of cells pass, and that number. INT8 scores tie."""
    values, ties = np.unique(scores, return_counts=True)
    above = ties[::-1].cumsum()[::-1][1:]
    best = np.abs(np.log(above / count)).argmin()
    return float(values[best : best + 2].mean()), int(above[best])


def rows(model: Path, task: str, precision: str, cases: list[tuple[tuple[int, int], int]]) -> Iterator[list[object]]:
    loadable, theirs = build(model, precision), ultralytics.YOLO(model, task)
    theirs.predict(photograph(FULL_HD), conf=1.0, verbose=False)
    for size, count in cases:
        pixels = photograph(size)
        with dla_toolkit.Context(loadable) as context:
            outputs = context.submit(Frame(pixels, "bgr"))
        outputs, spec = outputs if isinstance(outputs, tuple) else (outputs,), loadable.manifest.interface.task
        scores = candidates(spec, dict(zip(spec.outputs, outputs, strict=True)))[1][0].max(axis=1)
        confidence, passing = threshold_for(count, scores)
        theirs.predictor.args.conf = confidence
        times, found = compare(loadable, theirs.predictor, pixels, outputs, confidence)
        ratio = times["theirs"] / times["ours"]
        what = f"{model.stem}, {precision.upper()}", "{}x{}".format(*size), passing, found
        yield [*what, duration(times["theirs"]), duration(times["ours"]), f"{ratio:.1f}x"]


def least_times(jobs: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Each job's least time. Ours waits for the virtual DLA's thread, so a busy machine would spoil a burst."""
    times = dict.fromkeys(jobs, math.inf)
    for _ in range(ROUNDS):
        for name, job in jobs.items():
            end = time.perf_counter() + TURN_S
            while time.perf_counter() < end:
                times[name] = min(times[name], timeit.timeit(job, number=1))
    return times


def compare(loadable, theirs, pixels: np.ndarray, outputs: tuple[np.ndarray, ...], confidence: float):
    """Both times, and how many we find. Their NMS changes its input, so it gets a copy, whose time is taken off."""

    def copies() -> list:
        return [torch.from_numpy(output.copy()) for output in outputs]

    def by_ultralytics():
        tensors = copies()
        return theirs.postprocess(tensors if len(tensors) > 1 else tensors[0], theirs.preprocess([pixels]), [pixels])[0]

    def by_us():
        found = predict(Frame(pixels, "bgr"))
        return found, found.mask

    with dla_toolkit.Predictor(loadable, confidence=confidence, cores=[0]) as predict:
        for _ in range(WARM_FRAMES):  # Fills every buffer with real results, which then stay there.
            by_us()
        with virtual.configured(arithmetic=False):
            found, expected = by_us()[0], by_ultralytics().boxes.xyxy.numpy()
            expected = expected[(expected[:, 2:] > expected[:, :2]).all(axis=1)]
            assert abs(len(found) - len(expected)) <= 0.1 * len(expected) + 1, (len(found), len(expected))  # Ties.
            jobs = {"ours": by_us, "theirs": by_ultralytics, "copies": copies}
            times = least_times(jobs)
    return times | {"theirs": times["theirs"] - times["copies"]}, len(found)


def report() -> str:
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    usual, crowded = [(FULL_HD, USUAL)], [(FULL_HD, count) for count in (1000, 5000)]
    with tempfile.TemporaryDirectory() as folder:
        boxes, masks, pose = (
            with_trained_scores(zoo_file(name), Path(folder, f"{name}.onnx"))
            for name in ("yolov8n", "yolov8n-seg", "yolov8n-pose")
        )
        lines = [
            *rows(boxes, "detect", "int8", usual + crowded + [(size, USUAL) for size in OTHER_SIZES]),
            *rows(boxes, "detect", "fp16", usual + crowded),
            *rows(masks, "segment", "fp16", usual),
            *rows(pose, "pose", "fp16", usual),
        ]
    return f"""## From a frame to results

All that the host does for one BGR frame, on one thread. Ours is a call of `Predictor` with the virtual DLA's arithmetic
off and real results left in its buffers. Ultralytics' is its preprocessing and postprocessing of the same outputs. The
models are untrained, at 640x640, with their scores spread out, and the threshold is set to let that many candidates
pass. Our masks are drawn at the frame's size, and theirs at the input's.
Each time is the least of all calls in {ROUNDS} turns.

{table(["Model", "Frame", "Candidates", "Found", "Ultralytics", "Ours", "Speedup"], lines)}
"""
