import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dla_toolkit.measure import ErrorMeter, SampleErrors, measure, plain_sqnr_db, sqnr_db


def detections(seed=0):
    random = np.random.default_rng(seed)
    return np.concatenate([random.uniform(0, 640, (1, 4, 500)), random.uniform(0, 1e-3, (1, 20, 500))], axis=1)


@given(st.integers(0, 99), st.floats(10, 80), st.sampled_from([(1, 1000), (1, 8, 40, 40), (2, 500, 6)]))
def test_even_noise_measures_its_own_level(seed, level, shape):
    signal, noise = np.random.default_rng(seed).standard_normal((2, *shape))
    result = signal + noise * 10 ** (-level / 20)
    assert sqnr_db(signal, result) == pytest.approx(level, abs=1.5)
    assert plain_sqnr_db(signal, result) == pytest.approx(
        10 * np.log10((signal**2).sum() / ((result - signal) ** 2).sum())
    )


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_boxes_do_not_hide_zeroed_scores(axes):
    expected = detections()
    faulty = expected * (np.arange(24) < 4)[:, None]
    assert plain_sqnr_db(expected, faulty) > 100
    assert sqnr_db(expected.transpose(axes), faulty.transpose(axes)) < 0
    assert sqnr_db(faulty.transpose(axes), expected.transpose(axes)) < 0


def test_an_offset_is_not_signal():
    logits = np.random.default_rng(0).normal(-8, 1.5, (1, 1000))
    constant = np.full_like(logits, logits.mean())
    assert plain_sqnr_db(logits, constant) > 14
    assert sqnr_db(logits, constant) == pytest.approx(0, abs=0.01)


def test_one_bad_column_is_found_among_many():
    expected = np.random.default_rng(0).standard_normal((1, 8, 8, 4000))
    meter = measure(expected, expected * (np.arange(4000) < 3999))
    assert meter.sqnr_db > 30
    assert meter.worst_slice_db < 1


@pytest.mark.parametrize("shape", [(1000,), (1, 1000), (1, 1000, 1, 1)])
def test_one_swapped_class_is_found_among_a_thousand(shape):
    logits, noise = np.random.default_rng(0).standard_normal((2, 1000))
    logits[7], logits[8] = 6, -0.5
    rounded = logits + noise * 0.3
    assert measure(logits.reshape(shape), rounded).worst_slice_db > 10
    rounded[[7, 8]] = rounded[[8, 7]]
    meter = measure(logits.reshape(shape), rounded)
    assert meter.sqnr_db > 6
    assert meter.worst_slice_db < 1


def test_the_worst_of_a_softmaxs_values_is_no_worse_than_the_whole():
    logits, noise = np.random.default_rng(0).standard_normal((2, 1, 1000))
    expected, actual = (np.exp(x) / np.exp(x).sum() for x in (5 * logits, 5 * logits + 0.3 * noise))
    meter = measure(expected, actual)
    assert meter.worst_slice_db > meter.sqnr_db - 3


def test_a_channel_that_relu_all_but_kills_is_not_a_group_of_its_own():
    random = np.random.default_rng(0)
    expected = np.maximum(random.standard_normal((1, 8, 20, 20)), 0)
    expected[:, 0], expected[0, 0, 0, 0] = 0, 1e-4
    assert sqnr_db(expected, expected + (expected > 0) * random.normal(0, 1e-3, expected.shape)) > 50


def test_fp16_rounding_of_a_constant_or_a_lone_number_passes():
    for expected in (np.full((1, 4, 8, 8), 0.1), np.array([[0.1]]), np.array(0.1)):
        assert sqnr_db(expected, expected.astype(np.float16)) > 60


def test_samples_accumulate_as_one_batch_would():
    samples = [detections(seed) for seed in range(3)]
    meter = ErrorMeter()
    for sample in samples:
        meter.add(sample, sample.astype(np.float16))
    batch = np.concatenate(samples)
    assert meter.sqnr_db == pytest.approx(sqnr_db(batch, batch.astype(np.float16)))


@pytest.mark.parametrize(
    ("expected", "actual", "result"),
    [
        ([1, 2], [1, 2], math.inf),
        ([1, np.nan, np.inf], [1, np.nan, np.inf], math.inf),
        ([], [], math.inf),
        ([1, 2], [1, np.nan], -math.inf),
        ([1, 2], [1, np.inf], -math.inf),
        ([np.inf, 2], [1, 2], -math.inf),
        ([1, 2], [1, 2, 3], -math.inf),
        ([0, 0], [0, 1], -math.inf),
    ],
)
def test_equal_results_measure_infinity_and_broken_ones_its_negative(expected, actual, result):
    assert sqnr_db(expected, actual) == result


def test_a_quiet_tensor_is_measured_against_its_working_range():
    quiet, noise = np.random.default_rng(0).standard_normal((2, 1, 4, 16, 16)) * 1e-7
    meter = ErrorMeter(working_range=1e-2)
    meter.add(quiet, quiet + noise)
    assert sqnr_db(quiet, quiet + noise) < 1
    assert meter.sqnr_db == pytest.approx(100, abs=1)
    assert meter.worst_slice_db > 95


def test_one_loud_sample_does_not_hide_the_others():
    signal, noise = np.random.default_rng(0).standard_normal((2, 8, 1, 4, 16, 16))
    signal[3] *= 255
    errors = SampleErrors()
    for expected, error in zip(signal, noise, strict=True):
        errors.add(expected, expected + error)
    assert errors.pooled.sqnr_db > 35
    assert errors.median_db == pytest.approx(0, abs=1)
    assert "median sample" in errors.shortfall(6, 0)


def test_one_ruined_sample_is_not_hidden_by_the_others_but_a_blank_one_is_no_fault():
    signal, noise = np.random.default_rng(0).standard_normal((2, 8, 1, 4, 16, 16))
    signal[0] *= 1e-4
    errors = SampleErrors()
    for expected, error in zip(signal, noise, strict=True):
        errors.add(expected, expected + error / 30)
    assert errors.shortfall(6, 0) == ""
    errors.add(signal[1], -signal[1])
    assert "worst sample" in errors.shortfall(6, 0)


def test_a_slope_across_a_map_is_signal_but_rough_or_stepped_offsets_are_not():
    random = np.random.default_rng(0)
    noise, detail = random.normal(0, 1, (2, 1, 1, 64, 64))
    slope = np.linspace(10, 50, 64)[:, None]
    for rows, due in ((slope, 10 * np.log10(1 + slope.var())), (random.permutation(slope), 0)):
        assert sqnr_db(rows + detail, rows + detail + noise) == pytest.approx(due, abs=0.3)
    halves = np.repeat([30, 50], 32)[:, None]
    assert sqnr_db(halves + detail, halves + detail + noise) == pytest.approx(0, abs=0.3)
