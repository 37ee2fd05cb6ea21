"""A run in words: where the time went, which limit binds, and how far the figures can be trusted."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inflight.bench.reports.metrics import Outcome, Run
from inflight.bench.reports.timeline import Timeline
from inflight.settings import flag

TAIL_SAMPLES = 5  # a percentile needs this many samples above it
PERCENTILES = {f"p{rank}": TAIL_SAMPLES * 100 // (100 - rank) for rank in (50, 90, 99)}  # the fewest samples for each
NOTABLE = 0.1  # a part of the latency gets advice if its share is above this
BUSY = 0.8  # seats limit throughput only if they are taken for at least this share of a run
LIMITS = {"batch_size": "max_batch_size", "token_budget": "max_num_tokens", "kv_cache": "kv_cache_tokens"}
# By cause of waiting: what happened, and what moves it.
CAUSES = {
    "batch_size": ("every seat was taken", "Raise --max-batch-size"),
    "token_budget": ("the steps had no tokens left", "Raise --max-num-tokens"),
    "kv_cache": ("the KV cache had no room", "Raise --kv-cache-tokens"),
    "paused": ("the KV cache ran out under them", "Raise --kv-cache-tokens, or use --policy guaranteed-no-evict"),
    "batch_delay": ("they were held to start in a group", "Lower --max-queue-delay-ms"),
    "shared_prefix": ("another was computing their prefix", "That saves work; --no-prefix-cache would repeat it"),
    "grammar": ("their schema or grammar was compiling, or slow", "Simplify the schema"),
    "adapter": ("other adapters held every slot", "Raise --max-loras"),
    "transfer": ("their cache moved to another replica", "Raise --transfer-rate, or add --context-replicas"),
    "policy": ("the policy held them back", "Try another --policy, or a higher --target-tpot-ms"),
}


def duration(ms: float) -> str:
    return f"{ms / 1000:,.2f} s" if ms >= 1000 else f"{ms:,.0f} ms" if ms >= 100 else f"{ms:.1f} ms"


def diagnose(run: Run, timeline: Timeline | None = None) -> list[str]:
    findings = [*run.assumptions, *_failures(run)]
    if error := run.settings.get("policy_error"):
        findings.insert(0, f"{error}, and the default stood in: these are not the figures of that policy.")
    if run.done and run.summary["latency_ms"]["mean"] > 0:
        split = run.summary["mean_split_ms"]
        findings.append(f"The mean latency of {_split(split)}")
        findings += _inferred_limit(run) if "first_token" in split else _limit(run)
        findings += [*_overload(run), *_generator(run), *(_mixing(timeline) if timeline else ()), *_caveats(run)]
    return findings


def diagnose_request(outcome: Outcome, timeline: Timeline) -> str:
    split = outcome.split_ms() if outcome.context_ms is not None else {"context": 0.0, "generation": 0.0}
    for start, end, activity in timeline.spans(outcome) if outcome.context_ms is None else ():
        split[activity] = split.get(activity, 0) + 1000 * (end - start)
    state = f", {outcome.failure}" if outcome.failure else ""
    words = f"Request {outcome.name} ({outcome.prompt_tokens:,} tokens in, {outcome.output_tokens:,} out{state}): "
    if outcome.latency_ms <= 0:
        return words + (outcome.error or "it took no time.")
    words += f"its {_split(split)}"
    if waits := timeline.waits(outcome):
        words += f" Waited {waits}."
    under_way = sum(step.end - outcome.arrival for step in timeline.steps if step.start < outcome.arrival < step.end)
    if cause := _main_cause(split, 1000 * under_way):
        words += f" It waited while {_advice(cause, timeline.settings)}"
    return words


def _advice(cause: str, settings: Mapping[str, Any]) -> str:
    """A cost model refuses the flags of a real one."""
    more = ", or use --kv-cache-dtype fp8" * (cause == "kv_cache" and "profile" not in settings)
    return f"{CAUSES[cause][0]}. {CAUSES[cause][1]}{more}."


def _split(split: Mapping[str, float]) -> str:
    total, queue = sum(split.values()), {cause: ms for cause, ms in split.items() if cause in CAUSES}

    def part(ms: float, name: str) -> str:
        return f"{duration(ms)} {name} ({ms / total:.0%})"

    parts = [part(split["client"], "of client wait")] if split.get("client", 0) >= total / 1000 else []
    if "first_token" in split:
        parts += [part(split["first_token"], "to the first token"), part(split["generation"], "of generation")]
        return f"{duration(total)} is {', '.join(parts)}. This server does not tell its queue from its compute."
    parts += [part(sum(queue.values()), "in the queue"), part(split["context"] + split["generation"], "of compute")]
    if split.get("transit", 0) >= total / 100:
        parts.append(part(split["transit"], "between the client and the engine"))
    details = {"context": split["context"], "generation": split["generation"]}
    details |= {f"waiting for {cause}": queue[cause] for cause in sorted(queue, key=lambda cause: -queue[cause])}
    listed = ", ".join(f"{name} {duration(ms)}" for name, ms in details.items() if ms >= total / 100)
    return f"{duration(total)} is {', '.join(parts[:-1])} and {parts[-1]}" + (f": {listed}." if listed else ".")


def _main_cause(split: Mapping[str, float], under_way_ms: float) -> str | None:
    """The wait for the step that was under way counts as token_budget, but a larger budget would not shorten it."""
    queue = {cause: ms for cause, ms in split.items() if cause in CAUSES}
    queue["token_budget"] = max(0, queue.get("token_budget", 0) - under_way_ms)
    return max(queue, key=queue.__getitem__) if sum(queue.values()) > NOTABLE * sum(split.values()) else None


def _open_at_starts(spans: Sequence[tuple[float, float]]) -> NDArray[np.intp]:
    starts, ends = np.sort(np.array(spans), axis=0).T
    return np.arange(1, len(starts) + 1) - np.searchsorted(ends, starts, side="right")


def _most_at_once(spans: Sequence[tuple[float, float]]) -> int:
    return int(_open_at_starts(spans).max())


def _limit(run: Run) -> Iterator[str]:
    split, room = run.summary["mean_split_ms"], _capacities(run)
    seats = int(room.get("max_batch_size", 0))
    cause = _main_cause(split, split["context"])  # a context takes at least one step
    opened = run.clients or _most_at_once([(each.arrival + each.held, each.finish) for each in run.done])
    if cause:
        setting = LIMITS.get("kv_cache" if cause == "paused" else cause, "")
        name = f"{setting} = {run.settings[setting]:,}" if setting in run.settings else setting or cause
        yield f"The limit that binds is {name}: requests waited while {_advice(cause, run.settings)}"
        room.pop(setting, None)
    elif split["transit"] > split["context"] + split["generation"]:
        yield "The limit that binds is outside the engine: the network, HTTP, tokenizing or the load generator."
    else:
        faster = "a faster --profile" if "profile" in run.settings else "--quantization"
        yield (
            "No budget binds: the time is the device's compute. "
            f"Fewer requests at once or {faster} would shorten it; more at once would add throughput."
        )
    if cause == "batch_size" and seats:
        yield from _littles_law(run, seats)
    if room:
        setting = min(room, key=room.__getitem__)
        words = (
            f"{setting} = {run.settings[setting]:,} ({flag(setting)}), at about {room[setting]:,.0f} running at once"
        )
        if room[setting] < opened or not cause:
            yield f"The limit that would bind next is {words}. This load had up to {opened:,} open."
        else:
            yield f"Next the device's speed would bind, with {opened:,} open. The next budget is {words}."


def _capacities(run: Run) -> dict[str, float]:
    """How many of these requests each budget lets run at once, on all replicas together."""
    if not all(name in run.settings for name in LIMITS.values()):
        return {}
    prompts = np.array([each.prompt_tokens - each.cached_tokens for each in run.done])
    steps = np.array([max(1, each.output_tokens) for each in run.done])
    needs = {
        "max_batch_size": 1,
        "max_num_tokens": (prompts + steps - 1).sum() / steps.sum(),
        # A request holds its blocks for all its steps, so the long ones weigh more.
        "kv_cache_tokens": np.average(prompts + steps, weights=steps),
    }
    return {name: run.settings.get("replicas", 1) * run.settings[name] / need for name, need in needs.items()}


def _mean_open(run: Run) -> float:
    return float(sum(each.finish - each.arrival - each.held for each in run.outcomes) / run.summary["seconds"])


def _littles_law(run: Run, seats: int) -> Iterator[str]:
    """Full seats finish `seats / compute` requests a second. That rate sets how long the other requests queue."""
    compute = fmean((each.context_ms or 0) + (each.generation_ms or 0) for each in run.done)
    # A closed loop's first round finds the queue empty, and so waits less.
    if run.clients and len(steady := run.done[run.clients :]) >= seats:
        opened, which = float(run.clients), f"those after the first {run.clients:,}"
    elif run.summary["requests_per_s"] * compute / 1000 >= BUSY * seats:
        opened, steady, which = max(seats, _mean_open(run)), run.done, "they"
    else:
        return
    predicted = (opened - seats) / seats * compute
    yield (
        f"By Little's law, {opened:,.0f} open requests on {seats:,} seats, each computed for {duration(compute)}, "
        f"must queue for ({opened:,.0f} - {seats:,}) / {seats:,} times that: {duration(predicted)}. "
        f"In this run {which} queued for {duration(fmean(sum(each.waited_for.values()) for each in steady))}."
    )


def _inferred_limit(run: Run) -> Iterator[str]:
    """For a server that reports no timings, infer its seats from how many answers stream at once."""
    streams = [(each.token_times[0], each.finish) for each in run.done if each.tpot_ms]
    if streams and (opened := _mean_open(run)) > 1.5 * (most := _most_at_once(streams)):
        yield (
            f"At most {most:,} answers streamed at once, while {opened:,.0f} requests were open on average. So the "
            "server's max_batch_size (vLLM's --max-num-seqs) probably binds, or else its KV cache or its token budget. "
            f"By Little's law the others queue for {duration((opened - most) / run.summary['requests_per_s'] * 1000)}."
        )


def _overload(run: Run) -> Iterator[str]:
    """Answers came more slowly than requests, and the later ones suffered for it."""
    done, third = sorted(run.done, key=lambda each: each.arrival), len(run.done) // 3
    if run.clients or third < 3:
        return
    # A step log does not tell whether its clients were a closed loop. If so, the number open stops growing early.
    opened = _open_at_starts([(each.arrival, each.finish) for each in done])
    if not run.load and np.argmax(opened >= 0.95 * opened.max()) < 0.8 * len(done):
        return
    asked, answered = np.ptp(np.percentile([(each.arrival, each.finish) for each in done], [10, 90], axis=0), axis=0)
    notable = NOTABLE * run.summary["latency_ms"]["mean"]
    for name, figure, times in (("TTFT", "ttft_ms", 1), ("TPOT", "tpot_ms", run.summary["mean_output_tokens"])):
        early, late = (median(getattr(each, figure) or 0 for each in part) for part in (done[:third], done[-third:]))
        if asked < 0.9 * answered and late > 1.5 * early and (late - early) * times > notable:
            offered = "The requests came all at once"
            if asked > answered / 50:
                rate = len(done) / (done[-1].arrival - done[0].arrival)
                offered = f"The offered load exceeds capacity: requests came at {rate:,.1f} a second"
            yield (
                f"{offered}, and were answered at "
                f"{run.summary['requests_per_s']:,.1f} a second. The median {name} grew from {duration(early)} in the "
                f"first third to {duration(late)} in the last, so latencies depend on the run's length."
            )
            return


def _generator(run: Run) -> Iterator[str]:
    if run.lag_ms > max(5, 0.05 * run.summary["ttft_ms"]["mean"]) or run.cpu_share > 0.9:
        yield (
            f"The load generator itself fell behind: it took {run.cpu_share:.0%} of a core and sent "
            f"{duration(run.lag_ms)} late on average. The latencies include that, so the server is faster than they "
            "say. Give the generator a core of its own, or share the load between several."
        )
    if run.summary["mean_split_ms"]["client"] - run.lag_ms > NOTABLE * run.summary["latency_ms"]["mean"]:
        yield "Requests that were due waited in the client for --concurrency to let them out. Raise it, or drop it."


def _mixing(timeline: Timeline) -> Iterator[str]:
    generating = [step for step in timeline.steps if step.generating]
    mixed, pure = ([1000 * (s.end - s.start) for s in generating if bool(s.contexts) == kind] for kind in (True, False))
    words = f"{len(mixed):,} of {len(timeline.steps):,} steps mixed context with generation."
    if mixed and pure:
        words += (
            f" They took {duration(fmean(mixed))} on average, and steps of generation alone {duration(fmean(pure))}."
        )
    yield words
    if changes := timeline.changes_of_settings:
        yield f"The settings changed on the way, and the limits above are the last: {'; '.join(changes[-5:])}."


def _failures(run: Run) -> Iterator[str]:
    remarks = {
        "http_429": " The offered load exceeds what the server admits.",
        "interrupted": " Those that had ended are the quicker ones, so the latencies are too low.",
    }
    for kind, count in run.summary["failures"].items():
        first = next(each for each in run.outcomes if each.failure == kind)
        yield (
            f"{count:,} of {len(run.outcomes):,} requests failed as {kind}, and count in no latency or throughput. "
            f"The first was {first.id}" + (f": {first.error}" if first.error else ".") + remarks.get(kind, "")
        )


def _caveats(run: Run) -> Iterator[str]:
    done = run.done
    if short := sum(each.output_tokens < each.asked_tokens for each in done):
        yield f"{short:,} answers were shorter than planned: the server lacks ignore_eos, or the context ran out."
    if uncounted := sum(not each.counted for each in done):
        yield f"{uncounted:,} answers had no usage, so their tokens were counted from max_tokens or from their chunks."
    chunks = sum(len(each.token_times) for each in done)
    if chunks and (size := sum(each.output_tokens for each in done) / chunks) > 1.2:
        yield f"A chunk had {size:.1f} tokens on average. The gap is between chunks, and TPOT is for one token."
    if thin := {name.upper(): least for name, least in PERCENTILES.items() if len(done) < least}:
        needs = ", ".join(f"{name} needs {least}" for name, least in thin.items())
        yield f"{len(done):,} requests are too few samples for the percentiles marked *: {needs}."
