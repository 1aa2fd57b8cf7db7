"""The compiler's choices that the cost model makes: I/O formats, and what crosses to the DLA."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dla_toolkit import build_loadable
from dla_toolkit.compiler import cost
from dla_toolkit.compiler.precision_policy import PrecisionPolicy
from dla_toolkit.compiler.timing.layers import layers_of
from dla_toolkit.compiler.timing.model import FITTED, LEAST, MOST, Clocks, WorkTable
from tests.compiler.exports import fit, operators, parts_of
from tests.tiny import Tiny


def wide(net, x, channels=64):
    return net.conv(x, channels, 3, pads=[1] * 4)


def start(side=64):
    net = Tiny()
    return net, wide(net, net.input(1, 64, side, side))


@given(st.integers(1, 96), st.integers(1, 40), st.sampled_from(["int8", "fp16"]))
def test_the_plausible_times_are_those_of_each_set_of_parameters(channels, side, precision):
    net = Tiny()
    nodes = list(net.model(net.Sigmoid(net.conv(net.input(1, 8, side, side), channels, 1))).graph)
    layers = layers_of(nodes, PrecisionPolicy(precision))
    times = cost.plausible_ms(layers)
    assert times[0] == pytest.approx(cost.layers(nodes, precision))
    for end in (LEAST, MOST):
        for name in FITTED._fields:
            alone = WorkTable(layers).times(Clocks(614.4), FITTED._replace(**{name: getattr(end, name)})).total.sum()
            assert np.isclose(times, alone).any()


def test_a_choice_must_win_under_all_plausible_parameters():
    net = Tiny()
    x = net.input(1, 64, 16, 16)
    halves = [net.conv(x, 32, 1), net.conv(x, 32, 1)]
    whole, long = net.conv(x, 64, 1), net.conv(x, 64, 3, pads=[1] * 4)
    net.model(*halves, whole, long)
    two, one, larger = ([value.producer() for value in values] for values in (halves, [whole], [long]))
    assert cost.is_faster(one, two, "int8")
    assert not cost.is_faster(two, one, "int8")
    assert not cost.is_faster(one, one, "int8")
    # One pass for two, with more arithmetic: that depends on what a pass costs.
    assert cost.layers(larger, "int8") < cost.layers(two, "int8")
    assert not cost.is_faster(larger, two, "int8")


@pytest.mark.parametrize(
    ("channels", "side", "expected"),
    [(1, 128, "dla_linear"), (2, 256, "dla_linear"), (1, 32, "chw16"), (72, 64, "chw16"), (1000, 1, "chw16")],
)
def test_an_output_is_planar_only_where_that_pays_for_its_reformatting(channels, side, expected):
    net = Tiny()
    model = net.model(net.conv(net.input(1, 16, side, side), channels, 1))
    assert build_loadable(model, target="virtual").manifest.parts[0].outputs[0].format == expected


@pytest.mark.parametrize(("side", "expected"), [(64, "DHD"), (6, "DH")])
def test_a_further_loadable_must_save_more_than_its_crossing(side, expected):
    """At either size, it has far more than a hundredth of the work."""
    net, x = start(16)
    y = net.Floor(wide(net, x))
    y = net.Resize(y, None, None, np.int64([1, 64, side, side]), mode="cubic")
    assert parts_of(fit(net.model(wide(net, y)), allow_host=True, precision="int8")) == expected


def test_a_softmax_next_to_the_host_goes_there():
    net, x = start()
    plan = fit(net.model(wide(net, net.Floor(net.Softmax(x, axis=1)))), allow_host=True)
    assert parts_of(plan) == "DHD"
    assert "Softmax" in operators(plan.parts[1].model)


def test_an_activation_next_to_the_host_stays():
    net, x = start()
    plan = fit(net.model(wide(net, net.Relu(net.Floor(net.Sigmoid(x))))), allow_host=True)
    assert operators(plan.parts[1].model) == ["Floor"]
