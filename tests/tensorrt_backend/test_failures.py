"""A builder that is absent, refuses, crashes, hangs or returns the wrong thing; and its timing cache."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from dla_toolkit.compiler.backends import tensorrt
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.errors import DoesNotFitError, InputError, MachineError
from tests.system.fake_root import fake_root
from tests.tensorrt_backend.fake import install
from tests.tensorrt_backend.parts import one_layer
from tests.waiting import is_running, until


def build(part=None, **keywords):
    return tensorrt.TensorRtBackend(**keywords).compile(part or one_layer(), ModelOptions(), "6.2")


@pytest.mark.parametrize("version", ["8.4.1", "10.8.0.43", "10.16.2.10", "11.3.0", "11.4.0.106", "11.5.0"])
def test_versions_without_dla_are_refused_even_if_they_count_cores(monkeypatch, tmp_path, version):
    install(monkeypatch, tmp_path, version)
    with pytest.raises(MachineError, match=r"cannot build .* Use JetPack 6"):
        build()


@pytest.mark.parametrize("version", ["8.6.2", "10.7.0.23", "11.4.1.12", "11.6.0"])
def test_the_version_has_three_numbers(monkeypatch, tmp_path, version):
    install(monkeypatch, tmp_path, version)
    assert tensorrt.version().split(".") == version.split(".")[:3]
    assert "tensorrt" not in sys.modules


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"cores": 0}, "sees no DLA core"),
        ({"fault": "no-gpu"}, "--runtime nvidia"),
        ({"import_error": "No module named 'tensorrt'"}, "not a Jetson.*target='virtual'"),
        ({"fault": "nothing", "log": "[TRT] [E] 1: Cuda Runtime (out of memory)\n"}, "ran out of memory"),
    ],
)
def test_what_the_machine_lacks(monkeypatch, tmp_path, settings, words):
    fake_root(monkeypatch, tmp_path, {})
    install(monkeypatch, tmp_path, **settings)
    with pytest.raises(MachineError, match=words) as raised:
        build()
    assert isinstance(raised.value, tensorrt.BuilderError)
    assert raised.value.exit_status == 3


def test_a_refusal_names_the_node_the_reason_and_a_cure(monkeypatch, tmp_path):
    install(monkeypatch, tmp_path)
    with pytest.raises(DoesNotFitError, match=r"- DLA cores do not support DIV .* \('Div'\). Multiply") as raised:
        build(one_layer("Div", 2), timing_cache=tmp_path / "cache")
    assert "allowGPUFallback" in raised.value.log
    assert raised.value.exit_status == 1
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("SIGSEGV", tensorrt.BuilderCrashError, r"crashed while building \(Segmentation fault\)"),
        pytest.param("SIGKILL", tensorrt.BuilderCrashError, "want of memory", marks=pytest.mark.slow),
        ("nothing", tensorrt.NetworkRefusedError, "gave no reason"),
        pytest.param("engine", tensorrt.BuilderCrashError, "engine", marks=pytest.mark.slow),
        pytest.param("other-name", tensorrt.BuilderCrashError, "'x'", marks=pytest.mark.slow),
        pytest.param("other-shape", tensorrt.BuilderCrashError, "1x3x4x6", marks=pytest.mark.slow),
        pytest.param("other-type", tensorrt.BuilderCrashError, "int8", marks=pytest.mark.slow),
        pytest.param("other-format", tensorrt.BuilderCrashError, "dla_linear", marks=pytest.mark.slow),
    ],
)
def test_a_failed_builder_leaves_the_caller_alive_with_its_log(monkeypatch, tmp_path, fault, kind, words):
    install(monkeypatch, tmp_path, fault=fault, log="last words\n")
    with pytest.raises(kind, match=words) as raised:
        build()
    assert "last words" in str(raised.value)


@pytest.mark.slow
def test_parser_errors_are_passed_on(monkeypatch, tmp_path):
    install(monkeypatch, tmp_path, fault="parse")
    with pytest.raises(DoesNotFitError, match=r"cannot read the model:\nIn node 0"):
        build()


def test_the_timing_cache_is_created_then_updated(monkeypatch, tmp_path):
    install(monkeypatch, tmp_path)
    cache = tmp_path / "new folder/timing.cache"
    build(timing_cache=cache)
    build(timing_cache=str(cache))
    assert cache.read_bytes() == b"cache:orin:timed,timed,"
    assert list(cache.parent.iterdir()) == [cache]
    with pytest.raises(InputError, match="not a regular file"):
        build(timing_cache=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("content", [b"cache:xavier:timed,", b"somebody's model"])
def test_a_foreign_timing_cache_is_left_alone(monkeypatch, tmp_path, caplog, content):
    install(monkeypatch, tmp_path)
    cache = tmp_path / "timing.cache"
    cache.write_bytes(content)
    assert build(timing_cache=cache)
    assert cache.read_bytes() == content
    assert "not a timing cache of this device" in caplog.text


@pytest.mark.slow
def test_warnings_that_matter_survive_a_successful_build(monkeypatch, tmp_path, caplog):
    install(
        monkeypatch,
        tmp_path,
        "8.6.2",
        log="[TRT] [W] INT64 weights\n" + "[TRT] [W] DLA Softmax optimization is enabled\n" * 3,
    )
    build()
    assert caplog.text.count("approximately") == 1
    assert "INT64" not in caplog.text
    assert "fitted to JetPack 6.2, but this is TensorRT 8.6.2" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_the_builder_ends_with_its_caller(monkeypatch, tmp_path, signal_number):
    fake, scratch = install(monkeypatch, tmp_path, fault="hang"), tmp_path / "scratch"
    scratch.mkdir()
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    code += "from tests.tensorrt_backend.test_failures import build; build()"
    path = os.pathsep.join([str(fake.folder), str(Path(__file__).parents[2])])
    environment = {**os.environ, "PYTHONPATH": path, "TMPDIR": str(scratch)}
    with subprocess.Popen([sys.executable, "-c", code], env=environment, stderr=subprocess.DEVNULL) as caller:
        try:
            until(lambda: (fake.folder / "pid").exists() and (fake.folder / "pid").read_text())
        finally:
            caller.send_signal(signal_number)
    until(lambda: not is_running((fake.folder / "pid").read_text()))
    assert signal_number == signal.SIGKILL or not list(scratch.glob("dla_toolkit-*"))


@pytest.mark.slow
def test_a_loadable_of_an_unknown_kind_is_kept_with_a_warning(monkeypatch, tmp_path, caplog):
    install(monkeypatch, tmp_path, fault="unknown-kind")
    assert len(build()) == 792
    assert "unchecked" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "log", "is_machines"),
    [("SIGKILL", "", True), ("SIGSEGV", "what():  std::bad_alloc\n", True), ("SIGSEGV", "", False)],
)
def test_a_builder_that_died_for_want_of_memory_is_the_machines_fault(monkeypatch, tmp_path, fault, log, is_machines):
    install(monkeypatch, tmp_path, fault=fault, log=log)
    with pytest.raises(tensorrt.BuilderCrashError) as raised:
        build()
    assert isinstance(raised.value, MachineError) == is_machines
