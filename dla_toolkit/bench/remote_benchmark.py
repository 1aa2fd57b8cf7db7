"""`bench` on another machine. All that the exports are made from comes back."""

import dataclasses
from typing import Any

from msgspec.structs import replace

from dla_toolkit.bench.benchmark import Benchmark, input_names, measure
from dla_toolkit.bench.settings import Settings
from dla_toolkit.loadable.bundle import Loadable
from dla_toolkit.remote.arguments import data_to_send, received_data, scales_to_send
from dla_toolkit.remote.client import Remote, RemoteSource, connect


def measure_on(remote: RemoteSource, loadable: Loadable, inputs: Any, settings: Settings) -> Benchmark:
    bare, settings = _to_send(loadable, settings)
    data = data_to_send(inputs, loadable)
    with connect(remote) as connection:
        return dataclasses.replace(connection.call("Timing", _measure, bare, data, settings), loadable=loadable)


def input_names_on(remote: Remote, loadable: Loadable, settings: Settings) -> list[str]:
    with connect(remote):
        return remote.call("Opening the loadable", input_names, *_to_send(loadable, settings))


def _to_send(loadable: Loadable, settings: Settings) -> tuple[Loadable, Settings]:
    """The loadable and settings as they can be sent. Timing needs no examples."""
    bare = Loadable(loadable.contents, loadable.manifest, loadable.path)
    return bare, replace(settings, scales=scales_to_send(settings.scales))


def _measure(loadable: Loadable, inputs: Any, settings: Settings) -> Benchmark:
    return dataclasses.replace(measure(loadable, received_data(inputs), settings), loadable=Loadable(()))
