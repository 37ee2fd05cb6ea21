"""The one generation path, free of any web framework: a body is admitted, generated for, and told by its view."""

import hashlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from inflight.engine.async_engine import AsyncCall, AsyncEngine
from inflight.engine.frontend.choice import Choice
from inflight.engine.frontend.frontend import RequestOptions
from inflight.engine.outputs import Output, answer_bytes
from inflight.errors import RequestError
from inflight.params import SamplingParams
from inflight.server.bodies import GenerationBody, ModelBody, QueuedBody, SamplingBody
from inflight.server.conversation import Chat
from inflight.server.errors import HttpError, as_told
from inflight.server.metrics import Metrics
from inflight.server.settings import ServerSettings
from inflight.server.view import View, encode
from inflight.settings import flag

B = TypeVar("B", bound=ModelBody)
MAX_BIASES = 1 << 20  # each is applied in every step


@dataclass(frozen=True)
class Caller:
    request_id: str
    key_name: str  # stands for the caller's API key; empty on a server without keys
    arrival: float  # by time.monotonic


class Answer:
    """A request under way."""

    def __init__(self, view: View, call: AsyncCall, caller: Caller, service: "Service") -> None:
        self.view = view
        self.call = call
        self._arrival = caller.arrival
        self._metrics, self._off_loop = service.metrics, service.engine.off_loop

    async def whole(self) -> bytes:
        outputs: dict[int, Output] = {}
        while batch := await self.call.read(whole=True):
            for output in batch:
                self._count(output)
                outputs[output.index] = output
        ordered = [outputs[index] for index in sorted(outputs)]
        return await self._off_loop(sum(map(_effort, ordered)), lambda: encode(self.view.whole(ordered)))

    async def stream(self) -> AsyncIterator[bytes]:
        try:
            while batch := await self.call.read():
                events: list[bytes] = []
                for delta in batch:
                    self._count(delta)
                    if delta.prompt_logprobs or len(delta.logprobs) > 1:
                        yield b"".join(
                            [*events, await self._off_loop(_effort(delta), partial(self.view.events, delta))]
                        )
                        events = []
                    else:
                        events.append(self.view.events(delta))
                if events:
                    yield b"".join(events)
        except Exception as error:
            yield self.view.failure(as_told(error))

    def _count(self, delta: Output) -> None:
        self.view.count(delta)
        if delta.finish_reason:
            self._metrics.finished(self._arrival, self.call.choices[delta.index], delta)


class Service:
    def __init__(self, engine: AsyncEngine, settings: ServerSettings) -> None:
        self.engine = engine
        self.settings = settings
        self.chat = Chat(engine.frontend)
        self.metrics = Metrics(engine, settings.model_names[0])
        self.started = int(time.time())

    def parse(self, kind: type[B], raw: bytes) -> B:
        body = kind.parse(raw)
        if body.model:
            self.check_model(body.model)
        return body

    def check_model(self, name: str) -> None:
        if name not in (names := self.settings.model_names):
            message = f"The model {name!r:.200} does not exist here. This server has: {', '.join(names)}."
            raise HttpError(404, message, "model", "model_not_found")

    async def answer(self, kind: type[View], raw: bytes, caller: Caller) -> Answer:
        """Raises for a bad request, before anything has been sent."""
        view, choices = await self.engine.off_loop(len(raw), lambda: self._prepare(kind, raw, caller))
        return Answer(view, self.submit(choices), caller, self)

    def submit(self, choices: list[Choice]) -> AsyncCall:
        if self.engine.queue_is_full(self.settings.max_queue_size):
            message = f"The queue is full (--max-queue-size {self.settings.max_queue_size}). Try again shortly."
            raise HttpError(429, message, code="queue_full")
        return self.engine.submit(choices, self.settings.max_answer_bytes)

    def check_limit(self, setting: str, size: int, what: str, param: str) -> None:
        if size > (limit := getattr(self.settings, setting)):
            raise RequestError(
                f"{what} is {size}, and the limit is {limit} ({flag(setting)}).", param, "limit_exceeded"
            )

    def _prepare(self, kind: type[View], raw: bytes, caller: Caller) -> tuple[View, list[Choice]]:
        body, frontend = self.parse(kind.body_type, raw), self.engine.frontend
        self._check_limits(body)
        view = kind(body, body.model or self.settings.model_names[0], frontend, self.chat)
        given = {name: value for name in SamplingBody.model_fields if (value := getattr(body, name)) is not None}
        params = SamplingParams(**given | view.params)
        if schema := params.json_schema or params.regex or params.grammar:
            size = len(schema if isinstance(schema, str) else encode(schema))
            self.check_limit("max_schema_bytes", size, "The schema's size in bytes", "response_format")
        prompt_tokens = params.n * sum(map(len, view.prompts))
        self.check_limit("max_request_tokens", prompt_tokens, "The number of prompt tokens times n", "prompt")
        if view.echoes:
            size = answer_bytes(prompt_tokens, params.prompt_logprobs)
            self.check_limit("max_answer_bytes", size, "The size in bytes of the echoed prompts", "echo")
        return view, frontend.choices(view.prompts, params, request_options(body, caller, view.id))

    def _check_limits(self, body: GenerationBody) -> None:
        self.check_limit("max_n", body.n, "n", "n")
        self.check_limit("max_prompts", body.prompt_count() * max(body.n, 1), "The number of prompts times n", "prompt")
        self.check_limit("max_stops", len(body.stop), "The number of stops", "stop")
        self.check_limit("max_stops", len(body.stop_token_ids), "The number of stop tokens", "stop_token_ids")
        self.check_limit("max_stop_length", max(map(len, body.stop), default=0), "A stop's length", "stop")
        if len(body.logit_bias) * body.prompt_count() * body.n > MAX_BIASES:
            message = f"The entries of logit_bias, times prompts and n, pass the limit of {MAX_BIASES}."
            raise RequestError(message, "logit_bias", "limit_exceeded")


def _effort(output: Output) -> int:
    """What telling it costs, in bytes of input that would take as long to tokenize."""
    return 32 * (len(output.logprobs) + len(output.prompt_logprobs)) + len(output.token_ids)


def request_options(body: QueuedBody, caller: Caller, answer_id: str) -> RequestOptions:
    return RequestOptions(
        priority=body.priority,
        tenant=caller.key_name or (body.user and "user-" + _digest(body.user)[:12]),
        call=answer_id,
        cache_salt=caller.key_name + (body.cache_salt and ":" + _digest(body.cache_salt)),
        target_ttft_ms=body.target_ttft_ms,
        tags={"answer_id": answer_id, "request_id": caller.request_id},
    )


def _digest(text: str) -> str:
    """Bounded, and fit for a log whatever the text says."""
    return hashlib.sha256(text.encode()).hexdigest()
