import subprocess
import sys

import pytest

from dla_toolkit import system
from dla_toolkit.errors import MachineError
from tests.conftest import ROOT
from tests.system.fake_root import BARE_CONTAINER, DRIVER, HOST1X, LIBRARY, ORIN, fake_root, release, without

HWMON = "sys/class/hwmon"


def test_reads_an_orin(monkeypatch, tmp_path):
    root = fake_root(monkeypatch, tmp_path)
    board = system.read_board()
    assert board == ("NVIDIA Jetson AGX Orin Developer Kit", "tegra234", "36.4.3", "6.2")
    assert (system.tensorrt_version(), system.cuda_version(), system.cuda_generation()) == ("10.3.0", "12.6", 12)
    assert system.power_mode() == "MODE_30W"
    assert system.kernel_dla_cores() == ["nvdla0", "nvdla1"]
    assert [node.name for node in system.dla_device_nodes()] == ["nvhost-ctrl-nvdla0", "nvhost-ctrl-nvdla1"]
    assert system.find_library("libnvscibuf.so.1") == root / DRIVER / "libnvscibuf.so.1"
    assert not system.is_container()


@pytest.mark.parametrize(
    "sign",
    [
        "etc/nv_tegra_release",
        "proc/device-tree/compatible",
        "proc/sys/kernel/osrelease",
        "sys/bus/platform/devices/13e00000.host1x/uevent",
        "dev/nvmap",
        "dev/nvhost-ctrl-nvdla1",
        f"{DRIVER}/libnvdla_runtime.so",
    ],
)
def test_any_one_sign_makes_a_jetson(monkeypatch, tmp_path, sign):
    fake_root(monkeypatch, tmp_path, {sign: ORIN[sign]})
    assert system.is_tegra()


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"proc/device-tree/compatible": "raspberrypi,5-model-b\0brcm,bcm2712\0", "proc/device-tree/model": "Pi\0"},
        {"dev/nvidia0": "", f"{DRIVER}/libcuda.so.1": LIBRARY, "proc/sys/kernel/osrelease": "6.8.0-1008-nvidia-64k"},
        {"dev/nvidiactl": "", "usr/local/cuda-12.6/x": "", "usr/lib/x86_64-linux-gnu/libnvinfer.so.10.3.0": LIBRARY},
    ],
    ids=["nothing", "another board", "Arm server with a GPU", "x86 with CUDA"],
)
def test_other_machines_are_not_jetsons(monkeypatch, tmp_path, files):
    fake_root(monkeypatch, tmp_path, files)
    assert not system.is_tegra()
    assert system.read_board()[1:] == (None, None, None)
    assert (system.power_mode(), system.dla_clock_hz(), system.dla_power_rail()) == (None, None, None)


def test_a_bare_container_still_knows_its_chip(monkeypatch, tmp_path):
    fake_root(monkeypatch, tmp_path, BARE_CONTAINER)
    assert system.is_container()
    assert system.read_board() == (None, "tegra234", None, None)


@pytest.mark.parametrize(
    ("l4t", "jetpack"),
    [
        ("35.4.1", "5.1.2"),
        ("36.3.0", "6.0"),
        ("36.4.0", "6.1"),
        ("36.4.7", "6.2.1"),
        ("39.2.1", "7.2.1"),
        ("41.0.0", None),
    ],
)
def test_jetpack_follows_l4t(monkeypatch, tmp_path, l4t, jetpack):
    fake_root(monkeypatch, tmp_path, {"etc/nv_tegra_release": release(l4t)})
    assert system.read_board()[2:] == (l4t, jetpack)


@pytest.mark.parametrize(("tensorrt", "jetpack"), [("11.4.1", "7.2.2"), ("11.5.1", "7.3")])
def test_jetpack_7_with_dla_is_known_by_its_tensorrt(monkeypatch, tmp_path, tensorrt, jetpack):
    files = {"etc/nv_tegra_release": release("39.2.1"), f"usr/lib/aarch64-linux-gnu/libnvinfer.so.{tensorrt}": LIBRARY}
    fake_root(monkeypatch, tmp_path, files)
    assert (system.read_board().jetpack, system.cuda_generation()) == (jetpack, 13)


def test_garbled_files_read_as_unknown(monkeypatch, tmp_path):
    root = fake_root(monkeypatch, tmp_path, dict.fromkeys(ORIN, "?"))
    (root / "etc/nv_tegra_release").write_bytes(b"\xff\xfe")
    assert system.read_board() == ("?", None, None, None)
    assert (system.power_mode(), system.dla_clock_cap_hz(0)) == (None, None)


def test_the_clock_is_not_its_cap(monkeypatch, tmp_path):
    fake_root(monkeypatch, tmp_path, {**ORIN, "sys/kernel/debug/bpmp/debug/clk/nafll_dla1_core/rate": "614400000\n"})
    assert [system.dla_clock_hz(core) for core in (0, 1)] == [None, 614_400_000]
    assert [system.dla_clock_cap_hz(core) for core in (0, 1, 2)] == [1_600_000_000, 1_369_600_000, None]


def test_a_board_without_cores(monkeypatch, tmp_path):
    fake_root(monkeypatch, tmp_path, without(ORIN, HOST1X, "ctrl-nvdla"))
    assert system.kernel_dla_cores() == system.dla_device_nodes() == []


def test_power_is_read_from_the_rail_that_feeds_dla(monkeypatch, tmp_path):
    files = {f"{HWMON}/hwmon1/name": "ina3221\n"}
    for channel, label, milliamps in [(1, "VDD_GPU_SOC", 900), (2, "VDD_CPU_CV", 120), (3, "VIN_SYS_5V0", 700)]:
        names = f"in{channel}_label", f"in{channel}_input", f"curr{channel}_input"
        files |= {f"{HWMON}/hwmon1/{n}": f"{text}\n" for n, text in zip(names, (label, 20000, milliamps), strict=True)}
    fake_root(monkeypatch, tmp_path, files)
    rail = system.dla_power_rail()
    assert (rail.name, rail.watts()) == ("VDD_CPU_CV", 2.4)
    rail.milliamps_file.unlink()
    with pytest.raises(MachineError, match="VDD_CPU_CV"):
        rail.watts()


def venv_choices(site):
    """With no site-packages but `site`, as before pip has run."""
    script = ROOT / "scripts/venv_choices.py"
    run = "import runpy, sys; sys.path.append(sys.argv.pop()); runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    commands = ([sys.executable, "-S", "-c", run, script, choice, site] for choice in ("python", "flags", "extras"))
    return [subprocess.check_output(command, text=True).strip() for command in commands]


@pytest.mark.parametrize(
    ("l4t", "python", "numpy", "extras"),
    [("36.4.3", "3.10", "1.21.5", "cuda12,jetson"), ("39.2.2", "3.12", "2.2.6", "cuda13")],
)
def test_set_up_suits_the_jetson(monkeypatch, tmp_path, l4t, python, numpy, extras):
    files = {
        "etc/nv_tegra_release": release(l4t),
        "usr/local/cuda-13.2/lib64/libcudart.so.13": LIBRARY,
        f"usr/lib/python{python}/dist-packages/tensorrt/__init__.py": "",
        f"site/numpy-{numpy}.egg-info/PKG-INFO": f"Name: numpy\nVersion: {numpy}\n",
    }
    root = fake_root(monkeypatch, tmp_path, files)
    assert venv_choices(root / "site") == [f"/usr/bin/python{python}", "--system-site-packages", extras]


def test_set_up_on_a_laptop_is_plain(monkeypatch, tmp_path):
    fake_root(
        monkeypatch,
        tmp_path,
        {"usr/local/cuda-12.6/x": "", "usr/lib/python3.10/dist-packages/tensorrt/__init__.py": ""},
    )
    assert venv_choices(tmp_path) == [sys.executable, "", ""]


@pytest.mark.parametrize(("gpu_build", "is_kept"), [(None, False), ("1.20.0", False), ("1.23.0", True)])
def test_set_up_keeps_a_recent_onnxruntime_gpu(tmp_path, gpu_build, is_kept):
    always = ["numpy>=1.23.2", 'tomli>=2; python_version < "3.11"']
    required = [*always, "onnxruntime>=1.23", 'numpy<2; extra == "jetson"', 'ruff; extra == "lint"']
    installed = {"dla_toolkit": "".join(f"Requires-Dist: {line}\n" for line in required)}
    if gpu_build:
        installed["onnxruntime_gpu"] = f"Version: {gpu_build}\n"
    for name, fields in installed.items():
        (tmp_path / f"{name}-0.dist-info").mkdir()
        (tmp_path / f"{name}-0.dist-info/METADATA").write_text(f"Name: {name}\n{fields}")
    command = [sys.executable, "-S", ROOT / "scripts/venv_choices.py", "requirements", "jetson"]
    lines = subprocess.check_output(command, text=True, env={"PYTHONPATH": str(tmp_path)}).splitlines()
    assert lines == [*always, *["onnxruntime>=1.23"] * (not is_kept), "numpy<2"]
