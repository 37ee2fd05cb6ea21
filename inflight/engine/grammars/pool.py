"""The engine's side of the grammars: a process for each, and the masks that come back.

Masks are computed during a step's forward pass, and are nearly always in time, so a step is planned as if they will be.
Once a grammar has kept a step waiting, its sequences are held out of each step until their masks have come, and
get no masks for their drafts.
"""

import math
import select
import signal
import time
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from inflight.engine.grammars.fork_server import ForkServer
from inflight.engine.grammars.matcher import MASK_SECONDS
from inflight.engine.grammars.messages import (
    Advance,
    Allowance,
    Compile,
    FromGrammar,
    LookAhead,
    MasksAhead,
    NextMasks,
    ToGrammar,
    Vocabulary,
)
from inflight.engine.loop import GrammarEvent
from inflight.engine.process.channel import Channel
from inflight.engine.runners.interface import ReadDrafts
from inflight.engine.sampling.masks import Masks
from inflight.errors import EngineError, InflightError, RequestError
from inflight.host import available_memory
from inflight.scheduler.request import Request, Update
from inflight.scheduler.step import Step

# Each grammar first gets a short try. One that needs more starts again in a second queue, and delays no others.
QUICK, THOROUGH = Allowance(0.5, 64 << 20), Allowance(10.0, 256 << 20)
COMPILING_AT_ONCE = {QUICK: 2, THOROUGH: 1}
SLOW_SECONDS, LATE_SECONDS = 0.01, 0.1  # a step's wait that marks a grammar as slow, and the longest that it waits
SLOW_ROUNDS = 64  # for which the mark lasts
MAX_PROCESSES, MAX_IDLE = 512, 16
PROCESS_BYTES = 1 << 20  # that a fork costs before it allocates anything
NO_PROCESS = "The grammar's process was killed or could not start, perhaps for want of memory. Try again."


@dataclass(eq=False)
class Grammar:
    key: tuple[str, str]  # the cache salt, so that one API key's load cannot fail another's requests; and the text
    allowance: Allowance = QUICK  # for compiling
    sequences: set[str] = field(default_factory=set)
    first_mask: bytes | None = None  # once compiled
    unsent: dict[str, Sequence[int] | None] = field(default_factory=dict)
    slow_rounds: int = 0
    memory: int = 0
    # While it has a process:
    server: ForkServer | None = None
    number: int = 0
    channel: Channel[ToGrammar, FromGrammar] | None = None


class GrammarPool:
    """Implements `Grammars`. No process starts until `start` is called, or a request has a grammar."""

    def __init__(self, vocabulary: Callable[[], Vocabulary | None]) -> None:
        self._vocabulary = vocabulary
        self._reset()

    def _reset(self) -> None:
        self._server: ForkServer | None = None
        self._eos = 0
        self._budget = 0  # bytes, for all the processes
        self._grammars: dict[tuple[str, str], Grammar] = {}
        self._unstarted: dict[Allowance, dict[Grammar, None]] = {each: {} for each in COMPILING_AT_ONCE}
        self._alive: set[Grammar] = set()
        self._idle: dict[Grammar, None] = {}  # alive and unused, the oldest first
        self._busy: dict[int, Grammar] = {}  # those that owe a reply, by file descriptor
        self._inbox = select.poll()
        self._grammar_of: dict[str, Grammar] = {}  # by sequence, like the next three
        self._more_ends: dict[str, tuple[int, ...]] = {}  # tokens that are allowed wherever the model's EOS is
        self._masks: dict[str, bytes] = {}
        self._held: set[str] = set()
        self._ahead: dict[str, list[bytes]] = {}  # the masks after each sequence's drafts
        self._events: list[GrammarEvent] = []

    def start(self) -> ForkServer:
        if self._server is None or self._server.process.poll() is not None:
            if (vocabulary := self._vocabulary()) is None:
                raise RequestError("Structured output needs a model with a tokenizer and an EOS token.")
            self._server, self._budget = ForkServer(vocabulary), max(THOROUGH.memory, available_memory() // 8)
            self._eos = vocabulary.eos_tokens[0]
        return self._server

    def add(self, request: Request) -> None:
        if request.grammar is None:
            return
        key = request.cache_salt, request.grammar
        if (kept := self._grammars.get(key)) and kept in self._idle and _has_died(kept):
            self._drop(kept)
        if key not in self._grammars:
            self._grammars[key] = Grammar(key)
            self._unstarted[QUICK][self._grammars[key]] = None
        grammar = self._grammar_of[request.id] = self._grammars[key]
        grammar.sequences.add(request.id)
        self._more_ends[request.id] = request.adapter_eos_tokens
        self._idle.pop(grammar, None)
        if grammar.first_mask is None:
            self._hold(request.id)
        else:
            self._masks[request.id] = grammar.first_mask

    def compile_some(self) -> bool:
        """Wait a moment for the grammars that are compiling. Returns whether there were any."""
        self._start_compiling()
        compiling = any(each.first_mask is None for each in self._busy.values())
        self._receive(LATE_SECONDS if compiling else 0)
        return compiling

    def events(self) -> list[GrammarEvent]:
        if self._grammar_of:
            self._receive(0)
            self._start_compiling()
        events, self._events = self._events, []
        return events

    def masks(self, step: Step, drafts: ReadDrafts | None) -> Masks:
        if not self._grammar_of:
            return {}
        ids = {entry: step.ids[entry] for entry in step.sampled if step.ids[entry] in self._grammar_of}
        missing = self._wait_for(ids.values(), self._masks, SLOW_SECONDS)
        for id in missing:
            self._grammar_of[id].slow_rounds = SLOW_ROUNDS
        for id in self._wait_for(missing, self._masks, LATE_SECONDS - SLOW_SECONDS):
            self._hold(id, late=True)
        ready = {entry: id for entry, id in ids.items() if id in self._masks}
        ahead = self._look_ahead({ready[at]: each for at, each in drafts().items() if at in ready}) if drafts else {}
        ready = {entry: id for entry, id in ready.items() if id in self._masks}  # a process may have died meanwhile
        for id in ready.values():
            if self._grammar_of[id].slow_rounds:
                self._hold(id)
        return {
            entry: [self._as_words(mask, self._more_ends[id]) for mask in (self._masks[id], *ahead.get(id, ()))]
            for entry, id in ready.items()
        }

    def advance(self, updates: Sequence[Update]) -> None:
        if not self._grammar_of:
            return
        moved = set()
        for update in updates:
            if (grammar := self._grammar_of.get(update.id)) is not None:
                moved.add(grammar)
                self._masks.pop(update.id, None)
                grammar.unsent[update.id] = None if update.finish_reason else update.tokens
                if update.finish_reason:
                    self._forget(update.id)
        for grammar in moved:
            self._send_next(grammar)

    def close(self) -> None:
        """Let go of the processes. A later grammar starts new ones."""
        for grammar in self._alive:
            assert grammar.channel
            grammar.channel.socket.close()
        if self._server:
            self._server.close()
        self._reset()

    def _as_words(self, mask: bytes, more_ends: tuple[int, ...]) -> NDArray[np.int32]:
        if more_ends and mask[self._eos // 8] >> self._eos % 8 & 1:
            allowed = int.from_bytes(mask, "little") | sum(1 << token for token in more_ends)
            mask = allowed.to_bytes(len(mask), "little")
        return np.frombuffer(mask, np.int32)

    def _hold(self, id: str, late: bool = False) -> None:
        self._held.add(id)
        self._events.append((id, "late" if late else "held"))

    def _forget(self, id: str) -> None:
        self._grammar_of.pop(id).sequences.remove(id)
        del self._more_ends[id]
        self._masks.pop(id, None)
        self._held.discard(id)

    def _look_ahead(self, drafts: Mapping[str, Sequence[int]]) -> dict[str, list[bytes]]:
        asked: dict[Grammar, dict[str, Sequence[int]]] = {}
        for id, tokens in drafts.items():
            if not (grammar := self._grammar_of[id]).slow_rounds and not self._is_busy(grammar):
                asked.setdefault(grammar, {})[id] = tokens
        self._ahead.clear()
        for grammar, its in asked.items():
            self._send(grammar, LookAhead(its))
        ids = [id for its in asked.values() for id in its]
        for id in self._wait_for(ids, self._ahead, SLOW_SECONDS):
            self._grammar_of[id].slow_rounds = SLOW_ROUNDS
        return {id: self._ahead.get(id, []) for id in ids}

    def _wait_for(self, ids: Iterable[str], come: Container[str], seconds: float) -> list[str]:
        """Returns the sequences whose masks have still not `come`."""
        deadline = time.monotonic() + seconds
        self._receive(0)
        while ids := [id for id in ids if id not in come and id in self._grammar_of]:
            if (left := deadline - time.monotonic()) <= 0:
                break
            self._receive(left)
        return ids

    def _is_busy(self, grammar: Grammar) -> bool:
        return grammar.channel is not None and grammar.channel.socket.fileno() in self._busy

    def _start_compiling(self) -> None:
        for allowance, unstarted in self._unstarted.items():
            while unstarted and self._has_room(allowance):
                grammar = next(iter(unstarted))
                del unstarted[grammar]
                try:
                    server = self.start()
                    grammar.number, end = server.start_child()
                except (RequestError, OSError) as error:
                    self._fail(grammar, error if isinstance(error, RequestError) else EngineError(NO_PROCESS))
                    continue
                grammar.server, grammar.channel = server, Channel(end)
                self._alive.add(grammar)
                self._send(grammar, Compile(grammar.key[1], allowance, self._budget))

    def _has_room(self, allowance: Allowance) -> bool:
        """Half of the memory stays free for those that are running to grow into. A large one keeps no others out."""
        compiling = sum(each.first_mask is None and each.allowance == allowance for each in self._busy.values())
        if compiling >= COMPILING_AT_ONCE[allowance]:
            return False
        while len(self._alive) >= MAX_PROCESSES or self._memory(self._budget // 8) > self._budget // 2:
            if not self._idle:
                return False
            self._drop(next(iter(self._idle)))
        return True

    def _memory(self, most_of_each: float = math.inf) -> float:
        return sum(min(each.memory, most_of_each) + PROCESS_BYTES for each in self._alive)

    def _send_next(self, grammar: Grammar) -> None:
        """Send it the new tokens. If it has lost its last sequence, keep it for later requests, or drop it."""
        if grammar.key not in self._grammars:
            return
        if not grammar.sequences and (grammar.first_mask is None or grammar.slow_rounds):
            self._drop(grammar)  # nobody waits for its work any more
            return
        if grammar.first_mask is not None and grammar.unsent and not self._is_busy(grammar):
            grammar.slow_rounds = max(0, grammar.slow_rounds - 1)
            unsent, grammar.unsent = grammar.unsent, {}
            self._send(grammar, Advance(unsent))
        if not grammar.sequences and grammar in self._alive:
            self._idle[grammar] = None
            if len(self._idle) > MAX_IDLE:
                self._drop(next(iter(self._idle)))

    def _send(self, grammar: Grammar, message: ToGrammar) -> None:
        assert grammar.channel
        self._busy[grammar.channel.socket.fileno()] = grammar
        self._inbox.register(grammar.channel.socket, select.POLLIN)
        try:
            grammar.channel.send(message)
        except OSError:
            self._died(grammar)

    def _receive(self, seconds: float) -> None:
        while self._busy and (ready := self._inbox.poll(1000 * seconds)):
            seconds = 0
            for grammar in [self._busy[descriptor] for descriptor, _ in ready]:
                if grammar.channel is None:  # it was dropped meanwhile, to free memory for another
                    continue
                try:
                    replies = grammar.channel.receive_ready()
                except OSError:
                    self._died(grammar)
                    continue
                for reply in replies:
                    self._inbox.unregister(grammar.channel.socket)
                    del self._busy[grammar.channel.socket.fileno()]
                    if isinstance(reply, MasksAhead):
                        self._ahead.update(reply.masks)
                        self._send_next(grammar)
                    else:
                        self._take(grammar, reply)

    def _take(self, grammar: Grammar, reply: NextMasks) -> None:
        masks = reply.masks
        if grammar.first_mask is None:
            if isinstance(first := masks[""], str):
                self._fail(grammar, _refusal(f"The schema or grammar does not compile: {first}"))
                return
            grammar.first_mask, masks = first, dict.fromkeys(grammar.sequences, first)
        for id in masks.keys() & grammar.sequences:
            if isinstance(mask := masks[id], str):
                self._events.append((id, _refusal(f"The grammar cannot go on: {mask}")))
                self._forget(id)
                grammar.unsent[id] = None
                continue
            self._masks[id] = mask
            if id in self._held:
                self._held.remove(id)
                self._events.append((id, "ready"))
        grown, grammar.memory = reply.memory > grammar.memory, reply.memory
        self._send_next(grammar)
        while grown and self._memory() > self._budget:
            largest = next(iter(self._idle), None) or max(self._alive, key=lambda each: each.memory)
            message = f"The grammars in use pass {self._budget >> 20} MiB, and this one is the largest."
            self._fail(largest, _refusal(message))

    def _died(self, grammar: Grammar) -> None:
        cause, compiled = self._end_process(grammar, report_signal=True), grammar.first_mask is not None
        if cause in (signal.SIGPROF, signal.SIGABRT) and not compiled and grammar.allowance == QUICK:
            grammar.allowance = THOROUGH
            self._unstarted[THOROUGH][grammar] = None
            return
        seconds, size = (MASK_SECONDS, self._budget) if compiled else THOROUGH
        reasons: dict[int | None, str] = {
            signal.SIGPROF: f"takes over {seconds:g} s to " + ("find the next tokens" if compiled else "compile"),
            signal.SIGABRT: f"needs over {size >> 20} MiB",  # Rust aborts when it cannot allocate
            signal.SIGSEGV: "is nested too deeply",
        }
        refusal = _refusal(f"The schema or grammar {reasons.get(cause, 'crashed llguidance')}: simplify it.")
        self._fail(grammar, EngineError(NO_PROCESS) if cause in (None, signal.SIGKILL) else refusal)

    def _fail(self, grammar: Grammar, error: InflightError) -> None:
        for id in list(grammar.sequences):
            self._events.append((id, error))
            self._forget(id)
        self._drop(grammar)

    def _drop(self, grammar: Grammar) -> None:
        del self._grammars[grammar.key]
        self._unstarted[grammar.allowance].pop(grammar, None)
        self._end_process(grammar)

    def _end_process(self, grammar: Grammar, report_signal: bool = False) -> int | None:
        if grammar.channel is None or grammar.server is None:
            return None
        if self._busy.pop(grammar.channel.socket.fileno(), None):
            self._inbox.unregister(grammar.channel.socket)
        self._alive.remove(grammar)
        grammar.channel.socket.close()
        grammar.channel = None
        self._idle.pop(grammar, None)
        return grammar.server.end_child(grammar.number, report_signal)


def _has_died(grammar: Grammar) -> bool:
    assert grammar.channel
    hang_up = select.poll()
    hang_up.register(grammar.channel.socket, select.POLLHUP)
    return bool(hang_up.poll(0))


def _refusal(message: str) -> RequestError:
    return RequestError(message, code="invalid_schema")
