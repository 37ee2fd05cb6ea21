"""What routes are made of: their declaration, their caller, JSON responses, and watching for a hang-up."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive

from inflight.errors import InflightError
from inflight.server.errors import HttpError, hung_up, status_of

Json = dict[str, Any]
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class Route(NamedTuple):
    method: str
    path: str  # in Starlette's notation
    handler: Callable[[Request], Awaitable[Response | Json]]
    body: type[BaseModel] | None = None  # for /openapi.json. The handler parses it, a large one off the event loop
    # The response to any error at this path, the guard's too. By default it is OpenAI's.
    on_error: Callable[[InflightError], Response] | None = None

    @property
    def methods(self) -> tuple[str, ...]:
        return ("GET", "HEAD") if self.method == "GET" else (self.method,)


class Caller(NamedTuple):
    """A handler finds it in `request.scope["caller"]`."""

    request_id: str
    key_name: str  # stands for the caller's API key; empty on a server without keys
    arrival: float  # by time.monotonic


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def encode(value: Any) -> bytes:
    """JSON in ASCII, since some clients split lines on U+2028 and its like.

    An iterator is written as a list, an item at a time. Give a large answer as one: it then takes little memory, and
    lets other threads run.
    """
    return to_json(value, ensure_ascii=True, inf_nan_mode="null")


def event(kind: str, /, **fields: Any) -> bytes:
    """A server-sent event that is named for its type."""
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({"type": kind, **fields}))


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encode(content)


def error_response(error: InflightError, body: Json) -> Response:
    """The status and headers are the same in every protocol."""
    return JsonResponse(body, status := status_of(error), _ERROR_HEADERS.get(status))


@contextmanager
def ending_with_client(receive: Receive, abort: Callable[[HttpError | None], None]) -> Iterator[None]:
    """Call `abort` as soon as the client hangs up, and in any case on leaving."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        abort(hung_up())

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()
        abort(None)
