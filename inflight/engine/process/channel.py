"""How any two of our processes talk: pickled messages over a socket pair, each preceded by its length."""

import pickle
import socket
import struct
from collections import deque
from typing import Generic, TypeVar

Sent = TypeVar("Sent")
Received = TypeVar("Received")
_LENGTH = struct.Struct("<I")


def pack(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


class Channel(Generic[Sent, Received]):
    """One end. Once the other end has closed, its methods raise a ConnectionError."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self.attached: deque[int] = deque()  # file descriptors that came with messages, for the receiver to take
        self._buffer = bytearray()
        self._unread: deque[Received] = deque()

    def send(self, message: Sent, attached: socket.socket | None = None) -> None:
        data = pack(message)
        if attached:
            data = data[socket.send_fds(self.socket, [data], [attached.fileno()]) :]
        if data:
            self.socket.sendall(data)

    def receive(self) -> Received:
        """Wait for the next message."""
        while not self._unread:
            self._unread += self.receive_ready()
        return self._unread.popleft()

    def receive_ready(self) -> list[Received]:
        """For a caller that polls the socket: read once, so that half a message never blocks it."""
        data, descriptors, *_ = socket.recv_fds(self.socket, 1 << 18, 1)
        if not data:
            raise ConnectionResetError
        self.attached += descriptors
        return self.feed(data)

    def feed(self, data: bytes) -> list[Received]:
        """The messages that `data` completes. asyncio reads the socket itself, and calls this."""
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= _LENGTH.size and len(buffer) >= (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
            messages.append(pickle.loads(buffer[_LENGTH.size : end]))
            del buffer[:end]
        return messages
