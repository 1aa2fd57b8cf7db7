"""Exact rewrites that make a host part quick in ONNX Runtime on one thread."""

import onnx_ir as ir

from dla_toolkit.compiler.rewrites.dla.moves import shuffles
from dla_toolkit.compiler.rewrites.driver import Rewrite, Rewriter
from dla_toolkit.compiler.rewrites.host import attention, decoding, upsampling

PASSES: tuple[tuple[Rewrite, ...], ...] = (
    (shuffles.merge_shuffles, decoding.slice_from_parts),
    (attention.tile_attention,),
    (decoding.fuse_dfl, upsampling.skip_softmax, decoding.argmax_before_transpose, upsampling.argmax_of_resize),
    (upsampling.resize_by_products, decoding.postpone_transpose, shuffles.merge_shuffles),
)


def rewrite_for_host(model: ir.Model) -> None:
    """Rewrite a host part in place. Its inputs and outputs keep their names and shapes."""
    rewriter = Rewriter(model)
    for rewrites in PASSES:
        rewriter.sweep(rewrites)
