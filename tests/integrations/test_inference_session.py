import copy
import inspect
import queue

import numpy as np
import onnx_ir as ir
import pytest

import dla_toolkit
from dla_toolkit import InferenceSession, InputError, build_loadable
from dla_toolkit.onnx_session import open_session
from tests.tiny import Tiny

onnxruntime = dla_toolkit.import_onnxruntime()


def two_by_two(height=8):
    net = Tiny()
    a, b = net.input(1, 4, height, 8, name="a"), net.input(1, 4, height, 8, name="b")
    model = net.model(net.conv(net.Sub(a, b), 3), net.conv(b, 5))
    model.metadata_props["character"] = "x\ny"
    return ir.to_proto(model)


def feed(height=8):
    random = np.random.default_rng(height)
    return {name: random.standard_normal((1, 4, height, 8), np.float32) for name in "ba"}


@pytest.fixture(scope="module")
def loadables():
    return [build_loadable(two_by_two(height)) for height in (8, 16)]


@pytest.fixture
def session(loadables):
    with InferenceSession(loadables[0], onnxruntime.SessionOptions(), providers=["CPUExecutionProvider"]) as opened:
        yield opened


def assert_same(found, expected):
    assert type(found) is list
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(ours, theirs, atol=0.02)


def test_it_answers_as_onnx_runtime_does(session):
    theirs = open_session(two_by_two().SerializeToString())
    assert isinstance(session, onnxruntime.InferenceSession)
    for side in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        found, expected = ([(v.name, v.type, v.shape) for v in getattr(each, side)()] for each in (session, theirs))
        assert found == expected
    assert session.get_modelmeta().custom_metadata_map == theirs.get_modelmeta().custom_metadata_map
    first, second = (value.name for value in theirs.get_outputs())
    for names in (None, [], [second], [second, first]):
        assert_same(session.run(names, feed()), theirs.run(names, feed()))
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in feed().items()}
    assert_same([value.numpy() for value in session.run_with_ort_values(None, values)], theirs.run(None, feed()))


def test_run_async_calls_back_with_results_or_an_error(session):
    calls = queue.Queue()
    session.run_async(None, feed(), lambda *given: calls.put(given), "mine")
    results, user_data, error = calls.get(timeout=30)
    assert (user_data, error) == ("mine", "")
    assert_same(results, session.run(None, feed()))
    huge = np.full((1, 4, 8, 8), 60000, np.float32)
    session.run_async(None, {"a": huge, "b": -huge}, lambda *given: calls.put(given), None)
    results, _, error = calls.get(timeout=30)
    assert results == []
    assert "FP16" in error


def test_each_shape_goes_to_its_own_loadable_and_no_other_runs(loadables):
    with InferenceSession(loadables) as session:
        assert session.get_inputs()[0].shape == [1, 4, None, 8]
        for height in (16, 8):
            expected = open_session(two_by_two(height).SerializeToString()).run(None, feed(height))
            assert_same(session.run(None, feed(height)), expected)
        with pytest.raises(InputError, match=r"built for 1x4x8x8 .* or 1x4x16x8 .*shape=\{'a': \(1, 4, 12, 8\)"):
            session.run(None, feed(12))
        with pytest.raises(InputError, match="got 4x8x8"):
            session.run(None, {name: array[0] for name, array in feed().items()})


def test_wrong_requests_are_named(session, loadables):
    stopped = onnxruntime.RunOptions()
    stopped.terminate = True
    for arguments, message in [
        ((["nothing"], feed()), "no output 'nothing'"),
        ((None, {"a": feed()["a"]}), "'a', 'b'; got 'a'"),
        ((None, feed()["a"]), "must be a dict"),
        ((None, feed(), stopped), "terminate"),
    ]:
        with pytest.raises(InputError, match=message):
            session.run(*arguments)
    for sources, message in [
        ([], "at least one"),
        ([loadables[0]] * 2, "same shapes"),
        ([loadables[0], build_loadable()], "differ in the names"),
        (two_by_two().SerializeToString(), "ONNX"),
    ]:
        with pytest.raises(InputError, match=message):
            InferenceSession(sources)


def test_every_inherited_method_works_or_says_why_not(session, caplog):
    assert not vars(onnxruntime.InferenceSession).keys() & {"close", "contexts"}
    for name, method in inspect.getmembers(onnxruntime.InferenceSession, callable):
        if not name.startswith("_") and len(inspect.signature(method).parameters) == 1:
            try:
                getattr(session, name)()
            except NotImplementedError as error:
                assert f"{name}() belongs to ONNX Runtime" in str(error)  # noqa: PT017
    with pytest.raises(InputError, match="run_with_iobinding"):
        session.run_with_iobinding(None)
    session.set_providers(["CPUExecutionProvider"])
    assert "stays on its DLA core" in caplog.text
    assert session.get_providers() == list(session.get_provider_options()) == ["DlaExecutionProvider"]
    assert copy.deepcopy(session).run(None, feed())


def test_a_model_built_for_frames_still_takes_its_own_input():
    net = Tiny()
    model = ir.to_proto(net.model(net.conv(net.input(1, 3, 8, 8), 4)))
    inputs = {"x": np.random.default_rng(0).random((1, 3, 8, 8), np.float32)}
    with InferenceSession(build_loadable(model, preprocess="yolo", image_input="bgr")) as session:
        assert [(v.type, v.shape) for v in session.get_inputs()] == [("tensor(float)", [1, 3, 8, 8])]
        assert_same(session.run(None, inputs), open_session(model.SerializeToString()).run(None, inputs))
