"""Turns TensorRT's log, which may repeat one complaint for hundreds of layers, into each cause once."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from dla_toolkit._util.options import flag, option
from dla_toolkit._util.text import names_text

# A keyword in braces is spelt as the message is made.
_CUT = "Cut the model before it with {outputs}, or let the host run it with {allow_host}."
_HEAD = f"This is usually a detector's decoding. {_CUT}"
_REFUSED = f"`check` predicts most refusals: if it missed this one, please report it. {_CUT}"
_GAVE_UP = "The layers passed TensorRT's checks, but the DLA compiler behind it gave up."

# Wording varies by version, so these are fragments. The first that matches counts.
_MACHINE_ADVICE = {
    r"libnvdla_compiler": "Install the DLA compiler: sudo apt install nvidia-l4t-dla-compiler",
    r"Cannot create DLA engine|CUDA initialization failure": "`python -m dla_toolkit doctor` says what is lacking.",
    r"out of memory|OutOfMemory|bad_alloc": "The board ran out of memory. Close other programs.",
}
_ADVICE = {
    **_MACHINE_ADVICE,
    r"should only have one graph": "The network falls into several DLA graphs. "
    "`trtexec --useDLACore=0 --allowGPUFallback --verbose`, on the part that `prepare` writes, shows where.",
    r"Compilation failed.*code:? 2\b": f"{_GAVE_UP} NVIDIA has seen code 2 with pooling layers.",
    r"Compilation failed.*code:? 8\b": f"{_GAVE_UP} Code 8 has been seen with convolutions on very many channels.",
    r"Compilation failed.*code:? 11\b": f"{_GAVE_UP} Code 11 has been seen with INT8 convolutions that build in FP16: "
    "try {layer_precision}.",
    r"DLA Compilation failed|DLA Compile exception": _GAVE_UP,
    r"not all layers are running on DLA": "TensorRT wants the GPU for a layer, often one that it adds to reformat an "
    "input or output. Try another {input_format} or {output_format}.",
    r"AVG Reduce": "Write the mean as AveragePool layers with windows of at most 8.",
    r"DIV ElementWise": f"Multiply by the reciprocal if the divisor is constant. Else: {_CUT}",
    r"HARD_SIGMOID": "Write it as a scale and shift followed by Clip(0, 1).",
    r"exceeds maximum allowed size|less than 4 dimensions|slicing 4 dimensional|on the C dimension": _HEAD,
    r"directly connected to Slice or Concat": _HEAD,
    r"padding in the range of \[0-0\]": "Drop the ConvTranspose's pads, and slice the border off its output.",
    r"CBUF": "The convolution overflows DLA's buffer. Use INT8, a narrower input or fewer channels.",
    r"does not support dynamic shapes": "Fix every dimension with {shape}.",
    r"due to missing scale": "The layer has no INT8 range, so it needs FP16. Give {calibration_data} to fill the gap.",
    r"_quantizer/": "TensorRT 8 and 10 take no Q/DQ nodes for DLA. Build with {precision}, which removes them.",
    r"PRECISION_CONSTRAINTS|precision constraints": "A layer cannot run as pinned. Try without {layer_precision}.",
    r"forceToUseNvmIO": "An input or output belongs to a layer that is not on DLA. `check` should name it.",
    r"I/O formats|DIRECT_IO|reformat-free": "Try another {input_format} or {output_format}.",
    r"Softmax optimization": "DLA computes this Softmax approximately. Check the result with `verify`.",
    r"(SRAM|DRAM)\b": "A memory pool may be too small. Try a larger {local_dram} or {global_dram}.",
}
_ADVISED_VALUES = {"allow_host": True, "precision": "int8"}

Setting = Literal["formats", "pools"]
_SETTINGS: dict[Setting, str] = {
    "formats": r"I/O formats|DIRECT_IO|reformat|forceToUseNvmIO|not all layers are running on DLA",
    "pools": r"(SRAM|DRAM)\b",
}

_COMPLAINT = re.compile(r"\[([WEF])\] (?:\[TRT\] )?(.*)")
_REFUSAL = re.compile(r"[Uu]nsupported on DLA|is not supported on DLA|Validation failed for DLA layer")
_CONSEQUENCE = re.compile(r"allowGPUFallback|DLA validation failed")
_EXPECTED = re.compile(r"Calibrator is not being used")  # Ranges are set directly.
_LAYER = re.compile(
    r"[Ll]ayer '(.+?)' (?:\(\w+\)|is not supported|cannot run)|(?:for DLA layer|failed for layer): (.+?)(?:\. |\.?$)"
    r"|subgraph at: (.+?) because|[Ll]ayer (.+?) (?:is not supported|cannot run)|^(.+?): DLA (?!Compil|validation|\()"
)
_SUBGRAPH = re.compile(r"{?ForeignNode\[.*\]}?")
_UNPARSED_NODE = re.compile(r"In node \d+ with name: (.+?) and operator")
_TAIL_LINES = 12
_MOST_CAUSES = 12


@dataclass
class Cause:
    """One complaint of TensorRT's, with our advice and what it concerns.

    `nodes` are the user's own. `layers` are the same by their names in the part that TensorRT was given.
    """

    text: str
    advice: str
    is_error: bool
    nodes: list[str] = field(default_factory=list)
    layers: list[str] = field(default_factory=list)
    setting: Setting | None = None

    def __str__(self) -> str:
        nodes = f" ({names_text(dict.fromkeys(self.nodes))})" if self.nodes else ""
        return f"{self.text.rstrip('.')}{nodes}. {self.advice}".rstrip()


def read_causes(log: str, user_names: Mapping[str, str], readers: Mapping[str, str] = {}) -> list[Cause]:
    """The causes of a failure that TensorRT's log names.

    `user_names` has the user's name for each node that TensorRT was given, `readers` a node for each constant.
    """
    causes: dict[str, Cause] = {}
    refused: set[str] = set()
    reason, reasons_layer = None, ""
    for severity, line in _COMPLAINT.findall(log):
        layer, text = _without_layer(line)
        is_news = layer not in refused if layer else not any(cause.is_error for cause in causes.values())
        if _EXPECTED.search(line) or (_CONSEQUENCE.search(line) and not is_news):
            continue
        advice = next((_spelt(advice) for fragment, advice in _ADVICE.items() if re.search(fragment, line)), "")
        is_refusal = bool(_REFUSAL.search(line) or _CONSEQUENCE.search(line))
        # The reason for a refusal, if there is one, is the line before.
        if is_refusal and reason and not advice and (reasons_layer in ("", layer) or not layer):
            cause = reason
        else:
            setting = next((name for name, fragment in _SETTINGS.items() if re.search(fragment, text)), None)
            cause = causes.setdefault(re.sub(r"\d+", "", text), Cause(text, advice, severity != "W", setting=setting))
        if is_refusal:
            cause.advice, cause.is_error = cause.advice or _spelt(_REFUSED), True
            refused.add(layer)
        # The parser names a Constant layer as its tensor, and numbers the further layers that it makes of a node.
        names = layer, readers.get(layer, ""), re.sub(r"_\d+$", "", layer)
        if node := next((name for name in names if name in user_names), None):
            cause.nodes.append(user_names[node])
            cause.layers.append(node)
        reason, reasons_layer = cause if not is_refusal and ("DLA" in text or advice) else None, layer
    return list(causes.values())


def parser_causes(errors: str, user_names: Mapping[str, str]) -> list[Cause]:
    """The nodes that the ONNX parser could not read. It names them from TensorRT 10 on."""
    layers = [name for name in _UNPARSED_NODE.findall(errors) if name in user_names]
    return [Cause("The ONNX parser cannot read it", "", True, [user_names[name] for name in layers], layers)]


def tells_of_machines_fault(log: str) -> bool:
    """Whether the log blames the machine, and not the model.

    For a builder that died, whose last words need not be TensorRT's own.
    """
    return any(re.search(fragment, log) for fragment in _MACHINE_ADVICE)


def is_machines_fault(causes: list[Cause]) -> bool:
    return any(cause.is_error and cause.advice in _MACHINE_ADVICE.values() for cause in causes)


def causes_text(causes: list[Cause]) -> str:
    """The causes as a list, with errors and refusals first."""
    shown = sorted(causes, key=lambda cause: not cause.is_error)[:_MOST_CAUSES]
    more = [f"and {len(causes) - len(shown)} more"] if len(causes) > len(shown) else []
    return "".join(f"\n- {line}" for line in [*shown, *more])


def log_tail(log: str) -> str:
    lines = log.strip().splitlines()[-_TAIL_LINES:]
    return "\n  ".join([f"\nTensorRT's log ends ({debug_logging()} shows all of it):", *lines]) if lines else ""


def debug_logging() -> str:
    """How to turn on debug logging, in words. Only our own commands have an option for it."""
    spelt = option("log_level", "debug")
    return spelt if spelt == flag("log_level", "debug") else "logging at the DEBUG level"


def _spelt(advice: str) -> str:
    return re.sub(r"{(\w+)}", lambda name: option(name[1], _ADVISED_VALUES.get(name[1])), advice)


def _without_layer(line: str) -> tuple[str, str]:
    """The layer that the line names, and the line without it. With fallback off, nothing switches to the GPU."""
    line = re.sub(r"\s*Switching (this layer|to GPU).*", "", line)
    line = _SUBGRAPH.sub("the network", line)
    found = _LAYER.search(line)
    if not found:
        return "", line
    layer = found[found.lastindex or 0]
    start, end = found.span(found.lastindex or 0)
    rest = line[:start].removesuffix("'").rstrip() + line[end:].removeprefix("'")
    return layer, rest.replace(":.", ".").strip(": ")
