"""The options that commands share, and the reading of those that name files. An option not given arrives as None."""

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

from dla_toolkit._util.text import names_text
from dla_toolkit.cli.command import Callback, section
from dla_toolkit.errors import InputError

if TYPE_CHECKING:
    from dla_toolkit.loadable.preprocess import Preprocess

_UNIT_SHIFT = {"": 0, "k": 10, "m": 20, "g": 30}
_PREPROCESS_OPTIONS = ("preprocess", "resize", "mean", "std", "channels", "crop_fraction", "white_level", "antialias")


def parse_size(text: str) -> int:
    if not (size := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmg]?)(?:i?b)?", text.lower())):
        raise ValueError(f"{text!r} is not a size such as 4096, 512KiB or 1GiB")
    return int(float(size[1]) * (1 << _UNIT_SHIFT[size[2]]))


def _comma_list(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> list[str] | None:
    """Splits values at commas, and drops the spaces around an item. A backslash keeps a comma, a space or itself."""
    items = (item for value in values for item in re.findall(r"(?s)(?:\\.|[^,\s])(?:\s*(?:\\.|[^,\s]))*", value))
    return [re.sub(r"\\([,\\\s])", r"\1", item) for item in items] or None


def list_option(*names: str, **settings: Any) -> Callable[[Callback], Callback]:
    """An option that takes values separated by commas, and may be repeated."""
    return click.option(*names, multiple=True, callback=_comma_list, **settings)


def flag(name: str, help: str) -> Callable[[Callback], Callback]:
    return click.option(name, is_flag=True, default=None, help=help)


def option_names(*groups: Callable[[Callback], Callback]) -> set[str]:
    command = click.command("options")(section("", *groups)(lambda: None))
    return {name for option in command.params for name in option.opts}


def _pool(name: str, help: str) -> Callable[[Callback], Callback]:
    return click.option(name, type=parse_size, metavar="SIZE", help=help)


shape_options = section(
    "Model",
    list_option("--shape", metavar="NAME:1x3x640x640", help="Fix an input's shape."),
    list_option("--outputs", metavar="TENSOR,...", help="Cut the model at these tensors."),
)
precision_option = click.option(
    "--precision",
    type=click.Choice(["fp16", "int8"], False),
    help="INT8 is far faster, and needs --calibration-data. [default: fp16]",
)
fitting_options = section(
    "Fitting the DLA",
    list_option("--layer-precision", metavar="PATTERN:fp16", help="Pin layers by name; fp32 is the host."),
    click.option("--input-format", metavar="[fp16:|int8:]FORMAT", help="chw16, chw32, dla_linear or dla_hwc4."),
    click.option("--output-format", metavar="[fp16:|int8:]FORMAT", help="Default for both: the fastest."),
    click.option("--jetpack", metavar="VERSION", help="Whose rules apply. [default: this board's, else 6.2]"),
    _pool("--sram", "Limit of the DLA's SRAM pool. [default: 1MiB, or 512KiB for each of several loadables]"),
    _pool("--local-dram", "Limit for intermediate tensors. [default: 1GiB]"),
    _pool("--global-dram", "Limit for weights. [default: 512MiB]"),
    flag("--sparse", "Use 2:4 sparsity where the weights have it."),
    flag("--average-by-conv", "Average with convolutions, should TensorRT refuse an AveragePool."),
    click.option("--speedups/--no-speedups", default=None, help="Rewrite layers for time too, or only to fit."),
    flag("--exact", "Approximate nothing: leave GELU, Mish, their kin and norms to the host."),
    flag("--no-check", "Let TensorRT judge layers that our rules refuse."),
    flag("--accept-loss", "Write the build although its simulation is broken."),
    flag("--store-examples", "Keep some calibration samples beside the output, for verify."),
)
int8_options = section(
    "INT8",
    click.option("--calibration-data", metavar="PATH", help=".npy, .npz, or a folder of arrays or pictures."),
    click.option("--calibration-cache", metavar="FILE", help="Take INT8 scales from a TensorRT calibration cache."),
    click.option("--repair/--no-repair", default=None, help="Reduce the INT8 error, or only calibrate ranges."),
    click.option("--max-drop", type=float, metavar="POINTS", help="Build the fastest model that loses at most this."),
    click.option("--max-ms", type=float, metavar="MS", help="Build the most accurate model within this estimate."),
    click.option("--min-sqnr", type=float, metavar="DB", help="Keep the cheapest layers in FP16 that reach this."),
    flag("--fuse-conv-add", "Ask the DLA compiler to fuse a Conv into the Add after it. Unconfirmed on a board."),
)
preprocess_options = section(
    "Pictures",
    click.option(
        "--preprocess", type=click.Choice(["imagenet", "yolo", "yolox", "raw"]), help="How pictures become the input."
    ),
    click.option(
        "--resize",
        type=click.Choice(["stretch", "crop", "letterbox", "letterbox-top-left"]),
        metavar="HOW",
        help="stretch, crop, letterbox or letterbox-top-left.",
    ),
    click.option("--antialias/--no-antialias", default=None, help="Shrink as Pillow does, or as OpenCV does."),
    click.option("--mean", metavar="M[,M,M]", help="Subtracted from pixels / 255."),
    click.option("--std", metavar="S[,S,S]", help="Then divides them."),
    click.option("--channels", type=click.Choice(["rgb", "bgr"]), help="The model's channel order."),
    click.option("--crop-fraction", type=float, metavar="F", help="How much of the middle --resize crop keeps."),
    click.option("--white-level", type=float, metavar="N", help="White in deep picture files: 4095 for 12 bits."),
)
image_option = click.option(
    "--image-input",
    type=click.Choice(["rgb", "bgr", "rgba", "bgra", "grey"]),
    help="Make submit take uint8 HWC frames.",
)
names_option = click.option(
    "--names", metavar="FILE", help="The model's classes, one on each line, if it does not name them."
)
iou_option = click.option(
    "--iou", type=float, default=0.7, help="NMS removes boxes that overlap by more. [default: 0.7]"
)
task_option = click.option(
    "--task",
    type=click.Choice(["detect", "segment", "pose", "obb", "classify", "semantic", "embed", "dense"]),
    metavar="KIND",
    help="detect, segment, pose, obb, classify, semantic, embed or dense. [default: recognized]",
)
model_options = section(
    "Model",
    precision_option,
    flag("--allow-host", "Let the CPU run what DLA cannot, such as a detector's box decoding."),
    shape_options,
    task_option,
    int8_options,
    section("Pictures", preprocess_options, image_option),
    fitting_options,
)
target_options = section(
    "Building",
    click.option(
        "--target",
        type=click.Choice(["auto", "tensorrt", "virtual"]),
        default="auto",
        help="auto is TensorRT on a Jetson, and the virtual DLA elsewhere.",
    ),
    click.option("--timing-cache", metavar="FILE", help="TensorRT's timing cache; created if absent."),
)
remote_option = section(
    "Device", click.option("--remote", metavar="DESTINATION", help="Do the board's part there, through your ssh.")
)
mode_option = click.option(
    "--mode",
    type=click.Choice(["auto", "hybrid", "standalone"]),
    default="auto",
    help="Run through CUDA (hybrid), or with no GPU (standalone).",
)
device_options = section(
    "Device",
    mode_option,
    click.option(
        "--device",
        type=click.Choice(["auto", "dla", "virtual"]),
        default="auto",
        help="On a Jetson, virtual must be asked for.",
    ),
    click.option("--scales", metavar="FILE", help="A calibration cache, for an INT8 loadable with no manifest."),
    click.option("--timeout", "timeout_s", type=float, default=30.0, metavar="SECONDS", help="Limit for each task."),
)
core_option = section("Device", click.option("--core", type=int, default=0, help="Which DLA core. [default: 0]"))


def _core_or_all(text: str) -> int | str:
    if text != "all" and not text.isdecimal():
        raise ValueError(f"{text!r} is neither a core's number nor 'all'")
    return text if text == "all" else int(text)


def _numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(",")]


timing_options = section(
    "Timing",
    click.option("--core", type=_core_or_all, metavar="N|all", help="Which DLA core. [default: 0]"),
    click.option(
        "--warm-up", "warm_up_ms", type=float, metavar="MS", help="Run this long before timing. [default: 200]"
    ),
    click.option(
        "--duration", "duration_s", type=float, metavar="SECONDS", help="Time at least this long. [default: 3]"
    ),
    click.option("--iterations", type=int, help="And at least this often on each core. [default: 10]"),
    click.option("--idle", "idle_ms", type=float, metavar="MS", help="Pause after each submission."),
    click.option("--avg-runs", type=int, metavar="N", help="Also give the mean latency of every N in a row."),
    click.option(
        "--percentile",
        "percentiles",
        type=_numbers,
        metavar="P,...",
        help="Latency percentiles to give. [default: 90,95,99]",
    ),
    click.option("--streams", type=int, help="Streams in flight on each core. [default: one a thread]"),
    click.option("--threads", type=int, help="Threads that share a core's streams. [default: 1]"),
    flag("--spin-wait", "Spin while waiting, in place of sleeping."),
    flag("--managed-memory", "Save hybrid mode's copies, with pinned memory: the DLA takes no managed memory."),
    flag("--cuda-graph", "Pack and unpack on the GPU, from captured graphs (hybrid mode)."),
    click.option("--no-data-transfers", "data_transfers", flag_value=False, default=True, help="Time the tasks alone."),
    flag("--expose-transfers", "Do not pack or unpack while the stream's task runs."),
    flag("--separate-profile-run", "Take layer times in a run of their own."),
    click.option("--clock-mhz", type=int, help="The DLA's clock, for layer times. Default: read it, as root."),
)


def take_preprocess(options: dict[str, Any]) -> "Preprocess | None":
    """Removes the preprocessing options from `options`, and gives the spec that they make."""
    from dla_toolkit.compiler.options import ModelOptions

    return ModelOptions.from_keywords({name: options.pop(name) for name in _PREPROCESS_OPTIONS}).preprocessing()


def input_data(given: Sequence[str], names: Sequence[str]) -> Any:
    """`[NAME:]FILE` values as data. Unnamed files go to the inputs in order, or all to a model's only input."""
    named = dict(filter(None, (_split(text, names) for text in given)))
    if not named:
        return given[0] if len(given) == 1 else list(given) if len(names) == 1 else [tuple(given)]
    if len(named) != len(given):
        raise InputError("Name every --input or none, and each input once.")
    return next(iter(named.values())) if len(names) == 1 else named


def _split(text: str, names: Sequence[str]) -> tuple[str, str] | None:
    """`NAME:FILE` as its two parts, or None for a bare file. Names and paths may both contain colons."""
    from dla_toolkit._util import files

    for name in sorted(names, key=len, reverse=True):
        if text.startswith(f"{name}:"):
            return name, text[len(name) + 1 :]
    if ":" in text and not files.exists(text):
        raise InputError(f"{text!r} is neither a file nor NAME:FILE; the inputs are {names_text(names)}.")
    return None
