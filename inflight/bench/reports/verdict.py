"""What a command's runs come to, in a few sentences, and whether they pass as a gate."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from inflight.bench.reports.diagnosis import duration
from inflight.bench.reports.metrics import CAPACITY, NOISE, Run, grouped


class Verdict(NamedTuple):
    sentences: list[str]
    passed: bool = True


def headline(runs: Sequence[Run]) -> Run:
    """The run at the highest capacity, or else the one with the most goodput."""
    return max(runs, key=lambda run: (CAPACITY in run.facts, run.facts.get(CAPACITY) or 0, run.goodput))


def featured(runs: Sequence[Run]) -> list[Run]:
    """The runs to show in detail. Of a search, or of several engines under several loads, each engine's best."""
    by_series = grouped(runs, lambda run: run.series)
    if any(CAPACITY in run.facts for run in runs) or 1 < len(by_series) < len(runs):
        return list(map(headline, by_series.values()))
    return list(runs)


def judge(runs: Sequence[Run], share: float | None = None, may_fail: bool = True) -> Verdict:
    """Each run must have `share` of its requests within the targets. With no share, all must succeed, or `may_fail`."""
    faults = [
        f"{run.label}: {len(run.outcomes) - len(run.done):,} of {len(run.outcomes):,} requests failed."
        for run in runs
        if run.summary["failures"]
    ]
    if searched := [run for run in runs if CAPACITY in run.facts]:
        passed = all(run.facts[CAPACITY] for run in searched)
        return Verdict([*_capacities(searched, share or 0), *faults, *terms(runs[0])], passed)
    misses = [
        f"{run.label}: {run.summary['within_targets']:.1%} met the targets, below --min-within-targets {share:g}."
        for run in runs
        if share and run.summary["within_targets"] < share
    ]
    passed = not misses and (may_fail or share is not None or not faults)
    return Verdict([*misses, *faults, *_best(runs), *_fairness(runs), *terms(runs[0])], passed)


def terms(run: Run) -> Iterator[str]:
    """What the figures must be read with."""
    targets = {"TTFT": run.target_ttft_ms, "TPOT": run.target_tpot_ms}
    if named := [f"a {name} of {ms:,g} ms" for name, ms in targets.items() if ms is not None]:
        yield f"The target{'s are' if named[1:] else ' is'} {' and '.join(named)}."
    if profile := run.settings.get("profile"):
        yield f"No model ran: the step times are those of a cost model, {profile}."


def _capacities(searched: Sequence[Run], share: float) -> Iterator[str]:
    first = searched[0]
    for run in sorted(searched, key=lambda run: -(run.facts[CAPACITY] or 0)):
        name, rate = f"The capacity of {run.series}" if run.series else "The capacity", run.facts[CAPACITY]
        if rate is None:
            yield (
                f"{name} was not found: the targets held at {run.rate:,g} requests a second, though only "
                f"{run.summary['requests_per_s']:,.1f} were answered. Give a tighter TTFT target, or more requests."
            )
        elif not rate:
            yield f"{name} is 0: at {run.load}, only {run.summary['within_targets']:.0%} were within the targets."
        elif run is first or not first.facts[CAPACITY]:
            yield f"{name} is {rate:,g} requests a second, with at least {100 * share:g}% within the targets."
        else:
            ratio = rate / first.facts[CAPACITY]
            yield f"{name} is {rate:,g} requests a second, {ratio:.3g} times that of {first.series}."


def _fairness(runs: Sequence[Run]) -> Iterator[str]:
    """Several engines are judged under the same load, the last."""
    several = len({run.series for run in runs}) > 1
    if judged := [run for run in runs if "fairness" in run.summary and (run.load == runs[-1].load or not several)]:
        figures = (f"{run.summary['fairness']:.2f}" + f" for {run.label}" * (len(runs) > 1) for run in judged)
        yield f"The fairness between tenants, where 1 is fair, is {'; '.join(figures)}."


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _best(runs: Sequence[Run]) -> Iterator[str]:
    contests = {"": list(runs)}
    if len({run.series for run in runs}) > 1:
        contests = grouped(runs, lambda run: run.load)
    for load, rivals in contests.items():
        best, names = headline(rivals), {run: run.series if load else run.label for run in rivals}
        if not best.done:
            continue
        summary, tied = best.summary, [run for run in rivals if (1 + NOISE) * run.goodput >= best.goodput]
        figures = f"{best.goodput:,.2f} requests a second ({summary['within_targets']:.1%} of those sent)"
        if len(rivals) == 1:
            words = f"The goodput is {figures}, with a median TTFT of {duration(summary['ttft_ms']['p50'])}."
        elif len(tied) == 1:
            words = f"{names[best]} has the most goodput: {figures}."
        else:
            rest = [names[run] for run in rivals if run not in tied]
            who = f"All but {_listed(rest)}" if rest else "All"
            who = who if len(rest) < len(tied) - 1 else _listed([names[run] for run in tied])
            words = f"{who} are within {NOISE:.0%} of the most goodput, {figures}."
            means = {run: run.summary["latency_ms"]["mean"] for run in tied if run.done}
            quickest = min(means, key=means.__getitem__)
            if max(means.values()) > (1 + NOISE) * means[quickest]:
                words += f" Of them, {names[quickest]} has the lowest mean latency: {duration(means[quickest])}."
        yield f"{load.capitalize()}: {words}" if len(contests) > 1 else words
