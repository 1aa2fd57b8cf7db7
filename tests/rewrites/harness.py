"""What must hold for every rewrite, checked against ONNX Runtime."""

import numpy as np
import onnx
import onnx_ir as ir
from hypothesis import given, settings
from hypothesis import strategies as st

from dla_toolkit.compiler.ir.ops import SHUFFLES
from dla_toolkit.compiler.precision_policy import PrecisionPolicy
from dla_toolkit.compiler.rewrites import host
from dla_toolkit.compiler.rewrites.dla import apply_passes
from dla_toolkit.compiler.rewrites.driver import Rewriter
from dla_toolkit.compiler.rules import Target, judge
from tests.rewrites.cases import build
from tests.tiny import random_feeds, run

FP16_MAX = float(np.finfo(np.float16).max)


class Recording(Rewriter):
    """`fired` holds the rewrites that have replaced a node."""

    fired = frozenset()

    def offer(self, entry, node):
        if replaced := super().offer(entry, node):
            self.fired |= {entry}
        return replaced


def every_tensor(model, feeds):
    """As outputs, so that ONNX Runtime also fuses nothing."""
    exposed = model.clone()
    graph = exposed.graph
    graph.outputs.extend([value for node in graph for value in node.outputs if not value.is_graph_output()])
    return {**feeds, **{value.name: array for value, array in zip(graph.outputs, run(exposed, feeds), strict=True)}}


def assert_close(expected, actual, name):
    assert expected.size == actual.size, name
    if expected.dtype.kind == "i":  # Labels, where a tie within rounding may fall either way.
        assert np.count_nonzero(expected.ravel() != actual.ravel()) <= expected.size // 10_000, name
        return
    error = np.abs(expected.ravel() - actual.ravel()).max()
    assert error <= 2e-5 * max(np.abs(expected).max(), 0.1), f"{name} is off by {error}"


def assert_same_numbers(original, model, result):
    """The outputs, every tensor that kept its name, and every stand-in."""
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    feeds = random_feeds(original)
    before, after = every_tensor(original, feeds), every_tensor(model, feeds)
    for old, new in zip(original.graph.outputs, model.graph.outputs, strict=True):
        assert (new.name, after[new.name].shape) == (old.name, before[old.name].shape)
        assert after[new.name].dtype == before[old.name].dtype
    for name in before.keys() & after.keys():
        assert_close(before[name], after[name], name)
    for gone, kept in result.aliases.items():
        assert_close(before[gone], after[kept], gone)
    for gone, kept in result.reordered.items():
        assert_close(np.sort(before[gone], axis=None), np.sort(after[kept], axis=None), gone)


def at_edge(node):
    """A shuffle that becomes packing."""

    def from_input(value):
        source = value.producer()
        return source is None or (source.op_type in SHUFFLES and from_input(source.inputs[0]))

    def to_output(value):
        return all(reader.op_type in SHUFFLES and to_output(reader.outputs[0]) for reader in value.consumers())

    return node.op_type in SHUFFLES and (from_input(node.inputs[0]) or to_output(node.outputs[0]))


def objections(model, target):
    return [finding for node in model.graph if not at_edge(node) for finding in judge(node, target)]


def assert_stays_in_fp16(original, model):
    """With the largest input for which the original's tensors take at most a quarter of FP16's range."""
    for gain in 2.0 ** np.arange(12, -1, -3):
        feeds = {name: (np.abs(array) * np.float32(gain)) for name, array in random_feeds(original).items()}
        if all(np.abs(array).max() <= FP16_MAX / 4 for array in every_tensor(original, feeds).values()):
            for name, array in every_tensor(model, feeds).items():
                assert np.abs(array).max() <= FP16_MAX, name
            break
    for value in model.graph.initializers.values():
        if value.const_value.dtype == ir.DataType.FLOAT:
            assert np.abs(value.const_value.numpy()).max() <= FP16_MAX, value.name


def check_for_dla(original, *, precision="fp16", **options):
    """Rewrites a copy, which must be equal, legal, final and within FP16's range. Returns it and its rewriter."""
    model, target = original.clone(), Target(policy=PrecisionPolicy(precision))
    rewriter = apply_passes(Recording(model, target), **options)
    assert_same_numbers(original, model, rewriter.result())
    remaining = objections(model, target)
    assert not remaining, remaining
    again = apply_passes(Recording(model.clone(), target), **options).fired
    assert not again, again
    if precision == "fp16":
        assert_stays_in_fp16(original, model)
    return model, rewriter


def check_for_host(original):
    model = original.clone()
    rewriter = Recording(model)
    for rewrites in host.PASSES:
        rewriter.sweep(rewrites)
    assert_same_numbers(original, model, rewriter.result())
    return model, rewriter


def check_variants(case, check, examples):
    """Calls `check` on that many of the case's models."""

    @settings(max_examples=examples)
    @given(st.data())
    def holds(data):
        def pick(*options):
            return options[data.draw(st.integers(0, len(options) - 1))]

        check(build(case, pick), pick)

    holds()
