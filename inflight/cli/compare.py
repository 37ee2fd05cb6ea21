"""`inflight compare`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from inflight.cli.bench import JSON_OPTION


def compare(
    folders: Annotated[list[Path], typer.Argument(help="Folders of --out. The first is the base.", metavar="DIR...")],
    fail_if_worse: Annotated[
        bool, typer.Option("--fail-if-worse", help="Exit with 1 if a figure is worse, or a base run cannot be judged.")
    ] = False,
    noise: Annotated[
        float | None, typer.Option(min=0, max=1, help="A difference under this share is always noise. Default: 0.03.")
    ] = None,
    as_json: JSON_OPTION = False,
) -> None:
    """Set results side by side, and say which is better and what is only noise."""
    from inflight.bench.reports import comparison
    from inflight.bench.reports.metrics import NOISE
    from inflight.bench.reports.terminal import print_findings, print_table

    entries, unmatched = [], []
    for heading, (base, *others) in comparison.matched(list(map(comparison.read_results, folders))).items():
        if not others:
            unmatched.append(heading)
            continue
        group: list[dict[str, Any]] = []
        for other in others:
            figures = comparison.compare_runs(base, other, NOISE if noise is None else noise)
            verdict = list(comparison.conclusion(base, other, figures))
            group.append(
                {"run": heading, "base": base.name, "name": other.name, "verdict": verdict, "figures": figures}
            )
        entries += group
        if not as_json:
            print_findings(heading or "Verdict", [sentence for entry in group for sentence in entry["verdict"]])
            rows = [
                [name, _number(name, value), *(_cell(name, entry["figures"].get(name)) for entry in group)]
                for name, metric in comparison.METRICS.items()
                if (value := base.value(metric)) is not None
            ]
            print_table([["", base.name, *(other.name for other in others)], *rows])
    if as_json:
        print(json.dumps({"version": 1, "comparisons": entries, "not_compared": unmatched}))
    elif unmatched:
        print_findings("Not compared, for want of a run to match", unmatched)
    worse = any(figure["is"] == "worse" for entry in entries for figure in entry["figures"].values())
    if fail_if_worse and (worse or unmatched or not all(comparison.is_judged(entry["figures"]) for entry in entries)):
        raise typer.Exit(1)


def _number(name: str, value: float) -> str:
    return f"{value:.1%}" if name in ("answered", "within targets") else f"{value:,.2f}"


def _cell(name: str, figure: Mapping[str, Any] | None) -> str:
    if not figure:
        return "-"
    ratio = "" if figure["ratio"] is None else f"{figure['ratio']:.2f}x"
    return f"{_number(name, figure['value'])} {ratio:>7} {figure['is']:16}"
