"""YOLO: Ultralytics' class of that name, which also takes a loadable.

Ultralytics has no public way to add a backend, so this leans on three private names, which `_register` checks.
"""

import ast
import functools
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dla_toolkit._util import files
from dla_toolkit._util.options import option
from dla_toolkit._util.text import names_text, shape_text
from dla_toolkit.data.frame import Frame
from dla_toolkit.errors import InputError, MachineError
from dla_toolkit.loadable.bundle import Loadable
from dla_toolkit.loadable.manifest import Interface
from dla_toolkit.loadable.storage import FOLDER_MANIFEST, manifest_path
from dla_toolkit.runtime.context import Context
from dla_toolkit.runtime.options import ContextOptions
from dla_toolkit.tasks.plain import is_detr
from dla_toolkit.types import Array

if TYPE_CHECKING:
    from typing_extensions import Unpack

_FORMAT = "dla_toolkit"
_OLDEST, _NEWEST = "8.4.30", "8.4.190"
_INSTALL = f"Run `pip install 'ultralytics>={_OLDEST},<={_NEWEST}'`, or use dla_toolkit.Predictor."


class _UnusableError(MachineError, ImportError):
    """Ultralytics is missing, or is a release that this module cannot drive."""


try:
    import torch
    import ultralytics
except ImportError as error:
    raise _UnusableError(f"dla_toolkit.ultralytics cannot import Ultralytics: {error}. {_INSTALL}") from error


def _moved(name: str | None) -> _UnusableError:
    return _UnusableError(f"Ultralytics {ultralytics.__version__} has no {name}, which we need. {_INSTALL}")


try:
    from ultralytics.engine.model import Model
    from ultralytics.engine.predictor import BasePredictor
    from ultralytics.nn.autobackend import AutoBackend
    from ultralytics.nn.backends.base import BaseBackend
except ImportError as error:
    raise _moved(error.name) from error


class _OpenModel(str):
    """A loadable's name, which carries its Context through Ultralytics to the backend.

    Only this type selects our backend, so no file's name does, and every predictor and validator shares one Context.
    """

    context: Context

    def __deepcopy__(self, memo: object) -> "_OpenModel":
        return self


class YOLO(ultralytics.YOLO):  # type: ignore[misc]
    """`ultralytics.YOLO`, with `predict`, `track` and `val` for a loadable that was built from its ONNX export.

    `options` are those of Context, and `.context` is the open one. Any other model is left to Ultralytics.
    """

    def __init__(
        self, model: Any, task: str | None = None, verbose: bool = False, **options: "Unpack[ContextOptions]"
    ) -> None:
        self.context: Context | None = None
        if not (loadable := _as_loadable(model)):
            if options:
                raise InputError(f"{names_text(options)} can apply only to a loadable, and {model} is not one.")
            super().__init__(model, task, verbose)
            return
        if not loadable.manifest:
            raise InputError(f"The loadable {loadable.name} has no manifest, which holds its classes. Copy that too.")
        task = _checked_task(loadable.name, loadable.manifest.interface, task)
        # Now, since `device="cpu"` makes Ultralytics hide the GPU, through which hybrid mode reaches the DLA.
        self.context = Context(loadable, **options)
        Model.__init__(self, _FORMAT, task, verbose)  # Its subclass and it would both guess from the file's name.

    def _load(self, weights: str, task: str | None = None) -> None:
        if not self.context:
            super()._load(weights, task)
            return
        name, (height, width) = self.context.loadable.name, self.context.interface.inputs[0].shape[2:]
        self.model = _OpenModel(name)
        self.model.context = self.context
        self.task, self.model_name = task, name
        self.overrides.update(model=name, task=task, imgsz=height if height == width else [height, width])

    @property
    def task_map(self) -> Any:
        if not self.context:
            return super().task_map
        interface = self.context.interface
        tasks = ultralytics.RTDETR.task_map.fget(self) if is_detr(interface.metadata) else super().task_map
        if self.task in tasks and _scales_as_ultralytics(interface):
            tasks[self.task]["predictor"] = _keeping_pixels(tasks[self.task]["predictor"])
        return tasks


@functools.cache
def _keeping_pixels(predictor: Any) -> Any:
    """The predictor without its conversion to RGB floats, which packing does on the way in a fraction of the time."""
    if predictor.preprocess is not BasePredictor.preprocess:
        return predictor

    def preprocess(self: Any, im: Any) -> Any:
        if isinstance(im, torch.Tensor) or self.args.save or self.args.show:  # Some releases draw on the floats.
            return predictor.preprocess(self, im)
        fitted = self.pre_transform(im)
        if any(each.dtype != np.uint8 or each.shape[2:] != (3,) for each in fitted):
            return predictor.preprocess(self, im)
        return torch.from_numpy(fitted[0][None] if len(fitted) == 1 else np.stack(fitted)).permute(0, 3, 1, 2)

    return type(predictor.__name__, (predictor,), {"preprocess": preprocess})


class _Backend(BaseBackend):  # type: ignore[misc]
    """Runs a batch: floats, which are the model's own input, or the BGR pixels that `_keeping_pixels` leaves."""

    def load_model(self, weight: _OpenModel) -> None:
        self._context = weight.context
        self.device, self.fp16 = torch.device("cpu"), False
        interface = self._context.interface
        batch, channels, *size = self._shape = interface.inputs[0].shape
        # The export may have been dynamic, or of another size than the build.
        exported_with = _literal(interface, "args", {}) | {"dynamic": False, "batch": batch}
        self.apply_metadata(
            {**interface.metadata, "batch": batch, "channels": channels, "imgsz": size, "args": exported_with}
        )

    def forward(self, im: Any) -> list[Array]:
        images = im.detach().cpu().numpy()
        if images.shape[1:] != self._shape[1:]:
            raise InputError(
                f"The loadable {self._context.loadable.name} takes pictures of {shape_text(self._shape[1:])}, but "
                f"Ultralytics gave it {shape_text(images.shape[1:])}. Give that size, or build with {option('shape')}."
            )
        if len(images) == self.batch:
            return self._run(images)
        starts = range(0, len(images), self.batch)
        results = [self._run(images.take(range(at, at + self.batch), axis=0, mode="clip")) for at in starts]
        return [np.concatenate(parts)[: len(images)] for parts in zip(*results, strict=True)]

    def _run(self, batch: Array) -> list[Array]:
        result = self._context.submit(Frame(batch.transpose(0, 2, 3, 1), "bgr") if batch.dtype == np.uint8 else batch)
        outputs = result if isinstance(result, tuple) else [result]
        # In FP16, the offset that NMS gives each class's boxes would overflow.
        return [array.astype(np.float32) if array.dtype == np.float16 else array for array in outputs]


def _as_loadable(model: Any) -> Loadable | None:
    """The model as a loadable, or None for a model of Ultralytics' own."""
    if isinstance(model, YOLO) and model.context:
        return model.context.loadable
    if isinstance(model, Loadable) or (files.is_path(model) and Path(model).suffix.lower() == ".dla"):
        return Loadable.open(model)
    if files.is_path(model) and any(map(files.exists, (manifest_path(Path(model)), Path(model, FOLDER_MANIFEST)))):
        with suppress(InputError):  # Other tools write JSON files of these names too.
            return Loadable.open(model)
    return None


def _checked_task(name: str, interface: Interface, asked: str | None) -> str:
    """The task, once the loadable is seen to have its inputs and outputs. Ultralytics would decode any tensor."""
    task = interface.metadata.get("task", asked)
    if task is None:
        raise InputError(
            f"The loadable {name} has no metadata of an Ultralytics export. Build it from the file that "
            f"`yolo export format=onnx` writes, or give {option('task')}.",
            option="task",
        )
    if asked not in (None, task):
        raise InputError(f"The loadable {name} is for {task}, not {asked}. Drop {option('task')}.", option="task")
    image, *others = interface.inputs
    if others or len(image.shape) != 4 or np.dtype(image.dtype).kind != "f" or not _has_head(interface, task):
        inputs, outputs = (
            " and ".join(shape_text(tensor.shape) for tensor in side) for side in (interface.inputs, interface.outputs)
        )
        raise InputError(
            f"The loadable {name} takes {inputs} and gives {outputs}, unlike an Ultralytics model for {task}. Build "
            f"the whole export, without {option('outputs')}. For another kind of YOLO, use dla_toolkit.Predictor."
        )
    return task


def _has_head(interface: Interface, task: str) -> bool:
    first, *others = (tuple(size or 0 for size in tensor.shape) for tensor in interface.outputs)
    classes = len(_literal(interface, "names", ()))
    if task == "classify":
        return not others and len(first) == 2 and classes in (0, first[1])
    if task not in ("detect", "segment", "pose", "obb"):
        return not others
    if len(first) != 3 or [len(shape) for shape in others] != ([4] if task == "segment" else []):
        return False
    keypoints = int(np.prod(_literal(interface, "kpt_shape", 0)))
    extra = others[0][1] if others else {"detect": 0, "pose": keypoints, "obb": 1}[task]
    if is_detr(interface.metadata):
        return first[2] in (6, 4 + classes)
    if _literal(interface, "end2end", False) or _literal(interface, "args", {}).get("nms"):
        return first[2] == 6 + extra
    return first[1] == 4 + classes + extra if classes else 4 + extra < first[1] < first[2]


def _scales_as_ultralytics(interface: Interface) -> bool:
    """Whether a frame of the input's size becomes RGB from 0 to 1, uncropped."""
    spec = interface.preprocess
    return bool(spec and (spec.channels, {*spec.mean}, {*spec.std}, spec.crop_fraction) == ("rgb", {0}, {1}, 1))


def _literal(interface: Interface, key: str, default: Any) -> Any:
    """A value of the metadata, which an export stores as Python's text for it."""
    try:
        return ast.literal_eval(interface.metadata[key]) if key in interface.metadata else default
    except (ValueError, SyntaxError) as error:
        raise InputError(f"The model's metadata {key!r} is not as Ultralytics writes it. Export it again.") from error


def _register() -> None:
    needed = (AutoBackend, "_BACKEND_MAP"), (AutoBackend, "_model_type"), (Model, "_load")
    for owner, name in (*needed, (BaseBackend, "apply_metadata")):
        if not hasattr(owner, name):
            raise _moved(f"{owner.__name__}.{name}")
    format_of = AutoBackend._model_type

    def our_format_or_theirs(*arguments: Any, **keywords: Any) -> Any:
        return _FORMAT if arguments and isinstance(arguments[0], _OpenModel) else format_of(*arguments, **keywords)

    AutoBackend._BACKEND_MAP[_FORMAT] = _Backend
    AutoBackend._model_type = staticmethod(our_format_or_theirs)


_register()
