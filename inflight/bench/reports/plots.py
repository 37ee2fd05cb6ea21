"""The report's plots, each as SVG and with its data. All but the timeline fit a phone, or a paper's column."""

import io
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from inflight.bench.reports.metrics import Outcome, Run, grouped
from inflight.bench.reports.terminal import STYLES, printable, short_names
from inflight.bench.reports.timeline import Span, StepUse
from inflight.bench.reports.verdict import featured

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
WIDTH = 4.2  # inches
MARKERS = "os^Dv<>PX*"
Rows = list[tuple[Any, ...]]  # the first is the head
Bars = Sequence[tuple[Outcome, Sequence[Span]]]


class Plot(NamedTuple):
    name: str  # of its files
    title: str
    svg: str
    data: Rows


def overview(runs: Sequence[Run]) -> Iterator[Plot]:
    measured, shown = [run for run in runs if run.done], [run for run in featured(runs) if run.done]
    rated = sorted((run for run in runs if run.rate), key=lambda run: run.rate or 0)
    colors = _colors([*(run.series for run in runs), *(run.label for run in shown if len(shown) == len(runs))])

    def plot(name: str, title: str, data: Rows, marked: bool = True, target: float | None = None) -> Plot:
        return Plot(name, title, _svg(_lines, data, colors, marked, target), data)

    if len({run.rate for run in rated}) > 1:
        data: Rows = [("line", "requests a second", "within targets, %")]
        data += [(run.series, run.rate, 100 * run.summary["within_targets"]) for run in rated]
        yield plot("within-targets", "The share within the targets", data)
    if not shown:
        return
    data = [("run", "part", "mean ms")]
    data += [(run.label, *part) for run in shown for part in run.summary["mean_split_ms"].items()]
    yield Plot("latency-split", "Where the time went", _svg(_latency_split, shown), data)
    ranks = np.linspace(0, 100, 201)
    for name, key in ("TTFT", "ttft_ms"), ("TPOT", "tpot_ms"), ("Latency", "latency_ms"):
        data = [("line", "percentile", f"{name}, ms")]
        for run in shown:
            if values := [value for each in run.done if (value := getattr(each, key)) is not None]:
                line = run.label if len(shown) == len(runs) else run.series
                data += [(line, *point) for point in zip(ranks, np.percentile(values, ranks), strict=True)]
        yield plot(name.lower(), name, data, marked=False, target=getattr(runs[0], "target_" + key, None))
        if len(measured) > 1 and name != "Latency":
            data = [("line", "output tokens a second", f"{name} P90, ms")]
            for run in sorted(measured, key=lambda run: run.rate or 0):
                line = run.label if len(shown) == len(runs) else run.series
                data += (
                    [(line, run.summary["output_tokens_per_s"], run.summary[key]["p90"])] if run.summary[key] else []
                )
            yield plot(f"{name.lower()}-trade-off", f"{name} against throughput", data)


def timeline(name: str, total: int, bars: Bars, steps: Sequence[StepUse], notes: Mapping[str, str]) -> Plot:
    """`notes` are by id, for the requests to mark."""
    data: Rows = [("request", "start_s", "end_s", "activity")]
    data += [(each.name, *span) for each, spans in bars for span in spans]
    return Plot(name, f"{len(bars):,} of {total:,} requests", _svg(_requests, bars, steps, notes), data)


def _svg(draw: Callable[..., None], *arguments: Any) -> str:
    text = io.StringIO()
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        figure = Figure(layout="constrained")
        draw(figure, *arguments)
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "<svg" + text.getvalue().partition("<svg")[2]


def _colors(lines: Sequence[str]) -> dict[str, Any]:
    """A line has one color in all plots, and no two share one."""
    names = list(dict.fromkeys(lines))
    if len(names) <= 10:
        return {name: matplotlib.colormaps["tab10"](index) for index, name in enumerate(names)}
    return dict(zip(names, matplotlib.colormaps["turbo"](np.linspace(0, 1, len(names))), strict=True))


def _lines(figure: Figure, data: Rows, colors: Mapping[str, Any], marked: bool, target: float | None) -> None:
    (_, x, y), *points = data
    lines, axes = grouped(points, lambda point: point[0]), figure.subplots()
    names = [name for name in colors if name in lines]
    for name in names:
        marker = MARKERS[list(colors).index(name) % len(MARKERS)] if marked else ""
        _, xs, ys = zip(*lines[name], strict=True)
        axes.plot(xs, ys, color=colors[name], marker=marker, markersize=4, clip_on=False)
    if target is not None:
        axes.axhline(target, color="gray", linestyle="--", linewidth=1)
    axes.set(xlabel=x, ylabel=y, xlim=0, ylim=(0, 100 if "%" in y else 1.05 * axes.get_ylim()[1]))
    axes.grid(alpha=0.25)
    columns = 2 if max(map(len, names), default=0) < 24 else 1
    figure.set_size_inches(WIDTH, 2.8 + 0.19 * -(-len(names) // columns) * (len(names) > 1))
    if len(names) > 1:
        labels = short_names(names, 52)
        figure.legend(axes.get_lines()[: len(names)], labels, loc="outside lower center", ncols=columns)


def _latency_split(figure: Figure, runs: Sequence[Run]) -> None:
    axes, left = figure.subplots(), np.zeros(len(runs))
    shown = [name for name in COLORS if any(run.summary["mean_split_ms"].get(name, 0) > 0.05 for run in runs)]
    figure.set_size_inches(WIDTH, 1 + 0.45 * len(runs) + 0.1 * len(shown))
    for name in shown:
        ms = [run.summary["mean_split_ms"].get(name, 0) for run in runs]
        axes.barh(range(len(runs)), ms, 0.45, left=left, color=COLORS[name])
        left += ms
    for place, label in enumerate(short_names([run.label for run in runs], 52)):
        axes.text(0, place - 0.3, " " + label)
    axes.set(xlabel="mean latency, ms", yticks=[], ylim=(len(runs) - 0.6, -0.75))
    _legend(figure, shown, columns=2)


def _requests(figure: Figure, rows: Bars, steps: Sequence[StepUse], notes: Mapping[str, str]) -> None:
    """A bar for each request. With `steps`, their numbers above and their use of each budget below."""
    heights = [0.5 + 0.16 * (len(rows) + len(notes)), *[1.2] * (3 if steps else 0)]
    figure.set_size_inches(10, 0.9 + sum(heights))
    axes, *gauges = figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    places = np.cumsum([1 + (each.id in notes) for each, _ in rows])  # a note has a line above its request
    for place, (each, spans) in zip(places, rows, strict=True):
        colors = [COLORS.get(activity, "gray") for *_, activity in spans]
        axes.broken_barh([(start, end - start) for start, end, _ in spans], (place - 0.4, 0.8), facecolors=colors)
        if each.id in notes:
            axes.axhspan(place - 1.5, place + 0.5, color="#fff3b0", zorder=0)
            axes.text(0.005, place - 1, notes[each.id], va="center", transform=axes.get_yaxis_transform(), clip_on=True)
    names = zip(short_names([each.name for each, _ in rows]), rows, strict=True)
    axes.set_yticks(
        places, [name + f" ({printable(each.failure or '')})" * bool(each.failure) for name, (each, _) in names]
    )
    axes.set_ylim(max(places, default=1) + 0.6, 0.4)
    if steps:
        _use(gauges, steps)
        axes.set_xlim(steps[0].start, max(steps[-1].end, steps[0].start + 1e-6))
        starts = [step.start for step in steps]
        ticks = [steps[index] for index in np.unique(np.searchsorted(starts, np.linspace(starts[0], starts[-1], 9)))]
        top = axes.secondary_xaxis("top")
        top.set_xticks([step.start for step in ticks], [f"step {step.number}" for step in ticks])
    [axes, *gauges][-1].set_xlabel("seconds")
    _legend(figure, [name for name in COLORS if any(span[2] == name for _, spans in rows for span in spans)], columns=5)


def _use(gauges: Sequence[Axes], steps: Sequence[StepUse]) -> None:
    size = -(-len(steps) // MAX_POINTS)
    firsts, table = np.arange(0, len(steps), size), np.array(steps, dtype=float)
    use = dict(zip(StepUse._fields, table.T, strict=True))
    peak = f", the peak of each {size} steps" * (size > 1)
    # Each group of steps has its peak, from its start to its end. Between groups the engine may have been idle.
    edges = np.stack([table[firsts, 1], table[[*firsts[1:] - 1, -1], 2]], 1).ravel()

    def stairs(axes: Axes, values: Any, **style: Any) -> None:
        peaks = np.maximum.reduceat(values, firsts)
        axes.stairs(np.stack([peaks, 0 * peaks], 1).ravel()[:-1], edges, fill=True, linewidth=0, **style)

    tokens, seats, cache = gauges
    stairs(tokens, use["generating"] + use["context_tokens"], color=COLORS["context"], label="context")
    stairs(tokens, use["generating"], color=COLORS["generation"], label="generation")
    stairs(seats, use["running"] + use["waiting"], color=COLORS["transit"], label="waiting")
    stairs(seats, use["running"], color=COLORS["generation"], label="running")
    stairs(cache, 100 * use["cache_share"], color=COLORS["kv_cache"])
    for axes, title, limit in ((tokens, "Tokens in a step", "max_num_tokens"), (seats, "Requests", "max_batch_size")):
        if use[limit].max() < 4 * axes.get_ylim()[1]:  # one far above would flatten all else
            axes.plot(edges, use[limit][firsts].repeat(2), color="#222", linestyle="--", linewidth=1, label=limit)
        axes.set_title(title + peak)
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.95), ncols=3)
    cache.set_title("KV cache in use, %" + peak)


def _legend(figure: Figure, names: Sequence[str], columns: int) -> None:
    patches = [Patch(color=COLORS[name], label=NAMES.get(name, name)) for name in names]
    figure.legend(handles=patches, loc="outside lower center", ncols=columns)
