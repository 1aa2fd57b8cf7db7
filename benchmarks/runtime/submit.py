"""The host's cost of one `submit`, against NumPy packing and ctypes calls to the same library, and of its checks."""

import ctypes
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np
import onnx_ir as ir

from benchmarks.timing import duration, side_by_side, table
from dla_toolkit import Context, Loadable, build_loadable, virtual
from tests.conformance import cudla, handles
from tests.tiny import Tiny

TARGET = 2
MOST_FOR_CHECKS = 0.05
FOREVER = ctypes.c_int64(-1)


class ByHand:
    """The usual runner, tuned: every view, scratch array and argument is made once, and nothing is flushed."""

    def __init__(self, handle: handles.Standalone, context: Context) -> None:
        handle.load(bytes(context.loadable)).allocate_tensors()
        self._inputs, self._outputs = (
            [
                (spec, _values_in(memory, spec))
                for spec, memory in zip(specs, _by_name(handle, side, specs), strict=True)
            ]
            for side, specs in (("inputs", context.inputs), ("outputs", context.outputs))
        )
        self._scratch = [np.empty(spec.shape, np.float32) for spec in context.inputs]
        task = handle.task()
        task.wait_events, task.signal_events = handle.wait_events(), handle.signal_events()
        handle.release()
        library = handle.library.part("cudla")
        device, start, waiter = map(ctypes.c_void_p, (handle.device, handle.go, handle.waiter))
        self._calls = [
            partial(library.NvSciSyncObjGenerateFence, start, handle.go_fence),
            partial(library.NvSciSyncObjSignal, start),
            partial(library.cudlaSubmitTask, device, ctypes.pointer(task), 1, None, 0),
            partial(library.NvSciSyncFenceWait, handle.done_fence, waiter, FOREVER),
            partial(library.cudlaGetLastError, device),
        ]

    def submit(self, *arrays: np.ndarray) -> list[np.ndarray]:
        for (spec, stored), array, scratch in zip(self._inputs, arrays, self._scratch, strict=True):
            if spec.scale:
                np.multiply(array, np.float32(1 / spec.scale), out=scratch)
                array = np.rint(scratch, out=scratch).clip(-128, 127, out=scratch)
            np.copyto(stored, array.reshape(stored.shape), casting="unsafe")
        for call in self._calls:
            if call():
                raise RuntimeError(f"{call.func.__name__} failed")
        return [_unpacked(spec, stored) for spec, stored in self._outputs]


def _by_name(handle: handles.Handle, side: str, specs) -> list[handles.Memory]:
    names = [descriptor.name.decode().rstrip("'") for descriptor in handle.descriptors(side)]
    return [getattr(handle, side)[names.index(spec.name)] for spec in specs]


def _values_in(memory: handles.Memory, spec) -> np.ndarray:
    """A view of the buffer's values in NCHW order. The channels fill their groups, or fit in one."""
    n, c, h, w = spec.shape
    stored = memory.host.view(np.int8 if spec.scale else np.float16)
    if spec.format == "dla_linear":
        return stored.reshape(n, c, h, -1)[..., :w]
    group = 4 if spec.format == "dla_hwc4" else 32 // stored.itemsize
    return stored.reshape(n, -1, h, w, group)[..., :c].transpose(0, 1, 4, 2, 3)


def _unpacked(spec, stored: np.ndarray) -> np.ndarray:
    if spec.scale:
        stored = np.multiply(stored, np.float32(spec.scale), order="C")
    return stored.astype(spec.dtype, order="C", copy=not spec.scale).reshape(spec.shape)


def _convolutions(
    shape: tuple[int, ...], heads: list[tuple[int, int]], formats: tuple[str, str], **options
) -> Loadable:
    """One output for each (channels, stride)."""
    net = Tiny()
    x = net.input(*shape)
    model = ir.to_proto(net.model(*(net.conv(x, c, strides=[s, s]) for c, s in heads)))
    return build_loadable(model, target="virtual", input_format=formats[0], output_format=formats[1], **options)


def _cases() -> list[tuple[str, Loadable, type]]:
    fp16, int8 = (build_loadable(precision=precision, target="virtual") for precision in ("fp16", "int8"))
    return [
        ("sample, FP16, float16 in", fp16, np.float16),
        ("sample, FP16, float32 in", fp16, np.float32),
        ("sample, INT8, float16 in", int8, np.float16),
        ("sample, INT8, float32 in", int8, np.float32),
        ("3x224x224 to 16x28x28", _convolutions((1, 3, 224, 224), [(16, 8)], ("dla_hwc4", "chw16")), np.float32),
        ("3x96x160 to 21x96x160", _convolutions((1, 3, 96, 160), [(21, 1)], ("dla_linear", "dla_linear")), np.float32),
        (
            "16x8x8 to 64 outputs of 16x2x2",
            _convolutions((1, 16, 8, 8), [(16, 4)] * 64, ("chw16", "chw16")),
            np.float32,
        ),
    ]


def _opening_time(loadable: Loadable) -> float:
    times = []
    for _ in range(9):
        start = time.perf_counter()
        Context(loadable).close()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _row(name: str, loadable: Loadable, dtype: type) -> list[str]:
    with ExitStack() as stack:
        context = stack.enter_context(Context(loadable, device="virtual"))
        handle = stack.enter_context(handles.Standalone(cudla.Library(virtual.library_path()), 0, deterministic=False))
        by_hand = ByHand(handle, context)
        random = np.random.default_rng(0)
        arrays = [random.integers(0, 64, spec.shape).astype(dtype) for spec in context.inputs]
        ours = context.submit(*arrays)
        np.testing.assert_array_equal(by_hand.submit(*arrays), ours if isinstance(ours, tuple) else [ours])
        jobs = {"ours": partial(context.submit, *arrays), "peer": partial(by_hand.submit, *arrays)}
        with virtual.configured(arithmetic=False):
            times = side_by_side(jobs, rounds=51)
    ratio = f"{times['peer'] / times['ours']:.1f}x"
    return [name, duration(times["ours"]), duration(times["peer"]), ratio, duration(_opening_time(loadable))]


def _checked_cases() -> Iterator[tuple[str, Loadable, list[np.ndarray]]]:
    random = np.random.default_rng(0)
    for name, loadable, dtype in _cases():
        shapes = [tensor.shape for tensor in loadable.manifest.interface.inputs]
        yield name, loadable, [random.integers(0, 64, shape).astype(dtype) for shape in shapes]
    for side, precision in [(8, "fp16"), (8, "int8"), (224, "int8"), (640, "fp16"), (640, "int8")]:
        image = random.random((1, 3, side, side), np.float32)
        options = {"precision": "int8", "calibration_data": image} if precision == "int8" else {}
        formats = "dla_hwc4", "chw32" if options else "chw16"
        loadable = _convolutions(image.shape, [(16, 8)], formats, **options)
        name = f"3x{side}x{side}, {precision.upper()}"
        yield name, loadable, [image]
        if side == 224:
            peak = 127 * loadable.manifest.parts[0].inputs[0].scale
            for share in (0.001, 0.01):
                clipping = np.where(random.random(image.shape) < share, np.float32(1.2 * peak), image)
                yield f"{name}, {share:.1%} of the values clip, scattered", loadable, [clipping]


def _check_row(name: str, loadable: Loadable, arrays: list[np.ndarray]) -> list[str]:
    """Where its buffers happen to lie changes a context's speed by more than the checks do, so several are timed."""
    pairs = []
    for turn in range(15):
        with ExitStack() as stack:
            jobs = {}
            for key in ("on", "off") if turn % 2 else ("off", "on"):
                context = stack.enter_context(Context(loadable, device="virtual", check_values=key == "on"))
                jobs[key] = partial(context.submit, *arrays)
                jobs[key]()  # Leaves real results in the buffers.
            with virtual.configured(arithmetic=False):
                pairs.append(side_by_side(jobs, rounds=11, summary=min))
    on, off = sorted(((pair["on"], pair["off"]) for pair in pairs), key=lambda pair: pair[0] / pair[1])[len(pairs) // 2]
    cost = f"{on / off - 1:+.1%}"
    return [name, duration(on), duration(off), cost if on / off - 1 <= MOST_FOR_CHECKS else f"**{cost}**"]


def report() -> str:
    rows = [_row(*case) for case in _cases()]
    return f"""## The host's cost of a submit

Standalone mode on the virtual DLA with its arithmetic off, so these are host times and not DLA times. "By hand" does
the same job with preallocated NumPy packing and ctypes calls to the same library, and gives the same results. Both
include waking the virtual DLA's thread and being woken by it. Medians of interleaved bursts.
Target, on the sample: {TARGET}x.

{table(["Model", "`submit`", "By hand", "Faster by", "Open and close a Context"], rows)}

The same with the checks on values on and off. Of 15 pairs of contexts, each timed by the least of interleaved
bursts, this is the pair with the median cost. Target: at most {MOST_FOR_CHECKS:.0%} more. Misses are in bold.

{table(["Model", "`check_values=True`", "`False`", "Cost"], [_check_row(*case) for case in _checked_cases()])}
"""
