"""POST /v1/completions."""

from collections.abc import Sequence
from typing import Any

from pydantic import SkipValidation

from inflight.engine.frontend.frontend import Prompt
from inflight.engine.outputs import Output, TokenLogprob
from inflight.errors import RequestError
from inflight.server.common.conversation import Chat
from inflight.server.http import Json
from inflight.server.openai.choices import ChoicesBody, ChoicesView, finite, token_name

DEFAULT_MAX_TOKENS = 16  # OpenAI's
Prompts = SkipValidation[str | list[int] | list[str] | list[list[int]]]  # see `listed_prompts`


def listed_prompts(given: Any, name: str) -> list[Prompt]:
    """The prompts of a field that takes text, token ids, or a list of either."""
    prompts = given if isinstance(given, list) and isinstance(given[0], str | list) else [given]
    if not set(map(type, prompts)) <= {str, list}:
        raise RequestError(f"{name} must be text, token ids, or a list of either.", name)
    return prompts


class CompletionBody(ChoicesBody):
    prompt: Prompts
    max_tokens: int | None = None
    echo: bool = False
    logprobs: int | None = None
    best_of: int = 1
    add_special_tokens: bool = True

    def prompt_count(self) -> int:
        return len(listed_prompts(self.prompt, "prompt"))


class CompletionView(ChoicesView):
    body_type = CompletionBody
    id_prefix = "cmpl-"
    object_names = ("text_completion", "text_completion")

    def __init__(self, body: CompletionBody, model: str, chat: Chat) -> None:
        super().__init__(body, model, chat)
        if body.best_of > body.sampling.n:
            raise RequestError("best_of is not supported: ask for n choices with logprobs, and pick one.", "best_of")
        given = listed_prompts(body.prompt, "prompt")
        self.prompts = [self.frontend.encode(prompt, body.add_special_tokens) for prompt in given]
        default_max_tokens = body.max_completion_tokens or max(DEFAULT_MAX_TOKENS, body.sampling.min_tokens)
        alternatives = body.prompt_logprobs, body.logprobs if body.echo else None
        self.params = body.constraint | {
            "max_tokens": default_max_tokens if body.max_tokens is None else body.max_tokens,
            "logprobs": body.logprobs,
            "prompt_logprobs": max((each for each in alternatives if each is not None), default=None),
        }
        if body.logprobs is not None:
            self._spelling = self.frontend.tokenizer.spelling
        self.echoes |= body.echo
        self._echoes = [it if isinstance(it, str) else self.frontend.tokenizer.decode(it) for it in given if body.echo]
        self._offsets: dict[int, int] = {}  # by choice: the characters that its logprobs have covered
        self._begun: set[int] = set()

    def choice(self, delta: Output, streamed: bool) -> Json:
        text, is_first = delta.text, delta.index not in self._begun
        self._begun.add(delta.index)
        if echoes := self.body.echo and is_first:
            text = self._echoes[delta.index // self.body.n] + text
        logprobs = None if self.body.logprobs is None else self._logprobs(delta, echoes)
        choice = {"index": delta.index, "text": text, "logprobs": logprobs, "finish_reason": delta.finish_reason}
        return choice | self._ids(delta) | (self._prompt_report(delta) if is_first else {})

    def _logprobs(self, delta: Output, echoes: bool) -> Json:
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        if echoes:
            echo = self._echoes[delta.index // self.body.n]
            scores = [(0.0, ()), *delta.prompt_logprobs]
            rows = zip(delta.prompt_token_ids, self._shares(delta.prompt_token_ids, echo), scores, strict=True)
            self._extend(table, delta.index, [TokenLogprob(token, text, *score) for token, text, score in rows])
            table["token_logprobs"][0] = table["top_logprobs"][0] = None  # nothing precedes the first token
            self._offsets[delta.index] = len(echo)
        self._extend(table, delta.index, delta.logprobs)
        return table

    def _shares(self, prompt: Sequence[int], echo: str) -> list[bytes]:
        """Each token's share of the echoed text, which lacks what the tokenizer added: BOS, or a first space."""
        text, start, shares = echo.encode(), 0, []
        for spelling in map(self._spelling, prompt):
            share = next(it for it in (spelling, spelling.removeprefix(b" "), b"") if text.startswith(it, start))
            shares.append(share)
            start += len(share)
        return shares

    def _extend(self, table: Json, index: int, logprobs: Sequence[TokenLogprob]) -> None:
        spelling, offset = self._spelling, self._offsets.get(index, 0)
        for chosen in logprobs:
            table["tokens"].append(token_name(spelling(chosen.token)))
            table["token_logprobs"].append(finite(chosen.value))
            top: dict[str, float] = {}
            for token, value in (*chosen.top[: self.body.logprobs], (chosen.token, chosen.value)):
                top.setdefault(token_name(spelling(token)), finite(value))
            table["top_logprobs"].append(top)
            table["text_offset"].append(offset)
            offset += sum(byte & 0xC0 != 0x80 for byte in chosen.text)  # the bytes that begin a character
        self._offsets[index] = offset
