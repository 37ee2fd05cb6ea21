"""The runner's part in speculation: it asks the drafter, and corrects the positions that the scheduler could not know.

At depth two a step is planned as if every draft of the step in flight were right. The device knows better in time for
the forward pass, and the host in time for sampling, so neither waits for the other.
"""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
from torch import Tensor

from inflight.engine.drafters.interface import DraftMethod, Workspace
from inflight.engine.forward.device import Device
from inflight.engine.forward.inputs import BatchInputs, Entries, Inputs
from inflight.engine.runners.interface import ReadDrafts
from inflight.engine.sampling.sampler import Sampler, Sampling
from inflight.scheduler.settings import Limits
from inflight.scheduler.step import Step, StepResult


class Drafted(NamedTuple):
    step: Step  # as it runs: with only the drafts that were proposed
    unused: dict[int, int]  # by seat, the drafts that were planned and not proposed
    tokens: Tensor | None  # the drafts
    rejected: Tensor | None  # as in `Drafter.propose`


class Speculation:
    def __init__(
        self,
        method: DraftMethod,
        device: Device,
        limits: Limits,
        buckets: Sequence[int],
        inputs: Inputs,
        sampler: Sampler,
    ) -> None:
        self._device, self._inputs, self._sampler = device, inputs, sampler
        self._texts: dict[int, array[int]] = {}
        self._has_grammar: dict[int, bool] = {}  # by seat
        self.drafter = method.build(
            Workspace(device, limits, buckets, inputs, self._texts, sampler.last_tokens, sampler.rejected)
        )

    def draft(self, step: Step, in_flight: Drafted | None) -> Drafted:
        for start in step.starts:
            self._texts[start.seat] = array("i", [*start.request.prompt, *start.output])
            self._has_grammar[start.seat] = start.request.grammar is not None
        rejected = self._sampler.rejected if in_flight and in_flight.step.drafts and step.generating else None
        if in_flight and in_flight.unused:
            positions = list(step.positions)
            for entry in range(step.generating):
                positions[entry] -= in_flight.unused.get(step.seats[entry], 0)
            step = replace(step, positions=positions)
        counts, tokens = (step.drafts and self.drafter.propose(step, rejected)) or ({}, None)
        unused = {step.seats[at]: left for at, most in step.drafts.items() if (left := most - counts.get(at, 0))}
        return Drafted(step.with_drafts(counts), unused, tokens, rejected)

    def for_grammars(self, drafted: Drafted) -> ReadDrafts | None:
        """Asked before the forward pass, so that the host can read the drafts while that runs."""
        step = drafted.step
        if drafted.tokens is None or not any(self._has_grammar[step.seats[entry]] for entry in step.drafts):
            return None
        downloaded, wait = self._device.download(drafted.tokens), self._device.mark()

        def read() -> Mapping[int, Sequence[int]]:
            wait()
            tokens = iter(downloaded.tolist())
            return {entry: list(islice(tokens, count)) for entry, count in step.drafts.items()}

        return read

    def fill(self, drafted: Drafted, entries: Entries, batch: BatchInputs[Tensor]) -> None:
        """Put the drafts in the batch, and its generating tokens at their true positions."""
        generating = drafted.step.generating
        if drafted.tokens is not None:
            places = np.delete(np.arange(entries.starts[generating]), entries.starts[:generating])
            batch.token_ids.index_put_(tuple(self._device.upload(places)), drafted.tokens)
        if drafted.rejected is not None:
            (owners,) = self._device.upload(entries.seats[:generating].repeat(entries.counts[:generating]))
            self._inputs.roll_back(batch, generating, owners, drafted.rejected)

    def settle(self, step: Step, sampling: Sampling) -> None:
        """Give the generating rows their true positions, once the step before is collected."""
        rows = sum(step.counts[: step.generating])
        known = [len(self._texts[seat]) for seat in sampling.seats[:rows].tolist()]
        sampling.positions[:rows] = known + sampling.offsets[:rows]

    def collected(self, step: Step, result: StepResult) -> None:
        for entry, tokens in zip(step.sampled, result.tokens, strict=True):
            self._texts[step.seats[entry]].extend(tokens)
