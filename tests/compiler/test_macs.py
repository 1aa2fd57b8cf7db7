"""Work that only the host can do counts too, or a model would be "100% on DLA" with most of it elsewhere."""

import onnx
import onnx_ir as ir
import pytest

from dla_toolkit.compiler.ir.query import total_macs


def macs_of(inputs, node):
    text = f'<ir_version: 8, opset_import: ["": 17]> g ({inputs}) => (float[1] out) {{ y = {node} out = Size(y) }}'
    return total_macs(ir.from_proto(onnx.shape_inference.infer_shapes(onnx.parser.parse_model(text))).graph)


@pytest.mark.parametrize(("operator", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_recurrent_layer_multiplies_its_input_and_its_state_at_each_step(operator, gates):
    inputs = f"float[7,3,5] x, float[2,{4 * gates},5] w, float[2,{4 * gates},4] r"
    node = f'{operator}<hidden_size=4, direction="bidirectional">(x, w, r)'
    assert macs_of(inputs, node) == 7 * 3 * 2 * gates * 4 * (5 + 4)


@pytest.mark.parametrize("equation", ["bij,bjk->bik", "...ij,...jk->...ik", "bij, bjk -> bki"])
def test_an_einsum_counts_as_the_matrix_product_that_it_is(equation):
    inputs = "float[2,3,5] a, float[2,5,7] b"
    assert macs_of(inputs, f'Einsum<equation="{equation}">(a, b)') == macs_of(inputs, "MatMul(a, b)") == 210
