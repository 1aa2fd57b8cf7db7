"""`make integrations` lends these tests the packages of the zoo's environment. Without them, most of them skip."""

import importlib
import os
import site
import sysconfig
import tempfile
from pathlib import Path

import pytest

ZOO_VENV = os.environ.get("DLA_TOOLKIT_ZOO_VENV")
# Left alone, Ultralytics would go online, install packages, and rewrite the user's settings.
_SETTINGS = tempfile.TemporaryDirectory()
os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=_SETTINGS.name)


def borrow_packages(venv):
    site.addsitedir(str(Path(venv, "lib", f"python{sysconfig.get_python_version()}", "site-packages")))


def needs(package):
    """The module. Under `make integrations`, its absence is a failure."""
    return importlib.import_module(package) if ZOO_VENV else pytest.importorskip(package)


if ZOO_VENV:
    borrow_packages(ZOO_VENV)
