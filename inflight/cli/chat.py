"""inflight chat"""

import sys
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from inflight.cli.options import with_settings
from inflight.engine.settings import EngineSettings
from inflight.errors import RequestError
from inflight.params import SamplingParams

if TYPE_CHECKING:
    from inflight.engine.llm import LLM

# A model's text must not be able to drive the terminal.
_CONTROLS = dict.fromkeys(code for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t")


@with_settings(EngineSettings, argument="model")
def chat(
    settings: EngineSettings,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy. Default: the model's own, or 0.7.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Longest answer. Default: up to the context.")] = None,
) -> None:
    """Talk to a model in the terminal."""
    from inflight.engine.llm import LLM

    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` its editing keys)

    with LLM(settings) as llm:
        llm.chat_prompt([{"role": "user", "content": "Hello"}])  # a model with no template is refused now
        chosen: dict[str, Any] = {"temperature": 0.7, **llm.front.sampling_defaults, "max_tokens": max_tokens}
        params = SamplingParams(**chosen if temperature is None else chosen | {"temperature": temperature})
        print("Ctrl-C cuts an answer short, /clear forgets the conversation, and Ctrl-D leaves.", file=sys.stderr)
        with suppress(EOFError, KeyboardInterrupt):
            _converse(llm, params, [{"role": "system", "content": system}] if system else [])


def _converse(llm: "LLM", params: SamplingParams, opening: list[dict[str, str]]) -> None:
    history = opening
    while True:
        line = input("> " if sys.stdin.isatty() else "").strip()
        if line == "/clear":
            history = opening
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                history = [*asked, {"role": "assistant", "content": _answer(llm, llm.chat_prompt(asked), params)}]
            except RequestError as error:
                print(f"{error} /clear starts afresh.", file=sys.stderr)


def _answer(llm: "LLM", prompt: list[int], params: SamplingParams) -> str:
    text = ""
    with suppress(KeyboardInterrupt), closing(llm.stream([prompt], params)) as stream:
        for delta in stream:
            text += delta.text
            print(delta.text.translate(_CONTROLS), end="", flush=True)
    print("\n")
    return text
