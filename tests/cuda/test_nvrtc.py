"""The kernels compile for Orin's GPU. That takes NVRTC, but no GPU."""

import math
import struct

import numpy as np
import pytest

from dla_toolkit import MachineError
from dla_toolkit.data.resizing import Fitting, ImageShape
from dla_toolkit.loadable.layout import Layout
from dla_toolkit.loadable.preprocess import PRESETS
from dla_toolkit.runtime.cuda import kernel
from dla_toolkit.runtime.cuda.geometry import Geometry, KernelSpec
from dla_toolkit.runtime.cuda.kernel import compile_kernel
from dla_toolkit.runtime.cuda.resizing import GpuResizer, PlaneForm
from tests.packing.frames import any_frame
from tests.packing.reference import KINDS

pytest.importorskip("cuda.bindings.nvrtc")
pytest.importorskip("nvidia", reason="needs NVRTC: pip install nvidia-cuda-nvrtc")

ORIN = (8, 7)


def geometry(format, scale, pack, dtype, itemsize, limits=None):
    layout = Layout.of(format, "int8" if scale else "fp16", (1, 3, 224, 224))
    normalization = PRESETS["imagenet"].normalization("bgr", 3) if dtype == "uint8" else None
    strides = (0, 224 * 224 * itemsize, 224 * itemsize, itemsize)
    return Geometry(
        KernelSpec(pack, layout, normalization, (0, 1, 2, 3), dtype, layout.shape, strides, 0, 0, limits)
    ).header()


@pytest.mark.slow
@pytest.mark.parametrize(("format", "scale"), KINDS)
def test_kernels_compile_for_orin(format, scale):
    floats = [(pack, f"float{8 * size}", size) for pack in (True, False) for size in (2, 4, 8)]
    for case in [
        *floats,
        (True, "uint8", 1),
        (True, "float16", 2, (-2, 2)),
        (False, "float32", 4, (-math.inf, math.inf)),
    ]:
        image = kernel.compile_kernel("packing.cu", geometry(format, scale, *case), ORIN)
        (flags,) = struct.unpack_from("<I", image, 48)
        assert image.startswith(b"\x7fELF")
        assert 87 in (flags & 0xFF, flags >> 8 & 0xFF)  # CUDA 13 moved it.


@pytest.mark.slow
@pytest.mark.parametrize(("format", "preset", "scale"), [("nv12", "yolo", 0.01), ("bgra", "imagenet", None)])
def test_the_resizing_kernel_compiles_for_orin(format, preset, scale):
    fitting = Fitting(PRESETS[preset], ImageShape(3, 32, 32, channels_last=False))
    layout = Layout.of("dla_hwc4", "int8" if scale else "fp16", (1, 3, 32, 32))
    resizer = GpuResizer(fitting, layout, scale, PRESETS[preset].normalization("rgb", 3), (-9, 9))
    spec = fitting.spec(any_frame(np.random.default_rng(0), format, size=(100, 80)))
    assert compile_kernel(
        "resizing.cu", resizer.geometry(spec, [PlaneForm(4, 1, 4), PlaneForm(2, 1, 2)], 1)[0], ORIN
    ).startswith(b"\x7fELF")


@pytest.mark.slow
def test_nvrtc_survives_finding_the_cuda_double(cuda_double):
    assert compile_kernel("packing.cu", geometry("chw16", None, True, "float32", 4), ORIN).startswith(b"\x7fELF")


def test_a_gpu_that_nvrtc_does_not_know_is_a_machine_error():
    with pytest.raises(MachineError, match="as new as this GPU"):
        kernel.compile_kernel("packing.cu", geometry("chw16", None, True, "float32", 4), (99, 9))
