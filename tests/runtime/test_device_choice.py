import logging

import numpy as np
import pytest
from msgspec.structs import replace

from dla_toolkit import Context, InputError, Loadable, MachineError, Pool, system, virtual
from dla_toolkit._util.hashing import sha256
from dla_toolkit.runtime import driver
from tests.conformance.impostor import stamp_as_real
from tests.runtime.models import pair, same, sample
from tests.system.fake_root import BARE_CONTAINER, ORIN, fake_root


def real(**build):
    content, manifest = stamp_as_real(bytes(sample())), sample().manifest
    part = replace(manifest.parts[0], sha256=sha256(content))
    return Loadable((content,), replace(manifest, parts=(part,), build=replace(manifest.build, **build)))


@pytest.mark.parametrize("machine", [ORIN, BARE_CONTAINER], ids=["board", "container"])
def test_a_jetson_simulates_only_when_asked(monkeypatch, tmp_path, machine):
    fake_root(monkeypatch, tmp_path, machine)
    for runner in (Context, Pool):
        with pytest.raises(InputError, match="device='virtual'"):
            runner(sample())
    with Context(sample(), device="virtual") as context:
        same(context.submit(*pair()), np.add(*pair()))


def test_a_real_loadable_never_runs_on_the_virtual_dla():
    with pytest.raises(InputError, match="only a real DLA"):
        Context(real(), device="virtual")


@pytest.mark.skipif(system.is_tegra(), reason="needs a machine with no DLA")
def test_a_missing_library_or_driver_is_an_error_and_no_fallback():
    with pytest.raises(MachineError, match=r"(libcudla|DriverNotFound).*doctor"):
        Context(real())
    assert "cudlaCreateDevice" not in virtual.calls()


def test_no_core_is_the_machines_fault():
    virtual.configure(cores=0)
    for runner in (Context, Pool):
        with pytest.raises(MachineError, match="no DLA core"):
            runner(sample(), device="virtual")


@pytest.mark.parametrize(
    ("built", "said"),
    [
        ({}, None),
        ({"chip": "tegra194"}, "chip tegra194 (this machine has tegra234)"),
        ({"l4t": "36.3.0"}, "L4T 36.3.0 (this machine has 36.4.3)"),
        ({"tensorrt": "8.6.2"}, "TensorRT 8.6.2 (this machine has 10.3.0)"),
    ],
)
def test_a_loadable_from_another_release_names_the_rebuild_command(monkeypatch, tmp_path, caplog, built, said):
    fake_root(monkeypatch, tmp_path)
    cudla, nvsci = driver.cudla("virtual"), driver.nvsci("virtual")
    monkeypatch.setattr(driver, "cudla", lambda _: cudla)
    monkeypatch.setattr(driver, "nvsci", lambda _: nvsci)
    virtual.configure(poses_as_real=True)
    loadable = real(**{"chip": "tegra234", "l4t": "36.4.3", "tensorrt": "10.3.0", **built})
    path = loadable.save(tmp_path / "my model.dla")
    with caplog.at_level(logging.WARNING), Context(path, mode="standalone") as context:
        assert context.device == "dla"
    if said:
        assert said in caplog.text
        assert f"{loadable.manifest.build.command} -o '{path}'" in caplog.text
    else:
        assert not caplog.text
