import csv
import itertools
import json
import shlex
import statistics
import sys
from pathlib import Path

import numpy as np
import pytest

from dla_toolkit import DeviceError, bench_loadable, build_loadable, virtual
from dla_toolkit.bench import builds, sweeps
from tests import models
from tests.command import refusal, toolkit, toolkit_json
from tests.system.fake_root import fake_root

pytestmark = pytest.mark.usefixtures("in_scratch")

BRIEF = {"warm_up_ms": 0, "duration_s": 0}
BRIEFLY = ["--warm-up", "0", "--duration", "0"]
TIMES_KEYS = [
    *(f"{edge}{stage}Ms" for stage in ("Enq", "H2d", "Compute", "D2h") for edge in ("start", "end")),
    *("h2dMs", "computeMs", "d2hMs", "latencyMs"),
]


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return build_loadable(precision="int8").save(tmp_path_factory.mktemp("bench") / "sum.dla")


def read(path):
    return json.loads(Path(path).read_text())


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"expose_transfers": True},
        {"streams": 2, "threads": 2},
        {"streams": 3, "core": "all"},
        {"data_transfers": False},
        {"spin_wait": True, "idle_ms": 0.1},
    ],
    ids=str,
)
def test_every_timed_task_is_one_that_the_device_ran(sample, settings):
    virtual.clear_history()
    with virtual.configured(arithmetic=False, task_time_s=0.001):
        result = bench_loadable(sample, iterations=12, **BRIEF, **settings)
    report, tasks = result.report, virtual.task_records()
    assert report.summary.submissions == 12 * len(report.conditions.cores) < len(tasks)
    assert set(report.throughput_by_core) == {task.core for task in tasks}
    # Clocks only bound these from below; the benchmark measures how near they are.
    assert report.summary.walltime_s >= 0.012
    assert report.summary.running_ms.mean >= 0.95
    assert (report.summary.packing_ms.max == 0) == (settings == {"data_transfers": False})
    assert report.memory.device >= 3 * 32**3


def test_hybrid_mode_and_managed_memory(sample, cuda_driver):
    assert bench_loadable(sample, mode="hybrid", **BRIEF).report.conditions.mode == "hybrid"
    with virtual.configured(registers="any"):
        assert bench_loadable(sample, managed_memory=True, **BRIEF).report.conditions.mode == "hybrid"


def test_a_fault_ends_the_run_with_its_error(sample):
    with virtual.configured(arithmetic=False):
        virtual.fail_task("hardware", after=8)
        with pytest.raises(DeviceError):
            bench_loadable(sample, core="all", warm_up_ms=0, duration_s=60)


def test_the_report_says_that_these_are_not_dla_times(sample):
    printed = toolkit("bench", sample, *BRIEFLY, "--avg-runs", "5").stdout
    assert "not DLA times" in printed
    assert printed.count("Average on 5 runs") == 2
    assert toolkit_json("bench", sample, *BRIEFLY)["device"] == "virtual"


def test_a_figure_comes_with_its_conditions_and_its_tail(sample, monkeypatch, tmp_path):
    fake_root(monkeypatch, tmp_path)
    arguments = ["bench", sample, *BRIEFLY, "--device", "virtual", "--core", "1"]
    expected = {"board": "NVIDIA Jetson AGX Orin Developer Kit", "power_mode": "MODE_30W", "l4t": "36.4.3"}
    expected |= {"jetpack": "6.2", "precision": "int8", "batch": 1, "cores": [1], "device": "virtual"}
    assert toolkit_json(*arguments)["conditions"].items() >= expected.items()
    printed = toolkit(*arguments).stdout
    assert all(fragment in printed for fragment in ("AGX Orin", "MODE_30W", "99"))


@pytest.mark.parametrize("separately", [[], ["--separate-profile-run", "--streams", "2"]])
def test_exports_have_trtexecs_shapes(sample, separately):
    np.save("a.npy", np.full((32, 32, 32), 3.0))
    exports = [f"--export-{kind}={kind}.json" for kind in ("times", "output", "profile", "layer-info", "timeline")]
    report = toolkit_json("bench", sample, *BRIEFLY, "--input=a.npy", "--input=a.npy", *exports, *separately)
    times = read("times.json")
    assert [list(row) for row in times] == [TIMES_KEYS] * 10
    assert all(row["latencyMs"] == pytest.approx(row["h2dMs"] + row["computeMs"] + row["d2hMs"]) for row in times)
    assert statistics.median(row["latencyMs"] for row in times) == report["summary"]["latency_ms"]["median"]
    assert read("output.json") == [{"name": "output", "dimensions": "1x32x32x32", "values": [6] * 32**3}]
    count, *layers = read("profile.json")
    assert count == {"count": 10}
    assert [list(layer) for layer in layers] == [["name", "timeMs", "averageMs", "medianMs", "percentage"]]
    assert read("layer-info.json") == {"Layers": [layers[0]["name"]], "Bindings": ["inputA", "inputB", "output"]}
    assert read("times.json.conditions")["device"] == "virtual"
    slices = sorted((e["tid"], e["ts"], e["dur"]) for e in read("timeline.json")["traceEvents"] if e["ph"] == "X")
    assert len(slices) > 30
    assert all(a[0] != b[0] or a[1] + a[2] <= b[1] + 1e-6 for a, b in itertools.pairwise(slices))


def test_a_split_model_with_frames_shows_its_host_part():
    build_loadable(models.detector("m.onnx"), allow_host=True, preprocess="yolo", image_input="bgr", output="built")
    dumps = ["--dump-times", "--dump-output", "--dump-profile", "--dump-layer-info", "--detailed-layers"]
    printed = toolkit("bench", "built", *BRIEFLY, *dumps).stdout
    for part in ("host parts", "detections: (1x12x1024)", "percentage", "ForeignNode", "latencyMs"):
        assert part in printed
    assert toolkit_json("bench", "built", *BRIEFLY, "--no-data-transfers")["host_parts_ms"] is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--streams", "0"], "--streams"),
        (["--duration", "nan"], "--duration"),
        (["--percentile", "101"], "--percentile"),
        (["--core", "5"], "core"),
        (["--precision", "fp16"], "already built"),
        (["--batch-sizes", "1,2"], "needs an ONNX file"),
        (["--cuda-graph", "--mode", "standalone"], "need CUDA"),
    ],
)
def test_a_bad_option_is_named(sample, options, message):
    assert message in refusal("bench", sample, *options)


@pytest.mark.slow
def test_a_sweep_records_failures_and_goes_on(in_scratch):
    models.classifier("=m.onnx")
    options = [
        "--batch-sizes=1,2",
        "--precisions=int8,fp16",
        "--all-latencies",
        "--export-csv=s.csv",
        "--export-json=s.json",
    ]
    lines = [shlex.split(line) for line in toolkit("bench", "=m.onnx", *BRIEFLY, *options).stdout.splitlines()[:4]]
    points = [dict(zip(line[1::2], line[2::2], strict=True)) for line in lines if line[0] == "[BENCHMARK]"]
    assert [(p["precision"], p["batch"], p["status"]) for p in points] == [
        ("int8", "1", "build_failed"),
        ("int8", "2", "build_failed"),
        ("fp16", "1", "passed"),
        ("fp16", "2", "passed"),
    ]
    assert float(points[3]["images_per_s"]) == pytest.approx(2 * float(points[3]["throughput_qps"]), 1e-4)
    assert len(points[3]["latencies_ms"].split(",")) == 10
    rows = list(csv.DictReader((in_scratch / "s.csv").read_text().splitlines()))
    assert [row["model"] for row in rows] == ["'=m.onnx"] * len(read("s.json"))


def test_a_sweeps_fp16_point_drops_only_what_is_for_int8(in_scratch, monkeypatch):
    monkeypatch.setattr(sweeps, "run_job", lambda job, _remote: job.build)
    build = {"max_drop": 1, "max_ms": 2, "allow_host": True, "layer_precision": ["head*:fp32", "head/a:int8"]}
    points = sweeps.sweep(models.classifier("m.onnx"), precisions=["int8", "fp16"], build=build)
    int8, fp16 = (point.outcome for point in points)
    assert int8 == {**build, "precision": "int8", "shape": {}}
    pins = {"head*": "fp32", "head/a": "fp16"}
    assert fp16 == {"allow_host": True, "layer_precision": pins, "precision": "fp16", "shape": {}}


def test_noise_does_not_calibrate_a_build_that_is_to_reach_an_accuracy(in_scratch):
    build = {"precision": "int8", "max_drop": 1.0}
    assert builds.with_placeholder_scales(str(models.classifier("m.onnx")), build) == build


def test_a_point_that_the_kernel_kills_is_out_of_memory(in_scratch, monkeypatch):
    (in_scratch / "killed").write_text("#!/bin/sh\nkill -9 $$\n")
    (in_scratch / "killed").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(in_scratch / "killed"))
    points = toolkit_json("bench", models.classifier("m.onnx"), "--input-shapes=image:1x3x8x8", status=1)
    assert [point["outcome"]["status"] for point in points] == ["out_of_memory"]
