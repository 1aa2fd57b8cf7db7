"""What `estimate` answers, as data and as text."""

import collections
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from dla_toolkit import system
from dla_toolkit._util.arithmetic import two_digits
from dla_toolkit._util.options import option
from dla_toolkit._util.text import names_text, plural
from dla_toolkit.compiler.timing.layers import CONVERT, REFORMAT
from dla_toolkit.compiler.timing.model import FITTED, HardwareLayer, WorkTable
from dla_toolkit.compiler.timing.modules import MODULES, Hardware
from dla_toolkit.loadable.layout import Precision
from dla_toolkit.loadable.task import TaskSpec

Bottleneck = Literal["arithmetic", "memory", "FP16", "copy", "overhead"]

RANGE_FACTOR = 1.4
"""Either way. It covers over nine in ten of the published times, each predicted with its network left out."""
UNMEASURED_FACTOR = 3.0
"""The same for layers of a kind that no published time includes. It is a judgement."""
SHOWN_LAYERS = 8
_NOTICE = "This is an estimate, not a time measured on a DLA."
_TASK = "Task"
_MEASURED_OPERATORS = {"Add", "Mul", "Sigmoid", "Relu", "Clip", "MaxPool", "Concat", "Slice", "Split", "Resize", _TASK}
_MEASURED_MHZ = 600, 1600
_LEAST_MEASURED_MS = 0.5
_WORTH_A_WORD = 0.1
_WIDTH = 116


@dataclass(frozen=True, kw_only=True)
class LayerEstimate:
    """A hardware layer's estimated time, and what sets it. It has the name of the first node that is fused in it."""

    name: str
    operators: str
    precision: Precision
    loadable: int
    ms: float
    share: float
    limit: Bottleneck


@dataclass(frozen=True, kw_only=True)
class TimeRange:
    """The estimated time of one task of each loadable on one core."""

    dla_ms: float
    low_ms: float
    high_ms: float
    module: str
    power_mode: str | None
    clock_mhz: float

    @property
    def line(self) -> str:
        return f"an estimated {self._time} on one DLA core of {self._hardware}"

    @property
    def _time(self) -> str:
        return f"{_figure(self.dla_ms)} ms ({_figure(self.low_ms)} to {_figure(self.high_ms)})"

    @property
    def _hardware(self) -> str:
        clock = f"{self.clock_mhz:.0f} MHz"
        return f"{self.module} at {f'{self.power_mode} ({clock})' if self.power_mode else clock}"


@dataclass(frozen=True, kw_only=True)
class Estimate(TimeRange):
    """The result of `estimate`. The layers come by share, and add up to `dla_ms`. A run is a whole batch."""

    cores: int
    runs_per_s_one_core: float
    runs_per_s_all_cores: float
    host_ms: list[float | None]
    """Each host part's time, measured on this machine. None is one that could not be timed."""
    advice: list[str]
    unmeasured: list[str]
    """How this differs from everything that the timing model was fitted to."""
    layers: list[LayerEstimate]
    fitted_to: Literal["published times", "a board's timing probes"]
    ends_in_decoding: bool = False
    """Whether the last host part only decodes a detector's head, which Predictor does by itself, and sooner."""
    notice: str = _NOTICE

    def __str__(self) -> str:
        return self.text()

    def text(self, most_layers: int | None = SHOWN_LAYERS) -> str:
        rate = f"about {_figure(self.runs_per_s_one_core)} runs a second on one core"
        rate += f", {_figure(self.runs_per_s_all_cores)} on both" if self.cores > 1 else ", which is all that it has"
        lines = [f"DLA    about {self._time} on {self._hardware}", f"Rate   {rate}, if the CPU keeps up"]
        if self.host_ms:
            times = " + ".join("an unknown time" if ms is None else f"{_figure(ms)} ms" for ms in self.host_ms)
            lines.append(f"Host   {times} more in {plural(len(self.host_ms), 'host part')}, measured on this CPU")
        if self.ends_in_decoding:
            which = "it" if len(self.host_ms) == 1 else "the last"
            lines[-1] += f". Predictor skips {which}, and decodes only what it detects"
        lines += [f"{self.notice} The timing model is fitted to {self.fitted_to}.", ""]
        shown, rest = self.layers[:most_layers], self.layers[len(self.layers[:most_layers]) :]
        width = max(len(layer.operators) for layer in shown) + len(" fp16")
        lines.append(f"share  {'limit':<10}  {'operators':<{width}}  layer")
        for layer in shown:
            what = f"{layer.operators} {layer.precision}"
            lines.append(f"{layer.share:5.1%}  {layer.limit:<10}  {what:<{width}}  {layer.name}")
        if rest:
            lines.append(f"{_share(rest):5.1%}  in {plural(len(rest), 'more layer')}")
        shares = collections.defaultdict[Bottleneck, float](float)
        for layer in self.layers:
            shares[layer.limit] += layer.share
        ranked = sorted(shares.items(), key=lambda item: -item[1])
        lines.append("By limit: " + ", ".join(f"{limit} {share:.0%}" for limit, share in ranked) + ".")
        remarks = [*self.advice, *(f"Unlike anything measured: {text}" for text in self.unmeasured)]
        wrapped = [textwrap.fill(text, _WIDTH, subsequent_indent="  ", break_on_hyphens=False) for text in remarks]
        return "\n".join(lines + ["", *wrapped] * bool(remarks))


def time_range(layers: Sequence[HardwareLayer], hardware: Hardware) -> TimeRange:
    table = WorkTable(layers)
    total, each = (
        table.ms(hardware.clocks, hardware.parameters),
        table.times(hardware.clocks, hardware.parameters),
    )
    novel_share = float(each.total[[bool(_unmeasured_operators(layer.operators)) for layer in layers]].sum()) / total
    factor = RANGE_FACTOR + (UNMEASURED_FACTOR - RANGE_FACTOR) * novel_share
    return TimeRange(
        dla_ms=total,
        low_ms=total / factor,
        high_ms=total * factor,
        module=hardware.module,
        power_mode=hardware.power_mode,
        clock_mhz=hardware.clocks.dla_mhz,
    )


def estimate_of(
    layers: Sequence[HardwareLayer],
    hardware: Hardware,
    jetpack: str,
    host_ms: Sequence[float | None] = (),
    task: TaskSpec | None = None,
) -> Estimate:
    table, module, time = WorkTable(layers), MODULES[hardware.module], time_range(layers, hardware)
    rows = sorted(_layer_times(layers, table, hardware, time.dla_ms), key=lambda row: -row.ms)
    one_core, traffic = 1e3 / time.dla_ms, float(table.dram_bytes.sum())
    fed = module.shared_gb_s * 1e9 * hardware.clocks.dram_share / max(traffic, 1)
    return Estimate(
        **vars(time),
        cores=module.cores,
        runs_per_s_one_core=one_core,
        runs_per_s_all_cores=max(one_core, min(module.cores * one_core, fed)),
        host_ms=list(host_ms),
        advice=list(_advice(rows)),
        unmeasured=list(_unmeasured(rows, hardware, jetpack)),
        layers=rows,
        ends_in_decoding=bool(task and task.dla_head),
        fitted_to="published times" if hardware.parameters == FITTED else "a board's timing probes",
    )


def _layer_times(
    layers: Sequence[HardwareLayer], table: WorkTable, hardware: Hardware, total: float
) -> Iterator[LayerEstimate]:
    def row(layer: HardwareLayer, ms: float, limit: Bottleneck) -> LayerEstimate:
        named = {name: getattr(layer, name) for name in ("name", "operators", "precision", "loadable")}
        return LayerEstimate(**named, ms=ms, share=ms / total, limit=limit)

    times = table.times(hardware.clocks, hardware.parameters)
    for layer, ms, compute, memory, overhead in zip(layers, times.total.tolist(), *times, strict=True):
        if layer.unit == "copy":
            yield row(layer, ms, "copy")
        elif compute < max(memory, overhead):
            yield row(layer, ms, "memory" if memory > overhead else "overhead")
        else:
            yield row(layer, ms, "FP16" if layer.unit == "fp16_conv" else "arithmetic")
    for index, layer in {layer.loadable: layer for layer in layers}.items():
        task = layer._replace(name=f"(starting loadable {index})", operators=_TASK)
        yield row(task, hardware.parameters.task_ms, "overhead")


def _advice(rows: Sequence[LayerEstimate]) -> Iterator[str]:
    def costly(kind: str, test: Callable[[LayerEstimate], bool], remedy: str) -> Iterator[str]:
        found = [row for row in rows if row.operators != _TASK and test(row)]
        if _share(found) >= _WORTH_A_WORD:
            these = f"This {kind} is" if len(found) == 1 else f"These {len(found)} {kind}s are"
            names = names_text(dict.fromkeys(row.name for row in found), 3)
            yield f"{these} {_share(found):.0%} of the time: {names}. {remedy}"

    if any(row.precision == "int8" for row in rows):
        remedy = "An FP16 convolution takes some 30 times as long as an INT8 one: keep only those that you need."
        yield from costly("FP16 layer", lambda row: row.precision == "fp16" and row.operators != CONVERT, remedy)
    elif (share := _share([row for row in rows if row.limit == "FP16"])) >= _WORTH_A_WORD:
        yield f"FP16 convolutions are {share:.0%} of the time. Estimate it with {option('precision', 'int8')}."
    remedy = "The DLA converts dla_linear itself; chw16, chw32 and dla_hwc4 need no such pass."
    yield from costly("reformatting layer", lambda row: row.operators == REFORMAT, remedy)
    remedy = "They compute nothing. Slices cost a copy, and so do Concats of Slices or of channels not in 32s."
    yield from costly("copying layer", lambda row: row.limit == "copy" and row.operators != REFORMAT, remedy)
    remedy = f"The CPU may be faster: try {option('layer_precision')} with NAME:fp32, and {option('allow_host', True)}."
    yield from costly("Softmax layer", lambda row: row.operators == "Softmax", remedy)
    remedy = "Each is a pass over a whole tensor. A Relu straight after an INT8 convolution would cost nothing."
    yield from costly("pointwise layer", lambda row: row.precision == "int8" and _is_pointwise(row), remedy)


def _is_pointwise(row: LayerEstimate) -> bool:
    return row.limit != "copy" and not any(word in row.operators for word in ("Conv", "Pool", "Softmax", "LRN"))


def _unmeasured_operators(operators: str) -> list[str]:
    """The operators that no published time includes. Whatever is fused into a convolution counts as known."""
    names = operators.split("+")
    return [] if names[0] == "Conv" else [name for name in names if name not in _MEASURED_OPERATORS]


def _unmeasured(rows: Sequence[LayerEstimate], hardware: Hardware, jetpack: str) -> Iterator[str]:
    novel = [row for row in rows if _unmeasured_operators(row.operators)]
    if _share(novel) >= _WORTH_A_WORD:
        kinds = dict.fromkeys(name for row in novel for name in _unmeasured_operators(row.operators))
        yield f"{_share(novel):.0%} of the time is in layers with {', '.join(kinds)}, so the range is wider."
    alone = [row for row in rows if row.precision == "int8" and row.operators != _TASK and _is_pointwise(row)]
    if _share(alone) >= 2 * _WORTH_A_WORD:
        yield "no timed INT8 network has so much pointwise work outside its convolutions, as in gates and HardSwish."
    if hardware.parameters != FITTED:
        return
    if sum(row.ms for row in rows) < _LEAST_MEASURED_MS:
        yield "no timed network is this small. Submitting and waiting may well take longer than the DLA does."
    if not hardware.module.startswith("agx") or not _MEASURED_MHZ[0] <= hardware.clocks.dla_mhz <= _MEASURED_MHZ[1]:
        yield "every network was timed on an AGX Orin, at 614 to 1600 MHz."
    if system.version_numbers(jetpack) >= (7,) and any(row.limit == "FP16" for row in rows):
        yield "no network was timed on JetPack 7. One FP16 test on TensorRT 11 ran nearly three times as fast."


def _share(rows: Sequence[LayerEstimate]) -> float:
    return sum(row.share for row in rows)


def _figure(value: float) -> str:
    return f"{two_digits(value):,.10g}"
