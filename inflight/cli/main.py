"""The `inflight` command. Each module named here defines a function of its own name."""

import sys
from importlib import import_module

import typer

from inflight.cli.options import StrictCommand
from inflight.cli.vllm import PastedCommand
from inflight.errors import InflightError

COMMANDS = ("serve", "chat", "simulate", "profile", "bench", "compare", "tune", "explain", "check")

app = typer.Typer(
    help="An LLM serving engine with in-flight batching.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    # TensorRT-LLM's users write --max_num_tokens.
    context_settings={"token_normalize_func": lambda token: token.replace("_", "-")},
)
for name in COMMANDS:
    app.command(cls=PastedCommand if name == "serve" else StrictCommand)(
        getattr(import_module(f"inflight.cli.{name}"), name)
    )


def main() -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        app(prog_name="inflight")
    except InflightError as error:
        sys.exit(f"inflight: {error}")
