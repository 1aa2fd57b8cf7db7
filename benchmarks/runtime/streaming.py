"""How busy the runtime keeps the cores, and what waiting costs."""

import statistics
import time
from collections import deque
from importlib.util import find_spec

import numpy as np
import onnx_ir as ir

from benchmarks.timing import duration, host_cpu_seconds, table
from dla_toolkit import Context, Loadable, Pool, build_loadable, virtual
from tests.cuda.plugin import has_gpu, load_double
from tests.tiny import Tiny

TASK_S = 0.001
TASKS = 500
ROUNDS = 3
WAYS = ({"mode": "hybrid"}, {"mode": "standalone"}, {"mode": "standalone", "overlap": True})
CAMERA_FPS = 30
CAMERA_FRAMES = 30
CAMERA_TASKS_S = (0.001, 0.025)


def _model(height: int, width: int, *, stride: int, host_tail: bool = False, **options) -> Loadable:
    net = Tiny()
    features = net.Relu(net.conv(net.input(1, 3, height, width), 16, 3, strides=[2, 2], pads=[1] * 4))
    scores = net.conv(features, 16, strides=[stride // 2] * 2)
    model = ir.to_proto(net.model(net.ArgMax(scores, axis=1) if host_tail else scores))
    return build_loadable(model, target="virtual", allow_host=host_tail, **options)


def _cases() -> dict[str, Loadable]:
    frames = {"image_input": "bgr", "preprocess": "imagenet"}
    return {
        "224x224 uint8 frames": _model(224, 224, stride=16, **frames),
        "224x224 float32 arrays": _model(224, 224, stride=16),
        "640x360 uint8 frames": _model(360, 640, stride=8, **frames),
        "300x170 uint8 frames, ArgMax on the host": _model(170, 300, stride=8, host_tail=True, **frames),
    }


def _frame(runner: Context | Pool) -> np.ndarray:
    spec = runner.inputs[0]
    return np.random.default_rng(0).integers(0, 256, spec.shape).astype(spec.dtype)


def _stream(runner: Context | Pool) -> tuple[float, float]:
    """Results a second, and the share of the time that the first core was running."""
    frame, futures = _frame(runner), deque()
    virtual.clear_history()
    start = time.perf_counter()
    for _ in range(TASKS):
        futures.append(runner.submit_async(frame))
        while futures and futures[0].done():
            futures.popleft().result()
    for future in futures:
        future.result()
    rate = TASKS / (time.perf_counter() - start)
    records = [record for record in virtual.task_records() if record.core == 0]
    return rate, sum(record.end - record.start for record in records) / (records[-1].end - records[0].start)


def _throughput_row(name: str, loadable: Loadable, options: dict) -> list[str]:
    with Context(loadable, device="virtual", **options) as context, Pool(loadable, device="virtual", **options) as pool:
        rounds = [(*_stream(context), _stream(pool)[0]) for _ in range(ROUNDS)]
    one, busy, both = map(statistics.median, zip(*rounds, strict=True))
    way = options["mode"] + (", `overlap=True`" if options.get("overlap") else "")
    return [name, way, f"{busy:.1%}", f"{one:.0f}", f"{both:.0f}", f"{both / one:.2f}x"]


def _cpu_per_frame(context: Context, submit: str, task_s: float) -> float:
    frame = _frame(context)
    with virtual.configured(task_time_s=task_s):
        getattr(context, submit)(frame)
        context.synchronize()
        before, start = host_cpu_seconds(), time.perf_counter()
        for index in range(CAMERA_FRAMES):
            getattr(context, submit)(frame)
            time.sleep(max(0, start + (index + 1) / CAMERA_FPS - time.perf_counter()))
        context.synchronize()
        return (host_cpu_seconds() - before) / CAMERA_FRAMES


def _camera_row(loadable: Loadable, submit: str, spin: bool) -> list[str]:
    with Context(loadable, device="virtual", spin=spin) as context:
        costs = [_cpu_per_frame(context, submit, task_s) for task_s in CAMERA_TASKS_S]
    name = f"`{submit}`" + (", `spin=True`" if spin else "")
    return [name, *(f"{duration(cost)} ({cost * CAMERA_FPS:.2%})" for cost in costs)]


def _cuda_driver() -> str | None:
    if not (find_spec("cuda") and find_spec("cuda.bindings")):
        return None
    if has_gpu():
        return "a real GPU"
    load_double()
    return "the CUDA test double, whose streams are CPU threads that poll, which its idle share includes"


def report() -> str:
    cases, driver = _cases(), _cuda_driver()
    modes = [options for options in WAYS if driver or options["mode"] != "hybrid"]
    hybrid = f"ran on {driver}" if driver else "is left out, since cuda-bindings is not installed"
    with virtual.configured(arithmetic=False, task_time_s=TASK_S):
        rows = [_throughput_row(*case, options) for options in modes for case in cases.items()]
        ways = [("submit", False), ("submit_async", False), ("submit", True)]
        camera = [_camera_row(next(iter(cases.values())), *way) for way in ways]
    return f"""## Frames in flight

The virtual DLA takes a fixed {duration(TASK_S)} a task, with its arithmetic off, so these show the host's part and are
not DLA times. One thread calls `submit_async` and collects the results; medians of {ROUNDS} interleaved runs of {TASKS}
frames. "Busy" is by the virtual DLA's own record. Targets: 95% busy, and 1.9x from `Pool`.
Hybrid mode {hybrid}.
Standalone mode without `overlap` leaves the core idle while the host wakes to read each task's status.

{table(["Input", "Mode", "Core busy", "Context, frames/s", "Pool, frames/s", "Pool gain"], rows)}

The host's CPU time for each 224x224 frame at {CAMERA_FPS} frames a second, and its share of one CPU core.
Target: waiting is free, so that a longer task costs no more.

{table(["Call", *(f"Task of {duration(task_s)}" for task_s in CAMERA_TASKS_S)], camera)}
"""
