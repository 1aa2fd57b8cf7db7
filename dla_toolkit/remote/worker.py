"""The process on the board that answers calls. The supervisor starts it in the session's folder."""

import contextlib
import functools
import logging
import os
import re
import select
import shutil
import signal
import socket
import threading
import traceback
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import Any, get_type_hints

import msgspec

from dla_toolkit._util.hashing import sha256
from dla_toolkit._util.options import spelt_as_flags, spelt_as_keys
from dla_toolkit.errors import DlaError, InputError, MachineError
from dla_toolkit.remote import wire
from dla_toolkit.remote.store import Store
from dla_toolkit.remote.wire import KIND

_EVICT_EVERY_BYTES = 64 << 20


class _Socket:
    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._reader, self._writing = connection, connection.makefile("rb"), threading.Lock()

    def read(self, count: int) -> bytes:
        if len(data := self._reader.read(count)) < count:
            raise SystemExit
        return data

    def write(self, data: bytes) -> None:
        with self._writing:  # Any thread may log.
            self._connection.sendall(data)


class _Notices(logging.Handler):
    def __init__(self, peer: wire.Peer) -> None:
        super().__init__()
        self._peer = peer

    def emit(self, record: logging.LogRecord) -> None:
        self._peer.send(wire.Notice(record.levelno, self._peer.encode(record.getMessage())))


class _Worker(wire.Peer):
    """The board's side of the calls. Each folder of the client's has a stand-in here, whose path never goes back."""

    def __init__(self, stream: wire.ByteStream, scratch: Path) -> None:
        super().__init__(stream)
        self._store, self._files = Store(scratch), scratch / "files"
        self._stand_in = re.compile(re.escape(str(self._files)) + "/([0-9a-f]{16})/")
        self._folders: dict[str, str] = {}

    def serve(self) -> None:
        logger = logging.getLogger("dla_toolkit")
        logger.addHandler(_Notices(self))
        while True:
            call = self.receive()
            assert isinstance(call, wire.Invocation)
            logger.setLevel(call.log_level)
            prefix, renamed, as_keys = call.spelling
            with spelt_as_flags(renamed, prefix), spelt_as_keys() if as_keys else contextlib.nullcontext():
                answer = self._answer(functools.partial(self._run, call))
            self._passed.clear()
            shutil.rmtree(self._files, ignore_errors=True)
            self._store.release()
            self.send(answer)

    def decode(self, value: Any, kind: Any) -> Any:
        digests: dict[str, None] = {}

        def note(item: Any) -> Any:
            if isinstance(item, dict) and item.get(KIND) in ("bytes", "path"):
                digests.update(dict.fromkeys(item["files"].values() if "files" in item else [item["digest"]]))
            return item

        wire.transform(value, note)
        if digests:
            self._fetch([digest for digest in digests if not self._store.hold(digest)])
        decoded = super().decode(value, kind)
        if self._store.added_bytes > _EVICT_EVERY_BYTES:  # One call may stream more than the disk holds.
            self._store.release()
        return decoded

    def _run(self, call: wire.Invocation) -> Any:
        module, _, name = str(call.function).partition(":")
        function = getattr(import_module(module), name)
        hints = get_type_hints(function)
        arguments = self.decode(call.arguments, dict[str, Any])
        return function(**{key: msgspec.convert(value, hints[key]) for key, value in arguments.items()})

    def _answer(self, work: Callable[[], Any]) -> wire.Reply | wire.Raised:
        try:
            return wire.Reply(self.encode(work()))
        except DlaError as error:
            return self.raised(error)
        except (OSError, MemoryError) as error:
            return self.raised(MachineError(f"{str(error) or 'Out of memory'}."))
        except Exception:
            return self.raised(DlaError(f"dla_toolkit failed. Please report this:\n{traceback.format_exc()}"))

    def _call_back(self, function: Callable[..., Any], arguments: list[Any]) -> None:
        self.send(self._answer(lambda: function(*arguments)))

    def _fetch(self, digests: list[str]) -> None:
        """Receives contents. It takes every piece even after a failure, so that the conversation stays in step."""
        self.send(wire.Wanted(digests))
        failure: Exception | None = None
        for digest in digests:
            pieces = self._pieces()
            try:
                if not failure and self._store.add(pieces) != digest:
                    failure = InputError("A file changed while it was being sent. Try again.")
            except OSError as error:
                failure = MachineError(f"Cannot keep what was sent, under {self._files.parents[1]}: {error.strerror}.")
            for _ in pieces:
                pass
        if failure:
            raise failure

    def _pieces(self) -> Iterator[bytes]:
        while isinstance(piece := self.receive(), wire.Piece) and piece.data:
            yield piece.data

    def _decode_other(self, value: Any) -> Any:
        kind = value.get(KIND) if isinstance(value, dict) else None
        if kind == "bytes":
            return self._store.held(value["digest"]).read_bytes()
        if kind != "path":
            return super()._decode_other(value)
        theirs = PurePosixPath(value["path"])
        folder = "" if str(theirs.parent) == "." else str(theirs.parent / "_")[:-1]
        key = sha256(folder.encode())[:16]
        self._folders[key] = folder
        path = self._files / key / theirs.name
        path.parent.mkdir(parents=True, exist_ok=True)
        for name, digest in value["files"].items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).unlink(missing_ok=True)
            os.link(self._store.held(digest), path / name)
        return path

    def _encode_other(self, value: Any) -> Any:
        return str(value) if isinstance(value, Path) else super()._encode_other(value)

    def _outgoing(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._stand_in.sub(lambda found: self._folders.get(found[1], found[0]), value)
        return value


def keep(content: bytes) -> None:
    """Stores a result of a function that the worker calls, so that passing it back costs nothing."""
    Store(Path.cwd()).add([content])


def kept_folder(name: str) -> Path:
    """A folder, for a function that the worker calls, that lasts until the store needs the room."""
    return Store(Path.cwd()).folder(name)


def _end_with_supervisor(connection: socket.socket) -> None:
    """Kills this process group if the supervisor is itself killed before it can."""
    poll = select.poll()
    poll.register(connection, select.POLLRDHUP)
    poll.poll()
    os.killpg(os.getpid(), signal.SIGKILL)


def main() -> None:
    connection = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_end_with_supervisor, args=[connection], daemon=True).start()
    _Worker(_Socket(connection), Path.cwd()).serve()


if __name__ == "__main__":
    main()
