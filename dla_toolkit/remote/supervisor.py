"""The program that `ssh` starts on the board. It finds our installation, or makes it, and watches over the work.

Its text travels on standard input and runs in the board's own `python3`, so it uses only the standard library of
Python 3.8. It passes bytes between the connection and one child process. When either ends, or the other machine falls
silent, it kills all that the child started and removes its files.
"""

from __future__ import annotations

import base64
import contextlib
import fcntl
import functools
import hashlib
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

MARK = b"\0dla_toolkit\0"
"""Frames follow it. Whatever came before was printed by the login shell."""
HEADER = struct.Struct("!cI")
KINDS = GREETING, BEAT, DATA, OUTPUT, ENDED = b"G", b"B", b"D", b"O", b"E"
MAX_FRAME_BYTES = 1 << 16
BEATS_PER_TIMEOUT = 10
BUNDLED_SOURCE = "_source"
"""Where a wheel keeps the files that a checkout has beside the package."""

_VENVS = (".venv", "venv", "*/.venv", "*/*/.venv", ".virtualenvs/*")
_QUESTION = "import dla_toolkit as d, json; print('\\n' + json.dumps([d.__version__, d.__path__[0]]))"
_QUESTION_TIMEOUT_S = 30
_sending = threading.Lock()


def source_files(package: Path) -> dict[str, Path]:
    """All that a copy of the package is built from, by its path in a checkout."""
    root = package / BUNDLED_SOURCE if (package / BUNDLED_SOURCE).is_dir() else package.parent
    found = {name: root / name for name in ("pyproject.toml", "CMakeLists.txt", "README.md", "LICENSE")}
    for name, folder in {"dla_toolkit": package, "native": root / "native", "scripts": root / "scripts"}.items():
        for path in folder.rglob("*"):
            parts = path.relative_to(folder).parts
            is_litter = any(part.startswith((".", "#")) or part.endswith("~") for part in parts)
            if not (is_litter or {"__pycache__", BUNDLED_SOURCE} & {*parts} or ".so" in path.suffixes):
                found["/".join((name, *parts))] = path
    return {name: path for name, path in sorted(found.items()) if path.is_file()}


def source_digest(package: Path) -> str:
    """A digest of the package's source, which tells copies apart where the version number does not."""
    digest = hashlib.sha256()
    for name, path in source_files(package).items():
        if name.startswith(("dla_toolkit/", "native/")):
            digest.update(name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:12]


def main(request: dict[str, Any]) -> None:
    """Serves one request of a client. `request` has `digest`, `python` and `timeout_s`; and, to install, `source`."""
    os.umask(0o077)
    home = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "dla_toolkit"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dla_toolkit/remote"
    os.write(1, MARK)
    session = _Session(request["timeout_s"])
    try:
        with _scratch(cache) as scratch:
            if "source" in request:
                status = _install(request["source"], home, session, scratch)
            else:
                status = _serve(request, home, session, scratch)
    except OSError as error:
        _send(OUTPUT, f"{error}\n".encode())
        status = 1
    if not session.is_abandoned:
        _send(ENDED, str(status).encode())
    os._exit(0)  # The threads may be blocked on a dead connection.


def _serve(request: dict[str, Any], home: Path, session: _Session, scratch: Path) -> int:
    others = []
    for python in dict.fromkeys([os.path.expanduser(request["python"])] if request["python"] else _pythons(home)):  # noqa: PTH111
        if found := _installation(python):
            if found["digest"] == request["digest"]:
                _send(GREETING, json.dumps({"python": python}).encode())
                return session.run([python, "-m", "dla_toolkit.remote.worker"], scratch)
            others.append(found)
    _send(GREETING, json.dumps({"others": others[:20]}).encode())
    return 0


def _pythons(home: Path) -> Iterator[str]:
    """The Pythons that may have our package. A login with no terminal activates no virtual environment."""
    if (home / "installed").exists():
        yield str(home / "venv/bin/python")
    yield sys.executable
    scripts = [Path(script).resolve() for script in [shutil.which("dla-toolkit")] if script]
    for pattern in _VENVS:
        with contextlib.suppress(OSError):
            scripts += sorted(Path.home().glob(f"{pattern}/bin/dla-toolkit"))
    yield from (str(script.with_name("python")) for script in scripts if script.stat().st_uid in (0, os.getuid()))


def _installation(python: str) -> dict[str, str] | None:
    try:
        answer = subprocess.check_output(
            [python, "-c", _QUESTION],
            cwd="/",
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_QUESTION_TIMEOUT_S,
        )
        version, package = json.loads(answer.splitlines()[-1])
        return {"python": python, "version": version, "digest": source_digest(Path(package))}
    except (OSError, ValueError, IndexError, subprocess.SubprocessError):
        return None


def _install(source: dict[str, str], home: Path, session: _Session, scratch: Path) -> int:
    """Writes the source and sets up its environment. Unchanged files keep their dates, so are not compiled again."""
    folder, stamp, venv = home / "source", home / "installed", home / "venv"
    folder.mkdir(parents=True, exist_ok=True)
    _send(GREETING, json.dumps({"python": str(venv / "bin/python")}).encode())
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
    stamp.unlink(missing_ok=True)
    for name, path in source_files(folder / "dla_toolkit").items():
        if name not in source:
            path.unlink()
    for name, text in source.items():
        path, content = folder / name, base64.b64decode(text)
        if not (path.is_file() and path.read_bytes() == content):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            path.chmod(0o700 if name.endswith(".sh") else 0o600)
    status = session.run([str(folder / "scripts/make_venv.sh"), str(venv)], scratch)
    if status == 0:
        stamp.touch()
    return status


@contextlib.contextmanager
def _scratch(cache: Path) -> Iterator[Path]:
    """A folder for this session, locked while it lives. An unlocked one was left by a kill, and is removed."""
    cache.mkdir(parents=True, exist_ok=True)
    cache.chmod(0o700)
    turn = os.open(cache, os.O_RDONLY)
    fcntl.flock(turn, fcntl.LOCK_EX)
    for earlier in cache.glob("session-*"):
        with contextlib.suppress(OSError):
            fcntl.flock(os.open(earlier, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(earlier)
    scratch = tempfile.mkdtemp(prefix="session-", dir=cache)
    fcntl.flock(os.open(scratch, os.O_RDONLY), fcntl.LOCK_EX)
    os.close(turn)
    try:
        yield Path(scratch)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


class _Session:
    """The connection's two directions, and the child between them, which talks on a socket as its standard input."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._ours, self._childs = socket.socketpair()
        self._heard_at, self._is_cut = time.monotonic(), False
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._cut)
        _start(self._beat)
        _start(self._listen)

    @property
    def is_abandoned(self) -> bool:
        return self._is_cut or time.monotonic() - self._heard_at > self._timeout_s

    def run(self, command: list[str], scratch: Path) -> int:
        child = subprocess.Popen(
            command,
            cwd=scratch,
            env={**os.environ, "TMPDIR": str(scratch)},
            stdin=self._childs.fileno(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        assert child.stdout
        self._childs.close()
        relays = [
            _start(functools.partial(_relay, kind, source.fileno()))
            for kind, source in ((DATA, self._ours), (OUTPUT, child.stdout))
        ]
        while child.poll() is None and not self.is_abandoned:
            time.sleep(0.05)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        for relay in relays:
            relay.join(0 if self.is_abandoned else 1)
        return child.wait()

    def _cut(self, *_: object) -> None:
        self._is_cut = True

    def _beat(self) -> None:
        while True:
            _send(BEAT, b"")
            time.sleep(self._timeout_s / BEATS_PER_TIMEOUT)

    def _listen(self) -> None:
        while len(header := sys.stdin.buffer.read(HEADER.size)) == HEADER.size:
            payload = sys.stdin.buffer.read(HEADER.unpack(header)[1])
            with contextlib.suppress(OSError):  # The child has ended, which `run` will report.
                self._ours.sendall(payload)
            self._heard_at = time.monotonic()
        self._cut()


def _start(function: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread


def _relay(kind: bytes, source: int) -> None:
    with contextlib.suppress(OSError):
        while payload := os.read(source, MAX_FRAME_BYTES):
            _send(kind, payload)


def _send(kind: bytes, payload: bytes) -> None:
    with _sending, contextlib.suppress(OSError):  # Then standard input ends too.
        sys.stdout.buffer.write(HEADER.pack(kind, len(payload)) + payload)
        sys.stdout.buffer.flush()
