"""One grammar's process. llguidance can crash, or take minutes and gigabytes, so nothing else lives here.

When a limit is passed the kernel ends the process, and the signal tells which limit it was.
"""

import os
import resource
import signal
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import psutil

from inflight.engine.grammars.messages import Advance, Compile, FromGrammar, LookAhead, MasksAhead, NextMasks, ToGrammar
from inflight.engine.process.channel import Channel

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MASK_SECONDS = 2  # of processor time
COSTLY_MASK_SECONDS = 0.02  # after such a mask the process lowers its priority below the model's threads


def serve(engine: Channel[FromGrammar, ToGrammar], tokenizer: "LLTokenizer") -> None:
    from llguidance import LLMatcher, LLParserLimits

    process = psutil.Process()
    shared, first = process.memory_info().vms, engine.receive()
    assert isinstance(first, Compile)
    _limit_memory(shared + first.allowance.memory)
    signal.setitimer(signal.ITIMER_PROF, first.allowance.seconds)
    start = LLMatcher(tokenizer, first.grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    masks = {"": _mask(start, tokenizer)}
    _limit_memory(shared + first.running_memory)
    matchers: dict[str, LLMatcher] = {}
    while True:
        engine.send(NextMasks(masks, process.memory_info().vms - shared))
        while isinstance(message := engine.receive(), LookAhead):
            engine.send(
                MasksAhead({id: _ahead(matchers[id], drafts, tokenizer) for id, drafts in message.drafts.items()})
            )
        assert isinstance(message, Advance)
        masks = _advance(matchers, message, start, tokenizer)


def _advance(
    matchers: "dict[str, LLMatcher]", message: Advance, start: "LLMatcher", tokenizer: "LLTokenizer"
) -> dict[str, bytes | str]:
    masks: dict[str, bytes | str] = {}
    distinct: dict[bytes | str, bytes | str] = {}  # pickle sends an object once, however often it is used
    for id, new in message.tokens.items():
        if new is None:
            matchers.pop(id, None)
            continue
        signal.setitimer(signal.ITIMER_PROF, MASK_SECONDS)
        began = time.process_time()
        if id not in matchers:
            matchers[id] = start.deep_copy()
        matchers[id].consume_tokens(list(new))
        mask = _mask(matchers[id], tokenizer)
        masks[id] = distinct.setdefault(mask, mask)
        if time.process_time() - began > COSTLY_MASK_SECONDS:
            os.nice(max(0, 5 - os.nice(0)))
    return masks


def _ahead(matcher: "LLMatcher", drafts: Sequence[int], tokenizer: "LLTokenizer") -> list[bytes]:
    """On a copy, since llguidance cannot roll every grammar back."""
    signal.setitimer(signal.ITIMER_PROF, MASK_SECONDS)
    matcher, masks, began = matcher.deep_copy(), [], time.process_time()
    for token in drafts:
        if time.process_time() - began > COSTLY_MASK_SECONDS:
            break
        if not matcher.try_consume_tokens([token]) or isinstance(mask := _mask(matcher, tokenizer), str):
            break
        masks.append(mask)
    return masks


def _mask(matcher: "LLMatcher", tokenizer: "LLTokenizer") -> bytes | str:
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        return _reason(matcher)
    allowed = int.from_bytes(mask, "little")
    if allowed.bit_count() != 1 or matcher.validate_tokens([allowed.bit_length() - 1]):
        return mask
    # Where only one text can follow, llguidance has the tokenizer spell it. That goes wrong if the tokenizer
    # normalizes the text, or takes it for the name of a special token.
    forced = matcher.compute_ff_bytes()[:64].decode(errors="ignore")
    return (1 << tokenizer.greedy_tokenize(forced)[0]).to_bytes(len(mask), "little") if forced else mask


def _reason(matcher: "LLMatcher") -> str:
    """The first line, and the one that says what is wrong with a regex. The others quote the grammar."""
    first, *rest = matcher.get_error().replace("NoExtensionBias", "no token can continue it").split("\n")
    return first[:300] + "".join(line.removeprefix("error:")[:200] for line in rest if line.startswith("error:"))


def _limit_memory(size: int) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (size if most == resource.RLIM_INFINITY else min(size, most), most))
