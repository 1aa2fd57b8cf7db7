"""Estimates the NEON packing loops' cost on Orin's Cortex-A78, by running llvm-mca on GCC 11's code for them."""

import re
import subprocess
from collections.abc import Iterator
from functools import cache

from benchmarks.places import ROOT
from benchmarks.timing import table

NATIVE = ROOT / "native"
COMPILE = "aarch64-linux-gnu-g++-11 -std=c++17 -O3 -DNDEBUG -fPIC -ffp-contract=off -fno-tree-vectorize -S -o -"
ITERATIONS = 200
REGISTER_BYTES = {"q": 16, "d": 8, "x": 8, "s": 4, "w": 4}

# A step is the start of a function's name, and the bytes that it stores for each value of the tensor.
# Names give a normalizer's Form by its number: 0 for a gain alone, and 2 for the whole formula.
Step = tuple[str, float]


def jobs(size: int) -> Iterator[tuple[str, float, list[Step]]]:
    """Each job at one stored size: its name, the bytes that it reads and writes for each value, and its steps."""
    precision, blocked, int8 = ("int8", "chw32", "true") if size == 1 else ("fp16", "chw16", "false")
    encode, decode = (
        (f"DenseReader<Encoder<1, {int8}, false> >::read", size),
        (f"DenseWriter<Decoder<1, {int8}, false> >::write", 4),
    )
    pixel = 4 * size / 3  # Three channels take the room of four.
    quads, pick = (f"write_quads<{size}>", pixel), (f"PickingReader<Encoder<1, {int8}, false>, 3>::pick<3>", size)
    to_hwc4, to_planes = (
        ("FixedPointNormalizer<16, (Form)2>", "FixedPointNormalizer<4, (Form)2>")
        if size == 1
        else ["FloatNormalizer<false>"] * 2
    )
    yield f"float32 to {precision}:dla_linear", 4 + size, [encode]
    yield f"{precision}:dla_linear to float32", 4 + size, [decode]
    yield f"float32 to {blocked}", 4 + size, [encode, (f"write_pieces<{size}, UsualPlacement>", size)]
    yield f"{blocked} to float32", 4 + size, [(f"read_pieces<{size}, UsualPlacement, false>", size), decode]
    yield f"float32 NHWC to {blocked}", 4 + size, [encode, (f"write_regrouped<{size}>", size)]
    yield f"float64 to {precision}:dla_linear", 8 + size, [(f"DenseReader<Encoder<2, {int8}, false> >::read", size)]
    yield f"float32, 3 planes, to {precision}:dla_hwc4", 4 + pixel, [encode, quads]
    yield f"float32 NHWC, 3 channels, to {precision}:dla_hwc4", 4 + pixel, [pick, quads]
    yield f"RGB frame to {precision}:dla_hwc4", 1 + pixel, [(f"FramePacker<{to_hwc4} >::normalize", pixel)]
    yield f"RGB frame to {precision}:dla_linear", 1 + size, [(f"FramePacker<{to_planes} >::normalize", size)]


def frame_jobs() -> Iterator[tuple[str, list[Step]]]:
    """Two-tap resizing to a YOLO's dla_hwc4 input. Here a step's bytes are for each resized pixel."""

    def taps(windows: int, levels: bool, rows: int, stored: float) -> Step:
        return f"TwoTaps<{windows}, {str(levels).lower()}, false>::resize_row<{rows}>", stored

    int8, fp16 = (
        ("FramePacker<FixedPointNormalizer<16, (Form)0> >::normalize", 4),
        ("FramePacker<FloatNormalizer<false> >::normalize", 8),
    )
    mix, every_third = ("mix_colours", 4), ("WholeRatio<2, true>::resize_blocks", 4)
    yield "RGB at ratio 3, to int8", [every_third, int8]
    yield "RGB at ratio 3, to fp16", [every_third, fp16]
    yield "RGB at ratio 2, to int8", [("WholeRatio<1, false>::resize_blocks", 4), int8]
    yield "RGB at ratio 2.275, to int8", [taps(1, True, 2, 4), int8]
    yield "RGB at ratio 4.05, to int8", [taps(2, True, 2, 4), int8]
    yield "NV12 at ratio 1, to int8", [("SameSizeYuv<1, true>::resize_rows<2>", 4), int8]
    yield "YUYV at ratio 1, to int8", [("SameSizeYuv<2, false>::resize_rows<1>", 4), int8]
    yield "NV12 at ratio 2, to int8", [("WholeRatioYuv<1, false>::resize_row", 4), int8]
    yield "NV12 at ratio 3, to int8", [("WholeRatioYuv<2, true>::resize_row", 4), int8]
    yield "NV12 at ratio 2.275, to int8", [taps(2, False, 2, 4), taps(2, False, 1, 2), mix, int8]


def output_of(command: list[str], text: str = "") -> str:
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


@cache
def functions() -> dict[str, list[str]]:
    """The instructions and labels of each function, by its name with the namespace and return type left out."""
    assembly = "".join(
        output_of([*COMPILE.split(), f"-I{NATIVE}", str(NATIVE / folder / "vector.cpp")])
        for folder in ("pack", "resize")
    )
    found = re.findall(r"^(_Z\S+):\n(.*?)\.cfi_endproc", assembly, re.MULTILINE | re.DOTALL)
    names = re.sub(
        r"dla::(pack|resize)::|\(anonymous namespace\)::|\(dla::pack::Element\)|void ",
        "",
        output_of(["c++filt"], "\n".join(n for n, _ in found)),
    )
    bodies = (re.findall(r"^(?:\.L\d+:|\t[a-z].*)$", body, re.MULTILINE) for _, body in found)
    return dict(zip(names.splitlines(), bodies, strict=True))


def inner_loops(lines: list[str]) -> Iterator[list[str]]:
    """Those that have no label inside."""
    start = 0
    for index, line in enumerate(lines):
        if line.endswith(":"):
            start = index
        elif line.endswith(lines[start][:-1]):
            yield lines[start : index + 1]


def stored_bytes(loop: list[str]) -> int:
    """In one turn, not counting the stack."""
    stores = re.findall(r"\tst(r|ur|p)\t([qdxsw])[^[]*\[x", "\n".join(loop))
    return sum(REGISTER_BYTES[register] * (2 if kind == "p" else 1) for kind, register in stores)


@cache
def simulate(function: str) -> tuple[float, float, str]:
    """Cycles and instructions for each byte that a function's main loop stores, and the core whose model LLVM used."""
    clones = [lines for name, lines in functions().items() if name.startswith(function)]
    loop = max((loop for lines in clones for loop in inner_loops(lines) if "\tld" in "".join(loop)), key=stored_bytes)
    command = ["llvm-mca", "-mtriple=aarch64", "-mcpu=cortex-a78", f"-iterations={ITERATIONS}"]
    result = output_of(command, "\n".join(loop))
    cycles = int(re.search(r"Total Cycles: +(\d+)", result)[1]) / ITERATIONS
    return cycles / stored_bytes(loop), (len(loop) - 1) / stored_bytes(loop), re.search(r"- (\w+?)Unit", result)[1]


def report() -> str:
    rows = []
    for name, moved, steps in [*jobs(2), *jobs(1)]:
        cycles, instructions = (sum(simulate(function)[i] * stored for function, stored in steps) for i in (0, 1))
        rows.append([name, f"{instructions:.2f}", f"{cycles:.2f}", f"{cycles / moved:.2f}"])
    frames = [
        [name, *(f"{sum(simulate(function)[i] * stored for function, stored in steps):.1f}" for i in (1, 0))]
        for name, steps in frame_jobs()
    ]
    model = simulate("write_quads<1>")[2]
    version = re.search(r"version (\S+)", output_of(["llvm-mca", "--version"]))[1]
    return f"""## NEON loops on Cortex-A78: an estimate

Nothing here was timed. These are the inner loops that GCC 11 emits for aarch64, put through llvm-mca {version} with
`-mcpu=cortex-a78`, and summed over the steps of each job. LLVM models that core as an {model}. The model
has no caches and no memory, and the ends of rows are left out. Bytes are those read plus written.

{table(["Job", "Instructions per value", "Cycles per value", "Cycles per byte"], rows)}

{table(["Resizing a frame", "Instructions per resized pixel", "Cycles per resized pixel"], frames)}
"""
