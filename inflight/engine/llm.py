"""The engine for scripts: the loop runs in the caller's thread."""

import gc
import os
import sys
import threading
import time
import weakref
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self

from inflight.engine.build import build_loop
from inflight.engine.frontend.calls import Call, OpenSequences
from inflight.engine.frontend.choice import Choice
from inflight.engine.frontend.encoders import Embedding, EncoderFrontend, Overflow, Ranked
from inflight.engine.frontend.frontend import Frontend, Prompt, RequestOptions, listed
from inflight.engine.frontend.turns import Messages
from inflight.engine.grammars.pool import GrammarPool
from inflight.engine.interrupts import uninterrupted
from inflight.engine.loop import Loop
from inflight.engine.outputs import Output, join_into
from inflight.engine.settings import EngineSettings
from inflight.errors import InflightError, RequestError
from inflight.params import SamplingParams
from inflight.scheduler.request import FinishReason, Update

Params = SamplingParams | Sequence[SamplingParams] | None  # for all prompts, or one for each
Adapters = str | Sequence[str | None] | None  # likewise, by name; None for the model itself


class LLM:
    """`LLM(model, **settings)` takes the settings of `inflight serve`. Calls from several threads take turns."""

    def __init__(self, model: str | EngineSettings | None = None, **settings: Any) -> None:
        self.settings = EngineSettings.given(model, settings)
        this = weakref.proxy(self)  # a cycle would keep the weights in memory after the last use of this LLM
        self.front = Frontend(self.settings, lambda: this._status)
        self._grammars = GrammarPool(self.front.vocabulary)
        self._lock = threading.RLock()
        self._open = OpenSequences()
        self._loop: Loop | None = build_loop(self.settings.for_loop(), self._grammars)
        self._closed_because = "This LLM has been closed: make a new one."
        self._status = self.loop.status()
        _instances.add(self)

    @property
    def loop(self) -> Loop:
        if self._loop is None:
            raise InflightError(self._closed_because)
        return self._loop

    def generate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None, adapter: Adapters = None
    ) -> list[Output]:
        """The answers in the prompts' order, `n` for each. A prompt is text or token ids."""
        outputs: dict[int, Output] = {}
        for delta in self.stream(prompts, params, adapter):
            join_into(outputs, delta)
        return [outputs[index] for index in sorted(outputs)]

    def chat(
        self, messages: Messages | Sequence[Messages], params: Params = None, adapter: Adapters = None, **variables: Any
    ) -> list[Output]:
        """Answer a conversation, or each of several. `variables` go to the chat template."""
        conversations: Any = [messages] if messages and isinstance(messages[0], Mapping) else messages
        fronts = self._fronts(adapter, len(conversations))
        for front in dict.fromkeys(fronts):
            front.check_variables(variables)
        prompts = [
            self.chat_prompt(each, it.adapter, **variables) for each, it in zip(conversations, fronts, strict=True)
        ]
        return self.generate(prompts, params, adapter)

    def chat_prompt(self, messages: Messages, adapter: str | None = None, **variables: Any) -> list[int]:
        return self.front.encode(self.front.for_adapter(adapter).render(messages, variables), special_tokens=False)

    def stream(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None, adapter: Adapters = None
    ) -> Generator[Output, None, None]:
        """What is new of each answer, step by step. Closing the iterator aborts what is unfinished."""
        return self._run(self._choices(listed(prompts), params, adapter))

    def embed(
        self, inputs: Prompt | Sequence[Prompt], overflow: Overflow = "refuse", dimensions: int | None = None
    ) -> list[Embedding]:
        """An embedding model's vectors, in the inputs' order."""
        encoding = EncoderFrontend(self.front, overflow).embed(inputs, dimensions)
        return encoding.embeddings(self._run(encoding.choices))

    def rerank(
        self, query: str, documents: Sequence[str], overflow: Overflow = "refuse", top_n: int | None = None
    ) -> list[Ranked]:
        """A reranker's scores, best first."""
        encoding = EncoderFrontend(self.front, overflow).rerank(query, documents, top_n)
        return encoding.ranking(self._run(encoding.choices))

    def reconfigure(self, **values: Any) -> dict[str, Any]:
        """Change the policy or budgets. Returns the settings in force."""
        with self._lock:
            self.loop.reconfigure(values)
            self._status = self.loop.status()
            return self._status.settings

    def close(self) -> None:
        """Give back the model's memory. On a GPU the next engine needs it."""
        with self._lock:
            if self._loop:
                self._loop.close()
            self._loop = None
            self._open.abort_all(lambda: InflightError(self._closed_because))
            self._grammars.close()
        gc.collect()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()  # or other processes, such as an AsyncEngine's, would find the GPU still full

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _fronts(self, adapter: Adapters, count: int) -> list[Frontend]:
        names = adapter if isinstance(adapter, list | tuple) else [adapter] * count
        if len(names) != count:
            raise RequestError(f"There are {count} prompts and {len(names)} adapters: give one, or one each.")
        return list(map(self.front.for_adapter, names))  # type: ignore[arg-type]

    def _choices(self, prompts: Sequence[Prompt], params: Params, adapter: Adapters) -> list[Choice]:
        """Every prompt is checked before any runs."""
        each = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(prompts)
        if not all(isinstance(own, SamplingParams) for own in each):
            raise RequestError(f"params must be a SamplingParams, or a list of them, not {params!r:.40}.")
        if len(each) != len(prompts):
            raise RequestError(
                f"There are {len(prompts)} prompts and {len(each)} SamplingParams: give one, or one each."
            )
        choices: list[Choice] = []
        for number, (prompt, own, front) in enumerate(
            zip(prompts, each, self._fronts(adapter, len(each)), strict=True)
        ):
            try:
                choices += front.choices([front.encode(prompt)], own, RequestOptions(), len(choices))
            except RequestError as error:
                raise RequestError(f"Prompt {number}: {error}", error.param, error.code) from None
        return choices

    def _run(self, choices: Sequence[Choice]) -> Generator[Output, None, None]:
        with ExitStack() as on_leaving:
            with self._lock:
                with uninterrupted():
                    call = Call(choices, self._open, self._end)
                    on_leaving.callback(self._abort, call)
                    for choice in choices:
                        self.loop.add(choice.request)
                compiling = True
                while compiling:  # so that a faulty grammar raises before any work is done
                    with uninterrupted():
                        compiling = self._grammars.compile_some()
            while deltas := self._read(call):
                yield from deltas

    def _read(self, call: Call) -> list[Output]:
        """Run steps until the call has deltas, unless another thread's steps made some. Empty once it has finished."""
        while True:
            with self._lock:
                if (deltas := call.take()) or not call.unfinished:
                    return deltas
                self._step()

    def _step(self) -> None:
        if wake_time := self.loop.wake_time:
            time.sleep(max(0.0, wake_time - time.monotonic()))
        with uninterrupted():
            try:
                self._open.deliver(self.loop.step())
            except BaseException:
                self.close()  # cut off within a step, the loop would give wrong answers
                raise

    def _abort(self, call: Call) -> None:
        with self._lock, uninterrupted():
            call.abort()

    def _end(self, id: str, reason: FinishReason) -> Update | None:
        return self._loop.end(id, reason) if self._loop else None

    def _after_fork(self) -> None:
        """In the child, where the parent's other threads are gone, and its grammars' processes are not ours."""
        within_step = not self._lock.acquire(blocking=False)
        self._lock = threading.RLock()
        self._grammars.close()
        if within_step:
            self._loop = None
            self._closed_because = "This process was forked while another thread used the LLM: make a new one."
        self._open.abort_all(lambda: InflightError("This call belongs to the process from which this one was forked."))


def _after_fork() -> None:
    for llm in _instances:
        llm._after_fork()


_instances: "weakref.WeakSet[LLM]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
