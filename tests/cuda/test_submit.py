"""GPU arrays through a Context on the virtual DLA, ordered on the real driver's streams or on the double's."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir
import pytest

from dla_toolkit import DeviceError, InputError, Pool, build_loadable, cuda, virtual
from dla_toolkit.errors import ClosedError, RingFullError
from tests.cuda.arrays import addends, arrange, on_gpu
from tests.tiny import Tiny

NAP_S = 0.2


def build(net, *outputs, **options):
    return build_loadable(ir.to_proto(net.model(*outputs)), target="virtual", **options)


class InterfaceOnly:
    """An array that says, through the CUDA array interface alone, which stream is still writing it."""

    def __init__(self, array, stream):
        self.array = array
        self.__cuda_array_interface__ = {**array.__cuda_array_interface__, "stream": stream.handle}


def written_late(values, stream):
    array, source = on_gpu([np.zeros_like(values), values])
    stream.sleep(NAP_S)
    array.buffer.copy_from(source.buffer, stream)
    array.source = source
    return array


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_the_sample_adds_exactly_again_and_again(open_hybrid, precision):
    context = open_hybrid(build_loadable(precision=precision, target="virtual"), depth=2)
    results = [context.submit(*on_gpu(addends(seed))) for seed in range(5)]
    for seed, result in enumerate(results):
        assert (result.shape, result.dtype) == ((1, 32, 32, 32), np.float16)
        np.testing.assert_array_equal(result.to_host(), addends(seed).sum(0))


def test_names_strides_a_missing_batch_and_out_work_as_on_the_host(adder):
    a, b = addends()
    out = arrange("cropped", a.shape, "float16").upload()
    feeds = {"inputB": arrange("channels_last", b.shape, "float64").upload(b), "inputA": cuda.GpuArray.from_host(a[0])}
    assert adder.submit(feeds, out=out) is out
    out.assert_holds(a + b)


@pytest.mark.slow
@pytest.mark.parametrize("formats", [{}, {"input_format": "dla_linear", "output_format": "dla_linear"}])
def test_a_model_with_reshapes_at_its_edges_gives_the_hosts_bits(open_hybrid, formats):
    net = Tiny()
    features = net.conv(net.Transpose(net.input(2, 9, 11, 5), perm=[0, 3, 1, 2]), 6, kernel=3)
    rows = net.Reshape(net.Transpose(net.Relu(features), perm=[0, 2, 3, 1]), [2, 63, 6])
    context = open_hybrid(build(net, rows, net.conv(features, 20), **formats))
    values = np.random.default_rng(0).standard_normal((2, 9, 11, 5), np.float32)
    for result, expected in zip(context.submit(*on_gpu([values])), context.submit(values), strict=True):
        assert expected.any()
        np.testing.assert_array_equal(result.to_host(), expected, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "channels", "shape"), [("bgr", 3, (16, 24, 3)), ("grey", 1, (16, 24))])
def test_camera_frames_give_the_hosts_bits(open_hybrid, kind, channels, shape):
    net = Tiny()
    context = open_hybrid(build(net, net.conv(net.input(1, channels, 16, 24), 4, 3), image_input=kind, mean=0.4))
    random = np.random.default_rng(0)
    for values in (random.integers(0, 256, shape, np.uint8), random.random((1, channels, 16, 24), np.float32)):
        np.testing.assert_array_equal(context.submit(*on_gpu([values])).to_host(), context.submit(values))
    with pytest.raises(InputError, match="uint8 frames of input"):
        context.submit(cuda.GpuArray((1, 16, 25, 2), "uint8"))


def test_results_are_ordered_on_the_stream_without_a_wait(adder):
    a, b = addends()
    adder.submit(*on_gpu([b, b]))
    with cuda.Stream() as stream, cuda.PinnedBuffer(a.size * 2) as seen, virtual.configured(task_time_s=NAP_S):
        future = adder.submit_async(*on_gpu([a]), written_late(b, stream), stream=stream)
        seen.copy_from(future.outputs.buffer, stream)
        stream.synchronize()
        np.testing.assert_array_equal(seen.host.view(np.float16), (a + b).ravel())
    assert future.result() is future.outputs


def test_the_stream_of_the_array_interface_is_waited_for(adder):
    a, b = addends()
    adder.submit(*on_gpu([b, b]))
    with cuda.Stream() as producer:
        result = adder.submit(*on_gpu([a]), InterfaceOnly(written_late(b, producer), producer))
    np.testing.assert_array_equal(result.to_host(), a + b)


def test_a_result_feeds_the_next_submit_on_another_stream(adder):
    a, b = addends()
    inputs = on_gpu([a.astype("f2"), b.astype("f2")])
    adder.submit(*inputs)
    with cuda.Stream() as first, cuda.Stream() as second:
        first.sleep(NAP_S)
        middle = adder.submit_async(*inputs, stream=first).outputs
        np.testing.assert_array_equal(adder.submit(middle, inputs[0], stream=second).to_host(), a + b + a)


def test_inputs_live_until_they_are_packed_and_no_longer(adder):
    inputs = on_gpu(addends())
    alive = weakref.ref(inputs[0])
    with cuda.Stream() as stream, virtual.configured(paused=True):
        future = adder.submit_async(*inputs, stream=stream)
        del inputs
        assert alive()
    np.testing.assert_array_equal(future.result().to_host(), addends().sum(0))
    gc.collect()
    assert not alive()


def test_threads_mix_host_and_gpu_arrays_on_both_cores(cuda_driver, sample):
    def work(seed):
        with cuda.Stream() as stream:
            for values in map(addends, range(seed, seed + 6)):
                result = pool.submit(*on_gpu(values), stream=stream).to_host() if seed % 2 else pool.submit(*values)
                np.testing.assert_array_equal(result, values.sum(0))

    with Pool(sample, mode="hybrid", device="virtual", depth=2) as pool, ThreadPoolExecutor(4) as threads:
        list(threads.map(work, [0, 11, 21, 31]))


def test_a_graph_stream_replays_with_new_values(adder):
    inputs, out = on_gpu(addends()), cuda.GpuArray((1, 32, 32, 32), "float16")
    with cuda.GraphStream() as stream:
        for seed in range(1, 7):
            sources = on_gpu(addends(seed))
            for array, source in zip(inputs, sources, strict=True):
                array.buffer.copy_from(source.buffer, stream)
            adder.submit(*inputs, out=out, stream=stream)
            np.testing.assert_array_equal(out.to_host(), addends(seed).sum(0))


def test_the_steady_state_makes_no_host_copy_no_buffer_and_no_graph(cuda_double, adder):
    inputs, out = on_gpu(addends()), cuda.GpuArray((1, 32, 32, 32), "float16")
    with cuda.GraphStream() as stream:
        adder.submit(*inputs, out=out, stream=stream)
        cuda_double.reset()
        adder.submit(*inputs, out=out, stream=stream)
    assert cuda_double.calls("cuGraphLaunch") == 2
    for call in ("cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuMemAlloc", "cuLaunchKernel", "cuStreamBeginCapture"):
        assert cuda_double.calls(call) == 0, call


def test_packing_can_be_captured_but_a_task_cannot(adder):
    inputs, packed = on_gpu(addends()), cuda.GpuArray((65536,), "uint8")
    expected = cuda.pack(inputs[0], "chw16").to_host()
    with cuda.Stream() as stream:
        with stream.capture() as graph:
            cuda.pack(inputs[0], "chw16", out=packed, stream=stream)
            with pytest.raises(InputError, match="refuses tasks under capture"):
                adder.submit(*inputs, stream=stream)
        del inputs  # The graph keeps them.
        graph.launch(stream)
        stream.synchronize()
    np.testing.assert_array_equal(packed.to_host(), expected)


def test_a_fault_reaches_its_future_and_those_behind_it(adder):
    virtual.configure(fault_poisons_cuda=False, task_time_s=0.05)
    feeds = [on_gpu(addends(seed)) for seed in range(3)]
    virtual.fail_task(after=1)
    futures = [adder.submit_async(*inputs) for inputs in feeds]
    with pytest.raises(DeviceError, match="cudlaErrorDlaErr"):
        futures[1].result()
    np.testing.assert_array_equal(futures[0].result().to_host(), addends(0).sum(0))
    assert futures[2].exception()


def test_a_refused_task_gives_no_outputs_at_all(open_hybrid, sample):
    context = open_hybrid(sample, depth=1)
    out = context.submit(*on_gpu(addends(0)))
    context.submit(*on_gpu(addends(1)))
    virtual.fail_call("cudlaSubmitTask", 7)
    with pytest.raises(DeviceError, match="cudlaSubmitTask"):
        context.submit_async(*on_gpu(addends(2)), out=out)
    np.testing.assert_array_equal(out.to_host(), addends(0).sum(0))


def test_error_911_reaches_gpu_submits_of_every_context(cuda_double, sample, open_hybrid):
    first, second = open_hybrid(sample), open_hybrid(sample, core=1)
    inputs = on_gpu(addends())
    virtual.fail_task()
    for context in (first, second, first):
        with pytest.raises(DeviceError, match=r"\(911\)") as raised:
            context.submit(*inputs)
        assert raised.value.restart_required
    cuda_double.reset()


def test_a_full_ring_can_refuse_to_wait(open_hybrid, sample):
    context, inputs = open_hybrid(sample, depth=1), on_gpu(addends())
    out = context.submit(*inputs)
    with virtual.configured(paused=True):
        future = context.submit_async(*inputs, out=out)
        with pytest.raises(RingFullError):
            context.submit_async(*inputs, out=out, block=False)
    assert future.result() is out


def test_bad_arrays_are_refused_and_take_no_slot(open_hybrid, sample):
    context, (a, b) = open_hybrid(sample, depth=1), on_gpu(addends())
    for message, arrays, options in [
        ("not both", (a, addends()[1]), {}),
        ("not on the GPU", addends(), {"stream": 0}),
        ("must be 1x32x32x32", (a, cuda.GpuArray((1, 32, 32, 31), "float32")), {}),
        ("uint8, but real values", (a, cuda.GpuArray(a.shape, "uint8")), {}),
        ("out for 'output' must be", (a, b), {"out": cuda.GpuArray((32, 32), "float16")}),
        ("not on the GPU", (a, b), {"out": np.zeros(a.shape, np.float16)}),
    ]:
        with pytest.raises(InputError, match=message):
            context.submit(*arrays, **options)
    assert context.submit(a, b).to_host().any()
    context.close()
    with pytest.raises(ClosedError):
        context.submit(a, b)


def test_arrays_of_another_device_are_refused(cuda_double, adder):
    here, there = (cuda.GpuArray((1, 32, 32, 32), "float32", device) for device in (0, 1))
    with pytest.raises(InputError, match="open it with cuda_device"):
        adder.submit(there, there)
    with pytest.raises(InputError, match="is on CUDA device 1"):
        adder.submit(here, there)


def test_what_cannot_take_gpu_arrays_says_so(open_hybrid, sample):
    with pytest.raises(InputError, match="cannot be dropped"):
        open_hybrid(sample).submit_newest(*on_gpu(addends()))
    with pytest.raises(InputError, match='mode="hybrid"'):
        open_hybrid(sample, mode="standalone").submit(*on_gpu(addends()))


def test_nothing_leaks(cuda_double, sample, open_hybrid):
    cuda.pack(cuda.GpuArray((1, 32, 32, 32), "float32"), "chw16").to_host()
    before = cuda_double.live()
    with open_hybrid(sample) as context, cuda.GraphStream() as stream:
        context.submit(*on_gpu(addends()), stream=stream)
    del stream
    assert all(count <= before[kind] for kind, count in cuda_double.live().items())
