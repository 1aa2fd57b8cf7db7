import functools
import hashlib
import http.server
import json
import threading
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnxruntime
import pytest

from dla_toolkit import list_suite, virtual
from dla_toolkit.bench import builds, worker
from dla_toolkit.bench.suite import runner
from tests import models
from tests.command import refusal, toolkit, toolkit_json

EARLIER = '{"format_version": 1, "cases": []}'
SUITE = """\
# name = "in a comment"
[bench]
warm_up_ms = 0
duration_s = 0

[devices.nx]
architecture = "orin-nx"

[groups]
boards = ["orin", "nx"]

[[cases]]
name = "sum <&>"
tags = ["smoke"]
build = { precision = "int8" }

[[cases]]
model = "m é.onnx"
tags = ["smoke", "vision"]
input = "in.npy"
expected = "out.npy"
tolerance = { atol = 0.01 }

[[cases]]
name = "on boards"
device = "boards"
mode = ["hybrid", "standalone"]
"""
RUN = ["suite", "suite.toml", "--cache", "cache"]


@pytest.fixture(autouse=True)
def jobs(tmp_path, monkeypatch):
    """Lays out the suite's files, and does its jobs in this process, which is quicker."""
    monkeypatch.chdir(tmp_path)
    Path("suite.toml").write_text(SUITE)
    image = np.random.default_rng(0).standard_normal((1, 3, 16, 16), np.float32)
    np.save("in.npy", image)
    np.save("out.npy", onnxruntime.InferenceSession(models.classifier("m é.onnx")).run(None, {"image": image})[0])
    done = []
    monkeypatch.setattr(runner, "run_job", lambda job, _remote: done.append(job) or worker.do(job))
    return done


def statuses(results):
    return [case["outcome"]["status"] for case in results["cases"]]


def test_cases_are_verified_timed_and_cached_by_content():
    first = toolkit_json(*RUN, "--junit", "junit.xml")
    assert statuses(first) == ["passed"] * 2 + ["skipped"] * 4
    assert first == json.loads(Path("suite.results.json").read_text())
    junit = ElementTree.parse("junit.xml").find("testsuite")
    assert (junit.get("tests"), junit.get("skipped"), junit[0].get("name")) == ("6", "4", "sum <&>/auto/virtual")
    models.classifier("m é.onnx", seed=1)
    second = toolkit_json(*RUN, "--tag", "smoke", status=1)
    assert second["cases"][0]["outcome"]["build_was_cached"]
    assert statuses(second) == ["passed", "mismatch"]
    assert second["cases"][1]["outcome"]["report"] is None


def test_another_copy_of_the_code_of_the_same_version_builds_again(monkeypatch):
    def was_cached():
        return toolkit_json("suite", "suite.json", "--cache", "cache")["cases"][0]["outcome"]["build_was_cached"]

    Path("suite.json").write_text(json.dumps([{"build": {"calibration_data": None}, "bench": {"duration_s": 0}}]))
    assert [was_cached(), was_cached()] == [False, True]
    monkeypatch.setattr(builds, "own_digest", lambda: "after a pull")
    assert not was_cached()


def test_the_names_in_a_folder_of_data_count_as_its_content():
    Path("data").mkdir()
    before = builds.content_digest(Path("in.npy").rename("data/in.npy").parent)
    assert builds.content_digest(Path("data/in.npy").rename("data/in.npy.unused").parent) != before


def test_with_no_expected_output_a_wrong_result_still_gets_no_time():
    with virtual.configured(arithmetic=False):
        assert statuses(toolkit_json(*RUN, "--model", "sum", status=1)) == ["mismatch"]


@pytest.mark.slow
def test_a_json_list_runs_in_processes_of_its_own(monkeypatch, tmp_path):
    monkeypatch.undo()
    cases = [{"model": "m é.onnx", "input": "in.npy", "expected": "out.npy", "bench": {"duration_s": 0}}]
    (tmp_path / "list.json").write_text(json.dumps(cases))
    printed = toolkit("suite", tmp_path / "list.json", "-o", tmp_path / "r.json", "--cache", tmp_path / "cache").stdout
    assert "passed" in printed
    assert "not DLA times" in printed


@pytest.mark.parametrize(
    ("filters", "count"),
    [
        ({}, 6),
        ({"model": "^m "}, 1),
        ({"mode": "hyb"}, 2),
        ({"devices": ["boards"]}, 4),
        ({"architectures": ["orin-nx"]}, 2),
        ({"tags": ["smoke", "vision"]}, 1),
    ],
)
def test_each_filter_selects_its_runs(filters, count):
    assert len(list_suite("suite.toml", **filters)) == count


def test_the_mode_and_device_for_every_case_yield_only_to_a_cases_own():
    Path("suite.toml").write_text(SUITE.replace("duration_s = 0", 'mode = "standalone"\ndevice = "dla"'))
    ids = [run.id for run in list_suite("suite.toml")]
    assert ids[:3] == ["sum <&>/standalone/orin", "m é/standalone/orin", "on boards/hybrid/orin"]
    assert ids[-1] == "on boards/standalone/nx"


def test_shards_cover_every_run_once_and_are_stable():
    def shards():
        return [{row["id"] for row in toolkit_json(*RUN, "--list", "--shard", f"{i}/3")} for i in (1, 2, 3)]

    before = shards()
    assert sorted(run for shard in before for run in shard) == sorted(run.id for run in list_suite("suite.toml"))
    Path("suite.toml").write_text(SUITE.replace("[[cases]]", "[[cases]]\nname = 'new'\n[[cases]]", 1))
    assert all(old <= new for old, new in zip(before, shards(), strict=True))


def test_results_merge_and_a_slower_case_fails():
    toolkit(*RUN, "--model", "sum", "-o", "a.json")
    toolkit(*RUN, "--model", "^m", "-o", "b.json")
    assert statuses(toolkit_json("suite", "--merge", "a.json", "b.json", "-o", "all.json")) == ["passed"] * 2
    toolkit("suite", "--merge", "a.json", "--baseline", "all.json")
    with virtual.configured(task_time_s=0.1):
        assert statuses(toolkit_json(*RUN, "--model", "sum", "--baseline", "all.json", status=1)) == ["regressed"]
    assert "different results" in refusal("suite", "--merge", "a.json", "suite.results.json")


def test_an_interrupted_suite_resumes_and_keeps_the_earlier_results(jobs, monkeypatch):
    Path("suite.results.json").write_text(EARLIER)
    whole = runner.run_job

    def interrupted(job, remote):
        if job.model:
            raise KeyboardInterrupt
        return whole(job, remote)

    monkeypatch.setattr(runner, "run_job", interrupted)
    toolkit(*RUN, status=130)
    assert Path("suite.results.json").read_text() == EARLIER
    monkeypatch.setattr(runner, "run_job", whole)
    assert statuses(toolkit_json(*RUN))[:2] == ["passed"] * 2
    assert [job.model for job in jobs] == [None, "m é.onnx"]
    assert not Path("suite.results.json.partial").exists()


def test_a_download_is_checked_and_then_needs_no_server(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    digest = hashlib.sha256(Path("in.npy").read_bytes()).hexdigest()

    def run(sha256, status):
        source = f'{{ url = "http://127.0.0.1:{server.server_port}/in.npy", sha256 = "{sha256}" }}'
        Path("suite.toml").write_text(SUITE.replace('"in.npy"', source))
        return toolkit(*RUN, "--model", "^m", status=status).stdout

    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            assert digest in run("0" * 64, status=1)
            run(digest.upper(), status=0)
        finally:
            server.shutdown()
    run(digest, status=0)


def test_a_file_as_windows_saves_it():
    clean = list_suite("suite.toml")
    Path("suite.toml").write_bytes(("\ufeff" + SUITE.replace("\n", "\r\n")).encode())
    assert list_suite("suite.toml") == clean


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ('tags = ["smoke"]', "tags = [smoke]", "Invalid"),
        ('tags = ["smoke", "vision"]', 'tags = "vision"', "Expected `array`"),
        ('name = "on boards"', 'nmae = "on boards"', "nmae"),
        ('name = "on boards"', "name = 7", "Expected `str"),
        ("atol = 0.01", "atol = -1", ">= 0"),
        ('"int8"', '"int4"', "precision must be"),
        ("duration_s = 0", "duration_s = -1", "duration"),
        ('["hybrid", "standalone"]', "[]", "would never run"),
        ('"out.npy"', '"missing.npy"', "does not exist"),
        ('model = "m é.onnx"', 'model = ""', "model must be a path"),
        ('"in.npy"', '"https://example.com/in.npy"', "needs its hash"),
        ('device = "boards"', 'device = "bords"', "unknown device"),
        ('"nx"]', '"xn"]', "unknown device"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_loses_nothing(good, bad, message):
    Path("suite.results.json").write_text(EARLIER)
    Path("suite.toml").write_text(SUITE.replace(good, bad))
    error = refusal(*RUN)
    assert message in error
    assert f"line {SUITE[: SUITE.index(good)].count(chr(10)) + 1}" in error
    assert Path("suite.results.json").read_text() == EARLIER


def test_a_mistake_in_json_is_named_with_its_line():
    Path("suite.json").write_text(json.dumps([{"name": "a", "mode": "auto"}, {"name": "b", "mode": "fast"}], indent=1))
    assert "line 8" in refusal("suite", "suite.json")
    Path("suite.json").write_text("[" * 100_000)
    assert "not valid JSON" in refusal("suite", "suite.json")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a." * 100_000 + "a = 1", "dots"),
        ("a = " + "[" * 100_000, "not valid TOML"),
        ("#" * 2_000_000, "the limit is"),
        ("\n" * 200_000 + "x = 1", "line 200001"),
        ("[[cases]]\nbuild = { calibration_data = 5 }", "line 2: calibration_data must be a path"),
        ("[[cases]]\ntolerance = { sqnr_db = nan }", "line 2"),
    ],
    ids=lambda text: ascii(text[:12]),
)
def test_an_outlandish_file_is_refused(text, message):
    Path("suite.toml").write_text(text)
    assert message in refusal(*RUN)


@pytest.mark.parametrize("option", [["--shard", "0/3"], ["--model", "("], ["--device", "thor"]])
def test_a_bad_option_is_named(option):
    assert option[0] in refusal(*RUN, *option)


def test_a_board_that_was_asked_for_is_not_skipped():
    assert "need a Jetson" in refusal(*RUN, "--device", "orin", status=3)
