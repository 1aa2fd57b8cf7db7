"""Calibration data with outlying samples, or on another scale than the preprocessing gives."""

import numpy as np
import pytest

import dla_toolkit
from dla_toolkit.compiler.quantize.calibration.observers import Observer
from dla_toolkit.data.samples import read_samples
from dla_toolkit.errors import InputError
from tests.quantize import nets
from tests.quantize.nets import SHAPE, error_db, quantized, residual, scales_of
from tests.tiny import Tiny


def pixels(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *SHAPE)).astype(np.float32)


def build(samples, model=None, **options):
    return quantized(model or residual(), calibration_data=samples, **{"repair": False, **options})


@pytest.mark.parametrize(
    ("count", "gains", "repair"),
    [
        (32, {31: 255}, True),
        (80, {0: 255, 1: 255, 79: 1e6}, True),
        (3, {0: 255}, False),
        (40, dict.fromkeys(range(10), 255), False),
        (40, {7: 12, 20: 40, 30: 1e20}, False),
        (16, {15: 1 / 255}, True),
        (16, {0: 1 / 255, 9: 255}, False),
    ],
)
def test_outliers_are_named_and_change_nothing(count, gains, repair, caplog):
    samples = pixels(count) / 255
    clean = np.delete(samples, list(gains), axis=0)
    for index, gain in gains.items():
        samples[index] *= gain
    job, expected = build(iter(samples), repair=repair), build(clean, repair=repair)
    assert all(f"'sample {index}'" in caplog.text for index in list(gains)[:5])
    assert job.records.int8.samples == len(clean)
    assert all(0.9 < feeds["x"].max() <= 1 for feeds in job.samples.held_out)
    assert error_db(job.float_plan, job.plan, clean[:8]) > error_db(expected.float_plan, expected.plan, clean[:8]) - 2
    assert repair or scales_of(job.plan) == scales_of(expected.plan)


def test_one_bad_value_in_a_file_is_named_by_the_file(tmp_path, caplog):
    for index, sample in enumerate(nets.data(12)):
        sample[0, 3, 3] += 65535 * (index == 4)
        np.save(tmp_path / f"frame{index}.npy", sample)
    assert scales_of(build(tmp_path).plan)["x"] < 0.1
    assert "frame4.npy" in caplog.text


def test_an_outlier_takes_its_batch_with_it_in_any_input(caplog):
    net = Tiny(0)
    model = nets.finish(net, net.Add(net.conv(net.input(4, *SHAPE), 4), net.conv(net.input(4, *SHAPE), 4)))
    first, second = pixels(8) / 255, pixels(8, 1) / 255
    second[5] *= 255
    job = build((first, second), model)
    assert [binding.scale for binding in job.plan.parts[0].inputs] == pytest.approx([1 / 127] * 2)
    assert "'sample 5' reaches 255" in caplog.text
    with pytest.raises(InputError, match="Every batch"):
        build((first[4:], second[4:]), model)


def test_ordinary_samples_are_kept_though_the_choice_fell_on_outliers():
    plan = nets.float_plan(residual())
    samples = pixels(12) / 255
    (chosen,) = Observer(plan, with_histograms=False).add_all_but(read_samples(samples, plan.interface), 1)
    samples[(samples == chosen["x"]).all(axis=(1, 2, 3))] *= 255
    observer = Observer(plan, with_histograms=False)
    (kept,) = observer.add_all_but(read_samples(samples, plan.interface), 1)
    assert (kept["x"].max() <= 1, observer.count) == (True, 10)


def test_classes_observed_apart_add_up_to_the_whole():
    plan = nets.float_plan(residual())
    samples = read_samples(nets.data(70) * np.geomspace(1, 300, 70).reshape(-1, 1, 1, 1), plan.interface)
    apart, whole = (Observer(plan, with_histograms=True) for _ in range(2))
    apart.add_all(apart.add_all_but(samples, 4))
    whole.add_all(samples)
    for name, stats in whole.stats[0].items():
        for field in ("peaks", "usual_peaks", "depths", "counts", "samples"):
            np.testing.assert_array_equal(getattr(apart.stats[0][name], field), getattr(stats, field))


def test_data_of_two_scales_is_refused():
    with pytest.raises(InputError, match=r"two scales.*'sample 0'.*'sample 8'"):
        build(np.concatenate([pixels(8) / 255, pixels(8)]))


@pytest.mark.parametrize(("white", "options"), [(1, {}), (255, {}), (1, {"preprocess": "yolo"})])
@pytest.mark.parametrize("brightest", [[12] * 14 + [255] * 2, [255] * 13 + [0, 1, 9], [5, 255] * 8])
def test_dark_and_bright_pictures_are_no_outliers(brightest, white, options, caplog):
    samples = np.rint(pixels(16) * np.reshape(brightest, (-1, 1, 1, 1)) / 255) * white / 255
    job = build(samples, **options)
    assert (job.records.int8.samples, scales_of(job.plan)["x"]) == (16, pytest.approx(white / 127))
    assert "Left out" not in caplog.text


SIGNED, RAW = {"mean": 0.5, "std": 0.5}, {"std": 1 / 255}


@pytest.mark.parametrize(
    ("gain", "offset", "options"),
    [
        (1, 0, SIGNED),
        (1, 0, {"preprocess": "yolo"}),
        (2 / 255, -1, {"preprocess": "yolo"}),
        (1, -128, RAW),
        (1 / 255, 0, RAW),
        (1 / 57, -2, RAW),
        (1 / 255**2, 0, {"preprocess": "yolo"}),
        (1 / 255, 0, SIGNED),
        (1 / 255, 0, {"preprocess": "imagenet"}),
    ],
)
def test_data_that_the_preprocessing_could_not_give_is_refused(gain, offset, options):
    with pytest.raises(InputError, match=r"lie between.*for black"):
        build(pixels(4) * gain + offset, **options)


def test_verify_refuses_such_data_too():
    loadable = dla_toolkit.build_loadable(residual(), target="virtual", **SIGNED)
    with pytest.raises(InputError, match="sample 0 lie between 0 and 255"):
        dla_toolkit.verify_loadable(loadable, residual(), data=pixels(2))


@pytest.mark.parametrize("levels", [pixels(4) * 1.2 - 25, pixels(4) // 64, pixels(4) // 2 + 128, pixels(4) * 0.3])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_overshoot_and_dull_pictures_are_taken(levels, dtype):
    interface = nets.float_plan(residual(), **SIGNED).interface
    assert len(list(read_samples((levels / 127.5 - 1).astype(dtype), interface))) == 4
