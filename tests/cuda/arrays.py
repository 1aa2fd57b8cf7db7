"""GPU copies of NumPy arrays that keep their strides, with guard bytes around them."""

from types import SimpleNamespace

import numpy as np

from dla_toolkit import cuda

GUARD = 0x5A


class Mirror:
    """`make(allocate)` builds any view of `allocate(shape, dtype)`. The GPU's twin speaks only the array interface."""

    def __init__(self, make, offset=0):
        def allocate(shape, dtype):
            size = int(np.prod(shape)) * np.dtype(dtype).itemsize
            self.memory = np.full(size + 128, GUARD, np.uint8)
            return self.memory[64 + offset : 64 + offset + size].view(dtype).reshape(shape)

        self.host = make(allocate)

    def upload(self, values=None):
        if values is not None:
            self.host[...] = values
        self.on_gpu = cuda.GpuArray.from_host(self.memory)
        self.__cuda_array_interface__ = self.view(self.host).__cuda_array_interface__
        return self

    def view(self, part):
        """The GPU's twin of any view of `host`."""
        address = self.on_gpu.buffer.address + part.ctypes.data - self.memory.ctypes.data
        return SimpleNamespace(
            owner=self.on_gpu, __cuda_array_interface__={**part.__array_interface__, "data": (address, False)}
        )

    def assert_holds(self, expected):
        """Bit for bit, and nothing else in its memory has changed."""
        cuda.Event().record(0).synchronize()
        self.host[...] = expected
        np.testing.assert_array_equal(self.on_gpu.to_host(), self.memory)


def arrange(kind, shape, dtype):
    """The ways in which an NCHW array may lie in memory."""
    n, c, h, w = shape
    views = {
        "contiguous": lambda new: new(shape, dtype),
        "misaligned": lambda new: new(shape, dtype),
        "channels_last": lambda new: new((n, h, w, c), dtype).transpose(0, 3, 1, 2),
        "fortran": lambda new: new((w, h, c, n), dtype).T,
        "cropped": lambda new: new((n, c + 1, h + 2, w + 3), dtype)[:, 1:, 1:-1, 1:-2],
        "stepped_and_reversed": lambda new: new((n, c, h, 2 * w), dtype)[:, ::-1, :, ::-2],
    }
    return Mirror(views[kind], offset=np.dtype(dtype).itemsize * (kind == "misaligned"))


ARRANGEMENTS = ["contiguous", "misaligned", "channels_last", "fortran", "cropped", "stepped_and_reversed"]


def awkward_values(shape, dtype, scale, seed=0):
    """Ordinary values among ties, extremes, subnormals, infinities and NaNs of both signs with payloads."""
    random = np.random.default_rng(seed)
    bits = random.integers(0, 256, (*shape, np.dtype(dtype).itemsize), np.uint8).view(dtype)[..., 0]
    specials = [np.nan, -np.nan, np.inf, -np.inf, -0.0, 65519.99, 65520, 2**-25, 1 + 2**-11, 1 + 2**-11 + 2**-40]
    payloads = (np.array([0x7E01, 0xFFFF, 0x7F55], np.uint16)).view(np.float16)
    with np.errstate(all="ignore"):
        choices = [
            random.normal(0, 3, shape).astype(dtype),
            ((random.integers(-130, 130, shape) + 0.5) * (scale or 1)).astype(dtype),
            random.choice(np.concatenate([specials, payloads]), shape).astype(dtype),
            bits,
        ]
    return np.choose(random.integers(0, len(choices), shape), choices)


def addends(seed=0):
    """Two inputs of the sample, whose sum is exact."""
    return np.random.default_rng(seed).integers(0, 64, (2, 1, 32, 32, 32)).astype(np.float32)


def on_gpu(arrays):
    return [cuda.GpuArray.from_host(array) for array in arrays]
