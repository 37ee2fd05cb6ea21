"""A small process that holds llguidance's tokenizer, so that a fork of it is ready for a grammar in a millisecond."""

import contextlib
import itertools
import os
import resource
import signal
import socket
import sys
from pathlib import Path
from typing import cast

from inflight.engine.grammars import matcher
from inflight.engine.grammars.messages import EndChild, StartChild, Vocabulary
from inflight.engine.process.channel import Channel
from inflight.engine.process.child import parent_socket, spawn
from inflight.errors import RequestError

ToForkServer = Vocabulary | StartChild | EndChild
FromForkServer = str | int | None


class ForkServer:
    """The engine's handle on it. It and its children end when this is closed."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.process, end = spawn(__name__)
        self._channel = Channel[ToForkServer, FromForkServer](end)
        self._numbers = itertools.count()
        try:
            self._channel.send(vocabulary)
            error = self._channel.receive()
        except ConnectionError:
            error = "its process died"
        if error:
            self.close()
            raise RequestError(f"Structured output cannot use this model's tokenizer: {error}")

    def start_child(self) -> tuple[int, socket.socket]:
        number, (ours, theirs) = next(self._numbers), socket.socketpair()
        with theirs:
            self._channel.send(StartChild(number), attached=theirs)
        return number, ours

    def end_child(self, number: int, report_signal: bool = False) -> int | None:
        """With `report_signal`, waits and returns the signal that it died of."""
        with contextlib.suppress(OSError):
            self._channel.send(EndChild(number, report_signal))
            return cast(int, self._channel.receive()) if report_signal else None
        return None

    def close(self) -> None:
        self._channel.socket.close()


def _serve(engine: Channel[FromForkServer, ToForkServer]) -> None:
    vocabulary = engine.receive()
    assert isinstance(vocabulary, Vocabulary)
    try:
        from llguidance import LLTokenizer

        tokenizer = LLTokenizer(*vocabulary)
    except (ImportError, ValueError) as error:
        engine.send(str(error))
        return
    del vocabulary
    engine.send(None)
    pids: dict[int, int] = {}
    while True:
        match engine.receive():
            case StartChild(number):
                with socket.socket(fileno=engine.attached.popleft()) as end:
                    try:
                        pid = os.fork()
                    except OSError:  # the engine sees the socket close
                        continue
                    if pid:
                        pids[number] = pid
                        continue
                    try:
                        engine.socket.close()
                        _become_expendable()
                        matcher.serve(Channel(end), tokenizer)
                    finally:
                        os._exit(1)
            case EndChild(number, report_signal) if number not in pids:
                if report_signal:
                    engine.send(None)
            case EndChild(number, report_signal):
                os.kill(pids[number], signal.SIGKILL)
                _, status = os.waitpid(pids.pop(number), 0)
                if report_signal:
                    engine.send(-os.waitstatus_to_exitcode(status))


def _become_expendable() -> None:
    """A crash here leaves no core file and no log line, and a machine short of memory ends this process first."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


if __name__ == "__main__":
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # a fork would lack the pool's threads
    try:
        with contextlib.suppress(ConnectionError):
            _serve(Channel(parent_socket()))
    except Exception:
        sys.excepthook(*sys.exc_info())
    os.killpg(0, signal.SIGKILL)  # `spawn` made it the leader of a group, which holds only it and its children
