"""Small graphs, as people write them by hand, that need no host."""

import numpy as np
import onnx_ir as ir
import pytest

import dla_toolkit
from tests.compiler.exports import export, fit_and_compare, parts_of
from tests.rewrites.cases import tiny_model

GRAPHS = {
    "softmax of a flattened image": "f = Flatten(c) y = Softmax(f)",
    "scale of a flattened image": "f = Flatten(c) y = Mul(f, gains)",
    "flattened images joined": "f = Flatten(c) g = Flatten(x) y = Concat<axis=1>(f, g)",
    "and multiplied": "f = Flatten(c) g = Flatten(x) h = Concat<axis=1>(f, g) y = MatMul(h, matrix)",
    "mean of a sequence": "f = Reshape(c, sequence) y = ReduceMean<axes=[2], keepdims=0>(f)",
    "mean of tokens": "f = Reshape(c, sequence) t = Transpose<perm=[0,2,1]>(f) y = ReduceMean<axes=[1]>(t)",
    "blocks, then a view": "k = SpaceToDepth<blocksize=2>(c) y = Transpose<perm=[0,2,3,1]>(k)",
    "a fifth dimension of 1": "u = Unsqueeze(c, one) r = Relu(u) s = Squeeze(r, one) y = Conv(s, w)",
    "a last join of reshapes": "a = Reshape(c, tall) b = Reshape(x, tall) y = Concat<axis=1>(a, b)",
    "a shuffle, then a sequence": "a = Reshape(c, halves) t = Transpose<perm=[0,2,1,3,4]>(a) s = Reshape(t, image) "
    "f = Reshape(s, sequence) y = ReduceMax<axes=[2]>(f)",
    "shared blocks, then a shuffle": "b = SpaceToDepth<blocksize=2>(c) a = Reshape(b, deep_halves) "
    "t = Transpose<perm=[0,2,1,3,4]>(a) s = Reshape(t, deep) y = Add(s, b)",
    "dilation with a long stride": "y = Conv<strides=[9,9], dilations=[2,2], pads=[4,4,4,4]>(c, kernel)",
    "a gate of rank 3": "y = Mul(c, gate)",
}


@pytest.mark.parametrize("name", GRAPHS)
def test_it_is_one_loadable(name):
    model = export(
        f"(float[1,4,8,8] x, float[4,1,1] gate) => (float[] y) {{c = Conv(x, w) {GRAPHS[name]}}}",
        w=(4, 4, 1, 1),
        gains=(256,),
        matrix=(512, 3),
        sequence=np.array([1, 4, 64]),
        tall=np.array([1, 8, 8, 4]),
        halves=np.array([1, 2, 2, 8, 8]),
        image=np.array([1, 4, 8, 8]),
        kernel=(2, 4, 3, 3),
        deep_halves=np.array([1, 2, 8, 4, 4]),
        deep=np.array([1, 16, 4, 4]),
        one=np.array([1]),
    )
    assert dla_toolkit.check(model).verdict == "yes"
    assert parts_of(fit_and_compare(model)) == "D"


@pytest.mark.parametrize(
    "case",
    [
        *("even_and_odd_channels", "shuffle_at_channels_last_edges", "atrous_convolution", "wide_dense_layers"),
        *("volume_convolutions", "volume_with_channels_last", "pillars", "point_cloud", "wide_transposed_convolution"),
    ],
)
def test_what_is_beyond_the_limits_in_rank_or_size_is_one_loadable(case):
    assert parts_of(fit_and_compare(ir.to_proto(tiny_model(case)))) == "D"


def test_a_model_whose_only_layer_is_refused_is_told_only_that():
    report = dla_toolkit.check(export("(float[1,4,8,8] x) => (float[] y) {y = Atan(x)}"), allow_host=True)
    assert (report.verdict, [finding.rule for finding in report.findings]) == ("no", ["operator"])
