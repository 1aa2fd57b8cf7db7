"""Models that ONNX Runtime runs, and that must therefore build, or be refused with the reason."""

import numpy as np
import pytest

import dla_toolkit
from dla_toolkit.compiler.execute.plan import PlanRunner
from tests.compiler.exports import assert_same, export, feeds_for, fit, fit_and_compare, parts_of, run_original
from tests.tiny import Tiny


@pytest.mark.parametrize(
    ("layer", "gates"),
    [("every, y = GRU", 3), ("every, y, cell = LSTM", 4), ("every, state, y = LSTM", 4), ('"", y = RNN', 1)],
)
def test_a_recurrent_layer_may_have_unused_outputs(layer, gates):
    model = export(
        f"""(float[1,8,32] x) => (float[1,1,8] y) {{
            a = Conv<pads=[1,1]>(x, w)  b = BatchNormalization(a, one, one, one, one)  c = Relu(b)
            d = Transpose<perm=[2,0,1]>(c)  {layer}<hidden_size=8>(d, gw, gr)
        }}""",
        w=(32, 8, 3),
        one=np.full(32, 0.5, np.float32),
        gw=(1, 8 * gates, 32),
        gr=(1, 8 * gates, 8),
    )
    assert parts_of(fit_and_compare(model, allow_host=True)) == "DH"


@pytest.mark.parametrize(
    ("shape", "layer"),
    [
        # The last window of ceil_mode would start in the padding, and is dropped.
        ((9,), "MaxPool<kernel_shape=[2], strides=[2], pads=[1,1], ceil_mode=1>(c)"),
        ((12,), "AveragePool<kernel_shape=[2], strides=[9], ceil_mode=1>(c)"),
        ((2, 5, 5), "MaxPool<kernel_shape=[1,2,2], strides=[1,2,2], pads=[0,1,1,0,1,1], ceil_mode=1>(c)"),
        # output_shape stands for output_padding.
        ((4,), "ConvTranspose<strides=[2], output_shape=[9]>(c, two)"),
        ((2, 3, 3), "ConvTranspose<strides=[2,2,2], output_shape=[5,7,7]>(c, two)"),
        # A Resize that keeps the size is a copy.
        ((6, 7), 'Resize<mode="linear">(c, , nearly_one)'),
    ],
)
def test_a_layer_at_the_edge_of_its_attributes(shape, layer):
    model = export(
        f"(float[1,4,{','.join(map(str, shape))}] x) => (y) {{ c = Conv(x, w)  e = {layer}  y = Conv(e, w) }}",
        w=(4, 4, *[1] * len(shape)),
        two=(4, 4, *[2] * len(shape)),
        nearly_one=np.array([1, 1, 1.04, 1], np.float32),
    )
    assert parts_of(fit_and_compare(model)) == "D"


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize(
    ("pool", "sides"),
    [
        ("AveragePool<kernel_shape=[1,1], strides=[3,3], count_include_pad=1", (3, 3)),
        ("MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1]", (5, 5)),
        # In these the rows need ceil_mode, and the columns drop a window.
        ("MaxPool<kernel_shape=[3,1], strides=[2,3]", (4, 3)),
        ("AveragePool<kernel_shape=[3,2], strides=[2,2], pads=[0,1,0,1]", (4, 5)),
        ("AveragePool<kernel_shape=[3,2], strides=[2,6], pads=[0,1,0,1], count_include_pad=1", (4, 2)),
    ],
)
def test_layers_after_a_pool_that_drops_its_last_window_get_its_true_shape(pool, sides, on_host):
    """ONNX Runtime itself loads these models only from opset 22, whose inference drops that window too."""
    text = f"""(float[1,4,8,9] x) => (y, p) {{
        c = Conv(x, w)  [pool] p = {pool}, ceil_mode=1>(c)  [sum] s = Add(p, grid)  y = Conv(s, w)
    }}"""
    old, new = (export(text, opset, w=(4, 4, 1, 1), grid=sides) for opset in (13, 22))
    pins = {"pool": "fp32", "sum": "fp32"} if on_host else {}
    loadable = dla_toolkit.build_loadable(old, target="virtual", allow_host=True, layer_precision=pins)
    feeds = feeds_for(loadable.manifest.interface)
    with dla_toolkit.Context(loadable) as context:
        assert_same(dict(zip("yp", context.submit(feeds), strict=True)), run_original(new, feeds), 1e-2)


@pytest.mark.parametrize(("mode", "last"), [("nearest", "Conv(r, w)"), ("linear", "Conv(r, w)"), ("linear", "Atan(r)")])
def test_a_scale_that_float32_holds_a_little_low_gives_the_whole_size(mode, last):
    text = f'(float[1,4,10,20] x) => (y) {{ c = Conv(x, w)  r = Resize<mode="{mode}">(c, , scales)  y = {last} }}'
    model = export(text, w=(4, 4, 1, 1), scales=np.array([1, 1, 0.7, 0.9], np.float32))
    assert fit_and_compare(model, allow_host=True).interface.outputs[0].shape == (1, 4, 7, 18)
    dla_toolkit.build_loadable(model, allow_host=True, target="virtual")


@pytest.mark.parametrize("join", ["gate", "root"])
def test_a_chain_longer_than_pythons_stack(join):
    net = Tiny()
    x = net.conv(net.input(1, 3, 4, 4), 4)
    y = net.Sigmoid(x) if join == "gate" else net.conv(net.Mul(x, x), 4)
    for _ in range(500):
        y = net.Transpose(y, perm=[0, 1, 3, 2])
    assert dla_toolkit.check(net.model(net.Mul(x, y) if join == "gate" else net.Sqrt(y)), allow_host=True)


def test_a_rearrangement_too_large_for_dla_is_refused_without_tracing_it():
    net = Tiny()
    model = net.model(net.conv(net.SpaceToDepth(net.input(1, 3, 300_000, 300_000), blocksize=2), 8))
    assert not dla_toolkit.check(model)


def test_a_dilated_pool_has_the_same_padding_of_the_standard():
    pool = "MaxPool<kernel_shape=[3,3], dilations=[2,2], {}>(c)"
    text = "(float[1,4,7,7] x) => (y) {{ c = Conv(x, w)  y = {} }}"
    same, explicit = (
        export(text.format(pool.format(pads)), w=(4, 4, 1, 1)) for pads in ('auto_pad="SAME_UPPER"', "pads=[2,2,2,2]")
    )
    plan = fit(same, allow_host=True)
    feeds = feeds_for(plan.interface)
    assert_same(PlanRunner(plan)(feeds), run_original(explicit, feeds))


@pytest.mark.parametrize("shape", [[7], [1, 7]])
def test_seven_scores_are_not_taken_for_a_detectors_row(shape):
    text = "(float[1,3,8,8] x) => (y) { c = Conv(x, w)  p = GlobalAveragePool(c)  y = Reshape(p, shape) }"
    assert parts_of(fit_and_compare(export(text, w=(7, 3, 1, 1), shape=np.array(shape)))) == "D"


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ("MaxPool<kernel_shape=[5,5], strides=[2,2]>(x)", "window is larger than its padded input"),
        ("PRelu(x, slope)", "slope of 2x4x1x1 does not suit"),
        ("ConvTranspose<output_shape=[3,4]>(x, w)", "needs explicit pads"),
        ('ConvTranspose<auto_pad="SAME_UPPER", strides=[2,2], output_padding=[1,1]>(x, w)', "needs explicit pads"),
    ],
)
def test_a_layer_whose_size_runtimes_disagree_on_is_refused(layer, message):
    model = export(f"(float[1,4,4,4] x) => (y) {{ y = {layer} }}", w=(4, 4, 3, 3), slope=(2, 4, 1, 1))
    with pytest.raises(dla_toolkit.InputError, match=message):
        dla_toolkit.check(model)


def branch_for_each_rate(test):
    return export(
        f"""(float[1,16,4,W] x, int64 rate) => (float[1,?] y) {{
            f = Conv(x, w)  wide = {test}(rate, high)
            y = If(wide) <
                then_branch = a () => (float[1,?] t) {{ ft = Flatten(f)  t = MatMul(ft, m8) }},
                else_branch = b () => (float[1,?] e) {{ fe = Flatten(f)  e = MatMul(fe, m4) }}>
        }}""",
        w=(16, 16, 1, 1),
        high=np.int64(16000),
        m8=(512, 2),
        m4=(256, 2),
    )


@pytest.mark.parametrize(
    ("test", "width", "rate", "other"),
    [("Equal", 8, 16000, 8000), ("Equal", 4, 8000, 16000), ("Greater", 8, 48000, 8000), ("Less", 4, 16000, 8000)],
)
def test_a_branch_that_does_not_suit_the_shape_fails_only_if_taken(test, width, rate, other):
    model, x = branch_for_each_rate(test), np.random.default_rng(0).standard_normal((1, 16, 4, width), np.float32)
    feeds = {"x": x, "rate": np.array(rate)}
    with dla_toolkit.Context(dla_toolkit.build_loadable(model, allow_host=True, shape={"x": x.shape})) as context:
        np.testing.assert_allclose(context.submit(feeds), run_original(model, feeds)["y"], atol=0.05)
        with pytest.raises(dla_toolkit.DlaError, match="branch does not suit the shapes"):
            context.submit({"x": x, "rate": np.array(other)})


def test_a_shape_that_suits_neither_branch_is_refused():
    with pytest.raises(dla_toolkit.InputError, match="MatMul"):
        dla_toolkit.check(branch_for_each_rate("Equal"), allow_host=True, shape={"x": (1, 16, 4, 5)})


def test_weights_may_be_standardized_by_a_batch_norm_in_training_mode():
    """As PyTorch exports an NFNet's convolutions at opset 13."""
    rows = np.random.default_rng(0).uniform(0, 1, (1, 4, 27)).astype(np.float32)
    model = export(
        """(float[1,3,8,8] x) => (float[] y) {
            n, a, b, c, d = BatchNormalization(rows, one, zero, mean, variance)  k = Reshape(n, shape)  y = Conv(x, k)
        }""",
        13,
        rows=rows,
        shape=np.array([4, 3, 3, 3]),
        one=np.ones(4, np.float32),
        zero=np.zeros(4, np.float32),
        mean=rows.mean((0, 2)),
        variance=rows.var((0, 2)),
    )
    assert parts_of(fit_and_compare(model)) == "D"
