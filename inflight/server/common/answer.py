"""A route that generates: its answer is sent whole or as a stream, and ends when its client hangs up."""

from collections.abc import AsyncIterator, Callable
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from inflight.engine.async_engine import AsyncCall
from inflight.engine.outputs import Output
from inflight.server.common.service import B, Service
from inflight.server.common.view import View
from inflight.server.errors import for_client
from inflight.server.http import Caller, Json, JsonResponse, Route, encode, ending_with_client

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the chunks back
]


def generation_route(service: Service, path: str, kind: type[View]) -> Route:
    async def generate(request: Request) -> Response:
        raw, caller = await request.body(), request.scope["caller"]
        view, choices = await service.engine.off_loop(len(raw), lambda: service.prepare(kind, raw, caller))
        return Answer(view, service.submit(choices), caller, service)

    return Route("POST", path, generate, kind.body_type)


def converting_route(service: Service, path: str, kind: type[B], work: Callable[[Service, B], Json]) -> Route:
    """A route that needs only the frontend."""

    async def convert(request: Request) -> Response:
        raw = await request.body()
        return await service.engine.off_loop(len(raw), lambda: JsonResponse(work(service, service.parse(kind, raw))))

    return Route("POST", path, convert, kind)


class Answer(Response):
    def __init__(self, view: View, call: AsyncCall, caller: Caller, service: Service) -> None:
        super().__init__()
        self._view = view
        self._call = call
        self._arrival = caller.arrival
        self._metrics, self._off_loop = service.metrics, service.engine.off_loop

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ending_with_client(receive, self._call.abort):
            if not self._view.body.stream:
                await Response(await self._whole(), media_type=JsonResponse.media_type)(scope, receive, send)
                return
            if self._call.choices[0].request.grammar is not None:
                await self._call.begun()  # so that a grammar that does not compile gets a 400, before any event
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            async for events in self._stream():
                await send({"type": "http.response.body", "body": events, "more_body": True})
            await send({"type": "http.response.body"})

    async def _whole(self) -> bytes:
        outputs: dict[int, Output] = {}
        while batch := await self._call.read(whole=True):
            for output in batch:
                self._count(output)
                outputs[output.index] = output
        ordered = [outputs[index] for index in sorted(outputs)]
        size = sum(_size(each) + self._view.echoes * len(each.prompt_token_ids) for each in ordered)
        return await self._off_loop(size, lambda: encode(self._view.whole(ordered)))

    async def _stream(self) -> AsyncIterator[bytes]:
        try:
            while batch := await self._call.read():
                events: list[bytes] = []
                for delta in batch:
                    self._count(delta)
                    if delta.prompt_logprobs or len(delta.logprobs) > 1:
                        yield b"".join([*events, await self._off_loop(_size(delta), partial(self._view.events, delta))])
                        events = []
                    else:
                        events.append(self._view.events(delta))
                if events:
                    yield b"".join(events)
        except Exception as error:
            yield self._view.failure(for_client(error))

    def _count(self, delta: Output) -> None:
        self._view.count(delta)
        if delta.finish_reason:
            self._metrics.finished(self._arrival, self._call.choices[delta.index], delta)


def _size(output: Output) -> int:
    """For `off_loop`: the bytes of input that would take as long to tokenize as this takes to format."""
    return 32 * (len(output.logprobs) + len(output.prompt_logprobs)) + len(output.token_ids)
