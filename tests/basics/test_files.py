import errno
import os

import pytest

from dla_toolkit import InputError, MachineError
from dla_toolkit._util import files, saving

OLD = {"a": b"old a", "b": b"old b", "gone": b"old gone"}
NEW = {"a": b"new a", "b": b"new b", "added": b"new added"}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def write(folder, new):
    saving.write_files(folder, new, lambda: OLD, "output")


def test_files_are_replaced_together_and_others_stay(tmp_path):
    write(tmp_path, {**OLD, "other": b"kept"})
    write(tmp_path, NEW)
    assert contents(tmp_path) == {**NEW, "other": b"kept"}
    with pytest.raises(InputError, match="other: it exists, and is not recognisably"):
        write(tmp_path, {"a": b"newer", "other": None})
    assert contents(tmp_path) == {**NEW, "other": b"kept"}


@pytest.mark.parametrize("step", range(3))
@pytest.mark.parametrize("after_it", [False, True])
@pytest.mark.parametrize("has_links", [False, True])
def test_ctrl_c_at_any_rename_leaves_the_previous_files(tmp_path, monkeypatch, step, after_it, has_links):
    write(tmp_path, OLD)
    calls, replace = iter(range(99)), saving.Path.replace

    def interrupted(path, target):
        is_now = next(calls) == step
        if after_it or not is_now:
            replace(path, target)
        if is_now:
            raise KeyboardInterrupt

    def no_link(*_):
        raise OSError(errno.EPERM, "as on FAT")

    monkeypatch.setattr(saving.Path, "replace", interrupted)
    if not has_links:
        monkeypatch.setattr(os, "link", no_link)
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path, NEW)
    assert contents(tmp_path) == OLD


def test_a_full_disk_leaves_the_previous_files(tmp_path, monkeypatch):
    write(tmp_path, OLD)

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(MachineError, match="No space left"):
        write(tmp_path, NEW)
    assert contents(tmp_path) == OLD


@pytest.mark.parametrize("name", ["../x", "/etc/passwd", "a/../../x", "link", "a\0b"])
def test_no_path_leaves_its_folder(tmp_path, name):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/link").symlink_to(tmp_path / "outside")
    with pytest.raises(InputError, match="leaves its folder"):
        files.inside(tmp_path / "folder", name)


def test_oversized_and_deeply_nested_text_is_refused(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(files.MAX_TEXT_BYTES + 1)
    with pytest.raises(InputError, match="the limit is"):
        files.read_text(tmp_path / "huge", "manifest")
    (tmp_path / "deep").write_text("[" * 200_000)
    with pytest.raises(InputError, match="not valid"):
        files.read_json(tmp_path / "deep", "manifest", list)


def test_one_file_is_written_without_listing_its_folder_and_after_a_killed_writer(tmp_path, monkeypatch):
    """Or drawing on every picture of a data set would take time by the square of their number."""
    kind = saving.Kind.marked("note", b"ours")
    with monkeypatch.context() as killed:
        killed.setattr(saving.Path, "replace", lambda *_: None)
        killed.setattr(saving.Path, "unlink", lambda *_, **__: None)
        saving.write_file(tmp_path / "lost", b"ours, never in place", kind)
    assert len(contents(tmp_path)) == 1
    with monkeypatch.context() as blind:
        blind.delattr(os, "listdir")
        blind.delattr(os, "scandir")
        saving.write_file(tmp_path / "a", b"ours", kind)
    assert contents(tmp_path) == {"a": b"ours"}


def test_a_private_file_stays_private_when_it_is_replaced(tmp_path):
    kind = saving.Kind.marked("note", b"new")

    def in_pieces():
        with saving.open_output(tmp_path / "b", kind) as file:
            file.write(b"new")

    write(tmp_path, OLD)
    (tmp_path / "b").chmod(0o600)
    usual = (tmp_path / "a").stat().st_mode
    for replace in (lambda: write(tmp_path, NEW), lambda: saving.write_file(tmp_path / "b", b"new", kind), in_pieces):
        replace()
        assert (tmp_path / "b").stat().st_mode & 0o777 == 0o600
        assert (tmp_path / "added").stat().st_mode == usual
