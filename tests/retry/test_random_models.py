"""Every second form, and any piece, of random models."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from dla_toolkit.compiler import pipeline
from dla_toolkit.compiler.ir.query import activations, connected_components
from dla_toolkit.compiler.numerics.int8_model import stored_as_int8, tied_groups
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.plan import DlaGraph
from dla_toolkit.compiler.retry import bug_report, checks
from dla_toolkit.compiler.retry.forms import SecondForms
from dla_toolkit.compiler.retry.open_part import OpenPart
from tests.compiler.random_models import RandomModel, input_shapes
from tests.stages import run_until


def assert_finished(part, *, fuse_conv_add):
    """Valid ONNX that its bindings describe, with a scale wherever DLA needs one."""
    onnx.checker.check_model(ir.to_proto(part.model), full_check=True)
    opened = OpenPart.of(part)
    assert [v.name for v in (*opened.graph.inputs, *opened.graph.outputs)] == [
        binding.name for binding in part.inputs + part.outputs
    ]
    assert all(binding.scale in (None, opened.scales.get(binding.name)) for binding in part.inputs + part.outputs)
    if opened.precision == "int8":
        for group in tied_groups(opened.part, stored_as_int8(opened.part, fuse_conv_add=fuse_conv_add)):
            assert len({opened.scales[value.name] for value in group}) == 1


@pytest.mark.parametrize(
    "seed",
    [
        *range(2),
        *(pytest.param(seed, marks=pytest.mark.slow if seed < 8 else pytest.mark.full) for seed in range(2, 40)),
    ],
)
def test_second_forms_and_pieces_are_finished_parts(seed):
    maker, fuse = RandomModel(seed), seed % 2 == 1
    model = maker.build(layers=4 + seed % 7)
    shapes = input_shapes(model)
    data = [{name: maker.random.standard_normal(shape, np.float32) for name, shape in shapes.items()}]
    int8 = {"precision": "int8", "calibration_data": data, "fuse_conv_add": fuse, "repair": False}
    job = run_until(pipeline.choose_formats, model, allow_host=True, accept_loss=True, **int8)
    parts = list(job.plan.parts)
    for index, part in enumerate(parts):
        if not isinstance(part, DlaGraph):
            continue
        forms = SecondForms(part, ModelOptions(), job.plan.jetpack, ())
        parts[index] = forms.variant(frozenset(form for form in forms.layers if form.rewrite)).part
        assert_finished(parts[index], fuse_conv_add=fuse)
        opened = OpenPart.of(parts[index])
        for _ in range(4):
            start, stop = sorted(maker.random.choice(len(opened.graph) + 1, 2, replace=False))
            piece = opened.piece(connected_components(list(opened.graph)[start:stop], activations)[0]).closed()
            assert_finished(piece, fuse_conv_add=fuse)
            assert_finished(bug_report.anonymous(piece), fuse_conv_add=fuse)
    checks.require_equivalent(job.plan, pipeline.Plan(job.plan.interface, parts, job.plan.jetpack))
