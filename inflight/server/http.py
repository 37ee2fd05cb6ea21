"""Between the protocol and ASGI: reading a body, and sending an answer while watching for a hang-up."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from inflight.errors import InflightError
from inflight.server.errors import HttpError, error_body, status_of
from inflight.server.service import Answer
from inflight.server.view import encode

_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the chunks back
]


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encode(content)


def error_response(error: InflightError) -> Response:
    status = status_of(error)
    return JsonResponse(error_body(error), status, _ERROR_HEADERS.get(status))


async def read_body(request: Request) -> bytes:
    """The guard has bounded its size."""
    try:
        return await request.body()
    except ClientDisconnect:
        raise _hung_up() from None


def _hung_up() -> HttpError:
    """No client sees it, but the metrics do, and must not count a failure of the server. The status is nginx's."""
    return HttpError(499, "The client hung up.")


@contextmanager
def ending_with_client(receive: Receive, abort: Callable[[HttpError | None], None]) -> Iterator[None]:
    """Call `abort` as soon as the client hangs up, and in any case on leaving."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        abort(_hung_up())

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()
        abort(None)


class AnswerResponse(Response):
    def __init__(self, answer: Answer) -> None:
        super().__init__()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ending_with_client(receive, self._answer.call.abort):
            if not self._answer.view.body.stream:
                await Response(await self._answer.whole(), media_type=JsonResponse.media_type)(scope, receive, send)
                return
            if self._answer.call.choices[0].request.grammar is not None:
                await self._answer.call.peek()  # a grammar that does not compile gets a status of its own
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            async for events in self._answer.stream():
                await send({"type": "http.response.body", "body": events, "more_body": True})
            await send({"type": "http.response.body"})
