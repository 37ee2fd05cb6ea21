"""Command-line options, made from the settings' declarations. Each flag acts, or is refused."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import Field, fields
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from typer.core import TyperCommand

from inflight.engine.cost.model import CostSettings
from inflight.errors import InflightError
from inflight.scheduler.settings import SIMULATED, SchedulingSettings
from inflight.settings import Settings, base_type, flag

Command = Callable[..., None]
CONFIG_OPTION = Annotated[Path | None, typer.Option(help="A YAML file of settings. Flags override it.", metavar="FILE")]

OF_A_REAL_MODEL = (
    "device",
    "backend",
    "dtype",
    "kv_cache_dtype",
    "quantization",
    "batch_invariant",
    "tp_size",
    "gpu_memory_utilization",
)
MAY_BE_EMPTY = ("system", "api_key", "admin_key")  # the server has a message of its own for an empty key


class StrictCommand(TyperCommand):
    """Refuses a single-valued flag that is given twice, or empty as from an unset shell variable."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, _, given = self.make_parser(ctx).parse_args(list(args))
        for each in given:
            if given.count(each) > 1 and not each.multiple:
                raise InflightError(f"{each.opts[0]} is given more than once, and takes one value: keep one.")
            if values.get(str(each.name)) == "" and each.name not in MAY_BE_EMPTY:
                raise InflightError(f"{each.opts[0]} is empty: give it a value, or leave it out.")
        ctx.meta["typed"] = {each.name for each in given if each.param_type_name == "option"}
        return super().parse_args(ctx, args)


def changed(settings: Settings, kind: type[Settings]) -> dict[str, Any]:
    """Those of `kind`'s settings that are not at their defaults."""
    return {each.name: value for each in fields(kind) if (value := getattr(settings, each.name)) != each.default}


def refuse_unused(
    context: typer.Context, reasons: Mapping[str, str], settings: Settings | None = None, shared: bool = False
) -> None:
    """Refuse the options that would do nothing in this run. A reason continues a sentence that begins with the flag.

    `settings` tell what a config file set. If that may be `shared` with `serve`, its settings only get a note.
    """
    configured = set(changed(settings, type(settings)) if settings else ())
    # An environment variable is set for every command, as INFLIGHT_DEVICE is in the image, and need not apply.
    configured -= {each.name for each in context.command.params if os.environ.get(str(each.envvar))}
    for name, reason in reasons.items():
        if name in context.meta["typed"] or (name in configured and not shared):
            raise InflightError(f"{flag(name)} {reason}.")
        if name in configured:
            print(f"The config's {name} is not used: it {reason}.", file=sys.stderr)


def with_settings(
    kind: type[Settings], *, argument: str | None = None, without: Collection[str] = (), runs_engine: bool = True
) -> Callable[[Command], Command]:
    """Give a command one flag for each setting of `kind`, and pass it the result as `settings`.

    `argument` names a setting that is given by position. Settings in `without` get no flag. A command that
    `runs_engine` refuses the flags of a real model beside a cost model.
    """
    declared = [each for each in fields(kind) if each.name not in without]
    added = {each.name: _annotation(kind, each, each.name == argument) for each in declared} | {"config": CONFIG_OPTION}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(context: typer.Context, **values: Any) -> None:
            settings = kind.of({name: values.pop(name) for name in added})
            if runs_engine and isinstance(settings, CostSettings) and settings.cost_profile():
                reason = "has no effect on a cost model (--step-time or --profile), which runs no weights"
                refuse_unused(context, dict.fromkeys(OF_A_REAL_MODEL, reason), settings, shared=True)
            if isinstance(settings, SchedulingSettings) and not settings.speculate:
                refuse_unused(context, dict.fromkeys(SIMULATED, "has no effect without --speculate"), settings)
            command(settings=settings, **values, **{"context": context} if "context" in parameters else {})

        parameters = inspect.signature(command).parameters
        own = [inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context)]
        own += [each for each in parameters.values() if each.name not in ("settings", "context")]
        flags = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for name, annotation in added.items()
        ]
        vars(run)["__signature__"] = inspect.Signature([*own, *flags])
        return run

    return decorate


def _annotation(kind: type[Settings], declared: Field[Any], positional: bool) -> Any:
    """Flags carry text and default to None: `Settings` parses them, and a config file fills what was not given."""
    value_type = base_type(declared.type)
    default = declared.default
    text = declared.metadata["help"] + (
        "" if default in (None, (), False) or default is True else f" Default: {default}."
    )
    if positional:
        return Annotated[str | None, typer.Argument(help=text)]
    names = [flag(name) for name in (declared.name, *declared.metadata["aliases"])]
    if value_type is bool:
        names = [f"{name}/--no-{name[2:]}" for name in names]
    owner = next(group for group in kind.__mro__ if declared.name in inspect.get_annotations(group))
    option = typer.Option(
        *names,
        help=text,
        metavar=_metavar(value_type),
        envvar=declared.metadata["env"],
        rich_help_panel=owner.__name__.removesuffix("Settings"),
    )
    carrier = bool if value_type is bool else list[str] if get_origin(value_type) is tuple else str
    return Annotated[carrier | None, option]


def _metavar(value_type: Any) -> str:
    if get_origin(value_type) is Literal:
        return "|".join(get_args(value_type))
    return {int: "N", float: "X", Path: "FILE", bool: "", tuple[int, ...]: "N,N"}.get(value_type, "TEXT")
