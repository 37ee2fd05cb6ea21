"""The shape of an answer that chat and completions share: a list of choices, whole or in chunks."""

from abc import abstractmethod
from collections.abc import Iterable
from json.encoder import encode_basestring_ascii
from typing import Any, ClassVar

from inflight.engine.outputs import Output
from inflight.errors import InflightError
from inflight.server.common.conversation import Chat
from inflight.server.common.view import View
from inflight.server.http import Json, encode
from inflight.server.openai.errors import error_body

LEAST_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks; OpenAI's does too


def finite(logprob: float) -> float:
    return logprob if logprob > LEAST_LOGPROB else LEAST_LOGPROB


def token_name(spelling: bytes) -> str:
    """A token as text. Part of a character is written as OpenAI does, so that tokens stay distinct."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class ChoicesView(View):
    object_names: ClassVar[tuple[str, str]]  # of an answer and of a chunk

    def __init__(self, body: Any, model: str, chat: Chat) -> None:
        super().__init__(body, model, chat)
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
        if (frame := self._frames.get(delta.index)) and not delta.finish_reason:  # the path of most tokens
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
