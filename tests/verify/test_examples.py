"""What a build stores for verify is small, holds nothing of the user's, and gives the same inputs for ever."""

import hashlib
import io
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dla_toolkit import build_loadable, prepare, verify_loadable
from dla_toolkit.data.examples import Examples, on_grid, subsampled
from dla_toolkit.data.synthetic import Pattern, input_bounds
from dla_toolkit.loadable.manifest import Interface, Tensor
from tests import models
from tests.compiler.exports import export

DATA = np.random.default_rng(0).uniform(0, 1, (8, 3, 16, 16)).astype(np.float32)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_the_examples_do_not_depend_on_any_one_sample(precision, tmp_path):
    """Mirrored pictures have the same ranges, so all that may be stored of them is the same."""
    model = export("(float[1,3,16,16] x) => (y) { y = Conv(x, w) }", w=(4, 3, 1, 1))
    for name, data in (("one", DATA), ("other", DATA[..., ::-1])):
        ready = prepare(model, tmp_path / name, precision=precision, calibration_data=data, repair=False)
        build_loadable(ready, output=f"{tmp_path}/{name}/built/")
    for file in ("examples.npz", "built/examples.npz"):
        assert (tmp_path / "one" / file).read_bytes() == (tmp_path / "other" / file).read_bytes()
    assert verify_loadable(tmp_path / "one/built")


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_samples_are_stored_on_request(precision, tmp_path):
    loadable = build_loadable(
        models.classifier(tmp_path / "m.onnx"), precision=precision, calibration_data=DATA, store_examples=True
    )
    examples = Examples.from_bytes(loadable.examples(), loadable.manifest.interface).items
    assert len(examples) == 2
    assert all(any(np.array_equal(e.inputs["image"][0], sample) for sample in DATA) for e in examples)
    assert verify_loadable(loadable, tmp_path / "m.onnx")


def test_the_samples_in_an_old_prepared_folder_are_not_deployed():
    folder = Path(__file__).parents[1] / "stored/format1/equalized"
    assert any(key.startswith("inputs/") for key in np.load(folder / "prepared/examples.npz"))
    loadable = build_loadable(folder / "prepared", target="virtual")
    assert not any(key.startswith("inputs/") for key in np.load(io.BytesIO(loadable.examples())))
    assert verify_loadable(loadable)
    assert verify_loadable(loadable, folder / "model.onnx")


def test_the_examples_of_a_large_frame_are_small():
    loadable = build_loadable(export("(float[1,3,540,960] x) => (y) { y = Conv(x, w) }", w=(2, 3, 1, 1)))
    assert len(loadable.examples()) < 300_000
    assert verify_loadable(loadable)


def test_a_pattern_gives_what_it_always_gave():
    tensor = Tensor(name="x", shape=(1, 3, 20, 33), dtype="float32")
    feeds = Pattern(1, 3.0, {"x": np.float32([-1, 2])}).feeds(Interface(inputs=(tensor,), outputs=()))
    assert (feeds["x"].min(), feeds["x"].max()) == (-1, 2)
    assert hashlib.sha256(feeds["x"].tobytes()).hexdigest()[:16] == "126996eb04bce5be"


@given(st.lists(st.integers(1, 40), max_size=4), st.integers(16, 2000))
def test_subsampling_keeps_the_corners_and_can_be_done_again_from_the_shape(shape, most):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    kept = subsampled(array, most)
    assert kept.size <= most
    assert (kept.min(), kept.max(), len(np.unique(kept))) == (0, array.size - 1, kept.size)
    np.testing.assert_array_equal(on_grid(array, kept.shape), kept)


@pytest.mark.filterwarnings("error")
def test_a_masks_infinities_set_no_bounds():
    interface = Interface(inputs=(Tensor(name="x", shape=(4,), dtype="float32"),), outputs=())
    assert input_bounds(interface, [{"x": np.float32([10, -np.inf, 20, 15])}])["x"].tolist() == [10, 20]
