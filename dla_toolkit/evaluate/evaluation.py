"""`evaluate`: how much of the task's score does this loadable lose on the user's data?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import msgspec
import numpy as np
from typing_extensions import Unpack

from dla_toolkit._util import files, saving
from dla_toolkit._util.options import option
from dla_toolkit._util.progress import track
from dla_toolkit._util.text import shape_text
from dla_toolkit._util.values import check_choice, checked
from dla_toolkit.data import images
from dla_toolkit.data.samples import folder_files, read_samples
from dla_toolkit.errors import InputError
from dla_toolkit.evaluate.page import PAGE, Gallery
from dla_toolkit.evaluate.report import Evaluation, RanOn, conclude
from dla_toolkit.loadable.bundle import Loadable, LoadableSource
from dla_toolkit.loadable.manifest import Interface
from dla_toolkit.loadable.placement import Placement
from dla_toolkit.loadable.preprocess import Preprocess
from dla_toolkit.loadable.storage import check_outputs
from dla_toolkit.loadable.task import DETECTORS, SelectionRule, TaskKind, TaskSpec
from dla_toolkit.runtime.arrays import as_tuple
from dla_toolkit.runtime.context import Context
from dla_toolkit.runtime.options import BY_NAME, ContextOptions
from dla_toolkit.runtime.run_files import interface_of
from dla_toolkit.tasks.decoding import check_decoder, users_rule
from dla_toolkit.tasks.labels import Labels, read_labels
from dla_toolkit.tasks.labels.data_yaml import DataYaml, is_yaml
from dla_toolkit.tasks.labels.names import GivenNames, given_names, renamed
from dla_toolkit.tasks.metrics import DetectionTally, TaskTally, tally_for
from dla_toolkit.tasks.metrics.detection import UsersDecoder
from dla_toolkit.tasks.plain import picture_size
from dla_toolkit.types import Array, Feeds
from dla_toolkit.verify.references import options_for

if TYPE_CHECKING:
    from dla_toolkit.remote.client import RemoteSource

_Drop = Annotated[float, msgspec.Meta(ge=0, le=100)]


@dataclass(frozen=True)
class EvaluationRequest:
    """What `evaluate_loadable` was asked, but for how to run the loadable."""

    model: Any
    data: Any
    labels: files.StrPath | None
    task: TaskKind | None
    names: tuple[str, ...]
    rule: SelectionRule
    decode: UsersDecoder | None
    max_drop: float | None
    html: files.StrPath | None


def evaluate_loadable(
    loadable: LoadableSource,
    model: Any,
    data: Any,
    labels: files.StrPath | None = None,
    *,
    task: TaskKind | None = None,
    names: GivenNames = None,
    confidence: float = 0.25,
    iou: float = 0.7,
    decode: UsersDecoder | None = None,
    max_drop: float | None = None,
    html: files.StrPath | None = None,
    preprocess: Preprocess | str | None = None,
    remote: "RemoteSource | None" = None,
    **context_options: Unpack[ContextOptions],
) -> Evaluation:
    """Score the loadable and the float `model` on `data`: by `labels` if given, and else by their agreement.

    `data` takes the forms that calibration data takes, or is a data.yaml, which brings its own labels. `names` are the
    model's classes. `confidence`, `iou` and `decode` are as `Predictor` takes them. `html` is a page to write, of
    the pictures that changed most. With `remote`, only the loadable runs on that machine.
    """
    if model is None or data is None:
        raise InputError(
            f"Evaluating needs the float model and your data. Give {option('model')} and {option('data')}."
        )
    if task is not None:
        check_choice("task", task, get_args(TaskKind))
    check_outputs([(html, PAGE)], [loadable, model, data, labels, names])
    if is_yaml(data):
        data, labels = DataYaml.read(Path(data)).pictures(), labels or data
    check_decoder(decode)
    rule, max_drop = users_rule(confidence, iou), checked("max_drop", max_drop, _Drop | None)
    request = EvaluationRequest(model, data, labels, task, given_names(names), rule, decode, max_drop, html)
    opened = Loadable.open(loadable)
    if remote is not None:
        from dla_toolkit.evaluate.remote import evaluate_on

        return evaluate_on(remote, opened, request, preprocess, context_options)
    with Context(opened, **BY_NAME | context_options) as context:
        scorer = Scorer(opened, request, interface_of(context, preprocess), not context.knows_input_order)
        for feeds in track(scorer.samples, "Evaluating"):
            scorer.add(feeds, as_tuple(context.submit(feeds)))
        return scorer.finish(RanOn(context.device, context.core, context.mode))


class Scorer:
    """Takes the loadable's outputs for each batch of its `samples`, from wherever it runs, and does all the rest."""

    def __init__(self, loadable: Loadable, request: EvaluationRequest, interface: Interface, by_name: bool) -> None:
        from dla_toolkit.compiler.frontend.pytorch import exported_for
        from dla_toolkit.compiler.validate.reference import open_original

        model = exported_for(request.model, loadable)
        self._name, self._request, self.interface = files.shown_path(loadable.name), request, interface
        self._float_model = open_original(model, options_for(interface))
        task = _task_of(model, interface, request)
        self._task = task = task and msgspec.structs.replace(task, numbered_rows=min(task.numbered_rows, 1))
        self._labels: Labels | None = None
        self.data = request.data
        if request.labels is not None:
            self._labels = read_labels(request.labels, _labelled_files(request.data, task), task)
            self.data = self._labels.pictures
            if task and not task.names and task.classes:
                names = tuple(self._labels.names.get(number, name) for number, name in task.class_names.items())
                self._task = task = msgspec.structs.replace(task, names=names)
        self.samples = read_samples(self.data, interface, by_name=by_name)
        self._tally: TaskTally[Any] = (
            DetectionTally(task, request.rule, request.decode) if task and task.is_detector else tally_for(task)
        )
        self._gallery = Gallery(interface, task, self._tally, draws=request.html is not None)
        self._batches = 0

    def add(self, feeds: Feeds, outputs: Sequence[Array]) -> None:
        by_name = {tensor.name: array for tensor, array in zip(self.interface.outputs, outputs, strict=True)}
        names, self._batches = self.samples.batch_names(self._batches), self._batches + 1
        of_float = self._float_model(feeds)
        for tensor in self.interface.outputs:
            if None not in tensor.shape and (shape := of_float[tensor.name].shape) != tuple(tensor.shape):
                raise InputError(
                    f"Output {tensor.name!r} is {shape_text(shape)} in the model and {shape_text(tensor.shape)} in the "
                    "loadable. Give the model that it was built from.",
                    option="model",
                )
        for name, inputs, first, second in self._split(names, feeds, of_float, by_name):
            labels, placements = self._label(name) if self._labels else (None, None)
            results = self._tally.read(first, placements), self._tally.read(second, placements)
            self._gallery.offer(max(self._tally.add(*results, labels)), name, inputs, first, second)

    def finish(self, ran_on: RanOn) -> Evaluation:
        request = self._request
        result = conclude(self._tally, self._task, self.interface.preprocess, request.max_drop, ran_on)
        result = replace(result, changed_most=self._gallery.names)
        if request.html is not None:
            saving.write_file(request.html, self._gallery.page(self._name, result).encode(), PAGE)
        return result

    def _split(
        self, names: list[str], feeds: Feeds, of_float: Feeds, of_loadable: Feeds
    ) -> Iterator[tuple[str, Feeds, Feeds, Feeds]]:
        """Yields a batch sample by sample, without its filling. Outputs with no batch axis stay together."""
        read = self._task.outputs if self._task else list(of_loadable)
        first, second = ({name: outputs[name] for name in read} for outputs in (of_float, of_loadable))
        is_numbered = bool(self._task and self._task.numbered_rows)
        if is_numbered or all(each.shape[:1] == (self.samples.batch,) for each in (*first.values(), *second.values())):
            take = _numbered_rows if is_numbered else _entry
            for row, name in enumerate(names):
                yield name, _entry(feeds, row), take(first, row), take(second, row)
        else:
            yield " + ".join(names), feeds, first, second

    def _label(self, name: str) -> tuple[list[Any], list[Placement] | None]:
        assert self._labels
        assert self._task
        index, preprocess = self._tally.samples, self.interface.preprocess
        picture = self._labels.pictures[index]
        if name != str(picture):
            raise InputError(f"{picture} holds several samples, but has the labels of one. Give each a file.")
        if not (_is_located(self._task) and preprocess):
            return [self._labels.of(index, (0, 0))], None
        size = self.samples.picture_size(picture)
        return [self._labels.of(index, size)], [Placement.of(preprocess, size, self._task.input_size)]


def _entry(batch: Feeds, row: int) -> Feeds:
    return {name: array[row : row + 1] for name, array in batch.items()}


def _numbered_rows(batch: Feeds, row: int) -> Feeds:
    """One picture's rows of a table that starts with the picture's number, as those of a batch of one."""
    return {name: np.pad(table[table[:, 0] == row, 1:], ((0, 0), (1, 0))) for name, table in batch.items()}


def _is_located(task: TaskSpec | None) -> bool:
    """Whether the task's labels are places in a picture."""
    return bool(task and (task.is_detector or task.kind == "semantic"))


def _labelled_files(data: Any, task: TaskSpec | None) -> list[Path]:
    if files.is_path(data):
        data = folder_files(Path(data)) if files.as_path(data, "data").is_dir() else [data]
    if not (isinstance(data, list | tuple) and data and all(map(files.is_path, data))):
        raise InputError(f"Labels are matched by file name, so {option('data')} must be a folder or a list of files.")
    paths = list(map(Path, data))
    if missing := [path for path in paths if not files.exists(path)]:
        raise InputError(f"The data {missing[0]} does not exist.")
    if _is_located(task) and (others := [path for path in paths if path.suffix.lower() not in images.SUFFIXES]):
        raise InputError(f"{others[0]} is not a picture, so nothing tells where its labels lie. Give the pictures.")
    return paths


def _task_of(model: Any, interface: Interface, request: EvaluationRequest) -> TaskSpec | None:
    """The task to score: the loadable's own, or the model's if the loadable has none or another is asked for."""
    task, size = interface.task, picture_size(interface)
    if request.decode:
        if not size or (kind := request.task or "detect") not in DETECTORS:
            raise InputError(f"{option('decode')} is for detectors, which take a batch of pictures.", option="decode")
        outputs, names = tuple(tensor.name for tensor in interface.outputs), request.names
        return TaskSpec(kind=kind, outputs=outputs, input_size=size, classes=len(names), names=names)
    if request.task not in (None, task and task.kind) or (task is None and size):
        from dla_toolkit.compiler.frontend import load_model
        from dla_toolkit.compiler.heads.recognition import recognize

        task = recognize(load_model(model, options_for(interface)), request.task)
    return task and renamed(task, request.names)
