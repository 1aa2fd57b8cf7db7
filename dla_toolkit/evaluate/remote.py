"""`evaluate` on another machine. Only the loadable runs there: the float model and the labels stay here."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

from dla_toolkit._util import files
from dla_toolkit.data.samples import read_samples
from dla_toolkit.evaluate.evaluation import EvaluationRequest, Scorer
from dla_toolkit.evaluate.report import Evaluation, RanOn
from dla_toolkit.loadable.bundle import Loadable
from dla_toolkit.loadable.manifest import Interface
from dla_toolkit.loadable.preprocess import Preprocess
from dla_toolkit.remote import arguments
from dla_toolkit.remote.client import RemoteSource, connect
from dla_toolkit.runtime.arrays import as_tuple
from dla_toolkit.runtime.context import Context
from dla_toolkit.runtime.options import BY_NAME, ContextOptions
from dla_toolkit.runtime.run_files import interface_of
from dla_toolkit.types import Array, Feeds


def evaluate_on(
    remote: RemoteSource,
    loadable: Loadable,
    request: EvaluationRequest,
    preprocess: Preprocess | str | None,
    options: ContextOptions,
) -> Evaluation:
    local = _LocalScoring(loadable, request)
    sent: dict[str, Any] = {**options, "scales": arguments.scales_to_send(options.get("scales"))}
    spec, bare = None if preprocess is None else Preprocess.of(preprocess), arguments.loadable_to_send(loadable)
    with connect(remote) as connection:
        ran_on = connection.call("Evaluating", _run, bare, spec, sent, local.begin, local.fetch, local.deliver)
    return local.finish(ran_on)


class _LocalScoring:
    """The callbacks through which the board gets samples and returns outputs.

    The board first sends the interface, which only it knows if there is no manifest.
    """

    def __init__(self, loadable: Loadable, request: EvaluationRequest) -> None:
        self._loadable, self._request = loadable, request

    def begin(self, interface: Any, by_name: bool) -> None:
        self._scorer = Scorer(self._loadable, self._request, msgspec.convert(interface, Interface), by_name)
        data = self._scorer.data
        self._batches: Iterator[Feeds] = iter(self._scorer.samples)
        # Picture files are far smaller than the inputs that they make.
        if files.is_path(data):
            items: Any = data if files.as_path(data, "data").is_dir() else iter([data])
        elif isinstance(data, list) and len(self._scorer.interface.inputs) == 1 and all(map(files.is_path, data)):
            items = iter(data)
        else:
            self._batches, items = itertools.tee(self._batches)
        self._items = arguments.data_to_send(items)

    def fetch(self, index: int) -> Any:
        return self._items(index)

    def deliver(self, outputs: Sequence[Array]) -> None:
        self._scorer.add(next(self._batches), outputs)

    def finish(self, ran_on: RanOn) -> Evaluation:
        next(self._batches, None)  # The checks of the data as a whole come at its end.
        return self._scorer.finish(ran_on)


def _run(
    loadable: Loadable,
    preprocess: Preprocess | None,
    options: dict[str, Any],
    begin: Callable[[Interface, bool], None],
    fetch: Callable[[int], Any],
    deliver: Callable[[tuple[Array, ...]], None],
) -> RanOn:
    with Context(loadable, **{**BY_NAME, **options}) as context:
        interface = interface_of(context, preprocess)
        begin(interface, not context.knows_input_order)
        for feeds in read_samples(arguments.received_data(fetch), interface, checked=False):
            deliver(as_tuple(context.submit(feeds)))
        return RanOn(context.device, context.core, context.mode)
