"""Checks prompts and turns them into the scheduler's requests, for LLM and AsyncEngine alike."""

import copy
import hashlib
import itertools
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import Any, cast

from inflight.engine.frontend.choice import Choice, FindAnswer, Stops
from inflight.engine.frontend.tokenizer import TOKENIZER_FILES, Tokenizer
from inflight.engine.frontend.turns import Messages, render_whole
from inflight.engine.grammars.messages import Vocabulary
from inflight.engine.grammars.rules import grammar_of
from inflight.engine.loop import LoopStatus
from inflight.engine.settings import EngineSettings
from inflight.errors import InflightError, RequestError
from inflight.models.checkpoints.adapters import MERGE, Adapter
from inflight.models.checkpoints.files import Checkpoint
from inflight.models.checkpoints.generation import read_eos_tokens, read_sampling_defaults, read_suppressed_tokens
from inflight.models.config import load_config
from inflight.params import SamplingParams
from inflight.scheduler.request import Request
from inflight.scheduler.settings import Limits, check_fits

Prompt = str | Sequence[int]
MAX_BAD_WORD_TOKENS = 32  # each length costs a look-up for every token generated
TASKS = {
    "generate": "text generation (/v1/chat/completions, generate)",
    "embed": "embeddings (/v1/embeddings, embed)",
    "rerank": "reranking (/v1/rerank, rerank)",
}


@dataclass(frozen=True, kw_only=True)
class RequestOptions:
    """Who asks, and how urgently. `Request` explains each."""

    priority: int = 0
    tenant: str = ""
    call: str = ""
    cache_salt: str = ""
    target_ttft_ms: float | None = None
    tags: dict[str, str] = field(default_factory=dict)


class Frontend:
    def __init__(self, settings: EngineSettings, status: Callable[[], LoopStatus]) -> None:
        """`status` is first called for a request, so a frontend can be made while the model still loads."""
        self.settings = settings
        self.config = load_config(settings)
        self._chat_template: Any = _read_template(settings.chat_template) if settings.chat_template else None
        self._status = status
        self._ids = itertools.count()
        self._tokenizer: Tokenizer | None = None
        self.sampling_defaults: dict[str, Any] = {}  # from the model's generation_config.json
        self.eos_tokens: list[int] = []
        self._suppressed: list[int] = []  # tokens that the checkpoint bans
        if self.config.checkpoint:
            self._read_checkpoint(self.config.checkpoint)
        self.adapter = ""  # which the requests that it makes ask for
        self._base_eos_tokens = self.eos_tokens  # which grammars are compiled for
        self._special_tokens: dict[str, str] = {}  # the adapter's, by the names that templates know them by
        self.of_adapters: dict[str, Frontend] = {}
        for adapter in self.config.adapters:
            self.of_adapters[adapter.name] = copy.copy(self)
            self.of_adapters[adapter.name]._read_adapter(adapter)
        if own := self.of_adapters.get(settings.model):
            vars(self).update(vars(own))

    def for_adapter(self, name: str | None) -> "Frontend":
        """The frontend whose requests ask for that adapter. Without a name, for the model."""
        if name and not (isinstance(name, str) and name in self.of_adapters):
            known = f"There are: {', '.join(self.of_adapters):.500}." if self.of_adapters else "Give it as lora."
            raise RequestError(f"There is no adapter {name!r:.200}. {known}", "model", "model_not_found")
        return self.of_adapters[name] if name else self

    def _read_adapter(self, adapter: Adapter) -> None:
        """A fine-tune may have been taught a chat template and an end of turn that its base lacks."""
        self.adapter, checkpoint = adapter.name, adapter.checkpoint
        stored, template = checkpoint.read_json("tokenizer_config.json"), checkpoint.folder / "chat_template.jinja"
        own = _read_template(template, str(template)) if template.exists() else stored.get("chat_template")
        own = {each["name"]: each["template"] for each in own} if isinstance(own, list) else own
        self._chat_template = self._chat_template or own
        if checkpoint.read_json("generation_config.json"):
            self._read_sampling(checkpoint)
        named = [*self.eos_tokens, *read_eos_tokens(checkpoint)]
        special = {role: stored[role] for role in ("bos_token", "eos_token") if stored.get(role)}
        self._special_tokens = {role: it["content"] if isinstance(it, dict) else it for role, it in special.items()}
        if self._tokenizer:
            token_to_id = self._tokenizer.pretrained.backend_tokenizer.token_to_id
            used = " ".join(map(str, [self._chat_template, *self._special_tokens.values()]))
            for text, token in adapter.added_tokens().items():
                if text in used and token_to_id(text) != token:
                    raise InflightError(f"{adapter} uses the token {text!r} as {token}, unlike its base: {MERGE}")
            named.append(token_to_id(str(self._special_tokens.get("eos_token", ""))))
        self.eos_tokens = self._in_vocabulary(named)

    def _read_checkpoint(self, checkpoint: Checkpoint) -> None:
        if not self.config.head:
            self._read_sampling(checkpoint)
        named = read_eos_tokens(checkpoint)
        if any((checkpoint.folder / name).exists() for name in TOKENIZER_FILES):
            self._tokenizer = Tokenizer(checkpoint.folder)
            named.insert(0, self._tokenizer.pretrained.eos_token_id)
        self.eos_tokens = self._in_vocabulary(named)

    def _read_sampling(self, checkpoint: Checkpoint) -> None:
        self.sampling_defaults = read_sampling_defaults(checkpoint)
        self._suppressed = self._in_vocabulary(read_suppressed_tokens(checkpoint))

    def _in_vocabulary(self, tokens: list[int]) -> list[int]:
        return [token for token in dict.fromkeys(tokens) if token in range(self.config.vocab_size)]

    @property
    def limits(self) -> Limits:
        return self._status().limits

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(f"{self.settings.model} has no tokenizer, so it takes and gives only token ids.")
        return self._tokenizer

    def default_params(self) -> SamplingParams:
        """What a request gets for the fields that it leaves out."""
        return SamplingParams(**self.sampling_defaults)

    def require(self, task: str) -> None:
        head = self.config.head
        if task != (own := "generate" if head is None else "rerank" if head.reranks else "embed"):
            raise RequestError(f"{self.settings.model} is a model for {TASKS[own]}, not for {TASKS[task]}.", "model")

    def vocabulary(self) -> Vocabulary | None:
        if self._tokenizer is None or not self._base_eos_tokens or self.config.head:
            return None
        size = max(self.config.vocab_size, len(self._tokenizer.pretrained))
        return Vocabulary(self._tokenizer.to_json(), size, self._base_eos_tokens)

    def chat_template(self, with_tools: bool = False) -> str | None:
        own = self._chat_template or self.tokenizer.pretrained.chat_template
        if isinstance(own, dict):  # several, by name
            own = (with_tools and own.get("tool_use")) or own.get("default")
        return own or None

    def render(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        """A conversation as the model's prompt. It has its own BOS, so encode it without special tokens."""
        self.require("generate")
        if (template := self.chat_template(bool(variables.get("tools")))) is None:
            advice = "send it a plain prompt (/v1/completions), or give it one with --chat-template"
            raise RequestError(f"{self.settings.model} has no chat template: {advice}.", "messages")
        given = {
            "add_generation_prompt": not variables.get("continue_final_message"),
            **self._special_tokens,
            **variables,
        }
        return render_whole(messages, lambda turns: self.tokenizer.render(template, turns, given))

    def check_variables(self, variables: Mapping[str, Any]) -> None:
        """A misplaced argument, or tools that the template ignores, must not be dropped silently."""
        read = re.findall(r"\w+", self.chat_template("tools" in variables) or "")
        if read and (unread := variables.keys() - {*read, "add_generation_prompt", "continue_final_message"}):
            raise RequestError(f"The chat template has no variable {min(unread)}. Sampling options go in `params`.")

    def encode(self, prompt: Prompt, special_tokens: bool = True) -> list[int]:
        """A prompt's tokens, checked against the context and the vocabulary."""
        self.require("generate")
        if isinstance(prompt, str):
            if (least := len(prompt) // self.tokenizer.longest_token) > self.limits.max_seq_len:
                raise self._too_long(f"at least {least}")
            # Twice the limit, so that the error for a prompt that is only a little too long can give its length.
            if self.tokenizer.surely_longer(prompt, 2 * self.limits.max_seq_len):
                raise self._too_long(f"over {2 * self.limits.max_seq_len}")
            prompt = self.tokenizer.encode(prompt, special_tokens) if prompt else []
        if is_empty(prompt):
            raise RequestError("The prompt is empty.", "prompt")
        if len(prompt) > self.limits.max_seq_len:
            raise self._too_long(len(prompt))
        return self.checked_tokens(prompt, "prompt")

    def checked_tokens(self, tokens: Sequence[int], name: str) -> list[int]:
        size = self.config.vocab_size
        if odd := [kind for kind in set(map(type, tokens)) if kind is bool or not issubclass(kind, Integral)]:
            raise RequestError(f"{name} has a {odd[0].__name__} where a token id, a whole number, belongs.", name)
        if min(tokens, default=0) < 0 or max(tokens, default=0) >= size:
            raise RequestError(f"{name} has a token id outside the vocabulary, which runs from 0 to {size - 1}.", name)
        return list(map(int, tokens))

    def choices(
        self,
        prompts: Sequence[list[int]],
        params: SamplingParams,
        options: RequestOptions,
        first_index: int = 0,
        answer_finder: Callable[[], FindAnswer] | None = None,
    ) -> list[Choice]:
        """`params.n` sequences for each encoded prompt."""
        params = self._fitted(params)
        grammar = grammar_of(params)
        if grammar is not None:
            if self._tokenizer is None or not self._base_eos_tokens:
                raise RequestError("Structured output needs a model with a tokenizer and an EOS token.")
            if params.allowed_token_ids:
                raise RequestError("allowed_token_ids cannot be combined with a grammar.", "allowed_token_ids")
            params = replace(params, min_tokens=0, ignore_eos=False, json_schema=None, regex=None, grammar=None)
        if params.stop and self._tokenizer is None:
            raise RequestError("Stop strings need a model with a tokenizer: use stop_token_ids.", "stop")
        stops = Stops(params.stop, answer_finder) if params.stop else None
        stop_tokens = frozenset([*params.stop_token_ids, *([] if params.ignore_eos else self.eos_tokens)])
        bad_endings = self._bad_endings(params.bad_words)
        choices: list[Choice] = []
        for prompt, choice in itertools.product(prompts, range(params.n)):
            request = Request(
                id=str(next(self._ids)),
                prompt=prompt,
                max_tokens=self._max_tokens(len(prompt), params),
                stop_token_ids=stop_tokens,
                bad_endings=bad_endings,
                params=params,
                seed=_seed(params.seed, choice),
                grammar=grammar,
                adapter=self.adapter,
                adapter_eos_tokens=tuple(self.eos_tokens[len(self._base_eos_tokens) :]),
                reads_cache=params.prompt_logprobs is None,
                **vars(options),
            )
            check_fits(request, self.limits, self._status().chunking)
            choices.append(Choice(first_index + len(choices), request, self._tokenizer, stops))
        return choices

    def encoder_choice(self, index: int, tokens: list[int], pair_start: int, options: RequestOptions) -> Choice:
        """The sequence for an encoder's input."""
        number = str(next(self._ids))
        request = Request(id=number, prompt=tokens, max_tokens=0, whole=True, pair_start=pair_start, **vars(options))
        check_fits(request, self.limits, self._status().chunking)
        return Choice(index, request, None, None)

    def _fitted(self, params: SamplingParams) -> SamplingParams:
        """`params` checked against the vocabulary, in the plainest form that means the same."""
        self.checked_tokens(list(params.logit_bias), "logit_bias")
        self.checked_tokens(params.allowed_token_ids, "allowed_token_ids")
        stop_tokens = self.checked_tokens(params.stop_token_ids, "stop_token_ids")
        params = params.over(self.sampling_defaults)
        top_k = params.top_k if 0 < params.top_k < self.config.vocab_size else 0
        if params.top_p == 0:
            return replace(params, stop_token_ids=stop_tokens, top_k=1, top_p=1.0)
        return replace(params, stop_token_ids=stop_tokens, top_k=top_k)

    def _bad_endings(self, words: Sequence[str]) -> dict[tuple[int, ...], list[int]]:
        """As in vLLM, a word is its tokens, with and without a space before it, and the last of them is banned."""
        endings: dict[tuple[int, ...], list[int]] = {(): [*self._suppressed]} if self._suppressed else {}
        for space, word in itertools.product(("", " "), words):
            tokens = self.checked_tokens(self.tokenizer.encode(space + word.lstrip(), False), "bad_words")
            if not 0 < len(tokens) <= MAX_BAD_WORD_TOKENS:
                raise RequestError(f"Each of bad_words must have from 1 to {MAX_BAD_WORD_TOKENS} tokens.", "bad_words")
            endings.setdefault(tuple(tokens[:-1]), []).append(tokens[-1])
        return endings

    def _max_tokens(self, prompt_length: int, params: SamplingParams) -> int:
        room = self.limits.max_seq_len - prompt_length
        if room == 0 and params.max_tokens != 0:
            raise self._too_long(prompt_length)
        return room if params.max_tokens is None else min(room, params.max_tokens)

    def _too_long(self, length: int | str) -> RequestError:
        # LangChain knows this error by its code, and LiteLLM by its first words.
        return RequestError(
            f"This model's maximum context length is {self.limits.max_seq_len} tokens, answer included, "
            f"and the prompt has {length}. Shorten the prompt.",
            "prompt",
            "context_length_exceeded",
        )


def listed(prompts: Any) -> Sequence[Prompt]:
    """One prompt or several, as several."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [cast(Prompt, prompts)]
    each = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)  # an array's or a tensor's
    return [each] if each and not isinstance(each[0], Sized) else each


def is_empty(prompt: Any) -> bool:
    """Raises for what is no prompt at all."""
    if isinstance(prompt, Mapping | bytes) or not isinstance(prompt, Sized):
        raise RequestError(f"A prompt must be text or token ids, not {prompt!r:.40}.", "prompt")
    return len(prompt) == 0


def _seed(seed: int | None, choice: int) -> int:
    if seed is None or seed == -1:
        return secrets.randbits(64)
    return int.from_bytes(hashlib.blake2b(b"%x %x" % (seed, choice), digest_size=8).digest())


def _read_template(path: Path, source: str = "--chat-template") -> str:
    import jinja2

    try:
        template = path.read_text(encoding="utf-8-sig")
        # `generation` is transformers' own block, which only marks text.
        plain = re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", template)
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    except (OSError, UnicodeDecodeError, jinja2.TemplateSyntaxError) as error:
        reason = " ".join(str(error).split())
        raise InflightError(f"{source} must name a Jinja file in UTF-8: {reason}") from error
    return template
