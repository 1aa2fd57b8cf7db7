"""Runs arrays, array files and pictures through a loadable."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from dla_toolkit._util import files, saving
from dla_toolkit._util.progress import track
from dla_toolkit._util.text import names_text
from dla_toolkit.data import arrays
from dla_toolkit.data.samples import Samples, read_samples
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.bundle import LoadableSource
from dla_toolkit.loadable.manifest import Interface, Tensor
from dla_toolkit.loadable.preprocess import Preprocess
from dla_toolkit.runtime.arrays import as_tuple
from dla_toolkit.runtime.context import Context
from dla_toolkit.runtime.options import BY_NAME, ContextOptions
from dla_toolkit.tasks.plain import with_implied_preprocess
from dla_toolkit.types import Array, Feeds

if TYPE_CHECKING:
    from typing_extensions import Unpack

log = logging.getLogger(__name__)

_MARK = b"Outputs of dla_toolkit run"
RUN_FILE = saving.Kind("output of run", lambda path: arrays.archive_comment(path) == _MARK)


class RunOutputs(dict[str, Array]):
    """Each output by name. `names` says which sample each row is of: its file, with its place if that holds several."""

    def __init__(self, outputs: Mapping[str, Array], names: Sequence[str]) -> None:
        super().__init__(outputs)
        self.names = list(names)

    def save(self, path: files.StrPath, *, with_names: bool = True) -> None:
        """Writes a .npz archive, in the place of nothing but an earlier one from `run`."""
        if arrays.NAMES_KEY in self:
            raise InputError(f"An output is called {arrays.NAMES_KEY}, which the archive keeps for itself. Rename it.")
        names = {arrays.NAMES_KEY: np.array(self.names)} if with_names else {}
        saving.write_file(path, arrays.archive_bytes({**self, **names}, _MARK), RUN_FILE)


def run_loadable(
    loadable: LoadableSource | Context,
    data: Any,
    *,
    preprocess: Preprocess | str | None = None,
    **options: "Unpack[ContextOptions]",
) -> RunOutputs:
    """Runs a loadable on some data, and gives each output by name, with the samples joined along axis 0.

    `data` takes the forms that calibration data takes. Outputs whose shape depends on the data cannot be joined, and
    come back as `name.0`, `name.1` and so on.
    """
    if not isinstance(loadable, Context):
        with Context(loadable, **BY_NAME | options) as context:
            return run_loadable(context, data, preprocess=preprocess)
    if options:
        raise InputError(f"This Context is already open, so {names_text(options)} cannot apply. Give that to Context.")
    interface = interface_of(loadable, preprocess)
    # The context checks values, unless told not to.
    samples = read_samples(data, interface, checked=False, by_name=not loadable.knows_input_order)
    results = [as_tuple(result) for result in _results(loadable, track(samples, "Running"))]
    joined: dict[str, Array] = {}
    for tensor, batches in zip(interface.outputs, zip(*results, strict=True), strict=True):
        joined.update(_join(tensor, batches, samples))
    return RunOutputs(joined, samples.names)


def interface_of(context: Context, preprocess: Preprocess | str | None = None) -> Interface:
    """The context's interface, with `preprocess` if the loadable was built without any."""
    interface = with_preprocess(context.interface, preprocess)
    if interface.preprocess:
        log.debug("Pictures become input %r by: %s.", interface.inputs[0].name, interface.preprocess)
    return interface


def with_preprocess(interface: Interface, preprocess: Preprocess | str | None) -> Interface:
    interface = with_implied_preprocess(interface)  # Release 0.1.0 did not store that.
    preprocess = None if preprocess is None else Preprocess.of(preprocess)
    if preprocess and preprocess.white_level and interface.preprocess:  # It describes the files, not the model.
        interface = replace(interface, preprocess=replace(interface.preprocess, white_level=preprocess.white_level))
        if preprocess == Preprocess(white_level=preprocess.white_level):
            return interface
    if preprocess and interface.preprocess:
        preprocess = replace(preprocess, white_level=interface.preprocess.white_level)
    if preprocess and interface.preprocess not in (None, preprocess) and not interface.preprocess_is_implied:
        raise InputError(f"The loadable was built for other preprocessing ({interface.preprocess}). Drop the options.")
    return replace(interface, preprocess=preprocess or interface.preprocess)


def _results(context: Context, samples: Iterable[Feeds]) -> Iterator[Any]:
    """Yields each sample's result. The next sample is read and decoded while the DLA runs one."""
    running = None
    for feeds in samples:
        if running:
            yield running.result()
        running = context.submit_async(feeds)
    if running:
        yield running.result()


def _join(tensor: Tensor, batches: tuple[Array, ...], samples: Samples) -> dict[str, Array]:
    if None not in tensor.shape and tensor.shape[:1] == (samples.batch,):
        return {tensor.name: np.concatenate(batches)[: len(samples.names)]}
    if len(batches) == 1:
        return {tensor.name: batches[0]}
    if None in tensor.shape:
        return {f"{tensor.name}.{index}": array for index, array in enumerate(batches)}
    return {tensor.name: np.stack(batches)}
