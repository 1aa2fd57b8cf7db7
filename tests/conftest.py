import itertools
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from dla_toolkit.onnx_session import silence_telemetry
from dla_toolkit.system import online_cores

# Some tests import ONNX Runtime themselves.
silence_telemetry()
online_cores.preload_extension()
pytest_plugins = ["tests.board.plugin", "tests.conformance.plugin", "tests.cuda.plugin"]

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
ZOO = Path(os.environ.get("DLA_TOOLKIT_ZOO", Path.home() / ".cache/dla_toolkit/zoo"))

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--device", choices=["virtual", "orin", "rehearsal"], default="virtual", help="see docs/board-tests.md"
    )


def pytest_collection_modifyitems(config, items):
    on_board = config.getoption("--device") != "virtual"
    for item in items:
        if item.get_closest_marker("board") and not on_board:
            item.add_marker(pytest.mark.skip(reason="needs an Orin: run pytest --device orin on one"))
        if item.get_closest_marker("shared") and not SHARED.is_dir():
            item.add_marker(pytest.mark.skip(reason="needs ../shared"))


@pytest.fixture(scope="session", autouse=True)
def cache_homes(tmp_path_factory):
    """Builds remember things in the user's cache folder, which no test may touch or depend on."""
    root = tmp_path_factory.mktemp("caches")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(root / "shared"))
        yield (root / str(number) for number in itertools.count())


@pytest.fixture(autouse=True)
def cache_home(cache_homes):
    folder = next(cache_homes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder))
        yield folder


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED.is_dir():
        pytest.skip("needs ../shared")
    return SHARED / "data"


@pytest.fixture(scope="session")
def zoo():
    """Gives the path of an exported stock model, by a name such as "resnet18"."""

    def find(name):
        found = sorted(ZOO.glob(f"{name}.*.onnx"))
        if not found and os.environ.get("DLA_TOOLKIT_ZOO"):
            pytest.fail(f"{name} is not in {ZOO}")
        return found[0] if found else pytest.skip(f"needs the zoo's {name}: run make zoo")

    return find


@pytest.fixture(scope="session")
def example_folder(tmp_path_factory):
    """What `dla-toolkit example` writes. Copy it before you change it."""
    from dla_toolkit.example import write_example

    write_example(folder := tmp_path_factory.mktemp("example"))
    return folder


@pytest.fixture
def in_scratch(tmp_path, monkeypatch):
    """Makes an empty folder the working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path
