"""What the engine says to the fork server and to each grammar's process, and what they answer."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Vocabulary(NamedTuple):
    """The fork server's first message. It answers with None, or with why it cannot use this tokenizer."""

    tokenizer_json: str
    size: int
    eos_tokens: list[int]


class StartChild(NamedTuple):
    """The child's end of its channel is attached."""

    number: int


class EndChild(NamedTuple):
    number: int
    report_signal: bool  # answer with the signal that it died of


class Allowance(NamedTuple):
    seconds: float  # of processor time, so that a busy machine fails nothing
    memory: int


class Compile(NamedTuple):
    """The first message to a grammar's process."""

    grammar: str
    allowance: Allowance
    running_memory: int  # its limit once compiled


class Advance(NamedTuple):
    tokens: Mapping[str, Sequence[int] | None]  # by sequence: its new tokens, or None once it has ended


class LookAhead(NamedTuple):
    drafts: Mapping[str, Sequence[int]]  # by sequence


class MasksAhead(NamedTuple):
    """The answer to `LookAhead`."""

    masks: dict[str, list[bytes]]  # by sequence: the mask after each draft, up to one that the grammar forbids


class NextMasks(NamedTuple):
    """The answer to `Compile` or `Advance`."""

    masks: dict[str, bytes | str]  # by sequence, the next mask or an error; after compiling, the first under ""
    memory: int  # bytes beyond those shared with the fork server


ToGrammar = Compile | Advance | LookAhead
FromGrammar = NextMasks | MasksAhead
