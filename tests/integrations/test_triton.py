"""The Triton sample, in the real server that PyTriton's wheel holds. It listens on 127.0.0.1 alone."""

import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import venv
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest

from dla_toolkit import Frame, Predictor, build_loadable
from tests import yolos
from tests.conftest import ROOT
from tests.waiting import until

PACKAGES = os.environ.get("DLA_TOOLKIT_PYTRITON")
pytestmark = [pytest.mark.full, pytest.mark.skipif(not PACKAGES, reason="needs PyTriton: run make full")]


def ask(port, path, body=None):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST" if body else "GET", f"/v2/models/detector/{path}", body and json.dumps(body))
        response = connection.getresponse()
        return response.status, json.loads(response.read() or "{}")


def infer(port, pixels):
    frame = {"name": "frame", "datatype": "UINT8", "shape": pixels.shape, "data": pixels.ravel().tolist()}
    return ask(port, "infer", {"inputs": [frame]})


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The server's port and log, and the loadable that it serves."""
    folder, packages = tmp_path_factory.mktemp("triton"), Path(PACKAGES).resolve()
    triton, models = packages / "pytriton/tritonserver", shutil.copytree(ROOT / "samples/triton", folder / "models")
    model, output = yolos.yolov8(folder / "m.onnx"), models / "detector/1/model.dla"
    loadable = build_loadable(model, output=output, allow_host=True, preprocess="yolo")
    stub = triton / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"
    backends = shutil.copytree(triton / "backends", folder / "backends")
    shutil.copy(stub, backends / "python")
    # It takes the packages of the first Python on PATH, and needs NumPy 1 among them.
    venv.create(folder / "venv", symlinks=True)
    (site_packages,) = folder.glob("venv/lib/*/site-packages")
    (site_packages / "ours.pth").write_text("\n".join(map(str, [packages, ROOT, *sys.path])))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [triton / "bin/tritonserver", f"--model-repository={models}", f"--backend-directory={backends}"]
    command += ["--http-address=127.0.0.1", f"--http-port={port}", "--allow-grpc=false", "--allow-metrics=false"]
    environment = {
        **os.environ,
        "PATH": f"{folder}/venv/bin:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{packages}/nvidia_pytriton.libs:{sysconfig.get_config_var('LIBDIR')}",
    }
    log = folder / "log"

    def is_ready():
        assert server.poll() is None, log.read_text()
        with suppress(ConnectionRefusedError):
            return "Started HTTPService" in log.read_text() and ask(port, "ready")[0] == 200

    with log.open("w") as file, subprocess.Popen(command, env=environment, stdout=file, stderr=file) as server:
        try:
            until(is_ready)
            yield port, log, loadable
        finally:
            server.terminate()
    assert "Error" not in log.read_text().partition("Started HTTPService")[2]


def test_cameras_of_many_sizes_get_their_own_boxes_from_both_cores(served):
    port, log, loadable = served
    frames = [yolos.picture(120 + 17 * camera, 90, seed=camera) for camera in range(8)]
    with ThreadPoolExecutor(len(frames)) as cameras:
        answers = list(cameras.map(lambda frame: infer(port, frame), frames))
    with Predictor(loadable) as predict:
        for frame, (status, answer) in zip(frames, answers, strict=True):
            expected = predict(Frame(frame, "bgr"))
            assert (status, len(answer["outputs"])) == (200, 3)
            assert len(expected)
            for output in answer["outputs"]:
                found = np.reshape(output["data"], output["shape"])
                np.testing.assert_allclose(found, getattr(expected, output["name"]), rtol=1e-5)
    assert sorted(re.findall(r"is on core (\d)", log.read_text())) == ["0", "0", "1", "1"]


def test_a_bad_frame_is_refused_and_an_empty_scene_has_no_boxes(served):
    port, _, loadable = served
    status, answer = infer(port, np.zeros((0, 8, 3), np.uint8))
    assert status == 400
    assert "A frame of bgr" in answer["error"]
    colours = np.random.default_rng(0).integers(0, 256, (200, 3), np.uint8)
    with Predictor(loadable) as predict:
        flats = (np.full((64, 96, 3), colour) for colour in colours)
        empty = next(flat for flat in flats if not len(predict(Frame(flat, "bgr"))))
    status, answer = infer(port, empty)
    assert status == 200
    assert {output["name"]: output["shape"] for output in answer["outputs"]}["xyxy"] == [0, 4]
