"""The prompts of one real run. They share prefixes as their rows do, but never with another run's prompts."""

import hashlib
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from inflight.bench.workloads.rows import WorkloadRow

Messages = list[Mapping[str, Any]]
# After a space, each is one token in the common tokenizers. So no tokenizer is needed to set a length.
_WORDS = """time year people way day man thing woman life child world school state family student group country problem
hand part place case week others system program question work number night point home water room mother area money
story fact month lot right study book eye job word business issue side kind head house service friend father power
hour game line end member law car city name team minute idea body back parent face level office door health person art
war history party result change morning reason girl moment air teacher force food music road table paper town light
land field plan class market death care role rate heart show leader voice wife mind price report view tax form event
model season tree star wall river box fire list""".split()  # noqa: SIM905
WORDS = [" " + word for word in _WORDS] * 2  # one for each byte
MARK_TOKENS = 4
FIRST_ID = 32  # synthetic ids start above the usual special tokens, and all 256 fit even a toy vocabulary


class Prompts:
    def __init__(self) -> None:
        self._salt = secrets.token_hex(8)
        self._mark = self._draw("mark", MARK_TOKENS)

    def synthetic_ids(self, row: WorkloadRow) -> list[int]:
        return _ids(self._synthetic(row))

    def synthetic_text(self, row: WorkloadRow, less: int = 0) -> str:
        """Shorter by `less` tokens, which a chat template will put in their place."""
        drawn = self._synthetic(row)
        return _text(drawn[max(0, min(less, len(drawn) - MARK_TOKENS)) :])

    def marked(self, row: WorkloadRow) -> str | list[int]:
        """The row's own prompt, which begins with the run's mark so that it misses the cache of earlier runs."""
        mark = b"" if row.follows else self._mark
        if isinstance(row.prompt, str):
            return _text(mark) + "\n" + row.prompt if mark else row.prompt
        assert row.prompt
        return [*_ids(mark), *row.prompt[len(mark) :]][: len(row.prompt)]

    def marked_messages(self, messages: Sequence[Mapping[str, Any]]) -> Messages:
        first, mark = messages[0], _text(self._mark) + "\n"
        content = first.get("content") or ""
        content = [{"type": "text", "text": mark}, *content] if isinstance(content, list) else f"{mark}{content}"
        return [{**first, "content": content}, *messages[1:]]

    def _synthetic(self, row: WorkloadRow) -> bytes:
        return b"".join(self._draw(*piece) for piece in row.pieces) or self._draw(row.id, row.prompt_tokens)

    def _draw(self, name: object, length: int) -> bytes:
        """One pseudo-random byte for each token. Under one name, a shorter draw is a prefix of a longer one."""
        return hashlib.shake_128(f"{self._salt} {name!a}".encode()).digest(length)


def _text(drawn: bytes) -> str:
    return "".join([WORDS[byte] for byte in drawn])


def _ids(drawn: bytes) -> list[int]:
    return [FIRST_ID + byte for byte in drawn]
