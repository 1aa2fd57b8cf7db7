import copy

import numpy as np
import pytest
from msgspec.structs import replace

from dla_toolkit import ClosedError, Context, DlaError, InputError, _native, run_loadable, virtual
from dla_toolkit.loadable.calibration_cache import format_cache
from dla_toolkit.loadable.layout import Layout
from dla_toolkit.packing import make_packer
from dla_toolkit.runtime import driver
from tests.runtime.models import SHAPE, SMALL, pair, relu, same, sample, with_manifest

A, B = pair()
READ_ONLY = np.broadcast_to(np.float16(0), SHAPE)


@pytest.mark.parametrize(
    ("arrays", "keywords", "message"),
    [
        ((), {}, "2 input.*got 0"),
        ((A, B, A), {}, "'inputA', 'inputB'; got 3"),
        (({"inputA": A, "inputC": B},), {}, "got 'inputA', 'inputC'"),
        (({"inputA": A, "inputB": B, "more": B},), {}, "'more'"),
        ((A, B[..., :31]), {}, "'inputB' must be 1x32x32x32; got 1x32x32x31"),
        ((A, B.reshape(-1)), {}, "got 32768"),
        ((A, np.concatenate([B, B])), {}, "batch size is fixed"),
        ((A, np.float32(1)), {}, "got scalar"),
        ((A.astype(np.uint8), B), {}, "uint8.*image_input="),
        ((A.astype(np.complex64), B), {}, "complex64"),
        ((A, None), {}, "'inputB'"),
        ((A, "picture.jpg"), {}, "'inputB'"),
        ((A, [[1], [1, 2]]), {}, "cannot be read as an array"),
        ((A, B), {"out": np.empty(SHAPE, np.int32)}, "writable float16 array of 1x32x32x32; got int32"),
        ((A, B), {"out": np.empty(5, np.float16)}, "got float16 5"),
        ((A, B), {"out": READ_ONLY}, "read-only"),
        ((A, B), {"out": [A, B]}, "1 output.*got 2"),
        ((A, B), {"out": {"result": A}}, "'result'"),
        ((A, B), {"stream": 0}, 'mode="hybrid"'),
    ],
)
def test_wrong_arrays_are_refused_before_any_task(standalone, arrays, keywords, message):
    for submit in (standalone.submit, standalone.submit_async):
        with pytest.raises(InputError, match=message):
            submit(*arrays, **keywords)
    assert "cudlaSubmitTask" not in virtual.calls()
    same(standalone.submit(A, B), A + B)


def test_channels_last_gets_a_hint():
    with Context(relu(SMALL), device="virtual") as context, pytest.raises(InputError, match="transpose it"):
        context.submit(np.zeros((3, 5, 4), np.float32))


@pytest.mark.parametrize(
    ("buffer", "message"),
    [
        (b"short", "takes 65536 bytes"),
        (np.zeros(16384, np.float32), "type code"),
        (A[..., ::-1], "contiguous"),
        (3, "bytes"),
    ],
)
def test_wrong_packed_buffers_are_refused(standalone, buffer, message):
    with pytest.raises(InputError, match=message):
        standalone.submit_packed(bytes(65536), buffer)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"core": 2}, "no DLA core 2. Choose from 0, 1"),
        ({"core": -1}, "no DLA core -1"),
        ({"core": [0, 1]}, "use Pool"),
        ({"mode": "gpu"}, "hybrid, standalone"),
        ({"device": "cpu"}, "dla, virtual"),
        ({"device": "dla"}, "built for the virtual DLA"),
        *(({"timeout_s": value}, "timeout_s") for value in (0, float("nan"), float("inf"), None)),
        *(({"depth": value}, "depth") for value in (0, 33, 1.5)),
        ({"memory": "managed"}, "In standalone mode"),
        *(({name: "false"}, name) for name in ("check_values", "overlap", "spin", "statistics")),
        *(({"host_threads": value}, "host_threads") for value in (0, 10**12)),
        ({"scales": 0.5}, "calibration cache"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        Context(sample(), **{"device": "virtual", **options})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: b"ftrt" + bytes(100), "engine"),
        (lambda: b"", "empty"),
        (lambda: bytes(sample())[:-40], "truncated"),
        (lambda: None, "path of a loadable"),
        (lambda: "no such file.dla", "No such file"),
    ],
)
def test_what_is_no_loadable_is_named(content, message):
    with pytest.raises(InputError, match=message):
        Context(content())


def test_none_leaves_the_checks_on():
    with Context(sample(), device="virtual", check_values=None) as context, pytest.raises(InputError, match="NaN"):
        context.submit(*np.full((2, 32, 32, 32), np.nan))


def test_options_for_a_context_that_is_already_open_are_refused(standalone):
    with pytest.raises(InputError, match="already open, so 'core' cannot apply"):
        run_loadable(standalone, {}, core=1)


def test_a_stale_manifest_is_refused(tmp_path):
    path = sample().save(tmp_path / "sum é.dla")
    path.write_bytes(bytes(sample("int8")))
    with pytest.raises(InputError, match="stale"):
        Context(path)


def test_use_after_close_raises_and_close_may_be_repeated(context):
    context.close()
    context.close()
    uses = [context.submit, context.submit_async, context.submit_newest, context.submit_packed, context.trace]
    for use in uses:
        with pytest.raises(ClosedError, match="closed"):
            use(A, B)


def test_a_context_cannot_be_copied(standalone):
    with pytest.raises(InputError, match="path instead"):
        copy.copy(standalone)


def test_bare_int8_needs_every_scale_from_a_dict_or_a_cache(tmp_path):
    content, scales = bytes(sample("int8")), {"inputA": 0.5, "inputB": 0.5, "output": 0.5}
    for wrong in (None, {"inputA": 1, "inputB": 1}, {**scales, "output": 0}, {**scales, "output": "one"}):
        with pytest.raises(InputError, match="scale"):
            Context(content, device="virtual", scales=wrong)
    (tmp_path / "cache").write_bytes(format_cache(scales))
    for source in (scales, tmp_path / "cache"):
        with Context(content, device="virtual", scales=source) as context:
            same(context.submit({"inputA": A / 2, "inputB": B / 2}), (A + B) / 2)


def test_scales_that_contradict_the_manifest_are_refused():
    Context(sample("int8"), device="virtual", scales={"output": 1.0}).close()
    with pytest.raises(InputError, match="built with the scale 1, not 2"):
        Context(sample("int8"), device="virtual", scales={"output": 2.0})


@pytest.mark.parametrize("side", ["inputs", "outputs"])
@pytest.mark.parametrize(
    "change",
    [
        {"nchw": (1, 1, 32, 1024)},
        {"nchw": (1, 16, 64, 32)},
        {"nchw": (2, 16, 32, 32)},
        {"format": "dla_linear"},
        {"format": "chw32", "precision": "int8", "scale": 1.0},
        {"device_name": "other"},
    ],
)
def test_a_manifest_that_disagrees_with_the_loadable_is_refused(side, change):
    (part,) = sample().manifest.parts
    first, *rest = getattr(part, side)
    lying = with_manifest(sample(), parts=(replace(part, **{side: (replace(first, **change), *rest)}),))
    with pytest.raises(InputError, match="manifest"):
        Context(lying, device="virtual")


def test_a_manifest_that_binds_one_tensor_twice_is_refused():
    (part,) = sample().manifest.parts
    with pytest.raises(InputError, match="cuDLA reports"):
        Context(with_manifest(sample(), parts=(replace(part, inputs=part.inputs[:1] * 2),)), device="virtual")


@pytest.mark.parametrize(
    ("tensor", "nchw", "shape", "axes"),
    [
        (0, (1, 33, 32, 32), (1, 33, 32, 32), (0, 1, 2, 3)),
        (2, SHAPE, SHAPE, (0, 1, 2, 3)),
        (0, SHAPE, (1, 32, 32, 31), (0, 1, 2, 3)),
        (0, SHAPE, SHAPE, (0, 1, 2, 7)),
    ],
)
def test_native_code_itself_refuses_a_tensor_that_reaches_outside_its_buffer(tensor, nchw, shape, axes):
    packer = make_packer(Layout.of("chw16", "fp16", nchw), None)
    module = _native.Module(driver.cudla("virtual"), bytes(sample()), 0, True, 1.0, False)

    def open_runner():
        bound = _native.BoundTensor(tensor, packer, shape, axes, None, np.dtype("f4"), None)
        _native.Runner.standalone(module, [bound], [], False, driver.nvsci("virtual"), 1, False, False)

    with pytest.raises(DlaError, match="does not fit"):
        open_runner()
    module.close()


def test_an_array_that_was_never_packed_is_refused_though_its_size_is_right(standalone):
    a, b = pair()
    assert a.nbytes == standalone.inputs[0].size
    for arrays in ((a, b), (a[0], b[0])):
        with pytest.raises(InputError, match="does not look packed"):
            standalone.submit_packed(*arrays)


def test_a_stray_name_in_out_is_named_alone(standalone):
    with pytest.raises(InputError, match="out names 'sum', but the model's outputs are 'output'"):
        standalone.submit(*pair(), out={"sum": None})
