"""Fits a profile's costs to steps that really ran."""

import random
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from inflight.engine.cost.model import Costs
from inflight.engine.loop import Loop
from inflight.engine.runners.interface import Runner
from inflight.errors import InflightError
from inflight.params import SamplingParams
from inflight.scheduler.policy import Policy, RequestView, StepReport
from inflight.scheduler.request import Request
from inflight.scheduler.settings import SchedulingSettings
from inflight.scheduler.step_time import Work

Sample = tuple[Work, float]  # a step, and its seconds
Array = NDArray[np.float64]
TERMS = ("step", "token", "generating", "generation_read", "shared_read", "context", "context_pair")
KNEES = (0, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
FEWEST_STEPS = 10
STALL = 2  # a step's time is clipped at this many times its prediction, since more means that the machine stalled


def fit_costs(samples: Sequence[Sample], calibration: Sequence[Sample] = ()) -> Costs:
    """Tries each knee of the roofline: the number of tokens below which the matrix products are bound by memory.

    A `calibration` is timed with no server. It gives the ratios between the costs, and `samples` what serving adds.
    """
    speed = _slowdown(samples, calibration) if min(len(samples), len(calibration)) >= FEWEST_STEPS else 1
    rows = [
        (*work, seconds, served)
        for served, part in ((True, samples), (False, [(work, speed * seconds) for work, seconds in calibration]))
        for work, seconds in part
        if seconds > 0
    ]
    if len(rows) < FEWEST_STEPS:
        raise InflightError(f"{len(rows)} steps are too few to fit: give a longer step log, or add --calibrate.")
    generating, reads, contexts, tokens, pairs, shared, seconds, served = np.array(rows, dtype=float).T
    serving = _serving(served, served * generating)
    fits = []
    for knee in KNEES:
        products = np.maximum(knee, generating + tokens)
        terms = np.stack(
            [np.ones_like(reads), products, generating, reads - shared, shared, contexts, pairs, *serving], 1
        )
        rates = _fit(terms, seconds)
        # By relative error, or a little noise in the long steps, which say nothing of the knee, would choose it.
        fits.append((np.abs(terms @ rates / seconds - 1).sum(), knee, rates.tolist()))
    _, knee, (*own, served_step, served_stream) = min(fits)
    costs = Costs(**dict(zip(TERMS, own, strict=True)))
    return replace(
        costs,
        step=costs.step + served_step,
        weights=knee * costs.token,
        generating=costs.generating + served_stream,
        shared_read=costs.shared_read if shared.any() else None,
    )


def median_error(costs: Costs, samples: Sequence[Sample]) -> float:
    return float(np.median([abs(costs.seconds(work) / seconds - 1) for work, seconds in samples if seconds > 0]))


def _serving(steps: Array, streams: Array) -> list[Array]:
    """The terms of a server's own work. With one stream at a time, a stream's cost cannot be told from a step's."""
    return [steps, streams * (streams.max() > 1)]


def _slowdown(samples: Sequence[Sample], calibration: Sequence[Sample]) -> float:
    """How much longer the model itself took in the log, as a machine's speed drifts."""
    costs = fit_costs(calibration)
    rows = [(costs.seconds(work), work.generating, seconds) for work, seconds in samples if seconds > 0]
    if not rows:
        return 1.0
    predicted, generating, seconds = np.array(rows, dtype=float).T
    return float(_fit(np.stack([predicted, *_serving(np.ones_like(seconds), generating)], 1), seconds)[0]) or 1.0


def _fit(terms: Array, seconds: Array) -> Array:
    """Least squares on relative error. Steps are weighted by predicted time, since a few long ones dominate a run."""
    scale = seconds
    for _ in range(4):
        rates = non_negative(terms / np.sqrt(scale)[:, None], np.minimum(seconds, STALL * scale) / np.sqrt(scale))
        scale = np.maximum(terms @ rates, seconds.min())
    return rates


def non_negative(terms: Array, targets: Array) -> Array:
    norms = np.linalg.norm(terms, axis=0)
    kept = norms > 0
    while True:
        rates = np.zeros_like(norms)
        rates[kept] = np.linalg.lstsq(terms[:, kept] / norms[kept], targets, rcond=1e-9)[0]
        if rates.min() >= 0:
            return np.asarray(rates / np.where(kept, norms, 1))
        kept[rates.argmin()] = False


class _Recorder(Policy):
    """Varies the size of its steps, and keeps their times."""

    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self._random = random.Random(0)

    def context_tokens(self, contexts: Sequence[RequestView]) -> float:
        return self.state.max_num_tokens * self._random.choice([0.25, 0.5, 1, 1])

    def observe(self, step: StepReport) -> None:
        self.samples.append((step.work, step.duration))


def calibrate(runner: Runner, vocab_size: int) -> list[Sample]:
    """Times small and large batches of short and long sequences, with and without a shared prefix."""
    recorder, limits, rng = _Recorder(), runner.limits, random.Random(0)
    loop = Loop(SchedulingSettings(policy=recorder), runner)
    tokens = limits.max_num_tokens
    params = SamplingParams(top_p=0.95, top_k=40)
    solo, crowd = (1, 0, tokens // 4), limits.max_batch_size // 2
    for count, shared, length in (solo, (crowd, 0, 32), solo, (12, 0, 2 * tokens), solo, (crowd // 2, 2 * tokens, 32)):
        prefix = rng.choices(range(vocab_size), k=shared)
        for index in range(max(1, count)):
            # Their lengths differ, so that the batch shrinks through many sizes.
            output = min(40 + 40 * index // max(1, count), limits.max_seq_len // 2)
            prompt = (prefix + rng.choices(range(vocab_size), k=max(1, length)))[: limits.max_seq_len - output]
            loop.add(Request(id=str(index), prompt=prompt, max_tokens=output, params=params))
        while loop.has_work:
            if error := next((update.error for update in loop.step() if update.error), None):
                raise error
    return recorder.samples[1:]  # the first pays for cold caches
