"""The shape of an answer that chat and completions share: a list of choices, whole or in chunks."""

import itertools
from abc import abstractmethod
from collections.abc import Iterable
from json.encoder import encode_basestring_ascii
from typing import Any, ClassVar

from pydantic import Field

from inflight.engine.outputs import Output
from inflight.errors import InflightError, RequestError
from inflight.params import MAX_LOGPROBS
from inflight.scheduler.request import Logprob
from inflight.server.common.conversation import Chat
from inflight.server.common.view import View
from inflight.server.http import Json, encode
from inflight.server.openai.bodies import OpenAIBody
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


class ChoicesBody(OpenAIBody):
    max_completion_tokens: int | None = Field(None, ge=1)
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    return_token_ids: bool = False


class ChoicesView(View):
    object_names: ClassVar[tuple[str, str]]  # of an answer and of a chunk

    def __init__(self, body: Any, model: str, chat: Chat) -> None:
        super().__init__(body, model, chat)
        self._frames: dict[int, tuple[bytes, bytes]] = {}  # by choice
        if body.stream and body.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed.", "prompt_logprobs")
        self.echoes = body.return_token_ids or body.prompt_logprobs is not None
        self._is_first_chunk = True

    @abstractmethod
    def choice(self, delta: Output, streamed: bool) -> Json: ...

    def is_verbatim(self, index: int) -> bool:
        """Whether the rest of a choice that has begun is passed on as it is."""
        return True

    def about_prompt(self, delta: Output) -> Json:
        """For the top level of an answer, or of a stream's first chunk."""
        return {}

    def whole(self, outputs: list[Output]) -> Json:
        choices = (self.choice(output, False) for output in outputs)
        totals = {"usage": self._usage(), "timings": self.timings}
        return self._envelope(False, choices) | totals | self.about_prompt(outputs[0])

    def events(self, delta: Output) -> bytes:
        if (frame := self._frames.get(delta.index)) and not delta.finish_reason:  # the path of most tokens
            return encode_basestring_ascii(delta.text).encode().join(frame)
        chunk, options = self._envelope(True, [self.choice(delta, True)]), self.body.stream_options
        if self._is_first_chunk:
            self._is_first_chunk, chunk = False, chunk | self.about_prompt(delta)
        is_text = self.params["logprobs"] is None and not self.body.return_token_ids
        if options.continuous_usage_stats and options.include_usage:
            chunk["usage"] = self._usage()
        elif not delta.finish_reason and is_text and self.is_verbatim(delta.index):
            self._frames[delta.index] = self._frame(delta.index)
        if not delta.finish_reason or self.finished < len(self.prompts) * self.body.n:
            return b"data: %b\n\n" % encode(chunk)
        chunk["timings"] = self.timings
        totals = [chunk | {"choices": [], "usage": self._usage()}] if options.include_usage else []
        return b"".join(b"data: %b\n\n" % encode(each) for each in (chunk, *totals)) + b"data: [DONE]\n\n"

    def failure(self, error: InflightError) -> bytes:
        return b"data: %b\n\n" % encode(error_body(error))

    def _ids(self, delta: Output) -> Json:
        return {"token_ids": delta.token_ids} if self.body.return_token_ids else {}

    def _prompt_report(self, delta: Output) -> Json:
        """In vLLM's form. Nothing precedes the first token, so it has no logprob."""
        report: Json = {"prompt_token_ids": delta.prompt_token_ids} if self.body.return_token_ids else {}
        if self.body.prompt_logprobs is not None:
            rows = map(self._ranked, delta.prompt_token_ids[1:], delta.prompt_logprobs)
            report["prompt_logprobs"] = itertools.chain([None], rows)
        return report

    def _ranked(self, own: int, logprob: Logprob) -> Json:
        """A token's rank is known only if it is among the likeliest."""
        top, spelling = logprob.top[: self.body.prompt_logprobs], self.frontend.tokenizer.spelling
        ranks = {token: rank for rank, (token, _) in enumerate(top, 1)}
        return {
            str(token): {
                "logprob": finite(value),
                "rank": ranks.get(token),
                "decoded_token": token_name(spelling(token)),
            }
            for token, value in ((own, logprob.value), *top)
        }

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
