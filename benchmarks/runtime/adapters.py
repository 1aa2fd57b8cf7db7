"""What the adapters add to `Context.submit`. Ultralytics comes from the zoo's environment."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

import dla_toolkit
from benchmarks.places import ZOO, borrow_zoo_packages
from benchmarks.timing import duration, side_by_side, table
from dla_toolkit import Frame, InferenceSession, build_loadable, virtual
from tests.tiny import Tiny

_Job = Callable[[], object]


def _cases() -> Iterator[tuple[str, _Job, _Job]]:
    random = np.random.default_rng(0)
    for side in (8, 640):
        net, image = Tiny(), random.random((1, 3, side, side), np.float32)
        loadable = build_loadable(ir.to_proto(net.model(net.conv(net.input(*image.shape), 16, strides=[8, 8]))))
        with InferenceSession(loadable) as session:
            direct = partial(session.contexts[0].submit, image)
            yield f"`InferenceSession.run`, 3x{side}x{side}", partial(session.run, None, {"x": image}), direct

    borrow_zoo_packages()
    import torch

    torch.set_num_threads(1)
    model = dla_toolkit.ultralytics.YOLO(build_loadable(ZOO / "yolov8n-pose.export.onnx", allow_host=True))
    frame = random.integers(0, 256, (1080, 1920, 3), np.uint8)
    whole = partial(model.predict, frame, verbose=False)
    whole()
    backend = partial(model.predictor.model, torch.from_numpy(image))
    yield "Ultralytics' call of the model, YOLOv8n-pose", backend, partial(model.context.submit, image)
    yield (
        "`YOLO.predict` on a 1080p frame, with no detections",
        whole,
        partial(model.context.submit, Frame(frame, "bgr")),
    )


def report() -> str:
    rows = []
    for name, adapter, direct in _cases():
        direct()  # Leaves real results in the buffers.
        with virtual.configured(arithmetic=False):
            times = side_by_side({"adapter": adapter, "direct": direct}, rounds=51, summary=min)
        rows.append([name, duration(times["adapter"]), duration(times["direct"])])
    return f"""## Adapters

Host times, on the virtual DLA with its arithmetic off; the least of interleaved bursts. `predict` includes
Ultralytics' own letterbox, NMS and results.

{table(["Call", "Through the adapter", "`Context.submit`"], rows)}
"""
