"""Scales from data, from a calibration cache, and from nowhere."""

import logging
import math
import tracemalloc

import numpy as np
import pytest

import dla_toolkit
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.calibration_cache import read_cache
from dla_toolkit.onnx_session import open_session
from tests.quantize import nets
from tests.quantize.nets import (
    RESIDUAL_SCALES,
    data,
    error_db,
    named,
    plans,
    quantized,
    residual,
    scales_of,
    write_cache,
)


def without(*names):
    return {name: scale for name, scale in RESIDUAL_SCALES.items() if name not in names}


def test_no_source_of_scales_is_refused():
    with pytest.raises(InputError, match=r"tensor 'x'.*calibration_data="):
        plans(residual())


@pytest.mark.parametrize("option", ["calibration_data", "calibration_cache"])
def test_a_mistyped_path_is_refused(option, tmp_path):
    with pytest.raises(InputError, match="mistyped"):
        plans(residual(), **{option: tmp_path / "mistyped"})


@pytest.mark.parametrize(("value", "message"), [(0, "zero on all"), (math.nan, "NaN"), (math.inf, "infinite")])
def test_data_that_gives_no_range_is_refused(value, message):
    with pytest.raises(InputError, match=f"'x'.*{message}"):
        plans(residual(), calibration_data=np.full_like(data(), value))


@pytest.mark.parametrize("count", [1, 2, 5, 80])
def test_any_number_of_samples_from_an_iterator(count):
    job = quantized(residual(), calibration_data=iter(data(count)))
    float_plan, plan = job.float_plan, job.plan
    assert job.records.int8.samples == count
    assert len(job.samples.held_out) == {1: 1, 2: 2, 5: 1, 80: 16}[count]
    assert error_db(float_plan, plan, data(count)[:8]) > 25


@pytest.mark.slow
def test_every_sample_counts_and_memory_does_not_grow():
    def alike(seed):
        return data(1, seed) / np.abs(data(1, seed)).max()

    def peak_bytes(count):
        stream = (alike(seed) * (5 if seed == count // 2 else 1) for seed in range(count))
        tracemalloc.start()
        plan = plans(residual(), calibration_data=stream, repair=False)[1]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert scales_of(plan)["x"] == pytest.approx(5 / 127)
        return peak

    peak_bytes(20)
    assert peak_bytes(400) < peak_bytes(40) + 100 * data(1).nbytes


def test_a_layer_that_never_fires_gets_a_range_that_would_hold_it_if_it_did():
    net, x = nets.start()
    dead = named(net.Relu(net.Conv(x, np.ones((4, 3, 1, 1), np.float32), np.full(4, -2, np.float32))), "dead")
    model = nets.finish(net, net.Add(net.conv(dead, 4), net.conv(x, 4)))
    job = quantized(model, calibration_data=-np.abs(data()))
    float_plan, plan = job.float_plan, job.plan
    assert job.records.int8.fp16_layers == []
    assert scales_of(plan)["dead"] >= 3 * scales_of(plan)["x"] * 0.7
    assert error_db(float_plan, plan, -np.abs(data())) > 25


def test_a_cache_is_kept_to_the_bit(tmp_path):
    cache = write_cache(tmp_path, {**RESIDUAL_SCALES, "before_stem": math.inf, "(Unnamed Layer* 3)_output": 0})
    assert scales_of(plans(residual(), calibration_cache=cache)[1]) == {
        n: read_cache(cache)[n] for n in RESIDUAL_SCALES
    }


@pytest.mark.parametrize("scale", [0, -1, math.nan, math.inf])
def test_a_bad_scale_that_is_needed_is_refused(scale, tmp_path):
    with pytest.raises(InputError, match="'joined'"):
        plans(residual(), calibration_cache=write_cache(tmp_path, {**RESIDUAL_SCALES, "joined": scale}))


@pytest.mark.parametrize("samples", [None, data()])
def test_another_models_cache_is_refused(samples, tmp_path):
    cache = write_cache(tmp_path, {"x": 0.1, "conv1": 0.1, "res2a": 0.1, "prob": 0.1})
    with pytest.raises(InputError, match=r"'stem'.*another model"):
        plans(residual(), calibration_cache=cache, calibration_data=samples)


def test_real_caches_serve_a_model_with_their_names_and_no_other(shared_data):
    for path in sorted((shared_data / "calibration").glob("*.cache")):
        with pytest.raises(InputError, match="another model"):
            plans(residual(), calibration_cache=path)
        usable = {n: s for n, s in read_cache(path).items() if 0 < s < math.inf and s != 1}
        names = list(usable)[-3:]
        net, x = nets.start()
        x.name = names[0]
        model = nets.finish(net, named(net.conv(named(net.Relu(net.conv(x, 4)), names[1]), 4), names[2]))
        plan = plans(model, calibration_cache=path, accept_loss=True)[1]  # The weights are not the cache's.
        assert scales_of(plan) == {name: usable[name] for name in names}


def test_unequal_tied_scales_take_the_largest(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    scales = scales_of(
        plans(residual(), calibration_cache=write_cache(tmp_path, {**RESIDUAL_SCALES, "branch": 0.5}))[1]
    )
    assert scales["stem"] == scales["pooled"] == scales["branch"] == 0.5
    assert "'stem', 'pooled' take the largest" in caplog.text


def test_gaps_are_derived_where_that_is_sound(tmp_path):
    job = quantized(residual(), calibration_cache=write_cache(tmp_path, {**without("stem"), "branch": 1.0}))
    plan = job.plan
    assert job.records.int8.fp16_layers == []
    assert scales_of(plan)["branch"] == pytest.approx(0.1)


def test_other_gaps_stay_in_fp16_or_are_filled_from_data(tmp_path, caplog):
    cache = write_cache(tmp_path, without("y"))
    job = quantized(residual(), calibration_cache=cache)
    plan = job.plan
    assert (plan.parts[0].outputs[0].precision, job.records.int8.fp16_layers) == ("fp16", ["y_layer"])
    assert "'y' has no scale" in caplog.text
    with pytest.raises(InputError, match="'y' has no scale"):
        plans(residual(), calibration_cache=cache, output_format="chw32")
    job = quantized(residual(), calibration_cache=cache, calibration_data=data())
    float_plan, plan = job.float_plan, job.plan
    assert (plan.parts[0].outputs[0].precision, scales_of(plan)["joined"]) == ("int8", np.float32(0.06))
    assert error_db(float_plan, plan) > 20


def test_a_scale_is_never_copied_onto_an_output(tmp_path):
    net, x = nets.start()
    model = nets.finish(net, net.GlobalAveragePool(named(net.conv(x, 4), "features")))
    plan = plans(model, calibration_cache=write_cache(tmp_path, {"x": 0.03, "features": 0.03}))[1]
    assert plan.parts[0].outputs[0].precision == "fp16"


def test_names_survive_the_rewrites(tmp_path):
    net, x = nets.start()
    before = named(net.batch_norm(named(net.conv(x, 8, 3), "folded")), "before")
    pooled = named(net.GlobalAveragePool(named(net.HardSwish(before), "swish")), "pooled")
    model = nets.finish(net, named(net.Gemm(named(net.Flatten(pooled), "flat"), net.weights(8, 20)), "y"))
    scales = {"x": 0.03, "folded": 9, "before": 0.04, "swish": 0.04, "pooled": 0.04, "flat": 0.04, "y": 0.02}
    job = quantized(model, calibration_cache=write_cache(tmp_path, scales))
    float_plan, plan = job.float_plan, job.plan
    assert job.records.int8.fp16_layers == []
    assert plan.parts[0].outputs[0].scale == np.float32(0.02)
    assert error_db(float_plan, plan) > 20


@pytest.mark.parametrize(("jetpack", "version"), [("6.0", 8600), ("6.2", 100300)])
def test_prepares_cache_is_headed_for_the_targets_tensorrt(jetpack, version, tmp_path):
    options = {"precision": "int8", "calibration_data": data(2), "repair": False, "jetpack": jetpack}
    folder = dla_toolkit.prepare(residual(), tmp_path / "prepared", **options)
    assert (folder / "calibration.cache").read_text().startswith(f"TRT-{version}-EntropyCalibration2\n")


@pytest.mark.parametrize("options", [{}, {"repair": False}, {"min_sqnr": 40}])
def test_an_output_of_rank_0(options):
    net, x = nets.start()
    model = nets.finish(net, net.ReduceMean(net.Relu(net.conv(x, 8, 3)), keepdims=0))
    loadable = dla_toolkit.build_loadable(
        model, precision="int8", calibration_data=data(), allow_host=True, target="virtual", **options
    )
    with dla_toolkit.Context(loadable, device="virtual") as context:
        result = context.submit(data(1))
    assert np.shape(result) == ()
    assert result == pytest.approx(open_session(model.SerializeToString()).run(None, {"x": data(1)})[0], rel=0.03)


def test_prepares_cache_suits_the_original_though_channels_were_equalized(tmp_path):
    net, x = nets.start()
    uneven, undoing = nets.uneven_conv(net, x, spread=10)
    model = nets.finish(net, net.Conv(named(net.Relu(uneven), "uneven"), undoing))
    folder = dla_toolkit.prepare(model, tmp_path / "prepared", precision="int8", calibration_data=data())
    (cache,) = folder.glob("*.cache")
    assert {"uneven", "uneven/rescaled"} <= read_cache(cache).keys()
    plain_db = error_db(*plans(model, calibration_data=data(), repair=False))
    assert error_db(*plans(model, calibration_cache=cache)) > plain_db - 2
