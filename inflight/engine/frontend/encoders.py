"""An encoder's side of the frontend: texts become whole requests, and their vectors become embeddings or a ranking."""

import math
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from numbers import Integral
from typing import Literal, NamedTuple, get_args

from inflight.engine.frontend.choice import Choice
from inflight.engine.frontend.frontend import Frontend, Prompt, RequestOptions, is_empty, listed
from inflight.engine.outputs import Output
from inflight.errors import RequestError
from inflight.models.checkpoints.head import Head
from inflight.params import check_number

Overflow = Literal["refuse", "truncate", "split"]  # what becomes of an input that is longer than the window


class Embedding(NamedTuple):
    input: int
    window: int  # 0, unless the input was split
    vector: Sequence[float]


class Ranked(NamedTuple):
    document: int
    score: float


class Window(NamedTuple):
    input: int
    number: int
    tokens: list[int]
    pair_start: int = 0


@dataclass(frozen=True)
class Encoding:
    """The sequences of one call, and how to read their outputs."""

    windows: list[Window]
    choices: list[Choice]
    head: Head
    most: int | None  # dimensions of an embedding, or documents in a ranking

    def embeddings(self, outputs: Iterable[Output]) -> list[Embedding]:
        return sorted(Embedding(*self.windows[each.index][:2], self._shortened(each.vector)) for each in outputs)

    def ranking(self, outputs: Iterable[Output]) -> list[Ranked]:
        """Best first. A document that was split is as good as its best window."""
        rising = sorted(outputs, key=lambda each: each.vector[0])
        best = {self.windows[each.index].input: each.vector[0] for each in rising}
        return sorted(map(Ranked._make, best.items()), key=lambda each: (-each.score, each.document))[: self.most]

    def _shortened(self, vector: Sequence[float]) -> Sequence[float]:
        if self.most is None or self.most >= len(vector):
            return vector
        length = math.hypot(*vector[: self.most]) if self.head.normalizes else 1
        return array("f", (value / (length or 1) for value in vector[: self.most]))


class EncoderFrontend:
    """Prepares one call. Every input is checked before any runs. `window` narrows the model's own.

    `check_size` is called with the numbers of windows and tokens so far, and may raise.
    """

    def __init__(
        self,
        frontend: Frontend,
        overflow: Overflow,
        options: RequestOptions | None = None,
        window: int | None = None,
        check_size: Callable[[int, int], None] = lambda windows, tokens: None,
    ) -> None:
        if overflow not in get_args(Overflow):
            raise RequestError(f"overflow must be refuse, truncate or split, not {overflow!r:.40}.", "overflow")
        self._frontend, self._overflow, self._options = frontend, overflow, options or RequestOptions()
        self._window = min(window or frontend.limits.max_seq_len, frontend.limits.max_seq_len)
        self._check_size = check_size
        self._windows: list[Window] = []
        self._token_count = 0

    def embed(self, inputs: Prompt | Sequence[Prompt], dimensions: int | None) -> Encoding:
        self._frontend.require("embed")
        if dimensions is not None:
            check_number("dimensions", dimensions, Integral, 1, self._frontend.config.width)
        opening, closing = self._frame
        room = self._room(opening + closing)
        for index, given in enumerate(listed(inputs)):
            if is_empty(given):
                raise RequestError(f"Input {index} is empty.", "input")
            tokens = self._tokens(given) if isinstance(given, str) else iter(self._unframed(given, index))
            parts = self._parts(tokens, room, f"input {index}", "input")
            for number, part in enumerate(parts):
                self._add(Window(index, number, opening + part + closing))
        return self._encoding(dimensions)

    def rerank(self, query: str, documents: Sequence[str], top_n: int | None) -> Encoding:
        self._frontend.require("rerank")
        if top_n is not None:
            check_number("top_n", top_n, Integral, 1, math.inf)
        if isinstance(documents, str) or not all(isinstance(text, str) for text in (query, *documents)):
            raise RequestError("The query must be a text, and documents a list of texts.", "documents")
        if not query:
            raise RequestError("The query is empty.", "query")
        opening, between, closing, typed = self._pair_frame
        room, asked = self._room(opening + between + closing), list(islice(self._tokens(query), 2 * self._window))
        for index, document in enumerate(documents):
            rest = self._tokens(document)
            tokens, kept = list(islice(rest, 2 * self._window)), len(asked)
            if self._overflow == "truncate":  # the longer text loses tokens first, as in transformers
                kept = min(kept, max(room - len(tokens), (room + (kept > len(tokens))) // 2))
            elif self._overflow == "split" and kept > max(room - len(tokens), room // 2):
                raise RequestError("The query takes over half of the window, and is never split: shorten it.", "query")
            parts = self._parts(chain(tokens, rest), room - kept, f"the query with document {index}", "documents")
            first = opening + asked[:kept] + between
            for number, part in enumerate(parts):
                self._add(Window(index, number, first + part + closing, typed * len(first)))
        return self._encoding(top_n)

    @property
    def _head(self) -> Head:
        assert self._frontend.config.head
        return self._frontend.config.head

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The special tokens before and after one text."""
        single = self._frontend.tokenizer.pretrained.backend_tokenizer.encode("a")
        own = [at for at, text in enumerate(single.sequence_ids) if text == 0]
        return single.ids[: own[0]], single.ids[own[-1] + 1 :]

    @cached_property
    def _pair_frame(self) -> tuple[list[int], list[int], list[int], bool]:
        """The special tokens before, between and after two texts, and whether the second has a type of its own."""
        pair = self._frontend.tokenizer.pretrained.backend_tokenizer.encode("a", "a")
        first, second = ([at for at, text in enumerate(pair.sequence_ids) if text == which] for which in (0, 1))
        typed = any(pair.type_ids) and self._frontend.config.token_types > 1
        return pair.ids[: first[0]], pair.ids[first[-1] + 1 : second[0]], pair.ids[second[-1] + 1 :], typed

    def _room(self, special_tokens: list[int]) -> int:
        if (room := self._window - len(special_tokens)) < 1:
            raise RequestError(f"A window of {self._window} tokens has no room for text beside its special tokens.")
        return room

    def _tokens(self, text: str) -> Iterator[int]:
        """Lazily, so that unless it is to be split, a huge text is read only until it has overflowed."""
        slices = self._frontend.tokenizer.encode_in_slices(text.lower() if self._head.lower_case else text)
        return chain.from_iterable(slices)

    def _unframed(self, given: Sequence[int], index: int) -> list[int]:
        """The special tokens tell this model's ids from another tokenizer's, which would give a meaningless vector."""
        opening, closing = self._frame
        tokens = self._frontend.checked_tokens(given, "input")
        inner = tokens[len(opening) : len(tokens) - len(closing)]
        if tokens != opening + inner + closing:
            raise RequestError(
                f"Input {index} is not in this model's token ids, which begin with {opening} and end with {closing}. "
                "Send text; with LangChain, set check_embedding_ctx_length=False.",
                "input",
            )
        return inner

    def _parts(self, tokens: Iterator[int], room: int, what: str, param: str) -> Iterator[list[int]]:
        part = list(islice(tokens, max(room, 0)))
        if self._overflow == "refuse" and (excess := len(list(islice(tokens, 16 * self._window))) - min(room, 0)):
            raise RequestError(
                f"This model's maximum context length is {self._window} tokens, and {what} has at least "
                f"{self._window + excess}. Shorten it, or set overflow to 'truncate' or 'split'.",
                param,
                "context_length_exceeded",
            )
        yield part
        while self._overflow == "split" and (part := list(islice(tokens, room))):
            yield part

    def _add(self, window: Window) -> None:
        self._windows.append(window)
        self._token_count += len(window.tokens)
        self._check_size(len(self._windows), self._token_count)

    def _encoding(self, most: int | None) -> Encoding:
        choice, windows = self._frontend.encoder_choice, self._windows
        choices = [choice(index, each.tokens, each.pair_start, self._options) for index, each in enumerate(windows)]
        return Encoding(windows, choices, self._head, most)
