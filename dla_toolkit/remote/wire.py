"""The messages between client and worker, and how values and errors become them.

All is MessagePack. The receiver names the type that it expects, and no message can name a file of the client's.
"""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, get_type_hints

import msgspec
import numpy as np

from dla_toolkit._util.files import MAX_BINARY_BYTES
from dla_toolkit.errors import DlaError, InputError

KIND = "\0"
"""The key that marks a dict as standing for a value that MessagePack lacks."""
STORED_BYTES = 1 << 12
"""Content of this size or more goes through the board's store, and so travels once."""

_LENGTH = struct.Struct("!I")


class _Message(msgspec.Struct, tag=True, frozen=True):
    pass


class Invocation(_Message, frozen=True):
    """Asks for a call: of "module:name" in the worker, or, by its number, of a function that the other side passed."""

    function: str | int
    arguments: Any
    log_level: int = 0
    spelling: tuple[str, dict[str, str], bool] = ("", {}, False)
    """How the caller spells options: the prefix of flags, those that are renamed, and whether as a file's keys."""


class Reply(_Message, frozen=True):
    """What the latest open call returned."""

    value: Any


class Raised(_Message, frozen=True):
    """The error that it raised: the names of its class and of that one's bases, its message, and its attributes."""

    classes: list[str]
    message: str
    data: dict[str, Any]


class Notice(_Message, frozen=True):
    """A record of the worker's log."""

    level: int
    text: str


class Wanted(_Message, frozen=True):
    """The SHA-256 of each content that the worker lacks. The client answers with the pieces of each in turn."""

    digests: list[str]


class Piece(_Message, frozen=True):
    """The next bytes of a content. An empty piece ends it."""

    data: bytes


WireMessage = Invocation | Reply | Raised | Notice | Wanted | Piece


class GarbledError(Exception):
    """The other side broke the protocol."""


class ByteStream(Protocol):
    """A connection, on which `read` gives exactly the bytes asked for."""

    def read(self, count: int, /) -> bytes: ...

    def write(self, data: bytes, /) -> object: ...


class Peer(ABC):
    """One end of a conversation. While a call is open, its callee may call the functions among its arguments."""

    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self._passed: list[Callable[..., Any]] = []

    def send(self, message: WireMessage) -> None:
        body = msgspec.msgpack.encode(message)
        self._stream.write(_LENGTH.pack(len(body)) + body)

    def receive(self) -> WireMessage:
        (size,) = _LENGTH.unpack(self._stream.read(_LENGTH.size))
        if size > MAX_BINARY_BYTES:
            raise GarbledError(f"a message of {size:,} bytes")
        try:
            message: WireMessage = msgspec.msgpack.decode(self._stream.read(size), type=WireMessage)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise GarbledError(error) from error
        return message

    def invoke(self, function: str | int, arguments: Any, result: Any = Any, **manner: Any) -> Any:
        self.send(Invocation(function, self.encode(arguments), **manner))
        while not isinstance(message := self.receive(), Reply):
            if isinstance(message, Raised):
                raise self._error(message)
            if isinstance(message, Invocation) and message.function in range(len(self._passed)):
                self._call_back(self._passed[int(message.function)], self.decode(message.arguments, list[Any]))
            else:
                self._handle(message)
        return self.decode(message.value, result)

    def raised(self, error: DlaError) -> Raised:
        classes = [kind.__name__ for kind in type(error).__mro__]
        return Raised(classes, self.encode(str(error)), self.encode(vars(error)))

    def encode(self, value: Any) -> Any:
        plain = msgspec.to_builtins(value, builtin_types=(bytes,), enc_hook=self._encode_other)
        return transform(plain, self._outgoing)

    def decode(self, value: Any, kind: Any) -> Any:
        try:
            return msgspec.convert(transform(value, self._decode_other), kind, builtin_types=(bytes,))
        except DlaError:
            raise
        except (TypeError, ValueError, KeyError, RecursionError, msgspec.ValidationError) as error:
            raise GarbledError(error) from error

    @abstractmethod
    def _outgoing(self, value: Any) -> Any:
        """What to send in place of a plain value."""

    @abstractmethod
    def _call_back(self, function: Callable[..., Any], arguments: list[Any]) -> None:
        """Calls a function that this side passed, and replies."""

    def _handle(self, message: WireMessage) -> None:
        raise GarbledError(f"an unexpected {type(message).__name__}")

    def _encode_other(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.dtype):
            return {KIND: "dtype", "dtype": value.str}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return {KIND: "array", "dtype": value.dtype.str, "shape": value.shape, "data": value.tobytes()}
        if hasattr(value, "__array__") and not isinstance(value, np.ndarray):
            return self._encode_other(np.asarray(value))
        if isinstance(value, Mapping):
            return dict(value)
        if callable(value):
            self._passed.append(value)
            return {KIND: "function", "number": len(self._passed) - 1}
        raise InputError(
            f"This {type(value).__name__} cannot be sent to another machine. Give numbers, arrays or paths."
        )

    def _decode_other(self, value: Any) -> Any:
        if not (isinstance(value, dict) and KIND in value):
            return value
        if value[KIND] == "function":
            number = int(value["number"])
            return lambda *arguments: self.invoke(number, arguments)
        if (dtype := np.dtype(str(value["dtype"]))).kind not in "biuf":
            raise GarbledError(f"an array of {dtype}")
        return dtype if value[KIND] == "dtype" else np.frombuffer(value["data"], dtype).reshape(value["shape"]).copy()

    def _error(self, raised: Raised) -> DlaError:
        """The other side's error, as the nearest class of ours that this process knows, with its attributes."""
        known = {kind.__name__: kind for kind in _subclasses(DlaError)}
        kind = next((known[name] for name in raised.classes if name in known), DlaError)
        error = kind.__new__(kind)
        error.args = (raised.message,)
        for base in reversed(kind.__mro__):
            if issubclass(base, DlaError) and "__init__" in vars(base):
                for name, hint in get_type_hints(base.__init__).items():
                    if name in raised.data:
                        setattr(error, name, self.decode(raised.data[name], hint))
        return error


def transform(value: Any, change: Callable[[Any], Any]) -> Any:
    """Applies `change` to every value in a tree of plain ones, from the leaves up."""
    if isinstance(value, dict):
        value = {key: transform(item, change) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        value = [transform(item, change) for item in value]
    return change(value)


def _subclasses(kind: type[DlaError]) -> Iterator[type[DlaError]]:
    for subclass in kind.__subclasses__():
        if subclass.__module__.startswith("dla_toolkit."):
            yield subclass
            yield from _subclasses(subclass)
