"""What chat, completions and responses each say about the one generation path."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from json.encoder import encode_basestring_ascii
from typing import Any, ClassVar

from pydantic_core import to_json

from inflight.engine.frontend.frontend import Frontend
from inflight.engine.outputs import Output
from inflight.errors import InflightError
from inflight.scheduler.request import Timings
from inflight.server.bodies import GenerationBody
from inflight.server.conversation import Chat
from inflight.server.errors import Json, error_body

LEAST_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks; OpenAI's does too


def encode(value: Any) -> bytes:
    """JSON in ASCII, since some clients split lines on U+2028 and its like.

    An iterator is written as a list, an item at a time. A large answer is given so, since it then takes little memory
    and lets other threads run.
    """
    return to_json(value, ensure_ascii=True, inf_nan_mode="null")


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def finite(logprob: float) -> float:
    return logprob if logprob > LEAST_LOGPROB else LEAST_LOGPROB


def token_name(spelling: bytes) -> str:
    """A token as text. Part of a character is written as OpenAI does, so that tokens stay distinct."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class View(ABC):
    """One request in one route's terms. Its constructor sets `prompts` and `params`, perhaps in another thread."""

    body_type: ClassVar[type[GenerationBody]]
    id_prefix: ClassVar[str]
    prompts: list[list[int]]
    params: Json  # arguments of SamplingParams, beside those that every route has
    echoes = False  # whether the answer repeats the prompts

    def __init__(self, body: Any, model: str, frontend: Frontend, chat: Chat) -> None:
        self.body = body
        self.model = model
        self.frontend = frontend
        self.id = new_id(self.id_prefix)
        self.created = int(time.time())
        self.generated = self.cached = self.finished = 0
        self.timings: Timings | None = None  # of the choice that finished last

    def count(self, delta: Output) -> None:
        self.generated += len(delta.token_ids)
        if delta.finish_reason:
            self.finished += 1
            self.timings = delta.timings
            if delta.index % self.body.n == 0:  # a prompt counts once
                self.cached += delta.cached_tokens

    @abstractmethod
    def whole(self, outputs: list[Output]) -> Json:
        """The unstreamed answer."""

    @abstractmethod
    def events(self, delta: Output) -> bytes:
        """The server-sent events that tell `delta`."""

    @abstractmethod
    def failure(self, error: InflightError) -> bytes:
        """The event that ends a stream which failed."""


class ChoicesView(View):
    """The shape that chat and completions share."""

    object_names: ClassVar[tuple[str, str]]  # of an answer and of a chunk

    def __init__(self, body: Any, model: str, frontend: Frontend, chat: Chat) -> None:
        super().__init__(body, model, frontend, chat)
        self._frames: dict[int, tuple[bytes, bytes]] = {}  # by choice

    @abstractmethod
    def choice(self, delta: Output, streamed: bool) -> Json: ...

    def is_verbatim(self, index: int) -> bool:
        """Whether the rest of a choice that has begun is passed on as it is."""
        return True

    def whole(self, outputs: list[Output]) -> Json:
        choices = (self.choice(output, False) for output in outputs)
        return self._envelope(False, choices) | {"usage": self._usage(), "timings": self.timings}

    def events(self, delta: Output) -> bytes:
        if (frame := self._frames.get(delta.index)) and not delta.finish_reason:  # nearly every token's way
            return encode_basestring_ascii(delta.text).encode().join(frame)
        chunk, options = self._envelope(True, [self.choice(delta, True)]), self.body.stream_options
        if options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        elif not delta.finish_reason and self.params["logprobs"] is None and self.is_verbatim(delta.index):
            self._frames[delta.index] = self._frame(delta.index)
        if not delta.finish_reason or self.finished < len(self.prompts) * self.body.n:
            return b"data: %b\n\n" % encode(chunk)
        chunk["timings"] = self.timings
        totals = [chunk | {"choices": [], "usage": self._usage()}] if options.include_usage else []
        return b"".join(b"data: %b\n\n" % encode(each) for each in (chunk, *totals)) + b"data: [DONE]\n\n"

    def failure(self, error: InflightError) -> bytes:
        return b"data: %b\n\n" % encode(error_body(error))

    def _frame(self, index: int) -> tuple[bytes, bytes]:
        """The bytes before and after the text in a chunk of this choice."""
        chunk = self._envelope(True, [self.choice(Output(index, (), "<text>"), True)])
        head, _, tail = encode(chunk).rpartition(b'"<text>"')
        return b"data: " + head, tail + b"\n\n"

    def _envelope(self, streamed: bool, choices: Iterable[Json]) -> Json:
        name = self.object_names[streamed]
        return {"id": self.id, "object": name, "created": self.created, "model": self.model, "choices": choices}

    def _usage(self) -> Json:
        prompt_tokens = sum(map(len, self.prompts))
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self.generated,
            "total_tokens": prompt_tokens + self.generated,
            "prompt_tokens_details": {"cached_tokens": self.cached},
        }
