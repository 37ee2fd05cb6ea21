"""What a protocol implements for a route that generates: how it reads a request, and how it writes the answer."""

import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from inflight.engine.outputs import Output
from inflight.errors import InflightError
from inflight.scheduler.request import Timings
from inflight.server.common.bodies import GenerationBody
from inflight.server.common.conversation import Chat, Turn
from inflight.server.http import Json, new_id


class View(ABC):
    """One request in one route's terms. Its constructor sets `prompts` and `params`, perhaps in another thread."""

    body_type: ClassVar[type[GenerationBody]]
    id_prefix: ClassVar[str]
    prompts: list[list[int]]
    params: Json  # arguments of SamplingParams, beside those that every route has
    echoes = False  # whether the answer repeats the prompts
    turn: Turn | None = None  # of a conversation

    def __init__(self, body: Any, model: str, chat: Chat) -> None:
        self.body = body
        self.model = model
        self.frontend = chat.frontend
        self.id = new_id(self.id_prefix)
        self.created = int(time.time())
        self.generated = self.cached = self.finished = 0
        self.timings: Timings | None = None  # of the choice that finished last

    def ask(self, turn: Turn, max_tokens: int | None) -> Turn:
        self.prompts = [self.frontend.encode(turn.text, special_tokens=False)]
        self.turn, self.params = turn, turn.constraint | {"max_tokens": max_tokens}
        return turn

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
        """The server-sent events for `delta`."""

    @abstractmethod
    def failure(self, error: InflightError) -> bytes:
        """The event that ends a stream which failed."""
