"""Frames on the GPU give the host's bits, and split models take GPU arrays."""

import numpy as np
import pytest

from dla_toolkit import Frame, InputError, NonFiniteError, Predictor, build_loadable, cuda
from dla_toolkit.data.frame import PIXEL_FORMATS
from dla_toolkit.data.resizing import Fitting, ImageShape
from dla_toolkit.loadable.layout import Layout
from dla_toolkit.loadable.preprocess import PRESETS
from dla_toolkit.packing import make_packer
from dla_toolkit.runtime.cuda.interop import StreamWork
from dla_toolkit.runtime.cuda.resizing import GpuResizer
from tests import yolos
from tests.cuda.arrays import Mirror, on_gpu
from tests.cuda.test_submit import written_late
from tests.packing.frames import any_frame, any_preprocess, any_size
from tests.packing.reference import KINDS
from tests.runtime.models import SMALL, chain, relay, relay_case, relu, same, with_interface

H, W = 9, 12


def twin(frame, offset=0):
    """The frame on the GPU, with padded rows."""
    planes = [
        Mirror(lambda new, shape=plane.shape: new(np.add(shape, (0, 1, 3, 0)), np.uint8)[:, 1:, :-3], offset).upload(
            plane
        )
        for plane in frame.planes
    ]
    return Frame(planes, frame.format, matrix=frame.matrix, full_range=frame.full_range, region=frame.region)


def with_preset(loadable, preset="yolo"):
    return with_interface(loadable, preprocess=PRESETS[preset])


@pytest.mark.parametrize(
    "seeds", [pytest.param(range(2), marks=pytest.mark.slow), pytest.param(range(2, 8), marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("format", PIXEL_FORMATS)
def test_the_kernel_gives_the_hosts_bytes(cuda_driver, format, seeds):
    for seed in seeds:
        rng = np.random.default_rng([seed, *format.encode()])
        (packed, scale), (width, height) = KINDS[rng.integers(len(KINDS))], any_size(rng)
        channels, batch = int(rng.choice([1, 3, 3, 4 if "a" in format else 3])), int(rng.integers(1, 3))
        preprocess = any_preprocess(rng, antialias=bool(seed % 2), mean=rng.random(channels), std=0.3)
        image = ImageShape(channels, height, width, channels_last=False)
        layout = Layout.of(packed, "int8" if scale else "fp16", (batch, channels, height, width))
        fitting, normalization = Fitting(preprocess, image), preprocess.normalization(image.frame_kind, channels)
        resizer, expected = GpuResizer(fitting, layout, scale, normalization), np.empty(layout.size, np.uint8)
        first = any_frame(rng, format, batch)
        for _ in range(8):  # One kernel serves every size.
            host = any_frame(rng, format, batch)
            host.matrix, host.full_range = first.matrix, first.full_range
            frame, buffer = (
                twin(host, seed // 2 % 2),
                Mirror(lambda new, size=layout.size: new((size,), np.uint8)).upload(),
            )
            work = StreamWork(buffer, "", None)
            views = [work.read(array, "") for array in frame.arrays]
            resizer.pack(work.device, frame, views, work.write(buffer, "").address).queue(work.stream)
            fitting.resized([host]).pack(make_packer(layout, scale, normalization), expected)
            buffer.assert_holds(expected)


def test_a_whole_model_takes_frames_in_every_form_and_gives_gpu_arrays(open_hybrid):
    context = open_hybrid(with_preset(relu((2, 3, H, W), format="dla_hwc4", image_input="bgr")))
    pixels = np.random.default_rng(0).integers(0, 256, (2, 30, 20, 3), np.uint8)
    same(context.submit(*on_gpu([pixels])).to_host(), context.submit(pixels))
    stack, flat = pixels[0, ..., 0].copy(), pixels.ravel()[:660]

    def batch(first, second):
        return [Frame(first, "i420", region=(3, 1, 17, 20)), Frame(second, "nv12", size=(20, 20), strides=22)]

    with cuda.GraphStream() as stream:
        found = context.submit_async(batch(*on_gpu([stack, flat])), stream=stream).result()
    same(found.to_host(), context.submit(batch(stack, flat)))


def test_bad_gpu_frames_are_refused(open_hybrid):
    context = open_hybrid(with_preset(relu((1, 3, H, W), scale=1 / 127), "yolox"))
    padded = Mirror(lambda new: new((9, 12), np.uint8)[:, :8]).upload()
    for frame, message in [
        (Frame(cuda.GpuArray((8, 8, 3), "float32"), "rgb"), "is uint8"),
        (Frame(padded, "i420"), "must be contiguous"),
        (Frame(cuda.GpuArray.from_host(np.full((H, W), 255, np.uint8)), "grey"), f"{3 * H * W} value"),
    ]:
        with pytest.raises(InputError, match=message):
            context.submit(frame)
    with pytest.raises(InputError, match="takes 96 bytes; got 95"):
        Frame(cuda.GpuArray((95,), "uint8"), "nv12", size=(8, 8))
    with pytest.raises(InputError, match="preprocess="):
        open_hybrid(relu((1, 3, H, W))).submit(Frame(padded, "grey"))


@pytest.mark.parametrize("ops", [("Double", "sqrt", "Relu"), ("sqrt", "Double")], ids=["DLA first", "host first"])
def test_a_split_model_takes_frames_and_arrays_and_gives_numpy_arrays(open_hybrid, ops):
    context = open_hybrid(with_preset(chain(*ops)), depth=2)
    rng = np.random.default_rng(0)
    frames, values = [any_frame(rng, "bgra") for _ in range(5)], rng.random(SMALL, np.float32)
    futures = [context.submit_async(twin(frame)) for frame in frames]
    for frame, future in zip(frames, futures, strict=True):
        assert type(future.result()) is np.ndarray
        same(future.result(), context.submit(frame))
    out = np.empty(SMALL, np.float32)
    context.submit(*on_gpu([values * 0]))
    with cuda.Stream() as stream:
        assert context.submit(written_late(values, stream), stream=stream, out=out) is out
    same(out, context.submit(values))


def test_inputs_that_later_parts_read_may_be_on_the_gpu_too(open_hybrid):
    inputs, expected = relay_case(0)
    for found, wanted in zip(open_hybrid(relay()).submit(*on_gpu(inputs)), expected, strict=True):
        same(found, wanted)


def test_a_split_models_values_are_checked_for_that_frame_alone(open_hybrid):
    context, ones = open_hybrid(chain("Double", "sqrt")), np.ones(SMALL, np.float32)
    with pytest.raises(InputError, match=r"Input 'x' has 60 values that are NaN"):
        context.submit(*on_gpu([ones * np.nan]))
    with pytest.raises(NonFiniteError, match="after_double"):
        context.submit(*on_gpu([ones * 60000]))
    same(context.submit(*on_gpu([ones * 2])), ones * 2)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_frames_of_pytorch_and_cupy_give_arrays_of_theirs(open_hybrid, library):
    module = pytest.importorskip(library)
    context = open_hybrid(with_preset(relu((1, 3, H, W), format="dla_hwc4", image_input="bgr")))
    pixels = np.random.default_rng(0).integers(0, 256, (1080, 1920, 4), np.uint8)
    there = module.from_numpy(pixels).cuda() if library == "torch" else module.asarray(pixels)
    for given in (lambda a: a[..., :3]), (lambda a: Frame(a, "bgra")), (lambda a: Frame(a[..., 1], "nv12")):
        found = context.submit(given(there))
        assert type(found) is type(there)
        same(found.tolist(), context.submit(given(pixels)))


@pytest.mark.slow
def test_a_predictor_finds_the_same_in_a_gpu_frame(cuda_driver, tmp_path):
    loadable = build_loadable(
        yolos.HEADS["v5"](tmp_path / "m.onnx"), allow_host=True, preprocess="yolo", target="virtual"
    )
    frame = Frame(yolos.picture(300, 170), "rgb")
    with Predictor(loadable, mode="hybrid", device="virtual") as predict:
        expected = predict(frame)
        assert len(expected)
        for found in predict(twin(frame)), *predict.map([twin(frame)] * 3):
            same(found.xyxy, expected.xyxy)
