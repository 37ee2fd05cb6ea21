"""A small process that holds llguidance's tokenizer, so that a fork of it is ready for a grammar in a millisecond."""

import contextlib
import itertools
import os
import resource
import signal
import socket
import struct
import sys
from pathlib import Path
from typing import NamedTuple

from inflight.engine.grammars import matcher
from inflight.engine.process.channel import messages_from, pack
from inflight.engine.process.child import parent_socket, spawn
from inflight.errors import RequestError

# An order is a child's number. With a socket it starts the child; without, it ends it.
_ORDER = struct.Struct("<Q?")  # the flag asks for the exit status


class Vocabulary(NamedTuple):
    tokenizer_json: str
    size: int
    eos_tokens: list[int]


class ForkServer:
    """The engine's handle on it. It and its children end when this is closed."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.process, self._socket = spawn(__name__)
        self._replies = messages_from(self._socket)
        self._numbers = itertools.count()
        self._socket.sendall(pack(tuple(vocabulary)))
        if error := next(self._replies, "its process died"):
            self.close()
            raise RequestError(f"Structured output cannot use this model's tokenizer: {error}")

    def start_child(self) -> tuple[int, socket.socket]:
        number, (ours, theirs) = next(self._numbers), socket.socketpair()
        with theirs:
            socket.send_fds(self._socket, [_ORDER.pack(number, False)], [theirs.fileno()])
        return number, ours

    def end_child(self, number: int, tell_signal: bool = False) -> int | None:
        """With `tell_signal`, waits and returns the signal that it died of."""
        with contextlib.suppress(OSError):
            self._socket.sendall(_ORDER.pack(number, tell_signal))
            return next(self._replies, None) if tell_signal else None
        return None

    def close(self) -> None:
        self._socket.close()


def _serve(engine: socket.socket) -> None:
    try:
        from llguidance import LLTokenizer

        tokenizer = LLTokenizer(*next(messages_from(engine)))
    except (ImportError, ValueError) as error:
        engine.sendall(pack(str(error)))
        return
    engine.sendall(pack(None))
    children: dict[int, int] = {}
    while True:
        order, sockets, *_ = socket.recv_fds(engine, _ORDER.size, 1)
        if not order:
            return
        number, tell_signal = _ORDER.unpack(order)
        if not sockets:
            os.kill(children[number], signal.SIGKILL)
            _, status = os.waitpid(children.pop(number), 0)
            if tell_signal:
                engine.sendall(pack(-os.waitstatus_to_exitcode(status)))
            continue
        with socket.socket(fileno=sockets[0]) as channel:
            if pid := os.fork():
                children[number] = pid
                continue
            try:
                engine.close()
                _become_expendable()
                matcher.serve(channel, tokenizer)
            finally:
                os._exit(1)


def _become_expendable() -> None:
    """A crash here leaves no core file and no log line, and a machine short of memory ends this process first."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


if __name__ == "__main__":
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # a fork would lack the pool's threads
    try:
        with contextlib.suppress(ConnectionError, StopIteration):
            _serve(parent_socket())
    except Exception:
        sys.excepthook(*sys.exc_info())
    os.killpg(0, signal.SIGKILL)  # `spawn` made it the leader of a group, which holds only it and its children
