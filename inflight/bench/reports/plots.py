"""The report's plots, as SVG to put in a page."""

import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from inflight.bench.reports.metrics import Outcome, Run
from inflight.bench.reports.terminal import STYLES, printable
from inflight.bench.reports.timeline import Span, StepUse

WAITS = {name: color for name, (_, color) in STYLES.items() if name not in ("context", "generation")}
COLORS = {"client": "#444b55", **WAITS, "first_token": "#f2c296"}
COLORS |= {"context": STYLES["context"][1], "generation": STYLES["generation"][1], "transit": "#b8bec8"}
NAMES = {"client": "client wait", "first_token": "until the first token"} | {it: f"waiting: {it}" for it in WAITS}
MAX_POINTS = 600
STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # an id with dollars in it is no formula
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "legend.frameon": False,
}


def svg(draw: Callable[..., None], *arguments: Any) -> str:
    text = io.StringIO()
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        figure = Figure(layout="constrained")
        draw(figure, *arguments)
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "<svg" + text.getvalue().partition("<svg")[2]


def latency_split(figure: Figure, runs: Sequence[Run]) -> None:
    figure.set_size_inches(10, 1.1 + 0.35 * len(runs))
    axes, left = figure.subplots(), np.zeros(len(runs))
    shown = [name for name in COLORS if any(run.summary["mean_split_ms"].get(name, 0) > 0.05 for run in runs)]
    for name in shown:
        ms = [run.summary["mean_split_ms"].get(name, 0) for run in runs]
        axes.barh(range(len(runs)), ms, 0.7, left=left, color=COLORS[name])
        left += ms
    _name_rows(axes, [run.label for run in runs])
    axes.set_xlabel("mean latency, ms")
    _legend(figure, shown)


def distributions(figure: Figure, runs: Sequence[Run]) -> None:
    figure.set_size_inches(10, 3)
    ranks = np.linspace(0, 100, 201)
    figures = (("TTFT", "ttft_ms"), ("TPOT", "tpot_ms"), ("Latency", "latency_ms"))
    for axes, (title, key) in zip(figure.subplots(1, 3), figures, strict=True):
        for run in runs:
            values = [value for each in run.done if (value := getattr(each, key)) is not None]
            axes.plot(ranks, np.percentile(values or [np.nan], ranks), label=printable(run.label))
        if (target := getattr(runs[0], "target_" + key, None)) is not None:
            axes.axhline(target, color="gray", linestyle="--", linewidth=1)
        axes.set(title=f"{title}, ms", xlabel="percentile", ylim=(0, 1.08 * axes.get_ylim()[1]))
        axes.grid(alpha=0.25)
    if len(runs) > 1:
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)


def trade_off(figure: Figure, runs: Sequence[Run]) -> None:
    figure.set_size_inches(10, 3.2)
    for axes, (title, key) in zip(figure.subplots(1, 2), (("TTFT", "ttft_ms"), ("TPOT", "tpot_ms")), strict=True):
        for run in runs:
            ms = run.summary[key]["p90"] if run.summary[key] else np.nan
            axes.plot(run.summary["output_tokens_per_s"], ms, "o", label=printable(run.label))
        axes.set(title=f"{title} P90, ms", xlabel="output tokens a second")
        axes.set(xlim=(0, 1.08 * axes.get_xlim()[1]), ylim=(0, 1.08 * axes.get_ylim()[1]))
        axes.grid(alpha=0.25)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)


def requests(figure: Figure, rows: Sequence[tuple[Outcome, Sequence[Span]]], steps: Sequence[StepUse] = ()) -> None:
    """A bar for each request. With `steps`, their use of each budget below, on the same clock."""
    heights = [0.5 + 0.13 * len(rows), *[1.2] * (3 if steps else 0)]
    figure.set_size_inches(10, 0.7 + sum(heights))
    axes, *gauges = figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    for place, (_, spans) in enumerate(rows):
        colors = [COLORS.get(activity, "gray") for *_, activity in spans]
        axes.broken_barh([(start, end - start) for start, end, _ in spans], (place - 0.4, 0.8), facecolors=colors)
    _name_rows(axes, [each.id[:24] + (f" ({each.failure})" if each.failure else "") for each, _ in rows])
    axes.tick_params(axis="y", labelsize=7)
    if steps:
        _use(gauges, steps)
        axes.set_xlim(steps[0].start, max(steps[-1].end, steps[0].start + 1e-6))
    [axes, *gauges][-1].set_xlabel("seconds")
    _legend(figure, [name for name in COLORS if any(span[2] == name for _, spans in rows for span in spans)])


def _use(gauges: Sequence[Axes], steps: Sequence[StepUse]) -> None:
    firsts = np.arange(0, len(steps), -(-len(steps) // MAX_POINTS))
    table = np.array(steps, dtype=float)
    use = dict(zip(StepUse._fields, np.add.reduceat(table, firsts).T / np.diff([*firsts, len(steps)]), strict=True))
    # Each group of steps has its mean, from its start to its end. Between groups the engine may have been idle.
    edges = np.stack([table[firsts, 1], table[[*firsts[1:] - 1, -1], 2]], 1).ravel()

    def stairs(axes: Axes, values: Any, **style: Any) -> None:
        axes.stairs(np.stack([values, 0 * values], 1).ravel()[:-1], edges, fill=True, linewidth=0, **style)

    tokens, seats, cache = gauges
    stairs(tokens, use["generating"] + use["context_tokens"], color=COLORS["context"], label="context")
    stairs(tokens, use["generating"], color=COLORS["generation"], label="generation")
    stairs(seats, use["running"] + use["waiting"], color=COLORS["transit"], label="waiting")
    stairs(seats, use["running"], color=COLORS["generation"], label="running")
    stairs(cache, 100 * use["cache_share"], color=COLORS["kv_cache"])
    for axes, title, limit in ((tokens, "Tokens in a step", "max_num_tokens"), (seats, "Requests", "max_batch_size")):
        if use[limit].max() < 4 * axes.get_ylim()[1]:  # one far above would flatten all else
            axes.plot(edges, use[limit].repeat(2), color="#222", linestyle="--", linewidth=1, label=limit)
        axes.set_title(title)
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.95), ncols=3)
    cache.set_title("KV cache in use, %")


def _name_rows(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), list(map(printable, names)))
    axes.set_ylim(max(1, len(names)) - 0.4, -0.6)


def _legend(figure: Figure, names: Sequence[str]) -> None:
    patches = [Patch(color=COLORS[name], label=NAMES.get(name, name)) for name in names]
    figure.legend(handles=patches, loc="outside upper center", ncols=6)
