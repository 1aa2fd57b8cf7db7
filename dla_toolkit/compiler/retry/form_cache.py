"""The second forms that a TensorRT has needed, remembered in the user's cache folder."""

import logging
import os
from collections.abc import Collection
from pathlib import Path
from urllib.parse import quote

from dla_toolkit._util import files
from dla_toolkit.compiler.backends.base import Toolchain
from dla_toolkit.compiler.retry.forms import FORMS, Choice, Form, adding

log = logging.getLogger(__name__)


class FormCache:
    """One empty file for each form, in a folder for the TensorRT, the chip and the precision.

    So there is no content to damage, and builds that run at once cannot lose each other's entries.
    """

    def __init__(self, toolchain: Toolchain, precision: str) -> None:
        name = quote(f"tensorrt-{toolchain.tensorrt}-{toolchain.chip or 'unknown'}-{precision}", safe="")
        self.folder: Path = files.cache_folder() / "second-forms" / name

    def recall(self) -> Choice:
        return adding(frozenset(), *(form for form in FORMS if os.path.lexists(self.folder / form.name)))

    def update(self, needed: Collection[Form], not_needed: Collection[Form]) -> None:
        """Record which forms were needed. That only saves time, so trouble with it must not cost the loadable."""
        try:
            for form in FORMS:
                if form in needed:
                    self.folder.mkdir(parents=True, exist_ok=True)
                    (self.folder / form.name).touch()
                elif form in not_needed or any(form.kind == other.kind for other in needed):
                    (self.folder / form.name).unlink(missing_ok=True)
        except OSError as error:
            log.warning("Cannot remember the second forms in %s: %s.", self.folder, error.strerror)
