"""Smooth activations from Sigmoid, Tanh and pointwise layers: the only rewrites that may be approximate.

Each takes its cheapest form that errs by less than the rounding of its precision. An activation x * gate(c x) is also
z * gate(z) / c with z = c x, and convolutions take in both factors. So in INT8 a GELU becomes a plain SiLU.
"""

import functools
from collections.abc import Container

import onnx_ir as ir

from dla_toolkit._util.options import option
from dla_toolkit.compiler.ir import ops, query
from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.rewrites.dla.activations import forms
from dla_toolkit.compiler.rewrites.dla.activations.forms import ROUNDING, Formula, scaled
from dla_toolkit.compiler.rewrites.dla.activations.spellings import Match, Spelling, find_activations, is_affine
from dla_toolkit.compiler.rewrites.driver import Approximation, Decline, Replacement, Rewrite, Rewriter, rewrite
from dla_toolkit.loadable.layout import Precision

__all__ = ["Spelling", "find_activations", "replace_activations"]

_REMEDY = "write it with Sigmoid, Tanh and products"


def replace_activations(rewriter: Rewriter, *, exact: bool, kept: Container[str]) -> None:
    """Replace each smooth activation by layers that DLA has.

    An activation whose input is named in `kept` keeps its input and result as they are, for imported scales.
    """
    for spelling in reversed(find_activations(rewriter.graph)):  # So each still has its source when its turn comes.
        match = spelling.match
        if exact and (match.deviation or match.activation.forms[-1].bound):
            for node in spelling.nodes:
                rewriter.offer(_not_exact, node)
        else:
            replace = functools.partial(_replace, spelling, exact, query.name_of(spelling.source) in kept)
            rewriter.offer(Rewrite(_REMEDY, (), replace), spelling.nodes[-1])


@rewrite(_REMEDY)
def _not_exact(_rewriter: Rewriter, _node: ir.Node) -> Replacement:
    raise Decline(f"it can only be approximated, which {option('exact', True)} forbids")


def _replace(spelling: Spelling, exact: bool, keep_tensors: bool, rewriter: Rewriter, last: ir.Node) -> Replacement:
    match, policy = spelling.match, rewriter.target.policy
    precision: Precision = "fp16" if "fp16" in map(policy.of, spelling.nodes) else "int8"
    allowed = 0.0 if exact else ROUNDING[precision]
    form = next(form for form in match.activation.forms if form.bound + match.deviation <= allowed)
    # A pin on the activation would pass, with its factors, to the convolutions.
    may_fold = not keep_tensors and not any(map(policy.requested, spelling.nodes))
    folds = may_fold and (precision == "int8" or _takes_a_factor(spelling))
    if match.activation is forms.SILU and (match.width == 1 or not folds) and last.op_type != "Swish":
        return None
    result = _build(match, form, rewriter, spelling.source, folds=folds)
    names = tuple(dict.fromkeys(name for node in reversed(spelling.nodes) for name in query.origins(node)))
    for node in rewriter.added:
        query.set_origins(node, names)
    if bound := (form.bound + match.deviation) * abs(match.gain):
        ends = query.name_of(spelling.source), query.name_of(spelling.result)
        build = functools.partial(_build, match, form)
        rewriter.approximations.insert(0, Approximation(match.activation.name, bound, precision, names, *ends, build))
    return result


def _takes_a_factor(spelling: Spelling) -> bool:
    """Whether the layer before the activation can scale its result at no cost."""
    source, maker = spelling.source, spelling.source.producer()
    is_private = set(spelling.nodes).issuperset(source.consumers()) and not source.is_graph_output()
    return is_private and maker is not None and (maker.op_type in ops.TRAINED or is_affine(maker))


def _build(match: Match, form: Formula, editor: Editor, x: ir.Value, *, folds: bool = False) -> ir.Value:
    if form.gate_gain is not None:
        z, gain = scaled(editor, x, match.width * form.gate_gain), match.gain * match.width
        gated, gain = (z, match.gain / form.gate_gain) if folds else (x, gain)
        return scaled(editor, editor.add("Mul", gated, form.build(editor, z)), gain, match.shift)
    y = form.build(editor, scaled(editor, x, match.width))
    if not match.slope:
        return scaled(editor, y, match.gain, match.shift)
    y = scaled(editor, y, match.gain / match.slope)
    # Where the curve lies between x and 0, Max does for Relu and Add.
    is_above = 0 < match.gain / match.slope * match.width <= 1 + ROUNDING["fp16"]
    y = editor.add("Max", x, y) if is_above else editor.add("Add", editor.add("Relu", x), y)
    return scaled(editor, y, match.slope, match.shift)
