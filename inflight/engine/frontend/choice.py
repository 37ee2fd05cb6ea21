"""One sequence as its caller sees it: the engine's tokens become text, up to a stop string."""

import codecs
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence

from inflight.engine.frontend.tokenizer import Tokenizer
from inflight.engine.outputs import Output, TokenLogprob
from inflight.scheduler.request import Logprob, Request, Update

# Is given a text piece by piece. Says whether the answer has begun behind the thinking, and how many of the last bytes
# belong to the answer, or may yet.
FindAnswer = Callable[[bytes], tuple[bool, int]]


class Stops:
    """Finds stop strings. It works on UTF-8, in which a match of bytes is a match of characters."""

    def __init__(self, stops: Sequence[str], answer_finder: Callable[[], FindAnswer] | None = None) -> None:
        self.answer_finder = answer_finder
        self._stops = sorted(stop.encode(errors="surrogatepass") for stop in stops)

    def first(self, text: bytes, start: int) -> tuple[int, bytes] | None:
        return min(((at, stop) for stop in self._stops if (at := text.find(stop, start)) >= 0), default=None)

    def safe_length(self, text: bytes) -> int:
        """How much of `text` cannot be part of a stop, whatever follows."""
        for start in range(len(text)):
            tail = text[start:]
            nearest = bisect_left(self._stops, tail)
            if nearest < len(self._stops) and self._stops[nearest].startswith(tail):
                return start
        return len(text)


class Choice:
    """Takes a sequence's updates a token at a time, so the answer is the same however they were grouped.

    A token that may begin a stop string is held back whole, with its logprob, until that is settled.
    """

    def __init__(self, index: int, request: Request, tokenizer: Tokenizer | None, stops: Stops | None) -> None:
        self.index = index
        self.request = request
        self.restarts = 0
        self._tokenizer = tokenizer
        self._stops = stops
        self._begin()

    def restart(self) -> None:
        """Forget every token, since the request is to run again."""
        self.restarts += 1
        self._begin()

    def _begin(self) -> None:
        self.stopped = b""  # by this stop string: the loop must be told, and what it sends meanwhile is dropped
        self.first_token_time: float | None = None  # by time.monotonic
        self.tokens_taken = 0
        tokenizer = self._tokenizer
        self._opens_text = tokenizer is not None and not any(tokenizer.pieces[each] for each in self.request.prompt)
        self._held: deque[tuple[int, bytes, Logprob | None]] = deque()
        self._held_text = b""
        self._find_answer = self._stops.answer_finder() if self._stops and self._stops.answer_finder else None
        self._answer_bytes = self._cached_tokens = 0
        self._unfinished = b""  # the first bytes of a character

    def absorb(self, update: Update) -> Output:
        """What can now be given to the caller."""
        delta = Output(self.index, self.request.prompt, "", [], [], update.prompt_logprobs)
        if self.first_token_time is None:
            self.first_token_time, self._cached_tokens = time.monotonic(), update.cached_tokens
        delta.cached_tokens = self._cached_tokens
        for position, token in enumerate(update.tokens):
            if not self.stopped:
                self._take(delta, token, update.logprobs[position] if update.logprobs else None)
        if update.finish_reason:
            self._release_all(delta, len(self._held_text))
            delta.text += self._unfinished.decode(errors="replace")
            delta.finish_reason = "stop" if self.stopped else update.finish_reason
            delta.stop_string = self.stopped.decode(errors="replace")
            delta.cached_tokens, delta.timings, delta.vector = update.cached_tokens, update.timings, update.vector
        return delta

    def _take(self, delta: Output, token: int, logprob: Logprob | None) -> None:
        self.tokens_taken += 1
        piece = self._piece(token)
        if self._stops is None:
            self._release(delta, token, piece, logprob)
            return
        self._held.append((token, piece, logprob))
        self._held_text += piece
        self._answer_bytes += len(piece)
        if self._find_answer:
            begun, self._answer_bytes = self._find_answer(piece)
            self._find_answer = None if begun else self._find_answer
        safe = max(0, len(self._held_text) - self._answer_bytes)
        if self.tokens_taken <= self.request.params.min_tokens:
            safe = len(self._held_text)
        elif not self._find_answer:
            if found := self._stops.first(self._held_text, safe):
                at, self.stopped = found
                self._release_all(delta, at + len(self.stopped) * self.request.params.include_stop_str_in_output)
                return
            safe += self._stops.safe_length(self._held_text[safe:])
        while self._held and (length := len(self._held[0][1])) <= safe:
            self._release(delta, *self._held.popleft())
            self._held_text, safe = self._held_text[length:], safe - length

    def _piece(self, token: int) -> bytes:
        params = self.request.params
        if self._tokenizer is None or (token in self.request.stop_token_ids and not params.include_stop_str_in_output):
            return b""
        piece = self._tokenizer.pieces[token]
        if not piece and not params.skip_special_tokens:
            return self._tokenizer.spelling(token)
        if self._opens_text and piece:
            self._opens_text = False
            return self._tokenizer.opening_piece(token)
        return piece

    def _release_all(self, delta: Output, length: int) -> None:
        """Give out every held token, but only `length` bytes of their text."""
        while self._held:
            token, piece, logprob = self._held.popleft()
            self._release(delta, token, piece[:length], logprob)
            length = max(0, length - len(piece))

    def _release(self, delta: Output, token: int, piece: bytes, logprob: Logprob | None) -> None:
        pending = self._unfinished + piece
        text, used = codecs.utf_8_decode(pending, "replace", False)
        self._unfinished = pending[used:]
        delta.text += text
        delta.token_ids.append(token)
        if logprob is not None:
            delta.logprobs.append(TokenLogprob(token, piece, *logprob))
