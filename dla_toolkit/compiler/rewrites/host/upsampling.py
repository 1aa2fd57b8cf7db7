"""A segmenter's last steps: enlarge the scores, then take each pixel's best class.

Interpolation is done as matrix products, which ONNX Runtime vectorizes as it does not Resize.
Each result depends on a few neighbouring inputs, so the matrices are cut into bands that hold no needless zeros.

The enlarged scores are made a tile at a time and never leave the cache. ONNX Runtime's ArgMax is not vectorized, so
with the scores scaled until any difference outweighs a class number,

    argmax(y) = min(max(y) - y + class number)

which, like ArgMax, gives a tie to the first class. Classes that can win nowhere in the frame are left out first.
"""

import itertools

import numpy as np
import onnx_ir as ir

from dla_toolkit._util.arithmetic import ceil_div
from dla_toolkit.compiler.ir.query import attribute, axis_of, dims, made_by, operand, size, sole_consumer
from dla_toolkit.compiler.rewrites.builders import SPATIAL_AXES, is_fixed_2d
from dla_toolkit.compiler.rewrites.dla.resize import interpolation_matrix, reach, resizes_image
from dla_toolkit.compiler.rewrites.driver import Replacement, Rewriter, is_plain, plain_producer, rewrite
from dla_toolkit.types import Array

_LEAST_VALUES = 1 << 14
_LEAST_GROWTH = 2
_MOST_BAND_ROWS = 32
_MOST_DENSE_MACS_PER_RESULT = 16
"""The first product is dense. Beyond this, Resize is quicker."""
_GAIN = 2.0**60
"""A power of two, so it rounds nothing. Scores are limited to it as well, so their product stays finite."""
_TILE_VALUES = 130_000
_TILE_COLUMNS = 256
_MOST_TILES = 256
_LEAST_CLASSES_TO_PRUNE = 3


def is_large_upsampling(node: ir.Node) -> bool:
    if not is_plain(node) or not is_fixed_2d(node) or not resizes_image(node):
        return False
    x, y = operand(node), node.outputs[0]
    return size(y) >= _LEAST_VALUES and dims(y)[2] >= _LEAST_GROWTH * dims(x)[2] and dims(y)[3] >= dims(x)[3]


@rewrite("interpolate by matrix products", "Resize")
def resize_by_products(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if attribute(node, "mode") == "nearest" or not is_large_upsampling(node):
        return None
    x, shape = operand(node), dims(node.outputs[0])
    if dims(x)[2] * dims(x)[3] > _MOST_DENSE_MACS_PER_RESULT * shape[2]:
        return None
    rows, columns = (interpolation_matrix(node, axis) for axis in SPATIAL_AXES)
    band_rows = max(count for count in range(1, _MOST_BAND_ROWS + 1) if len(rows) % count == 0)
    bands = rows.reshape(-1, band_rows, rows.shape[1])
    starts, stops = np.transpose([reach(band) for band in bands])
    width = (stops - starts).max()
    read = np.minimum(starts, rows.shape[1] - width)[:, None] + np.arange(width)
    wide = rewriter.add("Gather", rewriter.add("MatMul", x, columns.T), read, axis=2)
    return rewriter.reshape(rewriter.add("MatMul", np.take_along_axis(bands, read[:, None], axis=2), wide), shape)


@rewrite("skip the Softmax, which changes no ranking", "ArgMax")
def skip_softmax(rewriter: Rewriter, node: ir.Node) -> Replacement:
    softmax = plain_producer(node.inputs[0], "Softmax", "LogSoftmax")
    if softmax is None or axis_of(softmax) != axis_of(node):
        return None
    return rewriter.copy_of(node, operand(softmax))


@rewrite("find the best class tile by tile, while enlarging", "ArgMax")
def argmax_of_resize(rewriter: Rewriter, node: ir.Node) -> Replacement:
    resize = made_by(node.inputs[0], "Resize")
    if resize is None or not is_large_upsampling(resize) or axis_of(node) != 1 or not sole_consumer(operand(node)):
        return None
    x, shape, mode = operand(resize), dims(node.outputs[0]), attribute(resize, "mode")
    rows, columns = (interpolation_matrix(resize, axis) for axis in SPATIAL_AXES)
    if mode == "nearest":
        labels = rewriter.add("Gather", rewriter.copy_of(node, x, keepdims=1), columns.argmax(axis=1), axis=3)
        return rewriter.reshape(rewriter.add("Gather", labels, rows.argmax(axis=1), axis=2), shape)
    if attribute(node, "select_last_index"):
        return None
    tile_values = max(_TILE_VALUES, size(operand(node)) // _MOST_TILES)
    prune = mode == "linear" and dims(x)[1] >= _LEAST_CLASSES_TO_PRUNE
    labels = _best_classes(rewriter, _finite(rewriter, x), rows, columns, tile_values, prune=prune)
    return rewriter.reshape(labels, shape)


def _finite(rewriter: Rewriter, x: ir.Value) -> ir.Value:
    """The scores within bounds, with NaN as the lowest. Otherwise whole tiles would get labels that are no class."""
    return rewriter.add("Clip", rewriter.add("Where", rewriter.add("IsNaN", x), -_GAIN, x), -_GAIN, _GAIN)


def _contenders(rewriter: Rewriter, x: ir.Value) -> ir.Value:
    """The classes that may win somewhere in the frame.

    Between four pixels, a class loses if its best there is below another's worst, each measured from the leader.
    """
    window = {"kernel_shape": [min(2, length) for length in dims(x)[2:]]}
    batch, classes, height, width = dims(x)
    by_row = rewriter.reshape(rewriter.transpose(x, (0, 2, 1, 3)), [batch * height, classes, width])
    lead = rewriter.add(
        "Sub", x, rewriter.reshape(rewriter.add("ReduceMax", by_row, axes=[1]), [batch, 1, height, width])
    )
    best = rewriter.add("MaxPool", lead, **window)
    safest = rewriter.add("ReduceMin", rewriter.add("MaxPool", rewriter.add("Neg", lead), **window), axes=[1])
    margin = rewriter.add("ReduceMax", rewriter.add("Add", best, safest), axes=[0, 2, 3], keepdims=0)
    contends = rewriter.add("Not", rewriter.add("Less", margin, 0.0))
    return rewriter.add("Reshape", rewriter.add("NonZero", contends), [-1])


def _best_classes(
    rewriter: Rewriter, x: ir.Value, rows: Array, columns: Array, tile_values: int, *, prune: bool
) -> ir.Value:
    """Labels as (N, H, W). Tiles are (rows * N, classes, columns), the one layout in which ReduceMax is quick."""
    batch, count, height, _ = dims(x)
    classes = _contenders(rewriter, x) if prune else rewriter.constant(np.arange(count))
    x = rewriter.add("Gather", rewriter.transpose(x, (2, 0, 1, 3)), classes, axis=2)
    numbers = rewriter.add("Reshape", rewriter.add("Cast", classes, to=ir.DataType.FLOAT), [-1, 1])
    panels = []
    for panel in np.array_split(columns, ceil_div(len(columns), _TILE_COLUMNS)):
        start, stop = reach(panel)
        narrow = rewriter.add("Slice", x, [start], [stop], [3])
        wide = rewriter.add("Reshape", rewriter.add("MatMul", narrow, panel[:, start:stop].T * _GAIN), [height, -1])
        penalty = rewriter.add("Expand", numbers, [1, len(panel)])
        tiles = []
        for band in _bands(rows, tile_values // (batch * count * len(panel))):
            start, stop = reach(band)
            y = rewriter.add("MatMul", band[:, start:stop], rewriter.add("Gather", wide, np.arange(start, stop)))
            y = rewriter.add("Reshape", y, [len(band) * batch, -1, len(panel)])
            behind = rewriter.add("Sub", rewriter.add("ReduceMax", y, axes=[1]), y)
            tiles.append(rewriter.add("ReduceMin", rewriter.add("Add", behind, penalty), axes=[1], keepdims=0))
        panels.append(rewriter.concat(tiles, 0))
    labels = rewriter.add("Reshape", rewriter.concat(panels, 1), [len(rows), batch, len(columns)])
    return rewriter.add("Cast", rewriter.transpose(labels, (1, 0, 2)) if batch > 1 else labels, to=ir.DataType.INT64)


def _bands(rows: Array, most: int) -> list[Array]:
    """The matrix cut into runs of rows. The first ends where the next input row comes in, so that few need it twice."""
    step = max(2, most)
    first_read = (rows != 0).argmax(axis=1)
    offset = int(np.argmax(first_read > first_read[0])) % step
    bounds = sorted({0, *range(offset, len(rows), step), len(rows)})
    return [rows[start:stop] for start, stop in itertools.pairwise(bounds)]
