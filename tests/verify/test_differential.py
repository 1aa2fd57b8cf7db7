"""Random graphs on inputs of random range, against ONNX Runtime: a build is right or refused, and verify agrees."""

import contextlib

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import RuntimeException

import dla_toolkit
from tests.compiler.exports import run_original
from tests.compiler.random_models import RandomModel, input_shapes, seeds

GOOD_DB = 20
WRONG_DB = 3


def case(seed, *, any_range):
    """A model, with 12 samples to build it on and 6 fresh ones."""
    maker = RandomModel(seed)
    model, random = maker.build(layers=2 + seed % 7), np.random.default_rng(seed)
    inputs = input_shapes(model)
    size, offset = (10 ** random.uniform(-4, 4.5), random.choice([0, 0, 1.5, 20])) if any_range else (1, 0)
    samples = [
        {name: np.float32(size * (offset + random.standard_normal(shape))) for name, shape in inputs.items()}
        for _ in range(18)
    ]
    return model, samples[:12], samples[12:]


def cases(run, *, any_range):
    """Each with its seed. ONNX Runtime cannot run a pool whose SAME padding is negative, so that has no reference."""
    for seed in run:
        model, data, fresh = case(seed, any_range=any_range)
        try:
            run_original(model, fresh[0])
        except RuntimeException:
            continue
        yield seed, model, data, fresh


def worst_output_db(model, loadable, samples):
    """The textbook ratio of variance to squared error, with none of the product's own measure.

    A swing of a dozen steps is the least that counts: 1% of the values' size in FP16 and 10% in INT8. So is a
    probability of 0.01.
    """
    with dla_toolkit.Context(loadable) as context:
        results = [got if isinstance(got, tuple) else (got,) for got in map(context.submit, samples)]
    expected = [run_original(model, feeds).values() for feeds in samples]
    has_probabilities = any(node.op_type in ("Sigmoid", "HardSigmoid", "Softmax") for node in model.graph.node)
    ratios, least_swing = [], {"fp16": 0.01, "int8": 0.1}[loadable.manifest.build.precision]
    for wanted, got in zip(zip(*expected, strict=True), zip(*results, strict=True), strict=True):
        wanted, got = np.float64(wanted), np.float64(got)
        if np.isfinite(wanted).all():
            signal = max(wanted.var(), least_swing**2 * np.mean(wanted**2), 1e-4 * has_probabilities, 1e-300)
            ratios.append(
                10 * (np.log10(signal) - np.log10(np.nan_to_num(np.mean((got - wanted) ** 2), nan=1e300) + 1e-310))
            )
    return min(ratios, default=np.inf)


def build(model, precision, data):
    return dla_toolkit.build_loadable(
        model, target="virtual", allow_host=True, precision=precision, calibration_data=data, repair=False
    )


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("run", seeds(3000, 6, 30, 300))
def test_no_build_succeeds_with_wrong_numbers(run, precision):
    figures = {}
    for seed, model, data, fresh in cases(run, any_range=True):
        with contextlib.suppress(dla_toolkit.DlaError):
            figures[seed] = worst_output_db(model, build(model, precision, data), fresh)
    assert len(figures) > len(run) / 2, "refusing everything is no answer"
    assert {seed: ratio for seed, ratio in figures.items() if ratio < WRONG_DB} == {}


@pytest.mark.parametrize("run", seeds(4000, 4, 30, 1000))
def test_verify_wrongly_fails_under_1_in_200_good_int8_builds(run):
    passed = {}
    for seed, model, data, fresh in cases(run, any_range=False):
        with contextlib.suppress(dla_toolkit.MismatchError):
            loadable = build(model, "int8", data)
            if worst_output_db(model, loadable, fresh) > GOOD_DB:
                passed[seed] = dla_toolkit.verify_loadable(loadable, model, data=fresh).passed
    assert len(passed) > len(run) / 2
    assert len(failed := [seed for seed in passed if not passed[seed]]) < len(passed) / 200, failed
