"""The messages between processes: pickles, each behind its length."""

import pickle
import socket
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

_LENGTH = struct.Struct("<I")


class Call(NamedTuple):
    """The frontend asks for a method of the Worker."""

    number: int | None  # None wants no reply
    method: str
    arguments: tuple[Any, ...]


def pack(message: Any) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


class Unpacker:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Any]:
        """The messages that `data` completes."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size and len(buffer) >= (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
            body = buffer[_LENGTH.size : end]
            del buffer[:end]
            yield pickle.loads(body)


def messages_from(channel: socket.socket) -> Iterator[Any]:
    """Waits for each, until the other end closes."""
    unpacker = Unpacker()
    while data := channel.recv(1 << 18):
        yield from unpacker.feed(data)
