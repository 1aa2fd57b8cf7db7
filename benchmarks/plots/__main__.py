"""Makes a picture in docs/images again.

python -m benchmarks.plots estimates             # Estimated times against published ones.
python -m benchmarks.plots accuracy LOADABLE     # The builds that --max-drop or --max-ms tried for it.
python -m benchmarks.plots boxes LOADABLE        # What a detector trained on COCO finds in a drawn street.
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.ticker import NullFormatter, StrMethodFormatter

import dla_toolkit
from benchmarks import estimates as timing
from benchmarks.places import ROOT
from benchmarks.plots.street import street
from dla_toolkit.compiler.timing.report import RANGE_FACTOR
from dla_toolkit.tasks.drawing import draw

IMAGES = ROOT / "docs" / "images"


def estimates() -> None:
    rows = timing.published()
    ratios = {case: iter(found) for case, found in timing.left_out(rows, timing.timing_model).items()}
    measured = np.array([row.measured.ms for row in rows])
    estimated = measured * [next(ratios[row.case]) for row in rows]
    ends = np.array([measured.min() / 2, measured.max() * 2])

    axes = _axes("Estimates against published times", "Published time on an Orin's DLA (ms)", "Our estimate (ms)")
    axes.fill_between(ends, ends / RANGE_FACTOR, ends * RANGE_FACTOR, color="0.9", label=f"Within {RANGE_FACTOR}x")
    axes.plot(ends, ends, color="0.6", linewidth=0.8)
    for precision, marker in (("int8", "o"), ("fp16", "s")):
        chosen = [row.precision == precision for row in rows]
        axes.plot(measured[chosen], estimated[chosen], marker, markersize=5, alpha=0.75, label=precision.upper())
    axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
    _save(axes, "estimates")


def accuracy(loadable: str) -> None:
    record = dla_toolkit.Loadable.open(loadable).manifest.int8
    if not (record and record.trade):
        sys.exit("Give a loadable that was built with --max-drop or --max-ms.")
    axes = _axes("Accuracy against time", "Estimated time on one DLA core (ms)", "Points lost, by agreement")
    chosen = [point for point in record.trade if point.ms == record.ms]
    for points, style, label in ((record.trade, "o", "Tried"), (chosen, "*", "Chosen")):
        size = 16 if points is chosen else 6
        axes.plot([each.ms for each in points], [each.drop for each in points], style, markersize=size, label=label)
    axes.set(xlim=0, ylim=0)
    _save(axes, "accuracy")


def boxes(loadable: str) -> None:
    picture = street()
    with dla_toolkit.Predictor(loadable) as predict:
        draw(picture, predict(picture)).save(IMAGES / "boxes.png", optimize=True)


def _axes(title: str, across: str, up: str) -> plt.Axes:
    _, axes = plt.subplots(figsize=(6.4, 4), layout="constrained")
    axes.set(title=title, xlabel=across, ylabel=up)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _save(axes: plt.Axes, name: str) -> None:
    axes.legend(frameon=False)
    axes.figure.savefig(IMAGES / f"{name}.png", dpi=100, metadata={"Software": None})


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["estimates"]:
            estimates()
        case ["accuracy", loadable]:
            accuracy(loadable)
        case ["boxes", loadable]:
            boxes(loadable)
        case _:
            sys.exit(__doc__)
