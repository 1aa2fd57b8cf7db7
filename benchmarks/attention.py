"""The attention of a detector on the host: as exported, as rewritten, and its two matrix products alone."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from benchmarks.places import zoo_file
from benchmarks.timing import duration, side_by_side, table
from dla_toolkit.compiler import cost
from dla_toolkit.compiler.frontend import load_model
from dla_toolkit.compiler.ir import query
from dla_toolkit.compiler.ir.ops import CONVOLUTIONS
from dla_toolkit.compiler.ir.serialization import serialize
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.partition.subgraphs import cut
from dla_toolkit.compiler.rewrites.host import rewrite_for_host
from dla_toolkit.loadable.layout import Precision
from dla_toolkit.onnx_session import open_session
from tests.tiny import Tiny, random_feeds

TARGET = 0.5


def exported(name: str) -> ir.Model:
    """The model's first attention, from the convolution before it to its second product."""
    model = load_model(zoo_file(name), ModelOptions()).model
    last = [node for node in model.graph if node.op_type == "MatMul"][1]
    members = {last}
    for node in reversed(model.graph):
        if node in members:
            members.update(each for each in node.predecessors() if each.op_type not in CONVOLUTIONS)
    return cut(model, [node for node in model.graph if node in members])


def like_yolo(heads: int, tokens: int) -> ir.Model:
    net = Tiny()
    queries, keys, values = net.split(net.input(1, heads, 128, tokens), [32, 32, 64], 2)
    shares = net.Softmax(net.MatMul(net.Transpose(net.Mul(queries, 32**-0.5), perm=[0, 1, 3, 2]), keys), axis=-1)
    return net.model(net.MatMul(values, net.Transpose(shares, perm=[0, 1, 3, 2])))


def products_alone(model: ir.Model) -> ir.Model:
    """The rewritten model less its Softmax: what no exact form can do without."""
    model = model.clone()
    for node in [node for node in model.graph if node.op_type == "Softmax"]:
        node.outputs[0].replace_all_uses_with(query.operand(node))
        model.graph.remove(node, safe=True)
    return model


def on_dla_ms(heads: int, tokens: int, precision: Precision) -> float:
    """DLA can multiply two tensors only element by element: both are enlarged, and a convolution sums the products."""
    net = Tiny()

    def product(left: ir.Value, right: ir.Value) -> ir.Value:
        shape = np.broadcast_shapes(query.dims(left), query.dims(right))
        enlarged = (net.Resize(each, None, np.divide(shape, query.dims(each))) for each in (left, right))
        return net.conv(net.Mul(*enlarged), 1)

    scores = product(net.input(heads, 32, 1, tokens), net.input(heads, 32, tokens, 1))
    shares = net.Softmax(net.Reshape(scores, [heads, tokens, 1, tokens]), axis=1)
    return cost.layers(list(net.model(product(shares, net.input(heads, tokens, 64, 1))).graph), precision)


def row(name: str, model: ir.Model) -> list[str]:
    feeds, ours = random_feeds(model), model.clone()
    rewrite_for_host(ours)

    def job(model: ir.Model) -> Callable[[], list[np.ndarray]]:
        session = open_session(serialize(model), threads=1)
        return lambda: session.run(None, feeds)

    jobs = {"exported": job(model), "ours": job(ours), "products": job(products_alone(ours))}
    for expected, actual in zip(jobs["exported"](), jobs["ours"](), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    times = side_by_side(jobs, rounds=25, summary=min)
    share, least = (times[each] / times["exported"] for each in ("ours", "products"))
    met = "yes" if share <= TARGET else "no"
    return [name, duration(times["exported"]), duration(times["ours"]), f"{share:.2f}", f"{least:.2f}", met]


def report() -> str:
    rows = [
        row("YOLO11n, 640x640", exported("yolo11n")),
        row("YOLO26n, 640x640", exported("yolo26n")),
        row("The same block with 4 heads", like_yolo(4, 400)),
        row("The same block at 1280x1280", like_yolo(2, 1600)),
    ]
    host_ms, dla_ms = cost.host(like_yolo(2, 400).graph), on_dla_ms(2, 400, "int8")
    return f"""## Attention on the host

One attention block in ONNX Runtime on one thread, as exported and as rewritten. Each time is the least of 25 turns. The
target is a share of at most {TARGET}. No exact form can take less than its two matrix products alone.

{table(["Model", "As exported", "Ours", "Share", "Products alone", "Met"], rows)}

By the cost model, one block at 640x640 takes {host_ms:.1f} ms on one of Orin's CPU cores. On DLA, as elementwise
products in INT8, it would take {dla_ms:.0f} ms. So it stays on the host, though it is 1% of these models' work.
"""
