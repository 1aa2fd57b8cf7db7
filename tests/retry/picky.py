"""A backend that refuses as the fake TensorRT does, but in this process, since a search makes dozens of builds.

What it does not refuse it compiles for the virtual DLA, so that the result can be run.
"""

import numpy as np
import onnx
import onnx_ir as ir

import dla_toolkit
from dla_toolkit import building
from dla_toolkit.compiler.backends.base import Toolchain
from dla_toolkit.compiler.backends.tensorrt import BuilderCrashError, NetworkRefusedError, messages
from dla_toolkit.compiler.backends.virtual import VirtualBackend
from dla_toolkit.compiler.ir.query import origins
from dla_toolkit.compiler.numerics.qdq_strip import strip_qdq
from dla_toolkit.measure import plain_sqnr_db
from dla_toolkit.onnx_session import open_session
from tests.tensorrt_backend.fake_refusals import complain, first_refusal
from tests.tensorrt_backend.parts import named
from tests.tiny import Tiny

AVERAGE, RESIZE, SLICE = {"op": "AveragePool"}, {"op": "Resize"}, {"op": "Slice"}
BROADCAST = {"op": "Mul", "broadcast": True}
SIGMOID = {"op": "Sigmoid"}
HWC4, LINEAR = {"format": "DLA_HWC4"}, {"format": "DLA_LINEAR"}
SRAM = {"pool": "DLA_MANAGED_SRAM", "above": 512 << 10}
DRAM = {"pool": "DLA_LOCAL_DRAM", "above": 64 << 20}


class Picky:
    def __init__(self, monkeypatch, *refusals, how="log", version="10.3.0"):
        self.refusals, self.version = [{"how": how, **refusal} for refusal in refusals], version
        self.parts = []
        monkeypatch.setattr(building, "choose_backend", lambda *_, **__: self)

    def describe(self):
        return Toolchain("virtual", tensorrt=self.version)

    def compile(self, part, options, jetpack):
        self.parts.append(part)
        model = part.model.clone()
        strip_qdq(model)
        graph = onnx.shape_inference.infer_shapes(ir.to_proto(model), strict_mode=True).graph
        formats = [binding.format.upper() for binding in part.inputs + part.outputs]
        pools = {"DLA_MANAGED_SRAM": options.sram_bytes, "DLA_LOCAL_DRAM": options.local_dram}
        if not (found := first_refusal(self.refusals, graph, formats, pools)):
            return VirtualBackend().compile(part, options, jetpack)
        if found[0]["how"] == "crash":
            raise BuilderCrashError("TensorRT crashed.")
        lines = []
        complain(*found, graph.node, lambda severity, text: lines.append(f"[TRT] [{severity}] {text}\n"))
        causes = messages.read_causes("".join(lines), {node.name: origins(node)[0] for node in model.graph})
        raise NetworkRefusedError(f"TensorRT refused:{messages.causes_text(causes)}", "".join(lines), causes)


def gated(path):
    """Has something for each second form: two Slices, an average, and a gate."""
    net = Tiny()
    stem = named(net.Relu(named(net.conv(net.input(1, 3, 8, 8), 32, 3, pads=[1] * 4), "my/stem")), "my/relu")
    left, right = (named(net.Slice(stem, [at], [at + 16], [1]), f"my/half{at}") for at in (0, 16))
    x = named(net.Add(named(net.conv(left, 16), "my/branch"), right), "my/sum")
    gate = named(net.Sigmoid(named(net.conv(named(net.GlobalAveragePool(x), "my/mean"), 16), "my/excite")), "my/gate")
    return net.save(path, named(net.conv(named(net.Mul(x, gate), "my/product"), 4), "my/head"))


def chain(path, activations):
    """A convolution before and after each activation, all large enough to be worth a loadable."""
    net = Tiny()
    x = named(net.conv(net.input(1, 3, 8, 8), 32, 3, pads=[1] * 4), "my/stem")
    for index, op_type in enumerate(activations):
        x = named(getattr(net, op_type)(x), f"my/act[{index}]")
        x = named(net.conv(x, 32, 3, pads=[1] * 4), f"my/conv{index}")
    return net.save(path, x)


def samples(count=8):
    return np.random.default_rng(1).standard_normal((count, 3, 8, 8)).astype(np.float32)


def keywords(precision):
    return {"precision": "int8", "calibration_data": samples(), "repair": False} if precision == "int8" else {}


def forms_of(loadable):
    return [workaround.form for workaround in loadable.manifest.build.workarounds]


def assert_computes(loadable, model):
    x = samples(9)[8:]
    with dla_toolkit.Context(loadable) as context:
        found = plain_sqnr_db(open_session(model.read_bytes()).run(None, {"x": x})[0], context.submit(x))
    assert found > {"fp16": 55, "int8": 25}[loadable.manifest.build.precision]
