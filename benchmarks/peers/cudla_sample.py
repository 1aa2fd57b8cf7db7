"""Times a hybrid submit beside the pattern of NVIDIA's cuDLA sample, both on the virtual DLA. Prints JSON.

cuda.bindings.cudla opens libcudla.so.1 by name, so the gpu benchmark starts this with that name on the search path.
"""

import json

import numpy as np
from cuda.bindings import cudla, driver

from benchmarks.timing import host_cpu_seconds, side_by_side
from dla_toolkit import Context, build_loadable, cuda, virtual

SHAPE = (1, 32, 32, 32)
CALLS_FOR_CPU_TIME = 5000


def checked(result):
    if result[0]:
        raise RuntimeError(result[0].name)
    return result[-1]


class SamplePattern:
    """Pageable copies in, submit, copy out, synchronise, check. It packs FP16 CHW16 into arrays made once."""

    def __init__(self, content: bytes) -> None:
        cuda.Device(0).make_current()
        self.content, self.stream = content, checked(driver.cuStreamCreate(1))
        self.device = cudla.create_device(0, cudla.Mode.CUDA_DLA)
        module = cudla.module_load_from_memory(self.device, content, len(content), 0)
        self.packed = np.empty((3, 2, 32, 32, 16), np.float16)
        self.size = self.packed[0].nbytes
        self.buffers = [checked(driver.cuMemAlloc(self.size)) for _ in self.packed]
        *inputs, output = (cudla.mem_register(self.device, int(buffer), self.size, 0) for buffer in self.buffers)
        self.task = cudla.Task()
        self.task.module_handle, self.task.input_tensor, self.task.output_tensor = module, inputs, [output]

    def submit(self, *arrays: np.ndarray) -> np.ndarray:
        for array, packed, buffer in zip(arrays, self.packed, self.buffers, strict=False):
            np.copyto(packed, array.reshape(2, 16, 32, 32).transpose(0, 2, 3, 1))
            checked(driver.cuMemcpyHtoDAsync(buffer, packed, self.size, self.stream))
        cudla.submit_task(self.device, self.task, 1, int(self.stream), 0)
        checked(driver.cuMemcpyDtoHAsync(self.packed[-1], self.buffers[-1], self.size, self.stream))
        checked(driver.cuStreamSynchronize(self.stream))
        if status := cudla.get_last_error(self.device):
            raise RuntimeError(status)
        return self.packed[-1].transpose(0, 3, 1, 2).reshape(SHAPE)


def cpu_seconds(job) -> float:
    start = host_cpu_seconds()
    for _ in range(CALLS_FOR_CPU_TIME):
        job()
    return (host_cpu_seconds() - start) / CALLS_FOR_CPU_TIME


def main() -> None:
    loadable = build_loadable(target="virtual")
    a, b = np.random.default_rng(0).integers(0, 64, (2, *SHAPE)).astype(np.float16)
    options = {"mode": "hybrid", "device": "virtual"}
    with Context(loadable, **options) as sleeping, Context(loadable, spin=True, **options) as spinning:
        pattern = SamplePattern(bytes(loadable))
        jobs = {
            "NVIDIA's sample pattern": lambda: pattern.submit(a, b),
            "`submit`": lambda: sleeping.submit(a, b),
            "`submit`, `spin=True`": lambda: spinning.submit(a, b),
        }
        assert all(np.array_equal(job(), a + b) for job in jobs.values())
        virtual.configure(arithmetic=False)
        elapsed = side_by_side(jobs, rounds=101)
        print(json.dumps({name: (elapsed[name], cpu_seconds(job)) for name, job in jobs.items()}))


if __name__ == "__main__":
    main()
