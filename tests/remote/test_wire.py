"""What crosses the connection, with no ssh: values, errors, a far side that lies, and the store."""

import io
import os
import pickle
import struct
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from dla_toolkit import errors
from dla_toolkit._util.hashing import sha256
from dla_toolkit.compiler.backends import tensorrt
from dla_toolkit.compiler.backends.tensorrt.messages import read_causes
from dla_toolkit.loadable.bundle import Loadable
from dla_toolkit.remote import wire
from dla_toolkit.remote.client import Upload, _Caller
from dla_toolkit.remote.store import LIMIT_VARIABLE, Store
from dla_toolkit.types import Array


class Scripted(io.BytesIO):
    """A far side that says these messages, whatever it is told."""

    def __init__(self, *messages):
        bodies = [each if isinstance(each, bytes) else msgspec.msgpack.encode(each) for each in messages]
        super().__init__(b"".join(struct.pack("!I", len(body)) + body for body in bodies))
        self.told = b""

    def write(self, data):
        self.told += data


def caller(stream=None):
    return _Caller(stream or Scripted(), "orin", lambda _: None)


@given(arrays.arrays(st.sampled_from(["<f2", ">f4", "<f8", "i1", "u1", "<i8", "?"]), arrays.array_shapes(min_dims=0)))
def test_arrays_arrive_bit_for_bit(array):
    sent = {"x": (array.T, float("inf"))}
    found = caller(Scripted(wire.Reply(caller().encode(sent)))).invoke("f", {}, dict[str, tuple[Array, float]])
    got, number = found["x"]
    assert (got.dtype, got.shape, got.tobytes(), number) == (array.dtype, array.T.shape, array.T.tobytes(), np.inf)


@pytest.mark.parametrize(
    "error",
    [
        errors.InputError("Bad.", option="core"),
        errors.DeviceTimeoutError("Late.", call="cudlaSubmitTask", status=7, restart_required=True),
        errors.NonFiniteError("NaN.", tensor="y"),
        errors.MismatchError("Wrong."),
        tensorrt.NetworkRefusedError(
            "No.", "log", read_causes("[E] Error Code 4: Layer 'a' is not supported on DLA", {})
        ),
        tensorrt.BuilderMissingError("None.", "log"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_keeps_its_class_and_its_data(error):
    with pytest.raises(errors.DlaError) as caught:
        caller(Scripted(caller().raised(error))).invoke("f", {})
    assert (type(caught.value), str(caught.value)) == (type(error), f"On orin: {error}")
    assert msgspec.json.encode(vars(caught.value)) == msgspec.json.encode(vars(error))
    assert list(getattr(caught.value, "causes", [])) == list(getattr(error, "causes", []))


def test_the_far_side_chooses_no_class_and_no_attribute_but_ours():
    raised = wire.Raised(["SystemExit", "OSError"], "Bye.", {"exit_status": 0, "__class__": "x"})
    with pytest.raises(errors.DlaError) as caught:
        caller(Scripted(raised)).invoke("f", {})
    assert (type(caught.value), caught.value.exit_status) == (errors.DlaError, 3)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (pickle.dumps([1]), list[int]),
        (wire.Reply("text"), int),
        (wire.Reply({wire.KIND: "array", "dtype": "O", "shape": [1], "data": bytes(8)}), Array),
        (wire.Reply({wire.KIND: "array", "dtype": "f4", "shape": [9], "data": bytes(8)}), Array),
        (wire.Reply({wire.KIND: "path", "path": "planted", "files": {}}), Path),
        (wire.Reply({"contents": [], "path": "planted"}), Loadable),
        (wire.Wanted(["secret.txt"]), int),
        (wire.Invocation("os:getcwd", {}), int),
        (wire.Invocation(0, []), int),
    ],
    ids=lambda value: str(value)[:50],
)
def test_the_far_side_can_name_no_file_and_run_no_code_here(message, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("secret.txt").write_text("classified")
    Path("offered").touch()
    stream = Scripted(message)
    with pytest.raises(wire.GarbledError):
        caller(stream).invoke("f", {"file": Upload("offered")}, expected)
    assert b"classified" not in stream.told


def test_a_file_in_a_folder_whose_name_is_not_text_is_refused_by_name(tmp_path):
    odd = tmp_path / os.fsdecode(b"caf\xe9.npy")
    odd.touch()
    with pytest.raises(errors.InputError, match=r"caf.*not UTF-8"):
        caller().invoke("f", {"data": Upload(tmp_path, [odd])})


def test_the_store_evicts_what_was_used_longest_ago_and_distrusts_what_it_has(tmp_path, monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "1")
    (tmp_path / "session").mkdir()
    store, kept = Store(tmp_path / "session"), tmp_path / "kept"
    used, unused = (store.add([letter * 400_000]) for letter in (b"a", b"b"))
    (store.folder("build") / "part").write_bytes(bytes(200_000))
    store.release()
    for age, name in enumerate([used, "build", unused]):
        os.utime(kept / name, (age, age))
    assert store.hold(used)
    newest = store.add([b"c" * 300_000, b"c" * 100_000])
    store.release()
    assert {path.name for path in kept.iterdir()} == {used, newest}
    assert newest == sha256(b"c" * 400_000)

    (kept / used).write_bytes(b"damaged")
    assert not store.hold(used)

    def cut_short():
        yield b"half"
        raise EOFError

    with pytest.raises(EOFError):
        store.add(cut_short())
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == [newest]
