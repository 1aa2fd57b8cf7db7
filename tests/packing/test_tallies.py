"""Every instruction set counts a tensor's unusual values as NumPy does, and no value that is not the tensor's."""

import numpy as np
import pytest

from dla_toolkit import InputError
from dla_toolkit._native import Guard
from dla_toolkit.loadable.layout import Layout
from dla_toolkit.packing import make_packer
from dla_toolkit.runtime.guards import ValueRule
from tests.packing import reference
from tests.packing.arrays import FLOATS, any_shape, assert_same_bits, fenced, laid_out

pytestmark = pytest.mark.usefixtures("instruction_set")


@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 800), marks=pytest.mark.full)], ids=["some", "many"]
)
@pytest.mark.parametrize(("format", "scale"), reference.KINDS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_any_shape_and_strides_are_counted_exactly(format, scale, dtype, seeds):
    for seed in seeds:
        rng = np.random.default_rng([seed, np.dtype(dtype).itemsize, len(format), bool(scale)])
        shape = any_shape(rng, format)
        limits = (-256 * scale, 256 * scale) if scale else [(-np.inf, np.inf), (-0.5, 1.5)][seed % 2]
        array, memory = laid_out(rng, shape, dtype)
        memory[:] = 0xFF  # NaN between the values.
        array[...] = reference.sprinkled(rng, shape, dtype, scale)
        packer = make_packer(Layout.of(format, "int8" if scale else "fp16", shape), scale)
        buffer, note = fenced(packer.size, seed % 2), (seed, shape, array.strides)
        assert packer.pack_and_tally(array, buffer, *limits) == reference.tally(array, limits, scale), note
        assert_same_bits(buffer, reference.pack(array, format, scale), note)

        expected = reference.unpack(buffer, format, shape, scale, dtype)
        buffer[reference.pack(np.full(shape, 1.1), format, scale) == 0] = 0xFF
        assert packer.unpack_and_tally(buffer, array) == reference.tally(expected), note
        assert_same_bits(np.ascontiguousarray(array), np.ascontiguousarray(expected), note)


@pytest.mark.parametrize("value", [65520, -65520, 65519])
def test_one_overflow_among_many_usual_values_is_counted(value):
    array = np.zeros((1, 4, 16, 16), np.float32)
    array[0, 1, 2, 3] = value
    packer = make_packer(Layout.of("dla_linear", "fp16", array.shape), None)
    counts = packer.pack_and_tally(array[:, ::-1], np.empty(packer.size, np.uint8), -np.inf, np.inf)
    assert counts == [0, 0, abs(value) >= 65520, 0, 0]


def test_int8_results_that_overflow_float16_are_counted():
    packer = make_packer(Layout.of("chw32", "int8", (1, 32, 1, 1)), 1000.0)
    codes = np.arange(50, 82, dtype=np.uint8)
    assert packer.unpack_and_tally(codes, np.empty((1, 32, 1, 1), np.float16)) == [0, 0, 16, 0, 0]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1.51, -0.51])
def test_an_unpacked_array_is_checked_at_every_place(dtype, value):
    guard = Guard(*ValueRule("x", True, -0.5, 1.5))
    good = np.linspace(-0.5, 1.5, 150).astype(dtype)
    assert not guard.check_array(good, False)
    for place in range(good.size):
        with pytest.raises(InputError, match="has 1 value"):
            guard.check_array(np.where(np.arange(good.size) == place, dtype(value), good), False)
