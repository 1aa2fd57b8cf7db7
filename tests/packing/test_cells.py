"""Reading only the cells that pass, against NumPy on the whole unpacked tensors."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dla_toolkit import InputError, NonFiniteError, pack, unpack
from dla_toolkit.loadable.manifest import Binding
from dla_toolkit.loadable.task import ChannelRun, Head, HeadLevel
from dla_toolkit.predict.packed import PackedHead
from dla_toolkit.runtime.dla_module import BoundTensor
from dla_toolkit.tasks.cells import HeadDecoder

STORAGE = [("chw16", None), ("chw32", 0.05), ("dla_linear", None), ("dla_linear", 0.03)]


def bound(shape, format, scale):
    precision = "int8" if scale else "fp16"
    binding = Binding(
        name="y", shape=shape, dtype="float32", nchw=shape, format=format, precision=precision, scale=scale
    )
    return BoundTensor(binding, binding.layout, 0)


def head_in(shape, start, classes, gains=(), offsets=()):
    scores = ChannelRun(tensor="y", start=start, stop=start + classes, gains=gains, offsets=offsets)
    boxes = ChannelRun(tensor="y", start=0, stop=4)
    return Head(levels=(HeadLevel(width=shape[3], height=shape[2], stride=8, boxes=boxes, scores=scores),) * 2)


@settings(max_examples=120)
@given(
    st.sampled_from(STORAGE),
    st.integers(4, 40),
    st.integers(1, 70),
    st.tuples(st.integers(1, 4), st.integers(1, 37)),
    st.sampled_from([-np.inf, -50, -0.4, 0, 1.7, 3.5, 1e6]),
)
def test_every_cell_over_the_gate_is_read_whole_and_few_others(storage, start, classes, grid, gate):
    (format, scale), shape = storage, (2, start + classes + 3, *grid)
    random = np.random.default_rng(classes)
    buffer = pack(random.standard_normal(shape) - 1, format, scale=scale)
    head = head_in(shape, start, classes, *(tuple(random.uniform(0.5, 2, classes).tolist()) for _ in "go"))
    read = PackedHead(head, (), gate, [bound(shape, format, scale)], True)([buffer])
    for image, cells in enumerate(read.cells):
        every = HeadDecoder(head, "detect").read({"y": unpack(buffer, format, shape, scale=scale)}, image)
        best = every.values[:, 4:].max(axis=1)
        assert {*every.number[best > gate + 1e-5]} <= {*cells.number} <= {*every.number[best > gate - 0.11]}
        np.testing.assert_allclose(cells.values, every.values[cells.number], atol=1e-5)


@pytest.mark.parametrize("format", ["chw16", "dla_linear"])
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_score_that_is_not_finite_is_an_error(format, value):
    values = np.full((1, 9, 3, 5), -9, np.float16)
    values[0, 6, 2, 4] = value
    with pytest.raises(NonFiniteError, match="'y'"):
        PackedHead(head_in(values.shape, 4, 5), (), 0, [bound(values.shape, format, None)], True)(
            [pack(values, format)]
        )


def test_a_head_or_a_buffer_that_does_not_fit_is_refused():
    shape = (1, 9, 3, 5)
    tensors = [bound(shape, "chw16", None)]
    with pytest.raises(InputError, match="does not fit"):
        PackedHead(head_in(shape, 4, 6), (), 0, tensors, True)
    with pytest.raises(InputError, match="too small"):
        PackedHead(head_in(shape, 4, 5), (), 0, tensors, True)([np.zeros(10, np.uint8)])
