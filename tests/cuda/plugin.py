"""Fixtures that give tests a CUDA driver: the real one where there is a GPU, and native/cuda_double elsewhere."""

import ctypes
import functools
import gc
import os
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

OUT_OF_MEMORY = 2


class CudaDouble:
    """The double's switches."""

    def __init__(self, library):
        self._library = library
        library.cuDoubleCalls.restype = ctypes.c_long

    def live(self):
        """What has not been given back, by kind."""
        gc.collect()
        counts = (ctypes.c_size_t * 4)()
        self._library.cuDoubleLive(counts)
        return dict(zip(("allocations", "streams", "events", "graphs"), counts, strict=True))

    def calls(self, name):
        """How often a call, named without its version, was made in this test."""
        return self._library.cuDoubleCalls(name.encode())

    def fail(self):
        """From now on every call gives error 911."""
        self._library.cuDoubleExternalFault()

    def fail_call(self, name, nth=1, status=OUT_OF_MEMORY):
        """Fail the nth call of that name from now, once."""
        self._library.cuDoubleFailCall(name.encode(), ctypes.c_long(nth - 1), status)

    def reset(self):
        self._library.cuDoubleReset()


@functools.cache
def has_gpu():
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return not hasattr(library, "cuDoubleReset") and library.cuInit(0) == 0


def double_path():
    return Path(find_spec("dla_toolkit._native").origin).parent / "test_doubles/libcuda.so.1"


@functools.cache
def load_double():
    """Whoever opens libcuda.so.1 after this gets the double, by its SONAME."""
    if not double_path().exists():
        pytest.skip("needs the CUDA double: run make native")
    ctypes.CDLL(str(double_path()))
    library = ctypes.CDLL("libcuda.so.1")
    if not hasattr(library, "cuDoubleReset"):
        pytest.skip("NVIDIA's driver is loaded, so the CUDA double cannot be")
    return CudaDouble(library)


def compile_for_host(name, geometry, folder):
    """The kernel as the double runs it. A misaligned access traps, as it does on a GPU."""
    from dla_toolkit.runtime.cuda.kernel import source

    (folder / "geometry.h").write_text(geometry)
    (folder / "kernel.cpp").write_bytes(source(name))
    (folder / "values.cuh").write_bytes(source("values.cuh"))
    shutil.copy(Path(__file__).with_name("host_kernels.h"), folder / "intrinsics.cuh")
    flags = (
        "-std=c++17 -shared -fPIC -nostdlib -ffp-contract=off -fsanitize=alignment -fsanitize-undefined-trap-on-error"
    )
    compiler = os.environ.get("CXX", "g++")
    # On aarch64, atomics are calls into libgcc.
    subprocess.run([compiler, *flags.split(), "kernel.cpp", "-lgcc", "-o", "kernel.so"], cwd=folder, check=True)
    return bytes(folder / "kernel.so") + b"\0"


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run only the tests that use CUDA, and fail without a GPU")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--gpu"):
        if not has_gpu():
            raise pytest.UsageError("--gpu needs an NVIDIA GPU and its driver")
        items[:] = [item for item in items if item.get_closest_marker("gpu") or "cuda_driver" in item.fixturenames]
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU: run scripts/test_gpu.sh beside one"))


@pytest.fixture
def cuda_double(monkeypatch, tmp_path_factory):
    """The double, for this process and its children."""
    pytest.importorskip("cuda.bindings.driver")
    if has_gpu():
        pytest.skip("NVIDIA's driver is loaded, so the CUDA double cannot be")
    double = load_double()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(double_path().parent), prepend=os.pathsep)
    monkeypatch.setattr(
        "dla_toolkit.runtime.cuda.kernel.compile_kernel",
        lambda name, geometry, capability: compile_for_host(name, geometry, tmp_path_factory.mktemp("kernel")),
    )
    double.reset()
    yield double
    double.reset()


@pytest.fixture
def cuda_driver(request):
    """The real driver (None) where there is a GPU, else the double."""
    pytest.importorskip("cuda.bindings.driver")
    return None if has_gpu() else request.getfixturevalue("cuda_double")
