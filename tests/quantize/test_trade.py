"""Accuracy is bought with estimated milliseconds: unasked, within `max_ms`, or up to `max_drop`."""

import functools

import numpy as np
import pytest

from dla_toolkit import build_loadable, estimate
from dla_toolkit.compiler.quantize.calibration.sample_split import SampleSplit
from dla_toolkit.errors import DoesNotFitError, InputError
from tests.quantize import nets
from tests.quantize.nets import SAME
from tests.tiny import Tiny

SHAPE = (3, 16, 16)
DATA = nets.data(12, shape=SHAPE)


@functools.cache
def two_fragile_pairs():
    """FP16 mends the first for little time, and the second, which is far less fragile, for much."""
    net = Tiny()
    x = net.conv(net.input(1, *SHAPE), 4)
    uneven, undoing = nets.uneven_conv(net, x, spread=60)
    x = net.conv(net.Conv(uneven, undoing), 64)
    uneven, undoing = nets.uneven_conv(net, x, channels=64, spread=8)
    return nets.finish(net, net.conv(net.Conv(uneven, undoing), 4))


def build(model=None, **options):
    options = {"calibration_data": DATA, "repair": False, **options}
    return build_loadable(model or two_fragile_pairs(), target="virtual", precision="int8", **options)


def error(loadable):
    return loadable.manifest.int8.figure.drop


def test_max_ms_buys_the_best_bargain_first_and_is_never_exceeded(caplog):
    plain = build()
    plain_ms = estimate(plain).dla_ms
    with caplog.at_level("INFO", "dla_toolkit"):
        some, much = (build(max_ms=times * plain_ms) for times in (1.2, 10))
    assert plain_ms < estimate(some).dla_ms <= 1.2 * plain_ms < estimate(much).dla_ms
    assert error(much) < error(some) / 2 < error(plain) / 4
    assert some.manifest.int8.ms == pytest.approx(estimate(some).dla_ms)
    assert "Estimated ms  Points lost" in caplog.text
    assert caplog.text.count("chosen") == 2


def test_max_drop_takes_the_fastest_that_holds_and_says_when_it_cannot_tell(caplog):
    loose, tight = (build(max_drop=points).manifest.int8 for points in (50, error(build()) / 2))
    assert (loose.fp16_layers, loose.ms) == ([], loose.plain_ms)
    assert tight.figure.drop <= error(build()) / 2
    assert (tight.figure.is_held_out, tight.figure.samples) == (True, 2)
    assert tight.ms == min(point.ms for point in tight.trade if point.drop <= error(build()) / 2) < 1.2 * tight.plain_ms
    assert "too few to tell" in caplog.text


def test_limits_that_cannot_be_met_are_refused():
    plain_ms = estimate(two_fragile_pairs(), precision="int8").dla_ms
    with pytest.raises(DoesNotFitError, match="fastest INT8 build takes"):
        build(max_ms=0.9 * plain_ms)
    with pytest.raises(DoesNotFitError, match="Even with every layer"):
        build(max_drop=0)
    with pytest.raises(DoesNotFitError, match="Within max_ms"):
        build(max_drop=0.05, max_ms=1.01 * plain_ms)
    with pytest.raises(DoesNotFitError, match="more than max_ms"):
        build(min_sqnr=45, max_ms=1.01 * plain_ms)


@pytest.mark.parametrize("options", [{"max_ms": 0}, {"max_ms": np.nan}, {"max_drop": -1}, {"max_drop": "some"}])
def test_limits_that_mean_nothing_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        build(**options)


def test_limits_need_int8_and_a_drop_needs_data(tmp_path):
    with pytest.raises(InputError, match="max_ms applies to INT8 only"):
        build_loadable(nets.residual(), max_ms=3)
    cache = nets.write_cache(tmp_path, nets.RESIDUAL_SCALES)
    with pytest.raises(InputError, match="calibration_data="):
        build(nets.residual(), calibration_data=None, calibration_cache=cache, max_drop=1)


def test_a_poor_build_spends_up_to_15_percent_unasked_and_on_int8_cures_first():
    net = Tiny()
    x = net.input(1, *SHAPE)
    for _ in range(5):
        uneven, undoing = nets.uneven_conv(net, x, spread=30)
        x = net.Conv(nets.silu(net, uneven), undoing)
    model = nets.finish(net, net.conv(x, 4, 3, **SAME))
    plain, mended = build(model, accept_loss=True), build(model, repair=True)
    record = mended.manifest.int8
    assert (bool(record.restructured_layers), record.fp16_layers) == (True, [])
    assert estimate(mended).dla_ms <= 1.15 * estimate(plain).dla_ms
    assert error(mended) < error(plain) / 2


@pytest.mark.parametrize("confirms", [False, True])
@pytest.mark.parametrize("capacity", [4, 32, 64])
def test_samples_that_judge_are_never_fitted_and_those_that_confirm_never_choose(capacity, confirms):
    for count in range(6, SampleSplit.most_kept(capacity, confirms=confirms) + 1):
        split = SampleSplit.of(list(range(count)), capacity, confirms=confirms)
        assert split.fitted + split.held_out == list(range(count))
        assert set(split.fitted).isdisjoint(split.judging + split.choosing)
        assert not confirms or set(split.judging).isdisjoint(split.choosing)
