"""`make integrations` lends these tests the packages of the zoo's environment. Without them, most of them skip."""

import importlib
import os
import site
import sysconfig
import tempfile

import pytest

ZOO_VENV = os.environ.get("DLA_TOOLKIT_ZOO_VENV")
if ZOO_VENV:
    site.addsitedir(sysconfig.get_path("purelib", "venv", {"base": ZOO_VENV}))
_SETTINGS = tempfile.TemporaryDirectory()  # Ultralytics writes its own on import, and would replace the user's.
os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=_SETTINGS.name)


def needs(package):
    """The module. Under `make integrations`, its absence is a failure."""
    return importlib.import_module(package) if ZOO_VENV else pytest.importorskip(package)
