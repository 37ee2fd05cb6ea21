"""`inflight check`."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from inflight.check.supervisor import PARTS, PartResult, supervise
from inflight.cli.options import refuse_unused, with_settings
from inflight.errors import InflightError
from inflight.models.settings import ModelSettings
from inflight.records import check_writable, set_aside, write_or_rescue, writing
from inflight.settings import setting

ARCHITECTURES = ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120")


@dataclass(frozen=True, kw_only=True)
class CheckSettings(ModelSettings):
    model: str = setting("auto", "Whose shape to test and time, on random weights. auto picks one for the device.")


@with_settings(CheckSettings, argument="model", without={"random_weights", "lora"})
def check(
    context: typer.Context,
    settings: CheckSettings,
    compile: Annotated[
        str | None,
        typer.Option(metavar="sm_90,...", help="Only compile the GPU kernels, for cards that need not be here."),
    ] = None,
    only: Annotated[str | None, typer.Option(metavar="PART,...", help=f"Of: {', '.join(PARTS)}.")] = None,
    out: Annotated[Path, typer.Option(help="Where to write the results. A cost profile goes beside them.")] = Path(
        "check.json"
    ),
    seconds: Annotated[float, typer.Option(min=1, max=86400, help="Stop after this long.")] = 1200,
) -> None:
    """Test the kernels and the engine on this device, then time them. It needs no download."""
    if compile and only:
        raise InflightError("Give --compile or --only, not both.")
    known = ARCHITECTURES if compile else tuple(PARTS)
    names = [name.strip() for name in (compile or only or ",".join(PARTS)).split(",")]
    if unknown := [name for name in names if name not in known]:
        raise InflightError(f"{'--compile' if compile else '--only'} takes {', '.join(known)}; not {unknown[0]!r}.")
    if compile:
        reason = "has no effect on --compile, which builds a fixed set of shapes and precisions"
        refuse_unused(context, {each.name: reason for each in fields(ModelSettings)}, settings)
    check_writable(out)
    with writing(out):
        set_aside(out)
    results: list[PartResult] = []
    _save(out, results)
    for result in supervise(names, settings, out.with_name(f"{out.stem}-profile.json"), seconds):
        if result.name == "device" and result.error:  # then no other part can run
            raise InflightError(result.error)
        results.append(result)
        _save(out, results)
        _show(result)
    print(f"Wrote {out}.")
    if late := [result.name for result in results if result.out_of_time]:
        print(f"Time ran out. For the rest, add {'--compile' if compile else '--only'} {','.join(late)}")
    if failed := [result.name for result in results if result.failed]:
        raise InflightError(f"These parts of the check failed: {', '.join(failed)}.")
    if any(name in late for name in ("device", "twins", "model", *ARCHITECTURES)):
        raise InflightError("Time ran out before the kernels were checked: raise --seconds.")


def _save(path: Path, results: list[PartResult]) -> None:
    parts = [asdict(result) | {"failed": result.failed} for result in results]
    # Infinity and NaN are not JSON: they become strings.
    plain = json.loads(json.dumps({"version": 1, "parts": parts}), parse_constant=str)
    write_or_rescue(path, lambda place: place.write_text(json.dumps(plain, indent=1) + "\n"))


def _show(result: PartResult) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    if result.rows or result.error:
        print(f"{result.name}: {'FAILED' if result.failed else 'done'} in {result.seconds:.0f} s", flush=True)
    elif not result.out_of_time:
        print(f"{result.name}: skipped, since it does not apply to this device and these flags", flush=True)
    if result.rows:
        columns = list(dict.fromkeys(key for row in result.rows for key, value in row.items() if value != ""))
        table = Table(*columns, box=box.SIMPLE_HEAD)
        for row in result.rows:
            table.add_row(*(_cell(row.get(column, "")) for column in columns))
        Console(width=1000, markup=False, highlight=False).print(table)
    if result.error:
        print(result.error, flush=True)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return str(value)
