"""What every route works with: the engine, the settings and the metrics, and the checks before a request is queued."""

import hashlib
import time
from dataclasses import replace
from functools import cache
from typing import TypeVar

from inflight.engine.async_engine import AsyncCall, AsyncEngine
from inflight.engine.frontend.choice import Choice
from inflight.engine.frontend.frontend import RequestOptions
from inflight.engine.outputs import answer_bytes
from inflight.errors import RequestError
from inflight.server.common.bodies import GenerationBody, ModelBody, QueuedBody, StructuredBody
from inflight.server.common.conversation import Chat
from inflight.server.common.view import View
from inflight.server.errors import HttpError
from inflight.server.http import Caller, encode
from inflight.server.metrics import Metrics
from inflight.server.settings import ServerSettings
from inflight.settings import flag

B = TypeVar("B", bound=ModelBody)
MAX_CHARACTERS = 500_000  # evaluations tokenize documents longer than the context, and then cut them
MAX_BIASES = 1 << 20  # each is applied in every step


class Service:
    def __init__(self, engine: AsyncEngine, settings: ServerSettings) -> None:
        self.engine = engine
        self.settings = settings
        self._chat_of = cache(lambda frontend: Chat(frontend, self._check_schemas))
        self._chat_of(engine.frontend)  # an adapter's template is probed when it is first asked for
        self.metrics = Metrics(engine, settings.model_names[0])
        self.started = int(time.time())

    def parse(self, kind: type[B], raw: bytes) -> B:
        body = kind.parse(raw)
        if body.model:
            self.check_model(body.model)
        if isinstance(body, StructuredBody):
            for schema in body.constraint.values():
                self._check_schemas(schema)
        return body

    def check_model(self, name: str) -> None:
        if name not in (names := self.settings.model_names):
            message = f"The model {name!r:.200} does not exist here. This server has: {', '.join(names):.2000}."
            raise HttpError(404, message, "model", "model_not_found")

    def chat(self, body: ModelBody) -> Chat:
        """Of the adapter that the body names, or of the model."""
        frontend = self.engine.frontend
        return self._chat_of(frontend.of_adapters.get(body.model or "", frontend))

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

    def check_length(self, length: int, unit: str) -> None:
        frontend = self.engine.frontend
        if length > (limit := max(MAX_CHARACTERS, frontend.limits.max_seq_len * frontend.tokenizer.longest_token)):
            raise RequestError(f"The input has {length} {unit}, and the limit is {limit}.", "prompt", "limit_exceeded")

    def tokenize(self, text: str, special_tokens: bool = False) -> list[int]:
        """A text that may be longer than the context."""
        frontend = self.engine.frontend
        self.check_length(len(text), "characters")
        if frontend.tokenizer.surely_longer(text, limit := max(MAX_CHARACTERS, frontend.limits.max_seq_len)):
            raise RequestError(f"The input passes the limit of {limit} tokens.", "prompt", "limit_exceeded")
        return frontend.tokenizer.encode(text, special_tokens)

    def prepare(self, kind: type[View], raw: bytes, caller: Caller) -> tuple[View, list[Choice]]:
        body = self.parse(kind.body_type, raw)
        self._check_limits(body)
        view = kind(body, body.model or self.settings.model_names[0], self.chat(body))
        params = replace(body.sampling, **view.params)
        prompt_tokens = params.n * sum(map(len, view.prompts))
        self.check_limit("max_request_tokens", prompt_tokens, "The number of prompt tokens times n", "prompt")
        if view.echoes:
            size = answer_bytes(prompt_tokens, params.prompt_logprobs)
            self.check_limit("max_answer_bytes", size, "The size in bytes of the echoed prompts", "echo")
        options, finder = self.request_options(body, caller, view.id), view.turn.answer_finder if view.turn else None
        return view, view.frontend.choices(view.prompts, params, options, answer_finder=finder)

    def _check_schemas(self, schemas: object) -> None:
        self.check_limit("max_schema_bytes", len(encode(schemas)), "The schema's size in bytes", "response_format")

    def _check_limits(self, body: GenerationBody) -> None:
        params = body.sampling
        self.check_limit("max_n", params.n, "n", "n")
        self.check_limit("max_prompts", body.prompt_count() * params.n, "The number of prompts times n", "prompt")
        self.check_limit("max_stops", len(params.stop), "The number of stops", "stop")
        self.check_limit("max_stops", len(params.stop_token_ids), "The number of stop tokens", "stop_token_ids")
        self.check_limit("max_stop_length", max(map(len, params.stop), default=0), "A stop's length", "stop")
        self.check_limit("max_stops", len(params.bad_words), "The number of bad words", "bad_words")
        self.check_limit("max_stop_length", max(map(len, params.bad_words), default=0), "A word's length", "bad_words")
        for name in ("logit_bias", "allowed_token_ids"):
            if len(getattr(params, name)) * body.prompt_count() * params.n > MAX_BIASES:
                message = f"The entries of {name}, times prompts and n, pass the limit of {MAX_BIASES}."
                raise RequestError(message, name, "limit_exceeded")

    def request_options(self, body: QueuedBody, caller: Caller, answer_id: str) -> RequestOptions:
        # Of several keys, each is one tenant, or its holder could take more than its share by making up users.
        user = "user-" + _digest(body.user)[:12] if body.user and len(self.settings.api_key) <= 1 else ""
        return RequestOptions(
            priority=body.priority,
            tenant=user or caller.key_name,
            call=answer_id,
            cache_salt=caller.key_name + (body.cache_salt and ":" + _digest(body.cache_salt)),
            target_ttft_ms=body.target_ttft_ms,
            tags={"answer_id": answer_id, "request_id": caller.request_id},
        )


def _digest(text: str) -> str:
    """Bounded, and fit for a log whatever the text says."""
    return hashlib.sha256(text.encode()).hexdigest()
