"""A suite's cases, shared among several machines."""

import json
import os
import signal
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import dla_toolkit
from dla_toolkit.bench.suite.boards import Fleet, SuiteBoard
from dla_toolkit.errors import InputError, MachineError, RemoteError
from dla_toolkit.remote.client import Machine
from dla_toolkit.system import Board
from tests.command import toolkit
from tests.conftest import ROOT
from tests.remote.models import samples, small_model
from tests.system.fake_root import ORIN, release
from tests.waiting import is_running, until

AGX, NX = "NVIDIA Jetson AGX Orin Developer Kit", "NVIDIA Jetson Orin NX Engineering Reference Developer Kit"
DEVICES = {"nx": {"architecture": "orin-nx"}, "bench-nx": {"architecture": "orin-nx"}}


def write_suite(*cases, folder=Path()):
    document = {"bench": {"duration_s": 0, "warm_up_ms": 0}, "devices": DEVICES, "cases": cases}
    (folder / "suite.json").write_text(json.dumps(document))
    return folder / "suite.json"


def board(name, model, cores=2, device=None):
    machine = Machine(bool(model), Board(model, model and "tegra234"), None, cores if model else 0)
    return SuiteBoard(SimpleNamespace(destination=name, machine=machine, interrupt=lambda: None), device)


def shared(tmp_path, boards, cases, do=lambda run, remote: remote.destination):
    runs, fleet = dla_toolkit.list_suite(write_suite(*cases, folder=tmp_path)), Fleet(boards, [])
    fleet.assign_devices(runs, ["orin", *DEVICES])
    return {run.id: where for run, where in fleet.share(runs, do)}


def test_each_case_goes_to_a_board_that_has_what_it_needs(tmp_path):
    boards = [board("small", NX, cores=1), board("nano", "Jetson Orin Nano", cores=0), board("big", AGX)]
    cases = [{"device": ["orin", "nx", "virtual"]}, {"name": "second", "device": ["orin", "nx"], "bench": {"core": 1}}]
    assert shared(tmp_path, boards, cases) == {
        "sample/auto/orin": "big",
        "sample/auto/nx": "small",
        "sample/auto/virtual": "nano",
        "second/auto/orin": "big",
        "second/auto/nx": None,
    }


def test_a_board_that_could_be_two_devices_must_be_named(tmp_path):
    cases = [{"device": ["nx", "bench-nx"]}]
    with pytest.raises(InputError, match=r"a could be nx or bench-nx.*remote='nx=a'"):
        shared(tmp_path, [board("a", NX)], cases)
    named = [board("a", NX, device="bench-nx"), board("b", NX, device="nx")]
    assert shared(tmp_path, named, cases) == {"sample/auto/nx": "b", "sample/auto/bench-nx": "a"}
    with pytest.raises(InputError, match="xavier is not one of the suite's devices"):
        shared(tmp_path, [board("a", NX, device="xavier")], cases)


def test_unlike_boards_that_share_a_device_are_pointed_out(tmp_path, caplog):
    shared(tmp_path, [board("a", AGX), board("b", AGX)], [{"device": "orin"}])
    assert not caplog.text
    shared(tmp_path, [board("a", AGX), board("b", NX)], [{"device": "orin"}])
    assert "a and b share the cases for orin, but differ" in caplog.text


def test_a_case_that_brings_boards_down_does_not_take_them_all(tmp_path):
    def do(run, remote):
        if run.name == "fatal":
            raise RemoteError("Gone.", destination=remote.destination)
        return True

    cases = [{"name": name, "device": "orin"} for name in ("fatal", *"abcde")]
    boards = [board(name, AGX) for name in "xyz"]
    results = shared(tmp_path, boards, cases, do)
    assert results == {"fatal/auto/orin": None, **{f"{name}/auto/orin": True for name in "abcde"}}
    assert len(boards) == 1


@pytest.mark.slow
def test_two_kinds_of_board_give_one_result_and_see_no_calibration_data(network, orin):
    small = {**ORIN, "proc/device-tree/model": NX, "etc/nv_tegra_release": release("36.4.0")}
    network.add("small").as_orin(small)
    small_model("model.onnx")
    np.save("data.npy", samples())
    np.save("ones.npy", np.ones((32, 32, 32), np.float32))
    np.save("threes.npy", np.full((32, 32, 32), 3, np.float32))
    int8 = {"precision": "int8", "calibration_data": "data.npy", "repair": False}
    wrong = {"inputs": {"inputA": "ones.npy", "inputB": "ones.npy"}, "expected": "threes.npy"}
    write_suite({"model": "model.onnx", "build": int8}, {"device": "nx"}, {"name": "wrong", "device": "nx", **wrong})
    toolkit("suite", "suite.json", "--remote", "orin,small", status=1)
    outcomes = {case["id"]: case["outcome"] for case in json.loads(Path("suite.results.json").read_text())["cases"]}
    statuses = {name: outcome["status"] for name, outcome in outcomes.items()}
    assert statuses == {"model/auto/orin": "passed", "sample/auto/nx": "passed", "wrong/auto/nx": "mismatch"}
    conditions = [outcome["report"]["conditions"] for outcome in outcomes.values() if outcome["report"]]
    assert [(each["board"], each["jetpack"], each["precision"]) for each in conditions] == [
        (AGX, "6.2", "int8"),
        (NX, "6.1", "fp16"),
    ]
    there = b"".join(path.read_bytes() for path in orin.cache.rglob("*") if path.is_file())
    assert there
    assert not any(sample[0, 0].tobytes() in there for sample in samples())


@pytest.mark.slow
def test_a_board_that_drops_out_loses_no_case_silently(network, orin):
    flaky = network.add("flaky").as_orin().with_tensorrt(fault="hang")
    write_suite({"name": "any", "device": "virtual", "model": "sum.dla"}, {"name": "its own", "device": "nx"})
    dla_toolkit.build_loadable(output="sum.dla")
    unplug = threading.Thread(target=lambda: flaky.builder() and os.kill(flaky.supervisor, signal.SIGKILL))
    unplug.start()
    result = toolkit("suite", "suite.json", "--remote", "nx=flaky", "--remote", "orin", "--json", status=1)
    unplug.join()
    assert "flaky dropped out during its own/auto/nx" in result.stderr
    outcomes = [(case["outcome"]["status"], case["outcome"]["message"]) for case in json.loads(result.stdout)["cases"]]
    assert outcomes == [("passed", ""), ("error", "It did not run, since flaky dropped out.")]
    until(lambda: not is_running(flaky.builder()))

    flaky.with_tensorrt()
    again = toolkit("suite", "suite.json", "--remote", "nx=flaky", "--remote", "orin")
    assert "any/auto/virtual is kept from the interrupted run" in again.stderr
    assert not Path("suite.results.json.partial").exists()
    assert flaky.sessions == []


@pytest.mark.slow
def test_a_board_that_cannot_be_reached_does_not_turn_its_cases_into_simulations(network, desktop):
    network.add("orin", "UserKnownHostsFile /dev/null")
    write_suite({})
    assert [run.id for run in dla_toolkit.list_suite("suite.json", remote="desktop")] == ["sample/auto/virtual"]
    (case,) = dla_toolkit.run_suite("suite.json", remote=["orin", "desktop"]).cases
    assert (case.id, case.outcome.status) == ("sample/auto/orin", "error")
    write_suite({"device": "nx"})
    with pytest.raises(MachineError, match="None of these machines"):
        dla_toolkit.run_suite("suite.json", remote="desktop")


@pytest.mark.full
def test_ctrl_c_ends_the_builder_on_every_board(network):
    boards = [network.add(name).as_orin().with_tensorrt(fault="hang") for name in ("a", "b")]
    write_suite({"name": "one"}, {"name": "two"})
    main = threading.main_thread().ident
    threading.Thread(
        target=lambda: all(b.builder() for b in boards) and signal.pthread_kill(main, signal.SIGINT)
    ).start()
    toolkit("suite", "suite.json", "--remote", "a,b", status=130)
    until(lambda: not any(is_running(each.builder()) or each.sessions for each in boards))


@pytest.mark.full
def test_the_samples_in_a_folder_of_the_first_release_stay_here(desktop):
    folder = ROOT / "tests/stored/format1/prepared"
    write_suite({"model": str(folder)})
    assert dla_toolkit.run_suite("suite.json", remote="desktop").passed
    with np.load(folder / "examples.npz") as stored:
        private = [stored[name].tobytes() for name in stored if name.startswith("inputs/")]
    there = b"".join(path.read_bytes() for path in desktop.cache.rglob("*") if path.is_file())
    assert private
    assert not any(sample in there for sample in private)
