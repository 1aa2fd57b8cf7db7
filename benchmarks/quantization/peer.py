"""ONNX Runtime's static quantizer: symmetric INT8, with a scale for each channel of the weights."""

import contextlib
import io
import logging
import tempfile
from importlib import import_module
from pathlib import Path

import onnx

from dla_toolkit.onnx_session import import_onnxruntime, open_session

VERSION = import_onnxruntime().__version__
quantization = import_module("onnxruntime.quantization")
CALIBRATORS = ("MinMax", "Entropy", "Percentile")
_PER_CHANNEL_OPSET = 13


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, model, samples):
        name = onnx.load(model, load_external_data=False).graph.input[0].name
        self._feeds = ({name: sample} for sample in samples)

    def get_next(self):
        return next(self._feeds, None)


def quantize(model, samples, calibrator, *, convolutions_only=False):
    """Returns the Q/DQ model's bytes."""
    loaded = onnx.load(model)
    if loaded.opset_import[0].version < _PER_CHANNEL_OPSET:
        loaded = onnx.version_converter.convert_version(loaded, _PER_CHANNEL_OPSET)
    with tempfile.TemporaryDirectory() as folder, _quietly():
        quantization.quantize_static(
            loaded,
            Path(folder) / "int8.onnx",
            _Reader(model, samples),
            op_types_to_quantize=["Conv"] if convolutions_only else None,
            per_channel=True,
            calibrate_method=quantization.CalibrationMethod[calibrator],
            extra_options={"ActivationSymmetric": True, "WeightSymmetric": True},
        )
        return (Path(folder) / "int8.onnx").read_bytes()


def predictor(model):
    """A model, given by path or bytes, as a function like `Context.submit`."""
    session = open_session(model if isinstance(model, bytes) else str(model), exact_qdq=True)

    def predict(sample):
        outputs = session.run(None, {session.get_inputs()[0].name: sample})
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return predict


def calibrate(model, samples):
    """The Percentile calibrator alone."""
    with tempfile.TemporaryDirectory() as folder, _quietly():
        calibrator = quantization.create_calibrator(
            model,
            augmented_model_path=str(Path(folder) / "augmented.onnx"),
            calibrate_method=quantization.CalibrationMethod.Percentile,
        )
        calibrator.collect_data(_Reader(model, samples))
        return calibrator.compute_data()


@contextlib.contextmanager
def _quietly():
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)
