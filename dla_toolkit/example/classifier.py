"""The example's classifier, which tells stripes by their direction, and pictures for it.

It has the form of a stock export, global pooling and Gemm included, so DLA cannot take it as it is. Its convolutions
are random, and its last layer is fitted to the pictures.
"""

import itertools

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image

from dla_toolkit.onnx_session import open_session
from dla_toolkit.types import Array

SIZE = 96
DIRECTIONS = {"across": 90, "down": 0, "falling": 135, "rising": 45}
WIDTHS = (3, 16, 32, 64)


def stripes(degrees: float, random: np.random.Generator) -> Array:
    y, x = np.mgrid[:SIZE, :SIZE]
    angle = np.radians(degrees + random.uniform(-8, 8))
    wave = np.sin((x * np.cos(angle) + y * np.sin(angle)) * random.uniform(0.5, 0.9) + random.uniform(0, 7))
    pixels = 128 + wave[..., None] * random.uniform(60, 110, 3) + random.normal(0, 8, (SIZE, SIZE, 3))
    return np.asarray(pixels.clip(0, 255), np.uint8)


def make_model(nodes: list[onnx.NodeProto], weights: dict[str, Array], width: int) -> onnx.ModelProto:
    graph = helper.make_graph(
        nodes,
        "stripes",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", 3, SIZE, SIZE])],
        [helper.make_tensor_value_info(nodes[-1].output[0], onnx.TensorProto.FLOAT, ["batch", width])],
        [numpy_helper.from_array(array.astype(np.float32), name) for name, array in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)


def train(pictures: Array, labels: Array, random: np.random.Generator) -> onnx.ModelProto:
    nodes, tensor = [], "image"
    weights: dict[str, Array] = {}
    for index, (before, after) in enumerate(itertools.pairwise(WIDTHS)):
        weights[f"w{index}"] = random.normal(0, np.sqrt(2 / (9 * before)), (after, before, 3, 3))
        inputs = [tensor, f"w{index}"]
        nodes.append(helper.make_node("Conv", inputs, [f"c{index}"], f"conv{index}", pads=[1] * 4, strides=[2, 2]))
        nodes.append(helper.make_node("Relu", [f"c{index}"], [tensor := f"r{index}"], f"relu{index}"))
    nodes.append(helper.make_node("GlobalAveragePool", [tensor], ["pooled"], "pool"))
    nodes.append(helper.make_node("Flatten", ["pooled"], ["features"], "flatten"))

    session = open_session(make_model(nodes, weights, WIDTHS[-1]).SerializeToString())
    (features,) = session.run(None, {"image": (pictures.transpose(0, 3, 1, 2) / 127.5 - 1).astype(np.float32)})
    centred, targets = features - features.mean(0), np.eye(len(DIRECTIONS))[labels]
    covariance = centred.T @ centred
    ridge = np.trace(covariance) / len(covariance) * np.eye(len(covariance))
    weights["head"] = np.linalg.solve(covariance + ridge, centred.T @ targets)
    weights["bias"] = -features.mean(0) @ weights["head"]
    nodes.append(helper.make_node("Gemm", ["features", "head", "bias"], ["scores"], "head"))
    return make_model(nodes, weights, len(DIRECTIONS))


def classifier_files() -> dict[str, onnx.ModelProto | Image.Image]:
    random = np.random.default_rng(0)
    labels = np.arange(64) % len(DIRECTIONS)
    angles, names = list(DIRECTIONS.values()), list(DIRECTIONS)
    pictures = np.stack([stripes(angles[label], random) for label in labels])
    test = stripes(DIRECTIONS["falling"], random)
    return {
        "model.onnx": train(pictures, labels, random),
        "test.png": Image.fromarray(test),
        **{f"pictures/{n:02}-{names[label]}.png": Image.fromarray(pictures[n]) for n, label in enumerate(labels)},
    }
