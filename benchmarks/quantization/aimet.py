"""python -m benchmarks.quantization.aimet MODEL SAMPLES.npy OUTPUT: AIMET's Q/DQ model, with `tf_enhanced` ranges.

It needs PyTorch, and so runs in the zoo's environment. Activations are signed and symmetric, as DLA's are.
"""

import json
import sys
import tempfile
from pathlib import Path

import aimet_onnx
import numpy as np
import onnx

_PER_CHANNEL_OPSET = 13


def main(model_path, samples_path, output):
    model = onnx.load(model_path)
    if model.opset_import[0].version < _PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)
    name, tail = model.graph.input[0].name, _after_the_last_convolutions(model.graph)
    config = json.loads(next(Path(aimet_onnx.__file__).parent.rglob("default_config_per_channel.json")).read_text())
    config["defaults"]["ops"]["is_symmetric"] = "True"
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(config, file)
        file.flush()
        simulation = aimet_onnx.QuantizationSimModel(model, quant_scheme="tf_enhanced", config_file=file.name)
    for tensor, quantizer in simulation.qc_quantize_op_dict.items():
        quantizer.enabled &= tensor not in tail
    simulation.compute_encodings({name: sample} for sample in np.load(samples_path))
    onnx.save(simulation.to_onnx_qdq(force_activation_as="signed"), output)


def _after_the_last_convolutions(graph):
    """The tensors of a model's decoding, which stays in float, as it does on our host. A DFL's sum is part of it."""
    softmaxes = {node.output[0] for node in graph.node if node.op_type == "Softmax"}
    needed, tail = set(), set()
    for node in reversed(graph.node):
        if (node.op_type == "Conv" and node.input[0] not in softmaxes) or needed.intersection(node.output):
            needed.update(node.input, node.output)
        else:
            tail.update(node.input, node.output)
    return tail - needed


if __name__ == "__main__":
    main(*sys.argv[1:])
