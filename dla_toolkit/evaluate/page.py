"""The page of an evaluation: its figures, and the pictures that changed most, side by side."""

import base64
import heapq
import io
import itertools
from importlib import resources
from string import Template
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageChops, ImageDraw

from dla_toolkit._util import files, saving
from dla_toolkit._util.text import html_table, html_text
from dla_toolkit.data import images
from dla_toolkit.data.resizing import ImageShape
from dla_toolkit.evaluate.report import Evaluation
from dla_toolkit.loadable.manifest import Interface
from dla_toolkit.loadable.placement import Placement
from dla_toolkit.loadable.preprocess import Preprocess
from dla_toolkit.loadable.task import TaskSpec
from dla_toolkit.tasks.decoding import decode
from dla_toolkit.tasks.drawing import draw
from dla_toolkit.tasks.metrics import DetectionTally, TaskTally
from dla_toolkit.tasks.plain import picture_size
from dla_toolkit.types import Array, Feeds

PAGE = saving.Kind.marked("report", b"<!DOCTYPE html>", b"Content-Security-Policy", b"<title>Evaluation of ")

_SHOWN = 12
_SIDE = 640

_Panels = list[tuple[str, Image.Image]]


class _ShownSample(NamedTuple):
    change: float
    order: int
    name: str
    figures: str


class Gallery:
    """The samples that changed most. With `draws` each is drawn as it comes, so that no outputs are kept."""

    def __init__(self, interface: Interface, task: TaskSpec | None, tally: TaskTally[Any], *, draws: bool) -> None:
        self._interface, self._task, self._tally, self._draws = interface, task, tally, draws
        self._kept: list[_ShownSample] = []
        self._order = itertools.count(0, -1)

    @property
    def names(self) -> list[str]:
        return [each.name for each in sorted(self._kept, reverse=True)]

    def offer(self, change: float, name: str, inputs: Feeds, of_float: Feeds, of_loadable: Feeds) -> None:
        if len(self._kept) == _SHOWN:
            if change <= self._kept[0].change:
                return
            heapq.heappop(self._kept)
        panels = self._panels(inputs, (of_float, of_loadable)) if self._draws else []
        heapq.heappush(self._kept, _ShownSample(change, next(self._order), name, "".join(_figure(*p) for p in panels)))

    def page(self, loadable: str, result: Evaluation) -> str:
        template = Template(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
        return template.substitute(
            loadable=html_text(loadable),
            summary="\n".join(f"<p>{html_text(text)}</p>{html_table(table)}" for text, table in result.sections()),
            samples="\n".join(
                f"<h3>{html_text(files.shown_path(each.name))}</h3><div>{each.figures}</div>"
                for each in sorted(self._kept, reverse=True)
            ),
        )

    def _panels(self, inputs: Feeds, pair: tuple[Feeds, Feeds]) -> _Panels:
        task, picture = self._task, self._picture(inputs)
        if not (picture and task) or task.kind in ("embed", "dense"):
            return ([("Input", picture)] if picture else []) + _map_panels(*pair)
        placement = Placement.of(Preprocess(), picture.size, picture_size(self._interface) or picture.size)
        if isinstance(self._tally, DetectionTally):
            return _detection_panels(self._tally, picture, placement, pair)
        first, second = (decode(task, outputs)[0].in_frame(placement) for outputs in pair)
        panels = [("Float", draw(picture, first)), ("Loadable", draw(picture, second))]
        if task.kind == "semantic":
            differs, white = Image.fromarray(first.class_id != second.class_id), Image.new("RGB", picture.size, "white")
            panels.append(("Changed (in white)", Image.composite(white, picture.point(lambda v: v // 2), differs)))
        return panels

    def _picture(self, inputs: Feeds) -> Image.Image | None:
        """The input as a picture. It is what the model saw, and so shows faults of preprocessing too."""
        tensor, preprocess = self._interface.inputs[0], self._interface.preprocess
        if not (preprocess or picture_size(self._interface)):
            return None
        shape, values = ImageShape.of(tensor), inputs[tensor.name]
        values = values.reshape(-1, *values.shape[-3:])[0]
        if preprocess and values.dtype.kind == "f":
            pixels = images.as_frames(values, tensor, shape.frame_kind, preprocess)
            return _resized(pixels[..., 0] if shape.channels == 1 else pixels[..., :3])
        return _shaded(values if shape.channels_last else np.moveaxis(values, 0, -1), values)


def _detection_panels(tally: DetectionTally, picture: Image.Image, at: Placement, pair: tuple[Feeds, Feeds]) -> _Panels:
    """Both models' detections, with those lost and gained framed in white, a colour that no class has."""
    first, second = (tally.in_use(outputs).in_frame(at) for outputs in pair)
    panels, (lost, gained) = [], tally.lost_and_gained(first, second)
    for model, found, fate, boxes in (("Float", first, "lost", lost), ("Loadable", second, "gained", gained)):
        marked = picture.copy()
        for box in (boxes + np.array([-6, -6, 6, 6])).tolist():
            ImageDraw.Draw(marked).rectangle(box, outline="black", width=6)
            ImageDraw.Draw(marked).rectangle(box, outline="white", width=4)
        note = f", of which {len(boxes)} {fate} (framed in white)" if len(boxes) else ""
        panels.append((f"{model}: {len(found)} found{note}", draw(marked, found)))
    return panels


def _map_panels(of_float: Feeds, of_loadable: Feeds) -> _Panels:
    """Panels of the first output that is itself a picture, such as a depth map, on the float model's scale."""
    for name, values in of_float.items():
        first, second = np.squeeze(values), np.squeeze(of_loadable[name])
        if first.ndim == 3 and len(first) == 3:
            first, second = np.moveaxis(first, 0, -1), np.moveaxis(second, 0, -1)
        if first.shape == second.shape and first.ndim > 1 and first.shape[2:] in ((), (3,)) and first.size:
            one, other = _shaded(first, first), _shaded(second, first)
            error = ImageChops.difference(one, other).point(lambda level: min(10 * level, 255))
            return [(f"Float: {name}", one), ("Loadable", other), ("Difference, times 10", error)]
    return []


def _shaded(values: Array, scale: Array) -> Image.Image:
    finite = scale[np.isfinite(scale)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    levels = np.nan_to_num(np.clip((values.astype(np.float32) - low) / (high - low or 1), 0, 1))
    pixels = np.atleast_3d(np.rint(255 * levels).astype(np.uint8))
    return _resized(pixels[..., 0] if pixels.shape[2] == 1 else pixels[..., :3])


def _resized(pixels: Array) -> Image.Image:
    scale = _SIDE / max(pixels.shape[:2])
    height, width = (max(1, round(side * scale)) for side in pixels.shape[:2])
    return Image.fromarray(np.ascontiguousarray(pixels)).convert("RGB").resize((width, height))


def _figure(title: str, picture: Image.Image) -> str:
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=80, subsampling=0)
    source = f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
    return f'<figure><figcaption>{html_text(title)}</figcaption><img alt="{html_text(title)}" src="{source}"></figure>'
