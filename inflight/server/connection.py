"""uvicorn's HTTP connection, made to cope with stalled clients, endless headers and offers to upgrade."""

import asyncio
import math
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 1 << 20  # above the most that one read brings, so a body never counts


class _Parser(httptools.HttpRequestParser):
    connection: "Connection"

    def feed_data(self, data: Any) -> None:
        try:
            super().feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self.connection.decline_upgrade(data[upgrade.args[0] :])


class Connection(HttpToolsProtocol):
    """Drops a client that stops reading or never ends its headers, and reads the body behind an `Upgrade`."""

    def __init__(self, *args: Any, stall_timeout: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._stall_timeout = stall_timeout
        self._stall: asyncio.TimerHandle | None = None
        self._head_bytes: int | None = 0  # None within a body
        self._start_parser()

    def _start_parser(self) -> None:
        parser = _Parser(self)
        parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
        parser.connection, self.parser = self, parser

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            if self._head_bytes > MAX_HEAD_BYTES:
                self.send_400_response(f"The headers pass the limit of {MAX_HEAD_BYTES} bytes.")
                return
            self._head_bytes += len(data)
        super().data_received(data)

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def decline_upgrade(self, rest: bytes) -> None:
        """httptools skips the body of a request that offers an upgrade, so it is given the request again, without."""
        method = self.parser.get_method()
        if method == b"CONNECT":
            self.send_400_response("This server is no proxy.")
            return
        lines = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        head = b"%b %b HTTP/1.1\r\n%b\r\n" % (method, self.url, b"".join(lines))
        self._start_parser()
        self.parser.feed_data(head + rest)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._drop_unless_below(math.inf)

    def _drop_unless_below(self, unsent_before: float) -> None:
        """A large answer on a slow link may take many timeouts, so only a client that took nothing is dropped."""
        if (unsent := self.transport.get_write_buffer_size()) < unsent_before:
            self._stall = self.loop.call_later(self._stall_timeout, self._drop_unless_below, unsent)
        else:
            self.transport.abort()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._stall:
            self._stall.cancel()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._stall:
            self._stall.cancel()
        super().connection_lost(exc)
