"""Times each choice that the compiler makes for speed beside what it turned down."""

import numpy as np

from dla_toolkit import build_loadable
from dla_toolkit.compiler.estimating import stored_layers
from dla_toolkit.compiler.rewrites.dla import rewrite_for_parser
from dla_toolkit.compiler.rewrites.speed.tuner import Tuner
from dla_toolkit.compiler.timing.model import WorkTable
from dla_toolkit.compiler.timing.modules import choose_hardware
from tests.board.answers import Answer, expect
from tests.board.probes.registry import attempt, probe
from tests.board.probes.timing_parameters import SCALE, task_ms
from tests.conformance.plans import plan_of
from tests.rewrites.cases import build
from tests.rewrites.speed_cases import SPEED_CASES, Eager, small_case, tuned
from tests.tiny import Tiny, random_feeds

NOISE = 1.02


def as_it_stands(dla, model, *formats):
    return dla.compile(plan_of(model, *formats, scales=SCALE))


def compare(dla, question, plans, make=as_it_stands):
    """For each form, ours first, `plans` has the model and whatever else `make` builds it with."""
    times = {}
    for form, (model, *settings) in plans.items():
        feeds = random_feeds(model)
        loadable = attempt(make, dla, model, *settings)
        if isinstance(loadable, str):
            yield expect(f"{question}, {form}: builds", loadable, True)
            continue
        times[form] = task_ms(dla, loadable, feeds)
        estimate = WorkTable(stored_layers(loadable)).ms(choose_hardware().clocks)
        yield Answer(f"{question}, {form}: ms, and our estimate", [round(times[form], 4), round(estimate, 4)])
    if dla.on_board and (ours := next(iter(plans))) in times:
        yield expect(f"{question}: ours is the fastest", times[ours] <= NOISE * min(times.values()), True)


def stem(side):
    net = Tiny()
    return net.model(net.Relu(net.conv(net.input(1, 3, side, side), 32, 3, pads=[1] * 4, strides=[2, 2])))


def head(side):
    net = Tiny()
    return net.model(net.conv(net.input(1, 64, side, side), 80))


@probe(mixers=())
def speed_of_formats(dla):
    side = 640 if dla.on_board else 16
    yield from compare(dla, "an RGB input", {each: (stem(side), each) for each in ("dla_hwc4", "dla_linear", "chw32")})
    yield from compare(dla, "an output", {each: (head(side // 8), None, each) for each in ("chw32", "dla_linear")})


@probe(mixers=())
def speed_of_an_fp16_output(dla):
    def make(dla, model, speedups):
        options = {"calibration_data": [random_feeds(model)], "output_format": "fp16:chw16", "speedups": speedups}
        return build_loadable(model, target=dla.target, precision="int8", **options)

    def model():
        net = Tiny()
        return net.model(net.conv(net.Relu(net.conv(net.input(1, 32, side, side), 64)), 80))

    side = 80 if dla.on_board else 24
    yield from compare(dla, "an FP16 output", {"by a scale": (model(), True), "by the Conv": (model(), False)}, make)


def shuffled(side, *, by_conv):
    """Every other block of 32 channels."""
    net = Tiny()
    x = net.Relu(net.conv(net.input(1, 32, side, side), 256))
    starts = range(0, 256, 64)
    if by_conv:
        taken = np.concatenate([np.arange(at, at + 32) for at in starts])
        y = net.Conv(x, np.eye(256, dtype=np.float32)[taken, :, None, None])
    else:
        y = net.Concat(*(net.Slice(x, [at], [at + 32], [1]) for at in starts), axis=1)
    rewrite_for_parser(model := net.model(net.conv(y, 32)))
    return model


def gated(side, *, enlarged):
    net = Tiny()
    x, gate = net.input(1, 256, side, side), net.Sigmoid(net.input(1, 256, 1, 1, name="gate"))
    if enlarged:
        scales = np.float32([1, 1, side, side])
        gate = net.Resize(gate, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    return net.model(net.Mul(x, gate))


@probe(mixers=())
def speed_of_selections_and_gates(dla):
    side = 28 if dla.on_board else 4
    forms = {"a one-hot convolution": (shuffled(side, by_conv=True),), "Slices": (shuffled(side, by_conv=False),)}
    yield from compare(dla, "scattered channels", forms)
    # Ours is the form that is surer to build. If the other builds and is faster, it should be the default.
    forms = {"enlarged": (gated(side, enlarged=True),), "broadcast": (gated(side, enlarged=False),)}
    yield from compare(dla, "a gate", forms)


@probe(mixers=())
def speed_of_rewrites(dla):
    for name, case in SPEED_CASES.items():
        original = build(case if dla.on_board else small_case(name))
        first = "dla_hwc4" if original.graph.inputs[0].shape[1] == 3 else None
        for entry in case.rewrites:
            without, model, tuner = tuned(original, Tuner if dla.on_board else Eager, [(entry,)])
            assert tuner.made, name
            yield from compare(dla, f"{name}: {entry.remedy}", {"with": (model, first), "without": (without, first)})
