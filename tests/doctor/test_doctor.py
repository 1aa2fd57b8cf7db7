"""`doctor` on file systems that fake each way in which a Jetson is set up wrongly."""

import os
import re
import subprocess
import sys

import pytest

from dla_toolkit.compiler.backends import choose_backend, tensorrt
from dla_toolkit.doctor import causes, probe
from dla_toolkit.doctor.diagnosis import diagnose
from dla_toolkit.errors import MachineError
from dla_toolkit.runtime import driver
from tests.command import refusal, toolkit, toolkit_json
from tests.conformance import impostor
from tests.conftest import ROOT
from tests.system.fake_root import (
    BARE_CONTAINER,
    DEVICE_TREE,
    DRIVER,
    LIBRARY,
    ORIN,
    cpu_cores,
    fake_root,
    release,
    without,
)
from tests.tensorrt_backend.fake import install

WORKING = probe.Drivers(cudla="1.5.0", cores=2, cuda="12.6")
NO_CORES = probe.Drivers(cudla="1.5.0", cores=0, cuda="12.6")
NOTHING_LOADS = probe.Drivers(cudla_error="It did not load.", nvsci_error="It did not load.")

CONTAINER = {**without(ORIN, "device-tree"), ".dockerenv": ""}
NANO = {**without(ORIN, "nvdla0", "nvdla1"), "proc/device-tree/model": "NVIDIA Jetson Orin Nano Developer Kit\0"}
FUSED_OFF = {**without(ORIN, "ctrl-nvdla"), "sys/bus/platform/drivers/nvdla/bind": ""}
JETPACK_7_2 = {
    **without(ORIN, "libnvinfer", "libnvdla_compiler"),
    "etc/nv_tegra_release": release("39.2.0"),
    "usr/lib/aarch64-linux-gnu/libnvinfer.so.10.16.2": LIBRARY,
}
ABORT = "import os; os.abort()"
ABORT_IN_SESSION = "import os\ndef InferenceSession(*arguments): os.abort()"
NO_CUDLA = {"import_error": "libcudla.so.1: cannot open shared object file: No such file or directory"}
NO_MODULE = {"import_error": "No module named 'tensorrt'"}
NO_COMPILER = {"import_error": "libnvdla_compiler.so: cannot open shared object file: No such file or directory"}


def with_cuda_python(monkeypatch, tmp_path, version, name="cuda_bindings"):
    site = tmp_path / f"site/{name}-{version}.dist-info"
    site.mkdir(parents=True)
    if version:
        (site / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    find = causes.metadata.distributions
    monkeypatch.setattr(
        causes.metadata, "distributions", lambda name: find(name=name, path=[str(site.parent)] * bool(version))
    )


@pytest.fixture
def problems_of(monkeypatch, tmp_path):
    """Diagnoses a board whose driver gives the answers that it is told to."""

    def find(files, drivers, tensorrt):
        fake_root(monkeypatch, tmp_path, files)
        install(monkeypatch, tmp_path, **tensorrt)
        with_cuda_python(monkeypatch, tmp_path, "12.9.4")
        monkeypatch.setattr(probe, "ask_drivers", lambda device: drivers)
        found = diagnose()
        assert not found
        assert (found.device, [trial.result for trial in found.trials]) == ("dla", ["skipped", "skipped"])
        return found.problems

    return find


@pytest.mark.parametrize(
    ("files", "drivers", "tensorrt", "code", "words"),
    [
        (NANO, NO_CORES, {"cores": 0}, "no-dla", "Orin NX have DLA"),
        (without(NANO, "libcudla"), NOTHING_LOADS, NO_COMPILER, "no-dla", "Orin NX have DLA"),
        (FUSED_OFF, NO_CORES, {"cores": 0}, "no-dla", "dmesg"),
        (JETPACK_7_2, WORKING, {"version": "10.16.2.10", "cores": 0}, "tensorrt-without-dla", "JetPack 7.2.2"),
        (JETPACK_7_2, WORKING, {"version": "11.5.0.1", "cores": 0}, "tensorrt-without-dla", "JetPack 7.3"),
        (JETPACK_7_2, WORKING, NO_MODULE, "tensorrt-without-dla", "10.16.2"),
        (without(ORIN, "ctrl-nvdla"), NO_CORES, {"cores": 0}, "no-device-node", "modprobe"),
        (without(CONTAINER, "ctrl-nvdla"), NO_CORES, {"cores": 0}, "no-device-node", "--runtime nvidia"),
        (without(CONTAINER, "ctrl-nvdla", "sys/"), NO_CORES, {"cores": 0}, "no-device-node", "--device"),
        (without(CONTAINER, "libnvcudla"), NO_CORES, {}, "no-driver-library", "--runtime nvidia"),
        ({**CONTAINER, f"{DRIVER}/libnvdla_runtime.so": ""}, NO_CORES, {}, "empty-library", "On the host"),
        (without(CONTAINER, "libcudla"), NO_CORES, {}, "no-cudla", "the image must bring it"),
        (without(ORIN, "libcudla"), NO_CORES, NO_CUDLA, "no-cudla", "&& sudo ldconfig"),
        (ORIN, WORKING, NO_CUDLA, "cudla-hidden", "aarch64-linux/lib | sudo tee /etc/ld.so.conf.d"),
        (without(ORIN, "libnvdla_compiler"), WORKING, NO_COMPILER, "no-dla-compiler", "nvidia-l4t-dla-compiler"),
        ({**CONTAINER, f"{DRIVER}/libnvdla_compiler.so": ""}, WORKING, NO_COMPILER, "empty-library", "dla-compiler"),
        (ORIN, WORKING, NO_MODULE, "tensorrt-hidden", "/usr/bin/python3.10 -m venv --system-site-packages"),
        (without(ORIN, "dist-packages"), WORKING, NO_MODULE, "no-tensorrt", "python3-libnvinfer"),
        (ORIN, WORKING, {"import_error": "undefined symbol: x"}, "tensorrt-broken", "undefined symbol: x"),
        (ORIN, WORKING, {"cores": 0}, "tensorrt-no-cores", "sees no DLA core"),
        (ORIN, NO_CORES, {"cores": 0}, "driver-failed", "dmesg"),
        pytest.param(ORIN, WORKING, {"fault": "SIGSEGV"}, "build-failed", "Segmentation fault", marks=pytest.mark.slow),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_cause_is_told_apart(problems_of, files, drivers, tensorrt, code, words):
    (problem,) = problems_of(files, drivers, tensorrt)
    assert problem.code == code
    assert words in f"{problem.cause} {problem.cure}"


@pytest.mark.parametrize(
    ("files", "cure"), [(ORIN, "usermod -aG"), (CONTAINER, "--group-add")], ids=["host", "container"]
)
def test_missing_permission(problems_of, monkeypatch, files, cure):
    allowed = os.access  # Root, which may be running this, is refused nothing.
    monkeypatch.setattr(
        os, "access", lambda path, *rest, **more: "nvdla" not in str(path) and allowed(path, *rest, **more)
    )
    (problem,) = problems_of(files, NO_CORES, {"cores": 0})
    assert problem.code == "no-permission"
    assert cure in problem.cure


@pytest.mark.parametrize(
    ("driver", "name", "version", "code"),
    [
        ("12.6", "cuda_bindings", "13.0.1", "wrong-cuda-python"),
        ("13.2", "cuda_bindings", "12.9.4", "wrong-cuda-python"),
        ("12.2", "cuda_python", "12.2.0", "wrong-cuda-python"),
        ("12.6", "cuda_bindings", None, "no-cuda-python"),
        ("12.6", "cuda_python", "12.6.2.post1", None),
        ("12.2", "cuda_bindings", "12.9.4", None),
    ],
)
def test_cuda_python_must_suit_the_driver(monkeypatch, tmp_path, driver, name, version, code):
    fake_root(monkeypatch, tmp_path)
    with_cuda_python(monkeypatch, tmp_path, version, name)
    problems = causes.hybrid_problems(probe.Drivers(cuda=driver))
    assert [problem.code for problem in problems] == ([code] if code else [])
    assert all(f"cuda-bindings=={driver[:2]}.*" in problem.cure for problem in problems)


@pytest.fixture
def no_real_cudla():
    if probe.ask_drivers("dla").cudla:
        pytest.skip("this machine's own cuDLA would answer for the faked one")


@pytest.mark.usefixtures("no_real_cudla")
def test_a_bare_container_is_a_broken_jetson_and_never_the_virtual_dla(monkeypatch, tmp_path):
    fake_root(monkeypatch, tmp_path, BARE_CONTAINER)
    install(monkeypatch, tmp_path, **NO_MODULE)
    found = toolkit_json("doctor", status=3)
    assert (found["device"], found["chip"], found["cores"]) == ("dla", "tegra234", 0)
    assert {problem["code"] for problem in found["problems"]} >= {"no-device-node", "no-driver-library", "no-tensorrt"}
    assert isinstance(choose_backend("auto"), tensorrt.TensorRtBackend)
    assert "python3-libnvinfer" in refusal("build-loadable", "-o", tmp_path / "sample.dla", status=3)
    assert not (tmp_path / "sample.dla").exists()


def test_a_laptop_is_well_if_the_virtual_dla_runs(monkeypatch, tmp_path):
    fake_root(monkeypatch, tmp_path, {})
    text = toolkit("doctor").stdout
    assert "not a Jetson" in text
    assert "Standalone  passed (virtual DLA)" in text


def impersonate_orin(monkeypatch, tmp_path, files=ORIN, **switches):
    fake_root(monkeypatch, tmp_path, files)
    install(monkeypatch, tmp_path)
    impostor.install(monkeypatch, tmp_path / "impostor", **switches)
    monkeypatch.setattr(causes, "cuda_python_version", lambda: f"{probe.ask_drivers('dla').cuda}.9")


@pytest.mark.slow
@pytest.mark.usefixtures("cuda_double")
def test_a_whole_board_passes_whatever_its_name(monkeypatch, tmp_path):
    impersonate_orin(monkeypatch, tmp_path, {**ORIN, **{name: NANO[name] for name in DEVICE_TREE}})
    found = toolkit_json("doctor")
    assert (found["ok"], found["problems"]) == (True, [])
    assert [(trial["mode"], trial["result"]) for trial in found["trials"]] == [
        ("hybrid", "passed"),
        ("standalone", "passed"),
    ]
    facts = {
        "jetpack": "6.2",
        "tensorrt": "10.3.0",
        "cudla": "1.5.0",
        "nvsci": True,
        "cores": 2,
        "power_mode": "MODE_30W",
    }
    assert facts.items() <= found.items()


@pytest.mark.slow
@pytest.mark.usefixtures("cuda_double")
def test_wrong_sums_fail_the_board(monkeypatch, tmp_path):
    impersonate_orin(monkeypatch, tmp_path, corrupt_outputs=True)
    text = toolkit("doctor", status=3).stdout
    assert text.count("sample-failed: ") == 2
    assert "its sums are wrong" in text


@pytest.mark.parametrize(
    ("online", "module", "is_problem"),
    [("0-7", ABORT, True), ("0-7", ABORT_IN_SESSION, True), ("0-7", "", False), ("0-11", ABORT, False)],
)
def test_onnx_runtime_is_tried_where_cpu_cores_are_off(problems_of, monkeypatch, tmp_path, online, module, is_problem):
    (tmp_path / "onnxruntime.py").write_text(module)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delitem(sys.modules, "onnxruntime", raising=False)
    problems = problems_of({**ORIN, **cpu_cores(online)}, WORKING, NO_MODULE)
    found = [problem for problem in problems if problem.code == "cpus-offline"]
    assert ["nvpmodel -m 3" in problem.cure for problem in found] == [True] * is_problem


@pytest.mark.parametrize(
    ("files", "cure"),
    [(without(ORIN, "libcudla"), "apt install libcudla-"), (ORIN, "ld.so.conf.d")],
    ids=["no", "hidden"],
)
def test_a_build_names_the_libcudla_that_tensorrt_lacks(monkeypatch, tmp_path, files, cure):
    fake_root(monkeypatch, tmp_path, files)
    install(monkeypatch, tmp_path, **NO_CUDLA)
    message = refusal("build-loadable", "-o", tmp_path / "sample.dla", status=3)
    assert cure in message
    assert "python3-libnvinfer" not in message


@pytest.mark.usefixtures("no_real_cudla")
def test_a_run_names_the_package_of_a_missing_libcudla(monkeypatch, tmp_path):
    fake_root(monkeypatch, tmp_path, {**without(ORIN, "libcudla"), "usr/local/cuda-12.6/version.json": ""})
    with pytest.raises(MachineError, match="apt install libcudla-12-6 && sudo ldconfig"):
        driver.cudla.__wrapped__("dla")


def test_a_driver_that_kills_its_process_is_a_finding(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os.kill(os.getpid(), 11)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert "Segmentation fault" in probe.ask_drivers("dla").cudla_error
    assert "Segmentation fault" in probe.try_sample("dla", "hybrid", "sample.dla", 2).error


@pytest.mark.slow
def test_an_install_that_only_runs_is_told_so(monkeypatch, tmp_path):
    impersonate_orin(monkeypatch, tmp_path)
    code = "import sys; sys.modules['onnx'] = None; from dla_toolkit.cli import main; main(['doctor'])"
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (child.returncode, child.stderr) == (3, "")
    assert "no-compiler: " in child.stdout


def test_the_page_lists_every_code():
    sources = "".join(path.read_text() for path in (ROOT / "dla_toolkit").rglob("*.py"))
    codes = set(re.findall(r'\bProblem\(\s*"([a-z-]+)"', sources))
    assert len(codes) > 15
    assert {code for code in codes if f"`{code}`" not in (ROOT / "docs/board.md").read_text()} == set()


@pytest.mark.parametrize(("given", "used"), [(None, "32"), ("4", "4")])
def test_commands_ask_cuda_for_more_hardware_queues_unless_the_user_has_chosen(monkeypatch, given, used):
    monkeypatch.setattr(os, "environ", {"CUDA_DEVICE_MAX_CONNECTIONS": given} if given else {})
    toolkit("doctor", "--help")
    assert os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] == used
