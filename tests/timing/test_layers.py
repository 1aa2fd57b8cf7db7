"""Hardware layers and their work, against counts made by hand."""

import numpy as np
import pytest

from dla_toolkit.compiler import pipeline
from dla_toolkit.compiler.estimating import predicted_layers
from dla_toolkit.compiler.timing.model import FITTED, LEAST, MOST, Clocks, HardwareLayer, Parameters, WorkTable
from dla_toolkit.errors import InputError
from tests.stages import run_until
from tests.tiny import Tiny


def layers_of(model, precision="int8", **options):
    blocked = "chw32" if precision == "int8" else "chw16"
    if "layer_precision" not in options:
        options = {"input_format": blocked, "output_format": blocked, **options}
    return predicted_layers(run_until(pipeline.judge, model, precision=precision, **options))


def operators(layers):
    return [layer.operators for layer in layers]


@pytest.mark.parametrize(
    ("precision", "channels", "kernels", "group", "unit", "work"),
    [
        ("int8", 64, 128, 1, "int8_conv", 6 * 10 * 9 * 64 * 128),
        ("int8", 8, 65, 1, "int8_conv", 6 * 10 * 9 * 64 * 128),
        ("int8", 128, 128, 32, "int8_conv", 6 * 10 * 9 * 64 * 128),
        ("int8", 64, 128, 4, "int8_conv", 6 * 10 * 9 * 4 * 64 * 64),
        ("int8", 40, 40, 40, "int8_depthwise", 6 * 10 * 9 * 64),
        ("fp16", 8, 40, 1, "fp16_conv", 6 * 16 * 9 * 32 * 64),
        ("fp16", 64, 64, 64, "fp16_conv", 6 * 16 * 9 * 64 * 32),
    ],
)
def test_a_convolution_pays_for_its_padding(precision, channels, kernels, group, unit, work):
    net = Tiny()
    (layer,) = layers_of(net.model(net.conv(net.input(1, channels, 8, 12), kernels, 3, group)), precision)
    assert (layer.unit, layer.work) == (unit, work)
    assert layer.weight_bytes == 9 * kernels * channels // group * (1 if precision == "int8" else 2)


def test_pixels_fold_into_one_step_and_planes_need_a_copy():
    def layers(input_format):
        net = Tiny()
        return layers_of(net.model(net.conv(net.input(1, 3, 66, 66), 64, 3)), input_format=input_format)

    (pixels,), (reformat, planar) = layers("dla_hwc4"), layers("dla_linear")
    assert (pixels.work, planar.work) == (64 * 64 * 64 * 64, 9 * 64 * 64 * 64 * 64)
    assert (reformat.operators, reformat.work) == ("Reformat", 66 * 66 * 32)


@pytest.mark.parametrize(
    ("precision", "expected"),
    [
        ("int8", ["Conv+Sigmoid+Mul", "Conv+Add+Relu"]),
        ("fp16", ["Conv", "Sigmoid", "Mul", "Conv", "Add+Relu"]),
    ],
)
def test_only_int8_convolutions_fuse(precision, expected):
    net = Tiny()
    linear = net.conv(net.input(1, 32, 8, 8), 32)
    silu = net.Mul(linear, net.Sigmoid(linear))
    assert operators(layers_of(net.model(net.Relu(net.Add(net.conv(silu, 32), silu))), precision)) == expected


def test_a_result_that_another_layer_reads_is_not_fused_away():
    net = Tiny()
    linear = net.conv(net.input(1, 32, 8, 8), 32)
    assert operators(layers_of(net.model(net.Relu(linear), net.conv(linear, 32)))) == ["Conv", "Relu", "Conv"]


@pytest.mark.parametrize(("channels", "copied"), [(32, []), (16, [2 * 8 * 8 * 32])])
def test_a_concat_copies_only_off_the_atom(channels, copied):
    net = Tiny()
    x = net.input(1, 32, 8, 8)
    joined = net.Concat(net.conv(x, channels), net.conv(x, channels, 3, pads=[1] * 4), axis=1)
    layers = layers_of(net.model(net.conv(joined, 32)), speedups=False)
    assert [layer.work for layer in layers if layer.unit == "copy"] == copied


@pytest.mark.parametrize(("side", "in_dram"), [(128, 0), (129, 1)])
def test_a_tensor_of_over_half_the_sram_goes_through_dram(side, in_dram):
    net = Tiny()
    first, _ = layers_of(net.model(net.conv(net.Relu(net.conv(net.input(1, 32, side, side), 32)), 32)))
    assert first.dram_bytes == (1 + in_dram) * 32 * side * side


@pytest.mark.parametrize(("is_pruned", "sparse", "steps"), [(True, True, 1), (True, False, 2), (False, True, 2)])
def test_sparsity_needs_both_the_option_and_the_zeros(is_pruned, sparse, steps):
    net = Tiny()
    weights = net.weights(64, 128, 1, 1)
    weights[:, ::2] *= not is_pruned
    (layer,) = layers_of(net.model(net.Conv(net.input(1, 128, 4, 4), weights)), sparse=sparse)
    assert layer.work == steps * 16 * 64 * 64


def test_a_pinned_layer_is_converted_only_on_its_way_to_int8():
    net = Tiny()
    middle = net.conv(net.Relu(net.conv(net.input(1, 32, 8, 32), 32)), 32)
    last = net.conv(net.Relu(net.conv(net.Relu(middle), 32)), 32)
    layers = layers_of(net.model(last), layer_precision={each.producer().name: "fp16" for each in (middle, last)})
    assert operators(layers) == ["Conv+Relu", "Conv", "Relu", "Convert", "Conv+Relu", "Conv"]
    assert [layer.precision for layer in layers] == ["int8", "fp16", "fp16", "fp16", "int8", "fp16"]


def test_a_layers_time_by_hand():
    parameters = FITTED._replace(int8_conv=8000, pointwise=50, dram_gb_s=40, pass_cycles=1000, task_ms=0.5)
    layer = HardwareLayer(
        0, "Conv", "int8", "int8_conv", 8000 * 3_000_000, 50 * 4_000_000, 60_000_000, 40_000_000, 2, ""
    )
    # 3 ms of MACs, 4 of results and 5 of memory overlap to 6, since 27 + 64 + 125 = 216.
    assert WorkTable([layer]).ms(Clocks(1000, 1600), parameters) == pytest.approx(6 + 0.002 + 0.5)


def test_the_fitted_parameters_are_plausible():
    assert (np.array(LEAST) <= FITTED).all()
    assert (np.array(MOST) >= FITTED).all()
    assert Parameters._fields[:6] == HardwareLayer.__annotations__["unit"].__args__


@pytest.mark.parametrize("name", ["", "two words ", "line\nbreak", "7"])
def test_any_name_survives_the_manifest(name):
    layer = HardwareLayer(1, "Conv+Relu", "int8", "int8_conv", 2**40, 1, 2, 3, 4, name)
    assert HardwareLayer.from_text(layer.as_text()) == layer


@pytest.mark.parametrize("text", ["", "0 Conv int8 magic 1 1 1 1 1 a", "0 Conv int8 copy -1 1 1 1 1 a"])
def test_a_damaged_line_is_refused(text):
    with pytest.raises(InputError, match="Build again"):
        HardwareLayer.from_text(text)
