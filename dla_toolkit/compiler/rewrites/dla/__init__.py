"""Rewrites that bring a model within DLA's limits. See docs/rewrites.md and, to add one, docs/contributing.md."""

from collections.abc import Container

import onnx_ir as ir

from dla_toolkit.compiler.ir.query import name_of
from dla_toolkit.compiler.rewrites.dla import (
    activations,
    constants,
    convolutions,
    deconvolutions,
    elementwise,
    layout,
    norms,
    padding,
    pools,
    reductions,
    resize,
    scales,
)
from dla_toolkit.compiler.rewrites.dla.moves import blocks, channels, picks, shuffles, slices
from dla_toolkit.compiler.rewrites.dla.ranks import rows, space_to_batch, volumes, wide
from dla_toolkit.compiler.rewrites.driver import Rewrite, Rewriter, Rewritten
from dla_toolkit.compiler.rules import Target

__all__ = ["Rewritten", "rewrite_for_dla", "rewrite_for_parser"]

ANY_RANK = (
    space_to_batch.dilate,
    shuffles.merge_shuffles,
    channels.drop_no_op,
    channels.gather_as_slice,
    elementwise.spelt_out_softmax,
    elementwise.two_at_a_time,
    reductions.reduce_stack,
    reductions.keep_dimensions,
    shuffles.hoist_above_reshape,
    norms.layer_norm,
    norms.instance_norm,
    layout.gemm_as_conv,
    layout.matmul_as_conv,
    layout.sequence_as_image,
)
_FOLD_SCALES = (
    scales.merge_scales,
    scales.fold_into_previous_conv,
    scales.scale_before_clip,
    scales.fold_into_next_conv,
)
_RECOGNIZE_MOVES = (
    rows.reduce_regrouped,
    picks.pick_channels,
    scales.constant_as_scale,
    *_FOLD_SCALES,
    blocks.fold_into_next_conv,
)
_REPLACE_CONSTANTS = (
    elementwise.prelu,
    scales.constant_as_scale,
    constants.constant_from_weights,
    resize.equalize_shapes,
)
_REPLACE_OPERATORS = (
    elementwise.hard_swish,
    elementwise.hard_sigmoid,
    elementwise.clip_from_zero,
    elementwise.bound_by_clip_or_max,
    elementwise.whole_power,
    *_REPLACE_CONSTANTS,
    resize.expand_explicitly,
    reductions.reduce_by_pooling,
    resize.resize_by_positions,
    channels.slice_without_steps,
    channels.gather_rows_or_columns,
    padding.merge_padding,
    padding.concat_as_sum,
    pools.explicit_padding,
    pools.chain_pools,
    *_FOLD_SCALES,
)
_SINK_GATHERS = (
    channels.select_from_gather,
    channels.fold_into_previous_conv,
    channels.scattered_by_conv,
    channels.gather_after_concat,
    channels.gather_after_layer,
)
_FOLD_GATHERS = (channels.narrow_gather, channels.gather_after_layer, channels.fold_into_next_conv)
_MEET_SIZES = (
    wide.convolve_in_pieces,
    wide.layer_in_pieces,
    wide.slice_of_pieces,
    rows.regroup,
    shuffles.merge_shuffles,
)
_MEET_LIMITS = (
    channels.gather_explicitly,
    padding.pad_by_conv,
    deconvolutions.unstrided_as_conv,
    deconvolutions.unpad_and_slice,
    deconvolutions.ungroup,
    deconvolutions.shorten_transposed,
    pools.chain_pools,
    pools.large_average_as_conv,
    convolutions.shorten_stride,
    convolutions.split_kernel,
    convolutions.pad_first,
    convolutions.split_for_buffer,
    scales.raise_subnormal_weights,
    scales.split_extreme_scale,
)

PASSES: tuple[tuple[Rewrite, ...], ...] = (
    (shuffles.merge_shuffles,),
    _RECOGNIZE_MOVES,
    (picks.pick_channels, blocks.move_by_conv),
    _REPLACE_OPERATORS,
    _SINK_GATHERS,
    _FOLD_GATHERS,
    _MEET_SIZES,
    (wide.join_pieces, shuffles.merge_shuffles, blocks.fold_into_next_conv),
    _MEET_LIMITS,
    (slices.split_as_slices, slices.slice_at_the_source, slices.widen_slice),
    (slices.slice_by_conv, slices.int32_indices),
    (*_FOLD_SCALES, pools.share_pools, shuffles.separate_from_slice_or_concat, shuffles.separate_softmax),
)
"""What follows once every layer is on NCHW. Each entry is one pass; a fold comes before whatever would hide it."""


def rewrite_for_dla(
    model: ir.Model, target: Target, *, average_by_conv: bool = False, exact: bool = False, kept: Container[str] = ()
) -> Rewritten:
    """Rewrite a loaded model in place. Its inputs and outputs keep their names and shapes.

    With `average_by_conv`, no AveragePool is left, for a compiler that refuses one that the rules allow. With
    `exact`, nothing is approximated. `kept` is for imported scales: see `replace_activations`.
    """
    rewriter = Rewriter(model, target)
    activations.replace_activations(rewriter, exact=exact, kept=kept)
    return apply_passes(rewriter, average_by_conv=average_by_conv).result()


def rewrite_for_parser(model: ir.Model) -> list[str]:
    """Rid a finished part, as an earlier release prepared it, of what the parser makes Constant layers of.

    It may have Q/DQ nodes, which stay as they are. Returns the names of the new layers, which have no INT8 scales.
    """
    rewriter, before = Rewriter(model), set(model.graph)
    rewriter.sweep(_REPLACE_CONSTANTS)
    rewriter.sweep([shuffles.separate_from_slice_or_concat])
    added = [name_of(node) for node in model.graph if node not in before]
    rewriter.sweep([slices.int32_indices])
    return added


def apply_passes(rewriter: Rewriter, *, average_by_conv: bool = False) -> Rewriter:
    rewriter.sweep([volumes.channels_first, volumes.cancel_transposes])
    rewriter.sweep([volumes.frame_by_frame(rewriter.graph)])
    rewriter.sweep([volumes.join_frames])
    rewriter.sweep(ANY_RANK)
    rewriter.sweep([layout.layout_normalization(rewriter.graph)])
    for rewrites in PASSES:
        rewriter.sweep(
            (*rewrites, pools.every_average_as_conv) if average_by_conv and rewrites is _MEET_LIMITS else rewrites
        )
    return rewriter
