"""Tiny loadables whose results are whole numbers, so that every comparison is exact."""

import dataclasses
import functools

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from dla_toolkit import Context, DeviceError, Preprocess, build_loadable, virtual
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.plan import HostGraph, Plan
from dla_toolkit.loadable.manifest import NCHW_AXES, Interface, Tensor
from tests.conformance.plans import plan_of
from tests.stages import compile_plan
from tests.tiny import Tiny
from tests.waiting import until

SHAPE = (1, 32, 32, 32)
SMALL = (1, 4, 3, 5)
TIMEOUT_S = 30


@functools.cache
def sample(precision="fp16"):
    return build_loadable(precision=precision, target="virtual")


def pair(seed=0, dtype=np.float16, shape=SHAPE):
    return tuple(np.random.default_rng(seed).integers(0, 64, (2, *shape)).astype(dtype))


def same(actual, expected):
    np.testing.assert_array_equal(actual, expected)


def submitted(count):
    """Waits until that many tasks have reached the virtual DLA."""
    until(lambda: virtual.calls().get("cudlaSubmitTask", 0) >= count)


def _part(op, inputs, output, shape=SMALL):
    net = Tiny()
    result = getattr(net, op)(*(net.input(*shape, name=name) for name in inputs))
    result.name = output
    return net.model(result)


def _compiled(plan):
    return compile_plan(plan, ModelOptions(), target="virtual")


@functools.cache
def small_sum():
    return _compiled(plan_of(_part("Add", "ab", "sum")))


def open_sum(mode="standalone", **options):
    return Context(small_sum(), mode=mode, device="virtual", **options)


def terms(seed):
    return pair(seed, shape=SMALL)


def check_sum(result, seed):
    same(result, np.add(*terms(seed)))


def failures_among(futures):
    """Every other future must have its own frame's result."""
    failed = [seed for seed, future in enumerate(futures) if future.exception()]
    for seed, future in enumerate(futures):
        if seed in failed:
            assert isinstance(future.exception(), DeviceError)
        else:
            check_sum(future.result(), seed)
    return failed


def fill_buffers(context):
    """Leaves an earlier frame's output in every slot."""
    with virtual.configured(paused=True):
        futures = [context.submit_async(*terms(100 + seed)) for seed in range(context.depth)]
    assert not any(future.exception() for future in futures)
    virtual.clear_history()


def fail_from(futures, first):
    """That task and all behind it fail. Earlier ones may too, if the host learns of the fault before it has them."""
    failed = failures_among(futures)
    assert failed == list(range(min(failed[0], first), len(futures)))


@functools.cache
def relu(nchw, shape=None, axes=NCHW_AXES, dtype="float32", format="chw16", image_input=None, scale=None):
    """y = Relu(x), where both are `tensor.transpose(axes).reshape(shape)` of the DLA's tensors."""
    plan = plan_of(_part("Relu", "x", "y", nchw), "chw32" if scale else format, "dla_linear", scale)
    io_tensor = {"shape": shape or nchw, "dtype": dtype}
    (part,) = plan.parts
    part.inputs, part.outputs = ((replace(side[0], axes=axes, **io_tensor),) for side in (part.inputs, part.outputs))
    plan.interface = Interface(
        inputs=(Tensor(name="x", **io_tensor),),
        outputs=(Tensor(name="y", **io_tensor),),
        image_input=image_input,
        preprocess=Preprocess(mean=(0.25,), std=(0.5,)) if image_input else None,
    )
    return _compiled(plan)


def built(compute, shapes=(SMALL,), **options):
    """`compute(net, x, ...)` gives the outputs by name."""
    net = Tiny()
    outputs = compute(net, *(net.input(*shape, name=name) for shape, name in zip(shapes, "xz", strict=False)))
    for name, value in outputs.items():
        value.name = name
    return build_loadable(ir.to_proto(net.model(*outputs.values())), target="virtual", **options)


@functools.cache
def two_outputs():
    return built(lambda net, x: {"first": net.Relu(x), "second": net.Add(x, x)})


@functools.cache
def relay():
    """Host, DLA, host, DLA, host. `late` is first read by the second DLA part, and `found` has no fixed shape."""
    parts = [
        HostGraph(_part("Neg", ["x"], "negated")),
        plan_of(_part("Relu", ["negated"], "positive")).parts[0],
        HostGraph(_part("Sign", ["positive"], "signs")),
        plan_of(_part("Mul", ["signs", "late"], "masked")).parts[0],
        HostGraph(_part("NonZero", ["masked"], "found")),
    ]
    x, late, masked = (Tensor(name=name, shape=SMALL, dtype="float32") for name in ("x", "late", "masked"))
    interface = Interface(inputs=(x, late), outputs=(Tensor(name="found", shape=(4, None), dtype="int64"), masked))
    return _compiled(Plan(interface, parts, "6.2"))


def relay_case(seed):
    """Its inputs, and what it gives for them."""
    x, late = (array - 32 for array in pair(seed, np.float32, SMALL))
    masked = (x < 0) * late
    return (x, late), (np.array(np.nonzero(masked)), masked)


@functools.cache
def chain(*ops):
    """y from x through those operators, each a part of its own. Those in lower case run on the host."""
    names = ["x", *(f"after_{op.lower()}" for op in ops[:-1]), "y"]
    parts = []
    for op, source, result in zip(ops, names, names[1:], strict=False):
        net = Tiny()
        x = net.input(*SMALL, name=source)
        y = _STEPS[op.lower()](net, x)
        y.name = result
        parts.append(HostGraph(net.model(y)) if op.islower() else plan_of(net.model(y)).parts[0])
    x, y = (Tensor(name=name, shape=SMALL, dtype="float32") for name in "xy")
    return _compiled(Plan(Interface(inputs=(x,), outputs=(y,)), parts, "6.2"))


_STEPS = {
    "relu": lambda net, x: net.Relu(x),
    "double": lambda net, x: net.Add(x, x),
    "log": lambda net, x: net.Log(x),
    "sqrt": lambda net, x: net.Sqrt(x),
    "exp": lambda net, x: net.Exp(x),
    "mask": lambda net, x: net.Where(net.Less(x, np.zeros(1, "f4")), np.full(1, -np.inf, "f4"), x),
}


def with_manifest(loadable, **changes):
    return dataclasses.replace(loadable, manifest=replace(loadable.manifest, **changes))


def with_interface(loadable, **changes):
    return with_manifest(loadable, interface=replace(loadable.manifest.interface, **changes))
