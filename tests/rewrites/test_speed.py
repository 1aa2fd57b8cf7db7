"""The speed rewrites: each is exact and legal, made only where it wins, and leaves scales and patterns working."""

import numpy as np
import onnx_ir as ir
import pytest

import dla_toolkit
from dla_toolkit.compiler import cost, pipeline
from dla_toolkit.compiler.execute.plan import PlanRunner
from dla_toolkit.compiler.ir.query import dims, origins
from dla_toolkit.compiler.rewrites.speed import PASSES, concats
from dla_toolkit.compiler.rewrites.speed.tuner import Tuner
from dla_toolkit.compiler.timing.layers import layers_of
from dla_toolkit.loadable.calibration_cache import format_cache
from dla_toolkit.loadable.manifest import RecipeFile
from dla_toolkit.measure import sqnr_db
from tests.rewrites.cases import Case, build
from tests.rewrites.harness import assert_same_numbers, check_variants, every_tensor, objections
from tests.rewrites.speed_cases import SPEED_CASES, Eager, activation, same, small_case, tuned
from tests.stages import run_until
from tests.tiny import Tiny, random_feeds, run

EXAMPLES = [4, pytest.param(20, marks=pytest.mark.slow), pytest.param(300, marks=pytest.mark.full)]


def check(original, *arguments):
    fitted, model, tuner = tuned(original, *arguments)
    assert_same_numbers(fitted, model, tuner.result())
    assert not objections(model, tuner.target)
    assert {name for node in model.graph for name in origins(node)} == {
        n for node in fitted.graph for n in origins(node)
    }
    return fitted, model, tuner


def test_every_rewrite_has_a_case():
    assert {entry for case in SPEED_CASES.values() for entry in case.rewrites} == {e for each in PASSES for e in each}


@pytest.mark.parametrize("name", SPEED_CASES)
def test_it_wins_on_its_real_layer(name):
    fitted, model, tuner = tuned(build(SPEED_CASES[name]))
    assert set(SPEED_CASES[name].rewrites) <= tuner.made
    old, new = (cost.plausible_ms(layers_of(list(each.graph), tuner.target.policy)) for each in (fitted, model))
    assert cost.wins(new, old)


@pytest.mark.parametrize("name", SPEED_CASES)
@pytest.mark.parametrize("examples", EXAMPLES)
def test_any_shape_and_attribute(name, examples):
    own, made = [(entry,) for entry in SPEED_CASES[name].rewrites], set()

    def holds(model, pick):
        made.update(check(model, Eager, pick(own, PASSES), pick("int8", "fp16"))[2].made)

    check_variants(small_case(name), holds, examples)
    assert made >= set(SPEED_CASES[name].rewrites)


@pytest.mark.parametrize("name", SPEED_CASES)
def test_an_imported_range_holds_what_the_new_tensor_holds(name):
    fitted, model, tuner = tuned(build(small_case(name)), Eager)
    before, after = (every_tensor(each, random_feeds(fitted)) for each in (fitted, model))
    for new in after.keys() - before.keys():
        if model_value(model, new).producer().op_type != "Concat":  # Its range follows from its inputs'.
            assert abs(after[new]).max() <= 1.0001 * max(abs(before[old]).max() for old in tuner.sources[new])


def model_value(model, name):
    return next(value for node in model.graph for value in node.outputs if value.name == name)


def test_a_rewrite_that_only_some_parameters_favour_is_not_made():
    """One dense 3x3 in place of a depthwise and a 1x1 is faster as fitted, but not if depthwise layers are quick."""
    net = Tiny()
    original = net.model(net.conv(same(net, net.input(1, 64, 56, 56), 64, group=64), 64))
    fitted, merged, _ = tuned(original, Eager, PASSES[:1])
    assert cost.layers(list(merged.graph), "int8") < cost.layers(list(fitted.graph), "int8")
    assert not tuned(original)[2].made


def test_layers_of_two_precisions_stay_apart():
    original = build(SPEED_CASES["nothing_between"])
    last = original.graph[-1].name
    assert not tuned(original, passes=PASSES[:1], layer_precision={last: "fp16"})[2].made
    assert not tuned(original, passes=PASSES[:1], output_format="fp16:chw16")[2].made
    assert tuned(original, passes=PASSES[:1], layer_precision={"*": "fp16"})[2].made


def test_a_picture_keeps_its_one_reader():
    net = Tiny()
    parts = net.split(net.Relu(same(net, net.input(1, 3, 8, 8), 64)), [32, 32])
    _, model, _ = tuned(net.model(*map(net.Tanh, parts)), Eager)
    assert len(model.graph.inputs[0].consumers()) == 1


def test_sparse_weights_stay_sparse():
    net = Tiny()
    x = net.input(1, 256, 28, 28)
    sparse = net.weights(256, 256, 3, 3) * (np.arange(256) % 4 < 2)[:, None, None].astype(np.float32)
    original = net.model(net.Add(net.Conv(x, sparse, pads=[1] * 4), net.conv(x, 256)))
    assert tuned(original)[2].made
    assert not tuned(original, sparse=True)[2].made


@pytest.mark.slow
@pytest.mark.parametrize("name", ["split_and_sum", "ragged_concat", "stem_of_16", "large_growing_concats"])
def test_the_exports_own_cache_still_serves(name, tmp_path):
    original = build(SPEED_CASES[name])
    ir.save(original, tmp_path / "model.onnx")
    peaks = {
        tensor: float(abs(array).max()) for tensor, array in every_tensor(original, random_feeds(original)).items()
    }
    (tmp_path / "cache").write_bytes(format_cache({tensor: peak / 127 for tensor, peak in peaks.items()}))
    job = run_until(pipeline.simulate, tmp_path / "model.onnx", precision="int8", calibration_cache=tmp_path / "cache")
    assert job.plan.sources
    assert not job.records.int8.fp16_layers
    assert not job.records.accuracy.fault


def test_a_series_of_channel_shuffles_takes_a_fixed_number_of_layers_each(tmp_path):
    def layers(units):
        net = Tiny()
        x = net.Relu(net.conv(net.input(1, 32, 14, 14), 232))
        for _ in range(units):
            kept, changed = net.split(x, [116, 116])
            x = net.Concat(kept, net.Relu(net.conv(changed, 116)), axis=1)
            x = net.Reshape(net.Transpose(net.Reshape(x, [1, 2, 116, 14, 14]), perm=[0, 2, 1, 3, 4]), dims(x))
        return len(dla_toolkit.estimate(net.save(tmp_path / "model.onnx", net.conv(x, 8)), precision="int8").layers)

    assert layers(7) - layers(3) <= 3 * 4


def mixture(net, pick):
    """Layers at random, each of which reads any of the last few."""
    maps = [net.conv(net.input(pick(1, 2), 3, 16, 24), 16, 2, strides=[2, 2])]

    def some():
        return pick(*maps[:-4:-1])

    def alike(x):
        return pick(*(each for each in reversed(maps) if dims(each) == dims(x)))

    layers = (
        lambda x: same(net, x, pick(16, 32, 20), pick(1, 3)),
        lambda x: activation(net, pick)(same(net, x, pick(16, 32, 20), pick(1, 3))),
        lambda x: same(net, x, dims(x)[1], group=dims(x)[1]),
        lambda x: net.Add(x, alike(x)),
        lambda x: net.Concat(*(some() for _ in range(pick(1, 2))), x, axis=1),
        lambda x: net.Slice(x, [pick(0, dims(x)[1] // 2)], [pick(16, 999) + dims(x)[1] // 2], [1]),
        lambda x: net.Relu(net.batch_norm(x)),
        lambda x: pick(net.Softmax(x, axis=1), net.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4)),
    )
    for _ in range(pick(8, 4, 12)):
        maps.append(pick(*layers)(some()))
    ends = [same(net, x, 8, strides=[2, 2]) for x in maps if not x.uses()]
    return [*ends, *pick([], [], [some()])]


@pytest.mark.parametrize("examples", EXAMPLES)
def test_any_mixture(examples):
    def holds(model, pick):
        check(model, pick(Eager, Tuner), PASSES, pick("int8", "fp16"))

    check_variants(Case(mixture, ()), holds, examples)


def built(model, **options):
    data = [random_feeds(model, seed) for seed in range(4)]
    return run_until(pipeline.simulate, ir.to_proto(model), precision="int8", calibration_data=data, **options)


@pytest.mark.parametrize(
    ("gain", "pin", "in_fp16"), [(8, "int8", "BatchNormalization"), (8, "fp16", "Conv"), (100, "int8", "Conv")]
)
def test_a_scale_writes_an_fp16_output_unless_the_layer_is_pinned_or_its_channels_are_unlike(gain, pin, in_fp16):
    net = Tiny()
    gains = np.float32([gain] * 4 + [1] * 60)
    hidden = net.Relu(net.conv(net.input(1, 32, 64, 64), 64))
    model = net.model(net.Conv(hidden, net.weights(64, 64, 1, 1) * gains[:, None, None, None]))
    job = built(model, output_format="fp16:chw16", layer_precision={model.graph[-1].name: pin})
    (part,) = job.plan.dla_graphs
    assert [node.op_type for node in part.model.graph if node.name in part.fp16_layers] == [in_fp16]
    feeds = random_feeds(model, 9)
    (expected,), actual = run(model, feeds), PlanRunner(job.plan)(feeds)[model.graph.outputs[0].name]
    assert sqnr_db(expected[:, 4:], actual[:, 4:]) > 25


def test_the_cache_that_prepare_writes_serves_without_the_speedups_too(tmp_path):
    model = build(SPEED_CASES["ragged_concat"])
    job = built(model, repair=False)
    assert job.plan.sources
    (tmp_path / "cache").write_bytes(format_cache(RecipeFile.from_bytes(job.recipes).calibration_cache))
    again = run_until(
        pipeline.simulate, ir.to_proto(model), precision="int8", calibration_cache=tmp_path / "cache", speedups=False
    )
    assert not again.records.int8.fp16_layers


def test_concats_that_share_an_input_are_not_compared_in_pairs(monkeypatch):
    net, compared, leaves = Tiny(), [], concats._leaves
    x = net.Relu(net.input(1, 32, 4, 4))
    model = net.model(*(net.Concat(net.Tanh(x), x, net.conv(x, 32), axis=1) for _ in range(12)))
    monkeypatch.setattr(concats, "_leaves", lambda concat: compared.append(concat) or leaves(concat))
    tuned(model)
    assert len(compared) <= 12
