"""`inflight simulate`."""

import re
import signal
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from inflight.bench.load.settings import SweepSettings
from inflight.cli.bench import JSON_OPTION, REPORT_OPTION, check_step_log, recorded, show
from inflight.cli.options import refuse_unused, with_settings
from inflight.engine.cost.model import MEASURED, SOURCES, CostSettings, Profile
from inflight.errors import InflightError
from inflight.models.settings import ModelSettings
from inflight.scheduler.policies import load_policy, split_policies
from inflight.settings import Settings, setting

if TYPE_CHECKING:
    from inflight.bench.reports.metrics import Run
    from inflight.bench.simulation.cluster import ClusterShape
    from inflight.bench.workloads.rows import WorkloadRow

NO_TEXT = (
    "only names the tokenizer, and this workload has no text. For a model's speed, make a --profile with "
    "`inflight profile --model MODEL --card h100`"
)
TOKENIZER = ("model", "revision")
WITHOUT_FLAGS = [each.name for each in fields(ModelSettings) if each.name not in TOKENIZER]
TRIAL_REQUESTS = 5000
MOST_REPLICAS = 4096


@dataclass(frozen=True, kw_only=True)
class ClusterSettings(Settings):
    replicas: tuple[int, ...] = setting((), "Engines behind one frontend; a list compares. Default: 1.", minimum=1)
    context_replicas: tuple[int, ...] = setting(
        (), "Further engines, which compute only contexts. A list pairs up with that of --replicas.", minimum=0
    )
    transfer_rate: float = setting(50.0, "GB a second at which each of those sends its caches on.", minimum=1e-6)


@dataclass(frozen=True, kw_only=True)
class SimulationSettings(SweepSettings, ModelSettings, CostSettings, ClusterSettings):
    """Only the model settings that name a tokenizer have flags. A --config shared with `serve` may hold the rest."""

    max_tokens: int | None = setting(
        None,
        "What rows with no max_tokens ask for. Default: a trace's longest answer, or else the row's length.",
        minimum=1,
    )


@with_settings(SimulationSettings, argument="workload", without=WITHOUT_FLAGS, runs_engine=False)
def simulate(
    context: typer.Context, settings: SimulationSettings, as_json: JSON_OPTION = False, out: REPORT_OPTION = None
) -> None:
    """Run the real scheduler against a cost model, under any load of `bench`. --policy a,b,c compares policies."""
    from inflight.bench.load.plan import read_rows, unused_settings
    from inflight.bench.load.sweep import Sweep
    from inflight.bench.reports.report import prepare
    from inflight.bench.simulation import simulator

    profile = settings.cost_profile() or MEASURED
    if settings.find_capacity and settings.step_time == 0:
        raise InflightError("Steps that take no time have no capacity to find: raise --step-time.")
    engines, rows = _engines(settings), read_rows(settings)
    has_text = simulator.has_text(rows or ())
    refuse_unused(context, _unused(settings, rows, has_text), settings, shared=True)
    notes = [f"{settings.model} gives only the tokenizer. The step times are those of {profile.name}."]
    notes *= has_text and settings.model != ModelSettings.model
    sweep = Sweep(settings, rows and simulator.tokenized(rows, settings), TRIAL_REQUESTS)
    refuse_unused(context, unused_settings(settings, sweep.loads), settings)
    many = len(engines) * len(sweep.loads) > 1 or settings.find_capacity
    if out:
        prepare(out)
    interrupted, on_sigterm = True, signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for name, (policy, shape) in engines.items():
            for load, run in sweep.trials(name):
                if settings.find_capacity:  # a search may take minutes
                    print(f"{run.label}: {len(load.rows):,} requests", file=sys.stderr)
                log = _log_of(settings.step_log, run.label) if many else settings.step_log
                check_step_log(settings.workload, log)
                capped = replace(load, rows=simulator.capped(load.rows, settings.max_tokens))
                engine = replace(settings, policy=policy, step_log=log)
                simulator.simulate_run(capped, engine, profile, run, settings.duration, shape)
                run.assumptions = [*run.assumptions, *notes]
        interrupted = False
    finally:  # an error, Ctrl-C or SIGTERM keeps the runs that had finished
        signal.signal(signal.SIGTERM, on_sigterm)
        runs = [run for run in sweep.runs if run.outcomes]
        passed = runs and _report(settings, profile, runs, interrupted, as_json, out)
    if not passed:
        raise typer.Exit(1)


def _engines(settings: SimulationSettings) -> "dict[str, tuple[str, ClusterShape]]":
    """Each policy on each cluster, by a name that tells what sets it apart."""
    from inflight.bench.simulation.cluster import ClusterShape

    policies = split_policies(str(settings.policy))
    for name in policies:  # a mistake in one should not wait for the others to run
        if policies.count(name) > 1:
            raise InflightError(f"--policy names {name} twice: keep one.")
        load_policy(name)
    lists = settings.replicas or (1,), settings.context_replicas or (0,)
    if max(*lists[0], *lists[1]) > MOST_REPLICAS:
        raise InflightError(f"A simulation has at most {MOST_REPLICAS:,} replicas of each kind.")
    if min(map(len, lists)) > 1 and len(lists[0]) != len(lists[1]):
        raise InflightError("The lists of --replicas and --context-replicas pair up: make them equally long.")
    pairs = product(*lists) if min(map(len, lists)) == 1 else zip(*lists, strict=True)
    shapes = [ClusterShape(*pair, settings.transfer_rate) for pair in pairs]
    name_of = "{0}" if len(shapes) == 1 else "{1}" if len(policies) == 1 else "{0} on {1}"
    return {name_of.format(*engine): engine for engine in product(policies, shapes)}


def _unused(settings: SimulationSettings, rows: "Sequence[WorkloadRow] | None", has_text: bool) -> dict[str, str]:
    unused = dict.fromkeys(WITHOUT_FLAGS, "has no effect on a simulation, whose speed and cache come from --profile")
    unused["timeout"] = "is for real runs: a simulated request always ends"
    if settings.warmup:
        unused["warmup"] = "is for real runs: a simulated engine is never cold"
    if not has_text:
        unused |= dict.fromkeys(TOKENIZER, NO_TEXT)
    if rows and not any(row.takes_cap for row in rows):
        unused["max_tokens"] = "is for rows with no max_tokens, and each of these has its own"
    if not any(settings.context_replicas):
        unused["transfer_rate"] = "is for --context-replicas"
    return unused


def _report(
    settings: SimulationSettings,
    profile: Profile,
    runs: "list[Run]",
    interrupted: bool,
    as_json: bool,
    out: Path | None,
) -> bool:
    """Whether the runs pass."""
    from inflight.bench.reports.metrics import grouped
    from inflight.bench.reports.verdict import headline, judge

    sizes = sorted({len(run.outcomes) for run in runs})
    title = f"{sizes[0]:,}{f' to {sizes[-1]:,}' * (len(sizes) > 1)} requests on {profile.name}{SOURCES[profile.source]}"
    verdict, more = judge(runs, settings.share), None
    if as_json:
        best = map(headline, grouped(runs, lambda run: run.series).values())
        policies = {run.series: run.summary | run.facts for run in best}
        more = {
            "profile": profile.name,
            "source": profile.source,
            "assumptions": runs[0].assumptions,
            "policies": policies,
        }
    about = recorded(settings, SimulationSettings) | {"profile": asdict(profile), "interrupted": interrupted}
    return show(title, runs, verdict, about, out, more)


def _log_of(path: Path | None, label: str) -> Path | None:
    return path and path.with_stem(path.stem + "." + re.sub(r"[^\w-]+", "-", label).strip("-"))
