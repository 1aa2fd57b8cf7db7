"""What the board keeps between connections: contents by their SHA-256, and folders of builds, within one limit."""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from dla_toolkit._util.hashing import sha256

LIMIT_VARIABLE = "DLA_TOOLKIT_REMOTE_CACHE_MIB"
DEFAULT_LIMIT_MIB = 2048


class Store:
    """The store beside the session's folder `scratch`.

    A call uses hard links to the contents, so that no eviction, even by another session, can take one from it.
    """

    def __init__(self, scratch: Path) -> None:
        self._kept, self._held = scratch.parent / "kept", scratch / "held"
        self._kept.mkdir(exist_ok=True)
        self._held.mkdir(exist_ok=True)
        limit = os.environ.get(LIMIT_VARIABLE, "")
        self._limit = (int(limit) if limit.isdecimal() else DEFAULT_LIMIT_MIB) << 20
        self.added_bytes = 0
        """Since the last release."""

    def held(self, digest: str) -> Path:
        return self._held / digest

    def hold(self, digest: str) -> bool:
        """Holds a content for this call if it is here and whole, and says whether it is."""
        if self.held(digest).exists():
            return True
        try:
            os.link(self._kept / digest, self.held(digest))
        except FileNotFoundError:
            return False
        if sha256(self.held(digest)) != digest:
            self.held(digest).unlink()
            (self._kept / digest).unlink(missing_ok=True)
            return False
        self.held(digest).touch()
        return True

    def add(self, pieces: Iterable[bytes]) -> str:
        """Keeps and holds a content, and gives its digest. It gets its name only once it is whole."""
        digest = hashlib.sha256()
        with tempfile.NamedTemporaryFile(dir=self._held) as file:
            for piece in pieces:
                digest.update(piece)
                self.added_bytes += file.write(piece)
            file.flush()
            for folder in (self._held, self._kept):
                with contextlib.suppress(FileExistsError):
                    os.link(file.name, folder / digest.hexdigest())
        return digest.hexdigest()

    def folder(self, name: str) -> Path:
        """A folder that is kept, and evicted, as one."""
        folder = self._kept / name
        folder.mkdir(exist_ok=True)
        folder.touch()
        return folder

    def release(self) -> None:
        """Lets go of all that is held, and evicts what was used longest ago until the rest is within the limit."""
        self.added_bytes = 0
        for path in self._held.iterdir():
            path.unlink()
        entries = []
        for entry in self._kept.iterdir():
            with contextlib.suppress(FileNotFoundError):  # Another session may be evicting too.
                size = sum(path.stat().st_size for path in (entry.rglob("*") if entry.is_dir() else [entry]))
                entries.append((entry.stat().st_mtime_ns, size, entry))
        excess = sum(size for _, size, _ in entries) - self._limit
        for _, size, entry in sorted(entries):
            if excess <= 0:
                break
            excess -= size
            if entry.is_dir():
                shutil.rmtree(entry, ignore_errors=True)
            else:
                entry.unlink(missing_ok=True)
