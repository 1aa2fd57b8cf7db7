"""Random models through prepare, build_loadable and Context, judged by ONNX Runtime and by the limits restated."""

import json

import numpy as np
import onnx
import pytest

import dla_toolkit
from dla_toolkit.compiler import pipeline
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.rules import Target
from dla_toolkit.compiler.rules.parser import lowering_of
from tests.compiler.exports import run_original
from tests.compiler.plain_limits import assert_within_limits
from tests.compiler.random_models import RandomModel, input_shapes, seeds

ERROR_SHARE = {"fp16": 0.01, "int8": 0.2}
SMALLEST_SIGNAL = 0.1  # An average may be far smaller than the values whose rounding it carries.


def run_folder(folder, feeds):
    """As someone would who has only ONNX Runtime and plan.json: parts are joined by name, and transposed as it says."""
    tensors = dict(feeds)
    for part in json.loads((folder / "plan.json").read_text())["parts"]:
        model = onnx.load(folder / part["file"])
        if "host" in part["file"]:
            tensors |= run_original(model, {name: tensors[name] for name in part["inputs"]})
            continue
        inputs = {}
        for binding in part["inputs"]:
            axes = binding.get("axes", range(4))
            inputs[binding["name"]] = (
                tensors[binding["name"]].reshape(np.take(binding["nchw"], axes)).transpose(np.argsort(axes))
            )
        results = run_original(model, inputs)
        for binding in part["outputs"]:
            tensors[binding["name"]] = (
                results[binding["name"]].transpose(binding.get("axes", range(4))).reshape(binding["shape"])
            )
    return tensors


def check_random_model(seed, folder, precision, **options):
    maker = RandomModel(seed)
    model = maker.build(layers=2 + seed % 7)
    inputs = input_shapes(model)
    samples = [
        {name: maker.random.standard_normal(shape, np.float32) for name, shape in inputs.items()} for _ in range(3)
    ]
    if precision == "int8":
        options["calibration_data"] = samples
    dla_toolkit.prepare(
        model, folder, precision=precision, allow_host=maker.needs_host, accept_loss=precision == "int8", **options
    )

    doubts = json.loads((folder / "plan.json").read_text())["record"]["fit"]["uncertain_rules"]
    assert doubts == []
    for part in folder.glob("*-dla.onnx"):
        assert_within_limits(onnx.load(part), int8=precision == "int8")

    expected = run_original(model, samples[0])
    with dla_toolkit.Context(dla_toolkit.build_loadable(folder, target="virtual")) as context:
        results = context.submit(samples[0])
    joined = run_folder(folder, samples[0])
    for (name, wanted), got in zip(expected.items(), results if len(expected) > 1 else [results], strict=True):
        allowed = ERROR_SHARE[precision] * max(np.linalg.norm(wanted), SMALLEST_SIGNAL * np.sqrt(wanted.size))
        for actual in (got, joined[name]):
            assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype), name
            assert np.linalg.norm(actual - wanted) <= allowed, name


@pytest.mark.parametrize("run", seeds(0, 13, 60, 400))
def test_fp16(run, tmp_path):
    for seed in run:
        check_random_model(seed, tmp_path / str(seed), "fp16")


def refused_by_the_parser(graph, jetpack):
    rows = (lowering_of(node, Target(jetpack).tensorrt) for node in graph)
    return [row for row in rows if not row or not row.layers or {"Constant", "Cast", "Shape"} & set(row.layers)]


@pytest.mark.parametrize("run", seeds(3000, 12, 100, 600))
def test_yes_is_never_said_of_what_the_parser_makes_constants_of(run):
    """As it is, and after the rewrites; and what is prepared for one release suits the parser of every other."""
    releases = ("6.0", "6.2", "7.3")
    for seed in run:
        model, jetpack = RandomModel(seed).build(layers=2 + seed % 3), releases[seed % 3]
        for as_is in (True, False):
            options = ModelOptions(allow_host=True, jetpack=jetpack)
            job = pipeline.run(pipeline.Compilation(model, options, as_is), until=pipeline.judge)
            assert as_is or job.report.verdict == "yes", (seed, job.report)
            for subgraph in job.partitioning.subgraphs if job.report else ():
                for release in [jetpack] if as_is else releases:
                    assert not refused_by_the_parser(subgraph.graph, release), (seed, as_is, release)


@pytest.mark.parametrize("run", seeds(1000, 4, 30, 150))
def test_int8(run, tmp_path):
    for seed in run:
        check_random_model(seed, tmp_path / str(seed), "int8", repair=False)


@pytest.mark.parametrize("run", seeds(2000, 0, 5, 40))
def test_int8_with_repair(run, tmp_path):
    for seed in run:
        check_random_model(seed, tmp_path / str(seed), "int8")
