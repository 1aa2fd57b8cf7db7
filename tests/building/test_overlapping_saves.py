"""A writer is stopped before each of its file operations in turn, while a reader or another writer looks."""

import contextlib
import io
import itertools
import os
import shutil
import threading
from pathlib import Path

import pytest
from msgspec.structs import replace

from dla_toolkit import InputError, Loadable, build_loadable
from dla_toolkit._util import saving
from dla_toolkit._util.hashing import sha256
from dla_toolkit.data.arrays import archive_bytes
from dla_toolkit.loadable import bundle
from tests import models

OPERATIONS = [(os, name) for name in ("link", "unlink", "rmdir", "mkdir", "fsync", "stat", "listdir")]
OPERATIONS += [(Path, name) for name in ("replace", "unlink", "mkdir", "open", "stat")] + [(io, "open")]
WRITES = [(owner, name) for owner, name in OPERATIONS if name not in ("stat", "listdir", "open")]


@contextlib.contextmanager
def before_each(operations, action):
    """Calls `action` before each of this thread's operations, but for those that it makes itself."""
    thread, is_inside = threading.get_ident(), []

    def watched(function):
        def call(*arguments, **keywords):
            if is_inside or threading.get_ident() != thread:
                return function(*arguments, **keywords)
            is_inside.append(True)
            try:
                action()
                return function(*arguments, **keywords)
            finally:
                is_inside.clear()

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in operations:
            patch.setattr(owner, name, watched(getattr(owner, name)))
        yield


def varied(loadable, mark, *, examples=True):
    """Another build of the same shape, whose every file differs."""
    contents = tuple(content + mark for content in loadable.contents)
    parts = tuple(replace(p, sha256=sha256(c)) for p, c in zip(loadable.manifest.parts, contents, strict=True))
    stored = archive_bytes({"expected/0/y": list(mark)}) if examples else None
    manifest = replace(loadable.manifest, parts=parts, examples_sha256=stored and sha256(stored))
    return Loadable(contents, manifest, built_examples=stored)


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    one = build_loadable()
    split = build_loadable(models.detector(tmp_path_factory.mktemp("model") / "m.onnx"), allow_host=True)
    return {
        "a": varied(one, b"a"),
        "b": varied(one, b"b"),
        "c": varied(one, b"c", examples=False),
        "bare": Loadable.open(bytes(one)),
        "split": varied(split, b"a"),
        "split b": varied(split, b"b"),
    }


def essence(loadable):
    return loadable and (loadable.contents, bool(loadable.manifest), loadable.examples())


def found_at(path):
    try:
        return essence(Loadable.open(path))
    except InputError as error:
        assert "No such file" in str(error) or "has no manifest.json" in str(error)  # noqa: PT017
        return None


REPLACEMENTS = [
    *(("m.dla", *pair) for pair in [("a", "b"), ("a", "c"), ("c", "a"), ("a", "bare"), ("bare", "a")]),
    *(("m/", *pair) for pair in [("split", "split b"), ("split", "c"), ("a", "split")]),
]
FIRST_WRITES = [("m.dla", None, "a"), ("m/", None, "split")]


@pytest.mark.parametrize(("name", "old", "new"), REPLACEMENTS + FIRST_WRITES)
@pytest.mark.parametrize("is_undone", [False, True])
def test_a_kill_at_any_step_leaves_the_old_or_the_new_and_blocks_nothing(tmp_path, builds, name, old, new, is_undone):
    """A copy of the folder at that moment is what a kill would leave, and what a reader would see."""
    live, numbers, failed = tmp_path / "live", itertools.count(), []
    live.mkdir()
    if old:
        builds[old].save(f"{live}/{name}")
    builds["c"].save(f"{tmp_path}/clean/{name}")
    swap = saving._swap

    def swap_then_ctrl_c(*arguments):
        swap(*arguments)
        if is_undone and not failed:
            failed.append(True)
            raise KeyboardInterrupt

    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.suppress(KeyboardInterrupt),
        before_each(WRITES, lambda: shutil.copytree(live, tmp_path / str(next(numbers)))),
    ):
        patch.setattr(saving, "_swap", swap_then_ctrl_c)
        builds[new].save(f"{live}/{name}")
    states = [essence(builds.get(old)), essence(builds[new])]
    assert found_at(live / name) == states[not is_undone]
    assert not list(live.rglob(".*"))
    seen = set()
    for left in (tmp_path / str(number) for number in range(next(numbers))):
        seen.add(states.index(state := found_at(left / name)))
        builds["b"].save(left / name / "other.dla" if name == "m/" and state else left / "other.dla")
        assert found_at(left / name) == state
        builds["c"].save(f"{left}/{name}")
        assert found_at(left / name) == essence(builds["c"])
        remaining = {path.name for path in left.rglob("*") if not path.name.startswith("other")}
        assert remaining == {path.name for path in (tmp_path / "clean").rglob("*")}
    assert seen == {0, 1}


@pytest.mark.parametrize(("name", "old", "new"), REPLACEMENTS)
def test_a_reader_overtaken_at_any_step_gets_the_old_or_the_new(tmp_path, builds, name, old, new):
    for step in itertools.count():
        path, steps = f"{tmp_path}/{step}/{name}", itertools.count()
        builds[old].save(path)
        with before_each(OPERATIONS, lambda s=step, p=path, n=steps: next(n) == s and builds[new].save(p)):
            opened = Loadable.open(path)
        assert (opened.contents, bool(opened.manifest)) in [essence(builds[key])[:2] for key in (old, new)]
        if next(steps) <= step:
            break
    assert step > 1, "the reader was never overtaken"


def test_a_reader_outlasts_a_manifest_that_comes_and_goes(tmp_path, builds):
    for step in range(12):
        path, steps = builds["bare"].save(tmp_path / f"{step}.dla"), itertools.count(-step)

        def write(path=path, steps=steps):
            if name := {0: "a", 2: "bare"}.get(next(steps)):
                builds[name].save(path)

        with before_each(OPERATIONS, write):
            assert Loadable.open(path).contents in (builds["a"].contents, builds["bare"].contents)


def test_a_reader_writes_nothing_and_a_pair_copied_over_a_killed_write_wins(tmp_path, builds):
    live, numbers = tmp_path / "live", itertools.count()
    builds["a"].save(live / "m.dla")
    builds["c"].save(tmp_path / "by hand/m.dla")
    with before_each(WRITES, lambda: shutil.copytree(live, tmp_path / str(next(numbers)))):
        builds["b"].save(live / "m.dla")
    for left in (tmp_path / str(number) for number in range(next(numbers))):
        with before_each(WRITES, lambda: pytest.fail("The reader wrote.")):
            Loadable.open(left / "m.dla").examples()
        shutil.copytree(tmp_path / "by hand", left, dirs_exist_ok=True)
        assert found_at(left / "m.dla") == essence(builds["c"])


def test_a_second_writer_waits_for_the_first(tmp_path, builds):
    path = builds["a"].save(tmp_path / "m.dla")
    second = threading.Thread(target=builds["c"].save, args=[path])

    def start_the_second():
        if not second.ident:
            second.start()
        second.join(0.05)
        assert second.is_alive()

    with before_each([(Path, "replace")], start_the_second):
        builds["b"].save(path)
    second.join()
    assert found_at(path) == essence(builds["c"])
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.dla", "m.dla.json"]


@pytest.mark.parametrize(("name", "old"), [("m", "a"), ("m/", "split")])
def test_an_output_being_set_aside_is_whole_under_one_name(tmp_path, builds, name, old):
    builds[old].save(f"{tmp_path}/{name}")
    (tmp_path / "m.previous.json").write_text("mine")

    def look():
        assert essence(builds[old]) in (found_at(tmp_path / "m"), found_at(tmp_path / "m.previous1"))

    with before_each(WRITES, look):
        assert bundle.set_aside(tmp_path / "m") == tmp_path / "m.previous1"
    look()
    assert not any((tmp_path / gone).exists() for gone in ("m", "m.json"))
    assert bundle.set_aside(tmp_path / "m.previous.json") is None
    assert (tmp_path / "m.previous.json").read_text() == "mine"
