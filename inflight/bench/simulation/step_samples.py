"""A step log's times, to fit a cost model to."""

from pathlib import Path
from typing import NamedTuple

from inflight.bench.workloads.files import at_line, read_step_log
from inflight.engine.cost.fit import Sample
from inflight.scheduler.settings import Limits
from inflight.scheduler.step_time import Work


class StepTimes(NamedTuple):
    model: str | None  # a simulation has none
    limits: Limits
    samples: list[Sample]
    transits: list[float]  # from arrival to first step, of the requests that found the engine idle


def read_samples(log: Path) -> StepTimes:
    settings, records = read_step_log(log)
    with at_line(log, 1):
        limits = Limits.of(settings)
    read = StepTimes(settings.get("model"), limits, [], [])
    end = 0.0
    for line, record in records:
        if "step" in record:
            with at_line(log, line):
                work, start, duration = Work(*map(int, record["work"])), record["time"], float(record["duration"])
                # A step with generation was due as soon as the last one ended, so the host's time between counts too.
                gap = start - end if work.generating and read.samples else 0.0
                read.samples.append((work, duration + gap))
                arrivals = [event["arrival"] for event in record.get("arrived", ()) if event["id"] in record["context"]]
                if arrivals and not work.generating and end < min(arrivals) and not settings.get("max_queue_delay_ms"):
                    read.transits.append(max(0.0, start - min(arrivals)))
                end = start + duration
    return read
