"""A Polygraphy runner over Context."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from polygraphy.backend.base import BaseRunner
from polygraphy.common import TensorMetadata
from polygraphy.logger import G_LOGGER

from dla_toolkit._util.options import spelt_as_flags
from dla_toolkit._util.text import device_text
from dla_toolkit._util.values import from_keywords
from dla_toolkit.bench.benchmark import measure
from dla_toolkit.bench.builds import obtain_loadable
from dla_toolkit.bench.settings import Settings
from dla_toolkit.cli.bench_report import print_report
from dla_toolkit.cli.group import flag_names
from dla_toolkit.errors import DlaError, InputError
from dla_toolkit.polygraphy_plugin.arguments import dla_options
from dla_toolkit.runtime.arrays import as_tuple
from dla_toolkit.runtime.context import Context
from dla_toolkit.runtime.run_files import interface_of
from dla_toolkit.types import Array

_CONTEXT_SETTINGS = {"core", "mode", "device", "timeout_s", "scales", "spin_wait", "managed_memory"}


class DlaRunner(BaseRunner):  # type: ignore[misc]
    """Runs `model`, an ONNX file, a prepared folder or a loadable, with the options of building and timing."""

    def __init__(self, model: str, name: str | None = None, bench: bool = False, **options: Any) -> None:
        super().__init__(name=name, prefix="dla-runner")
        timing = {name: options.pop(name) for name in Settings.__struct_fields__ if name in options}
        self._model, self._build = model, options
        self._times_it = bench or bool(timing.keys() - _CONTEXT_SETTINGS)
        with _as_polygraphy_errors():
            self._settings = from_keywords(Settings, {**timing, "profile": timing.get("separate_profile_run")})

    def activate_impl(self) -> None:
        with _as_polygraphy_errors():
            if self._model is None:
                raise InputError("--dla needs a model, or --dla-loadable.")
            loadable, _ = obtain_loadable(self._model, self._build)
            if self._times_it:
                print_report(measure(loadable, None, self._settings).report)
            core = 0 if self._settings.core == "all" else self._settings.core
            self._context = context = Context(loadable, core=core, **self._settings.context_options())
        self._interface = interface_of(context)
        G_LOGGER.info(f"{self.name} runs on {device_text(context.device, context.core, context.mode)}.")

    def get_input_metadata_impl(self) -> Any:
        metadata = TensorMetadata()
        for tensor in self._interface.inputs:
            metadata.add(tensor.name, np.dtype(tensor.dtype), tensor.shape)
        return metadata

    def infer_impl(self, feed_dict: Mapping[str, Array]) -> dict[str, Array]:
        start = time.perf_counter()
        with _as_polygraphy_errors():
            results = as_tuple(self._context.submit(dict(feed_dict)))
        self.inference_time = time.perf_counter() - start
        return dict(zip((tensor.name for tensor in self._interface.outputs), results, strict=True))

    def deactivate_impl(self) -> None:
        self._context.close()
        del self._context, self._interface


@contextlib.contextmanager
def _as_polygraphy_errors() -> Iterator[None]:
    try:
        with spelt_as_flags(flag_names(dla_options), prefix="--dla-"):
            yield
    except DlaError as error:
        G_LOGGER.critical(str(error))
