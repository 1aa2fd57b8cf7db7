"""One run of `ssh` with the supervisor at its far end: a stream of bytes each way, with a deadline on every wait."""

import base64
import contextlib
import logging
import math
import os
import re
import select
import subprocess
import tempfile
import threading
import time
import zlib
from pathlib import Path
from typing import Any, NoReturn

from dla_toolkit._util.options import option_name
from dla_toolkit.errors import InputError, MachineError, RemoteError
from dla_toolkit.remote import supervisor
from dla_toolkit.remote.supervisor import HEADER, MAX_FRAME_BYTES

log = logging.getLogger(__name__)

TIMEOUT_VARIABLE = "DLA_TOOLKIT_REMOTE_TIMEOUT"
DEFAULT_TIMEOUT_S = 60.0

# No terminal, and no forwarding of the agent, X11, Kerberos tickets or ports, whatever the configuration says.
_SSH = ("ssh", "-T", "-a", "-x", "-k", "-o", "ClearAllForwardings=yes", "-o", "RemoteCommand=none", "--")
# All that the login shell ever sees. sh, csh and fish read it alike.
_COMMAND = "python3 -I -c 'exec(input())'"
# ssh puts the host and the user into the shell commands of ProxyCommand and Match, and before 9.6 did not check them.
_DESTINATION = re.compile(r"(?!-)(?!.*[@/]-)[\w.@:/%+\[\]-]+")
_MOST_TAIL_BYTES = 2000
_MOST_BANNER_BYTES = 1 << 20
_PATIENCE_S = 2.0
_GOODBYE_S = 5.0


class WorkEndedError(Exception):
    """The supervisor's child has exited, with `status`. The machine itself still answers."""

    def __init__(self, status: int) -> None:
        super().__init__(f"It ended with status {status}.")
        self.status = status


def check_destination(destination: object) -> str:
    if not (isinstance(destination, str) and _DESTINATION.fullmatch(destination)):
        raise InputError(
            f"{option_name('remote')} takes a destination of ssh, such as orin, me@192.168.55.1 or ssh://me@orin:2222; "
            f"got {destination!r}. Give anything else a Host in ~/.ssh/config.",
            option="remote",
        )
    return destination


def _timeout_s() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE) or DEFAULT_TIMEOUT_S
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 1e6:
            return float(text)
    raise InputError(f"{TIMEOUT_VARIABLE} must be a positive number of seconds; got {text!r}.")


class Link:
    """A connection. `output` is the end of what the far process has printed."""

    def __init__(self, destination: str) -> None:
        self._destination, self._timeout_s = check_destination(destination), _timeout_s()
        self._received, self._data = bytearray(), bytearray()
        self._writing, self._closed = threading.Lock(), threading.Event()
        self.output = b""
        self._said = tempfile.TemporaryFile()  # noqa: SIM115 (A ControlPersist master would keep a pipe open.)
        self._said_shown = 0
        try:
            # It stays in our process group, so that it can ask the terminal for a password.
            self._ssh = subprocess.Popen(
                [*_SSH, destination, _COMMAND], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._said
            )
        except OSError as error:
            self._said.close()
            raise MachineError(f"Cannot run ssh: {error.strerror}. Try: sudo apt install openssh-client") from error
        assert self._ssh.stdin
        assert self._ssh.stdout
        self._to, self._from = self._ssh.stdin, self._ssh.stdout
        os.set_blocking(self._to.fileno(), False)
        self._is_logged_in = False

    def start(self, request: dict[str, Any]) -> bytes:
        """Runs `supervisor.main(request)` there, and gives its greeting."""
        program = f"{Path(supervisor.__file__).read_text()}\nmain({ {**request, 'timeout_s': self._timeout_s}!r})"
        packed = base64.b64encode(zlib.compress(program.encode()))
        self._write(f"import base64, zlib; exec(zlib.decompress(base64.b64decode({packed!r})))\n".encode())
        while supervisor.MARK not in self._received:
            if len(self._received) > _MOST_BANNER_BYTES:
                self._fail(f"The login shell of {self._destination} prints without end")
            self._receive()
        del self._received[: self._received.index(supervisor.MARK) + len(supervisor.MARK)]
        self._is_logged_in, self._said_shown = True, os.fstat(self._said.fileno()).st_size
        threading.Thread(target=self._beat, daemon=True).start()
        while (frame := self._frame())[0] != supervisor.GREETING:
            pass
        return frame[1]

    @property
    def has_ended(self) -> bool:
        return self._ssh.poll() is not None

    def write(self, data: bytes) -> None:
        for start in range(0, len(data), MAX_FRAME_BYTES):
            piece = data[start : start + MAX_FRAME_BYTES]
            self._write(HEADER.pack(supervisor.DATA, len(piece)) + piece)

    def read(self, count: int) -> bytes:
        while len(self._data) < count:
            kind, payload = self._frame()
            if kind == supervisor.DATA:
                self._data += payload
        data = bytes(self._data[:count])
        del self._data[:count]
        return data

    def read_output(self) -> bytes:
        """The next that the far process prints."""
        while (frame := self._frame())[0] != supervisor.OUTPUT:
            pass
        return frame[1]

    def interrupt(self) -> None:
        """Makes a read or write in another thread fail."""
        self._ssh.terminate()

    def close(self) -> None:
        """Ends the connection. The end of its input makes the supervisor clean up and exit, and then ssh exits."""
        self._closed.set()
        with self._writing:
            self._to.close()
        try:
            deadline = time.monotonic() + (_GOODBYE_S if self._is_logged_in else 0)
            while not self._from.closed and self._is_ready(self._from, select.POLLIN, deadline - time.monotonic()):
                if not os.read(self._from.fileno(), MAX_FRAME_BYTES) or time.monotonic() > deadline:
                    break
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._ssh.wait(max(deadline - time.monotonic(), 0))
            self._ssh.terminate()  # At a password prompt, it then puts the terminal's echo back.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._ssh.wait(1)
        finally:
            self._ssh.kill()
            self._ssh.wait()
            self._from.close()
            self._said.close()

    def _frame(self) -> tuple[bytes, bytes]:
        self._fill(HEADER.size)
        kind, size = HEADER.unpack_from(self._received)
        if size > MAX_FRAME_BYTES or kind not in supervisor.KINDS:
            self._fail(f"Something on {self._destination}, such as a start-up file's job, prints into the connection")
        self._fill(HEADER.size + size)
        payload = bytes(self._received[HEADER.size : HEADER.size + size])
        del self._received[: HEADER.size + size]
        if kind == supervisor.OUTPUT:
            self.output = (self.output + payload)[-_MOST_TAIL_BYTES:]
        if kind == supervisor.ENDED:
            raise WorkEndedError(int(payload) if re.fullmatch(rb"-?\d{1,2}|\d{3}", payload) else 1)
        return kind, payload

    def _fill(self, count: int) -> None:
        while len(self._received) < count:
            self._receive()

    def _receive(self) -> None:
        self._wait(self._from, select.POLLIN)
        if not (data := os.read(self._from.fileno(), MAX_FRAME_BYTES)):
            self._fail_as_lost()
        self._received += data

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        with self._writing:
            while rest:
                self._wait(self._to, select.POLLOUT)
                try:
                    rest = rest[os.write(self._to.fileno(), rest) :]
                except BrokenPipeError:
                    while self._is_logged_in:  # The last frames may say why.
                        self._frame()
                    self._fail_as_lost()

    def _beat(self) -> None:
        while not self._closed.wait(self._timeout_s / supervisor.BEATS_PER_TIMEOUT):
            with self._writing, contextlib.suppress(OSError, ValueError):  # A pipe takes so few bytes whole or not.
                os.write(self._to.fileno(), HEADER.pack(supervisor.BEAT, 0))

    def _wait(self, pipe: Any, event: int) -> None:
        """Waits for a pipe. Logging in gets twice the time, for a person to type, and shows what ssh says to them."""
        timeout_s = self._timeout_s * (1 if self._is_logged_in else 2)
        steps = math.ceil(timeout_s / _PATIENCE_S)
        for _ in range(steps):
            if self._is_ready(pipe, event, timeout_s / steps):
                return
            if not self._is_logged_in and (said := self._newly_said()):
                log.warning("%s", said)
        self._ssh.terminate()
        self._fail(f"{self._destination} has been silent for {timeout_s:g} s ({TIMEOUT_VARIABLE} sets the limit)")

    @staticmethod
    def _is_ready(pipe: Any, event: int, timeout_s: float) -> bool:
        poll = select.poll()
        poll.register(pipe, event)
        return bool(poll.poll(max(timeout_s, 0) * 1000))

    def _newly_said(self) -> str:
        size = os.fstat(self._said.fileno()).st_size
        start, self._said_shown = max(self._said_shown, size - _MOST_TAIL_BYTES), size
        return os.pread(self._said.fileno(), size - start, start).decode(errors="replace").replace("\r", "").strip()

    def _fail_as_lost(self) -> NoReturn:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._ssh.wait(1)
        if self._is_logged_in:
            self._fail(f"The connection to {self._destination} was lost")
        if self._ssh.returncode == 255:  # ssh's own failures.
            self._fail(f"Cannot log in to {self._destination}. Check that `ssh {self._destination}` works")
        self._fail(f"Cannot start python3 on {self._destination}. It must be on the PATH of a login with no terminal")

    def _fail(self, sentence: str) -> NoReturn:
        said = self._newly_said()
        raise RemoteError(f"{sentence}.\n{said}".strip(), destination=self._destination)
