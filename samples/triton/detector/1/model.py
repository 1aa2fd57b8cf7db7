"""A Triton Python backend: a frame of any size in, its boxes out.

tritonserver --model-repository samples/triton --http-address 127.0.0.1 --allow-grpc false --allow-metrics false
"""

import json
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton

import dla_toolkit

OUTPUTS = {"xyxy": np.float32, "confidence": np.float32, "class_id": np.int64}


class TritonPythonModel:
    """One instance of the model, on one DLA core."""

    def initialize(self, args: dict[str, str]) -> None:
        settings = {key: value["string_value"] for key, value in json.loads(args["model_config"])["parameters"].items()}
        cores, instance = settings["cores"].split(","), int(args["model_instance_name"].rpartition("_")[2])
        core = int(cores[instance % len(cores)])
        loadable = Path(args["model_repository"], args["model_version"], "model.dla")
        self.predict = dla_toolkit.Predictor(loadable, confidence=float(settings["confidence"]), cores=[core])
        self.format = settings["format"]
        triton.Logger.log_info(f"{args['model_instance_name']} is on core {core}")

    def execute(self, requests: list) -> list:
        return [self.answer(request) for request in requests]

    def answer(self, request: "triton.InferenceRequest") -> "triton.InferenceResponse":
        pixels = triton.get_input_tensor_by_name(request, "frame").as_numpy()
        try:
            found = self.predict(dla_toolkit.Frame(pixels, self.format))
        except dla_toolkit.DlaError as error:  # One camera's bad frame is not the others' problem.
            code = triton.TritonError.INVALID_ARG if isinstance(error, ValueError) else triton.TritonError.INTERNAL
            return triton.InferenceResponse(error=triton.TritonError(str(error), code))
        arrays = {name: np.ascontiguousarray(getattr(found, name), dtype) for name, dtype in OUTPUTS.items()}
        return triton.InferenceResponse([triton.Tensor(name, array) for name, array in arrays.items()])

    def finalize(self) -> None:
        self.predict.close()
