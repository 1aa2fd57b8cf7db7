"""`Remote`: a machine on which this package's functions can be called."""

import base64
import contextlib
import functools
import inspect
import json
import logging
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, TypeVar, get_type_hints, overload

import msgspec

from dla_toolkit import __version__, system
from dla_toolkit._util import files
from dla_toolkit._util.children import ChildExit
from dla_toolkit._util.hashing import pieces_of, sha256
from dla_toolkit._util.options import spelling_environment
from dla_toolkit._util.progress import Activity, activity
from dla_toolkit._util.text import bytes_text
from dla_toolkit.errors import DlaError, InputError, MachineError, RemoteError
from dla_toolkit.remote import supervisor, wire
from dla_toolkit.remote.link import Link, WorkEndedError, check_destination
from dla_toolkit.remote.wire import KIND

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

PYTHON_VARIABLE = "DLA_TOOLKIT_REMOTE_PYTHON"
_PACKAGE = Path(__file__).parents[1]


class Machine(NamedTuple):
    """What a remote machine is. `cores` counts the DLA cores that its kernel has."""

    is_tegra: bool
    board: system.Board
    tensorrt: str | None
    cores: int

    def __str__(self) -> str:
        if not self.is_tegra:
            return "not a Jetson, so it has only the virtual DLA, a simulation on its CPU"
        jetpack = f" with JetPack {self.board.jetpack}" if self.board.jetpack else ""
        return f"{self.board.model or 'a Jetson'}{jetpack}"


class Upload:
    """An argument that arrives as the path of a copy: of a file, or of a folder that has only the files `members`.

    A plain `Path` arrives as one where nothing is. Either way, messages and results come back with the path given.
    """

    def __init__(self, path: files.StrPath, members: Iterable[Path] | None = None) -> None:
        self.path = Path(path)
        self.members = [self.path] if members is None else list(members)


class _Found(msgspec.Struct):
    python: str
    version: str
    digest: str


class _Greeting(msgspec.Struct):
    python: str | None = None
    others: list[_Found] = []


class Remote:
    """A connection to the machine that `ssh DESTINATION` reaches. It opens at first use, and serves one thread.

    Every `remote=` takes one in place of a destination, so that several calls share one login.
    """

    def __init__(self, destination: str) -> None:
        self.destination = check_destination(destination)
        self._link: Link | None = None
        self._machine: Machine | None = None
        self._is_interrupted = False

    def __repr__(self) -> str:
        return f"Remote({self.destination!r})"

    def __enter__(self) -> "Remote":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def machine(self) -> Machine:
        if self._machine is None:
            self._machine = self.call("Asking what it is", _this_machine)
            log.info("%s is %s.", self.destination, self._machine)
        return self._machine

    def call(self, doing: str, function: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> T:
        """Runs a function of this package there. Its annotations say what the arguments and the result are."""
        named = dict(inspect.signature(function).bind(*arguments, **keywords).arguments)
        name, result = f"{function.__module__}:{function.__name__}", get_type_hints(function)["return"]
        link, spelling = self._connect(), json.loads(*spelling_environment().values())
        try:
            with activity(f"{doing} on {self.destination}") as shown:
                caller = _Caller(link, self.destination, shown)
                value: T = caller.invoke(name, named, result, log_level=log.getEffectiveLevel(), spelling=spelling)
        except BaseException as error:
            # Unless it is the call's own answer, the work there was cut short or must be.
            if error is not caller.last_raised or getattr(error, "restart_required", False):
                self.close()
            if isinstance(error, WorkEndedError):
                raise MachineError(_death(self.destination, link, error.status)) from None
            if isinstance(error, wire.GarbledError):
                message = f"{self.destination} sent what we cannot read: {error}."
                raise RemoteError(message, destination=self.destination) from error
            raise
        caller.tell_of_traffic()
        return value

    def interrupt(self) -> None:
        """Fails the call that is open, or else the next. Any thread may do this."""
        self._is_interrupted = True
        if link := self._link:
            link.interrupt()

    def close(self) -> None:
        """Ends all that runs there. A later call connects again."""
        link, self._link, self._is_interrupted = self._link, None, False
        if link:
            link.close()

    def _connect(self) -> Link:
        """The link, opened again if it dropped while idle, as during a long calibration. That has lost nothing."""
        if self._is_interrupted:
            self.close()
            raise RemoteError(f"The work on {self.destination} was interrupted.", destination=self.destination)
        if self._link and not self._link.has_ended:
            return self._link
        if self._link:
            log.info("The connection to %s has dropped. Connecting again.", self.destination)
            self.close()
        self._link = link = Link(self.destination)
        try:
            python, digest = os.environ.get(PYTHON_VARIABLE), own_digest()
            greeting = _greet(link, self.destination, {"python": python, "digest": digest})
            if not greeting.python:
                message = _not_installed(self.destination, greeting.others, digest, python)
                raise RemoteError(message, destination=self.destination)
        except BaseException:
            self.close()
            raise
        log.debug("Using %s on %s.", greeting.python, self.destination)
        return link


RemoteSource = Remote | str


@overload
def connect(remote: RemoteSource) -> contextlib.AbstractContextManager[Remote]: ...
@overload
def connect(remote: None) -> contextlib.AbstractContextManager[None]: ...
def connect(remote: RemoteSource | None) -> contextlib.AbstractContextManager[Remote | None]:
    """Opens a connection for a block, and finds out what the machine is. None is this machine.

    A caller's own connection stays open.
    """
    return contextlib.nullcontext() if remote is None else _connected(remote)


@contextlib.contextmanager
def _connected(remote: RemoteSource) -> Iterator[Remote]:
    with contextlib.nullcontext(remote) if isinstance(remote, Remote) else Remote(remote) as connection:
        _ = connection.machine
        yield connection


@functools.cache
def own_digest() -> str:
    """The digest of this copy's source."""
    return supervisor.source_digest(_PACKAGE)


def install_remote(destination: str) -> str:
    """Installs this very copy of dla_toolkit on another machine, for that user alone. Gives the path of its Python."""
    source = supervisor.source_files(_PACKAGE)
    if "scripts/make_venv.sh" not in source:
        raise MachineError(f"The copy of dla_toolkit in {_PACKAGE} lacks its source. Install it again from a clone.")
    encoded = {name: base64.b64encode(path.read_bytes()).decode() for name, path in source.items()}
    with contextlib.closing(Link(destination)) as link:
        greeting = _greet(link, destination, {"source": encoded})
        log.info("Installing on %s. The first time, fetching packages and compiling take some minutes.", destination)
        try:
            with activity(f"Installing on {destination}") as shown:
                while True:
                    lines = link.read_output().decode(errors="replace").strip()
                    log.debug("%s: %s", destination, lines)
                    shown(lines.rpartition("\n")[2][:60])
        except WorkEndedError as ended:
            if ended.status:
                output = link.output.decode(errors="replace").strip()
                raise MachineError(f"The installation on {destination} failed:\n{output}") from None
    return str(greeting.python)


class _Caller(wire.Peer):
    """The client's side of one call. It sends no content but what it offered for that call."""

    def __init__(self, link: Link, destination: str, shown: Activity) -> None:
        super().__init__(link)
        self._destination, self._shown = destination, shown
        self._offered: dict[str, tuple[Path | bytes, int]] = {}
        self._sent = self._spared = 0
        self.last_raised: DlaError | None = None

    def tell_of_traffic(self) -> None:
        if self._sent and self._spared:
            sent, spared = bytes_text(self._sent), bytes_text(self._spared)
            log.info("Sent %s to %s, which had the other %s already.", sent, self._destination, spared)
        elif self._sent:
            log.info("Sent %s to %s.", bytes_text(self._sent), self._destination)

    def _error(self, raised: wire.Raised) -> DlaError:
        error = self.last_raised = super()._error(raised)
        error.args = (f"On {self._destination}: {raised.message}",)
        return error

    def _call_back(self, function: Callable[..., Any], arguments: list[Any]) -> None:
        try:
            self.send(wire.Reply(self.encode(function(*arguments))))
        except BaseException:
            self.last_raised = None  # Even if it came from there, the outer call is still open.
            raise

    def _handle(self, message: wire.WireMessage) -> None:
        if isinstance(message, wire.Notice):
            log.log(message.level, "%s: %s", self._destination, message.text)
        elif isinstance(message, wire.Wanted) and self._offered.keys() >= set(message.digests):
            self._send_contents([self._offered.pop(digest) for digest in dict.fromkeys(message.digests)])
            self._spared += sum(size for _, size in self._offered.values())
            self._offered.clear()
        else:
            super()._handle(message)

    def _send_contents(self, contents: list[tuple[Path | bytes, int]]) -> None:
        total = self._sent + sum(size for _, size in contents)
        for content, _ in contents:
            for piece in pieces_of(content):
                self.send(wire.Piece(piece))
                self._sent += len(piece)
                self._shown(f"sent {bytes_text(self._sent)}" + f" of {bytes_text(total)}" * (self._sent < total))
            self.send(wire.Piece(b""))

    def _offer(self, content: Path | bytes) -> str:
        if isinstance(content, Path) and not content.is_file():
            raise InputError(f"{content} {'is not a regular file' if content.exists() else 'does not exist'}.")
        digest = sha256(content)
        self._offered[digest] = content, len(content) if isinstance(content, bytes) else content.stat().st_size
        return digest

    def _encode_other(self, value: Any) -> Any:
        if isinstance(value, Path):
            value = Upload(value, [])
        if not isinstance(value, Upload):
            return super()._encode_other(value)
        path = value.path if value.path.name not in ("", "..") else value.path.resolve()
        members = (files.as_path(member, "file") for member in value.members)
        digests = {str(member.relative_to(value.path)): self._offer(member) for member in members}
        return {KIND: "path", "path": str(files.as_path(path, "file")), "files": digests}

    def _outgoing(self, value: Any) -> Any:
        is_large = isinstance(value, bytes) and len(value) >= wire.STORED_BYTES
        return {KIND: "bytes", "digest": self._offer(value)} if is_large else value


def _this_machine() -> Machine:
    cores = len(system.kernel_dla_cores() or system.dla_device_nodes())
    return Machine(system.is_tegra(), system.read_board(), system.tensorrt_version(), cores)


def _greet(link: Link, destination: str, request: dict[str, Any]) -> _Greeting:
    try:
        return msgspec.json.decode(link.start(request), type=_Greeting)
    except (WorkEndedError, msgspec.DecodeError) as error:
        reason = link.output.decode(errors="replace").strip() or error
        raise RemoteError(f"Cannot work on {destination}: {reason}", destination=destination) from None


def _death(destination: str, link: Link, status: int) -> str:
    output = link.output.decode(errors="replace")
    return f"On {destination}, dla_toolkit {ChildExit(status, output).death()}.\n{output}".strip()


def _not_installed(destination: str, others: list[_Found], digest: str, python: str | None) -> str:
    command = shlex.join([sys.executable, "-m", "dla_toolkit", "install-remote", destination])
    theirs = "".join(f"\n  {other.version} (source {other.digest}) in {other.python}" for other in others)
    found = f"has another dla_toolkit:{theirs}\n" if others else f"has no dla_toolkit{f' in {python}' * bool(python)}. "
    hint = "Then unset" if python else "If it is there already, name its Python in"
    return (
        f"{destination} {found}This one is {__version__} (source {digest}). To install it there:\n"
        f"  {command}\n{hint} {PYTHON_VARIABLE}."
    )
