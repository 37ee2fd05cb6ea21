"""From hidden states to tokens, with no wait for the device until a step is collected."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from inflight.engine.forward.device import Array, Device
from inflight.engine.forward.inputs import Entries, Held
from inflight.engine.sampling.logits_processors import LogitsProcessors, Row
from inflight.engine.sampling.logprobs import Scores
from inflight.engine.sampling.masks import Masks
from inflight.kernels.interface import Draw
from inflight.models.interface import Model
from inflight.scheduler.request import Logprob, Request
from inflight.scheduler.step import Start, Step, StepResult

SLICE_ROWS = 256  # of logits at a time, which bounds their memory whatever the step holds
CPU_PROMPT_ROWS = 48  # the allocator maps larger slices afresh each time, which costs more than computing them


def uniform(seeds: Array, positions: Array) -> Array:
    """A float32 in [0, 1) for each uint64 seed and position: that output of the seed's SplitMix64 stream."""
    bits = seeds + positions.astype(np.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    drawn: Array = (bits >> 40).astype(np.float32) * 2**-24
    return drawn


def _joined(downloads: list[Tensor]) -> Array:
    return np.concatenate([each.numpy() for each in downloads]) if downloads else np.zeros(0)


class DrawInputs(NamedTuple, Generic[Held]):
    """What `Sampler.sample` needs on the device: each row's seat, and the fields of a `Draw`."""

    seats: Held
    temperature: Held
    top_k: Held
    top_p: Held
    min_p: Held
    uniform: Held


@dataclass(kw_only=True)
class Sampling:
    """One step's sampling, filled in as it goes. A row yields a token: each sampled entry has one, and one a draft."""

    entries: Array  # [rows]
    seats: Array  # [rows]
    positions: Array  # [rows], of the token to choose
    offsets: Array  # [rows], how many of its entry's drafts precede the row
    prompts: list[tuple[int, int, Array]]  # entry, alternatives, and the prompt tokens to score
    output_rows: Array  # the rows' tokens in the batch, then those that precede the prompt tokens
    computed: Tensor | None = None  # [rows], if there are drafts: the token before each row's own
    lost: Tensor | None = None  # [rows], if there are drafts: whether the row follows a wrong one
    masked: Masks = field(default_factory=dict)
    tokens: list[Tensor] = field(default_factory=list)  # by slice
    checksums: list[Tensor] = field(default_factory=list)  # by slice: finite for each row whose arithmetic held
    scores: list[tuple[list[int], Scores]] = field(default_factory=list)  # with their rows
    prompt_scores: list[tuple[int, Scores]] = field(default_factory=list)  # with their entry


class Sampler:
    """Each seat's way of choosing, and the token that it chose last."""

    def __init__(self, device: Device, model: Model, draw: Callable[[Tensor, Draw], Tensor], seats: int) -> None:
        self._device, self._model, self._draw, self._vocabulary = device, model, draw, model.vocab_size
        self._prompt_rows = SLICE_ROWS if device.is_gpu else min(SLICE_ROWS, CPU_PROMPT_ROWS)
        self._processors = LogitsProcessors(device, seats, self._vocabulary)
        self._shapes = np.zeros((3, seats), np.float32)  # temperature, top_p, min_p
        self._top_k = np.zeros(seats, np.int32)
        self._seeds = np.zeros(seats, np.uint64)
        self._alternatives = np.zeros(seats, np.int32)  # -1 for no logprobs
        self._scoring_prompt: dict[int, Request] = {}
        self.last_tokens = torch.zeros(seats, dtype=torch.int32, device=device.torch_device)
        self.rejected = torch.zeros_like(self.last_tokens)  # drafts, in the last step that had any

    def start(self, start: Start) -> None:
        seat, request, params = start.seat, start.request, start.request.params
        temperature = 0 if params.temperature < 1e-30 else params.temperature  # float32 could not divide by less
        self._shapes[:, seat] = temperature, params.top_p, params.min_p
        self._top_k[seat] = params.top_k if 0 < params.top_k < self._vocabulary else self._vocabulary
        self._seeds[seat] = request.seed % 2**64
        self._alternatives[seat] = -1 if params.logprobs is None else params.logprobs
        self._scoring_prompt.pop(seat, None)
        if params.prompt_logprobs is not None and not start.output:
            self._scoring_prompt[seat] = request
        self._processors.start(start)

    def prepare(self, step: Step, entries: Entries) -> Sampling:
        owners = np.arange(len(step.sampled), dtype=np.int32)
        owners[step.generating :] = step.sampled[step.generating :]
        offsets = np.zeros(len(owners), np.int32)
        ahead: Array | int = 0  # tokens of its entry that follow the row's
        if step.drafts:
            rows = np.where(owners < step.generating, entries.counts[owners], 1)
            offsets = (np.arange(rows.sum()) - (rows.cumsum() - rows).repeat(rows)).astype(np.int32)
            owners, ahead = owners.repeat(rows), (rows - 1).repeat(rows).astype(np.int32) - offsets
        output_rows = entries.starts[owners + 1] - 1 - ahead
        prompts = self._prompts(step)
        if prompts:
            scored = [entries.starts[entry] + np.arange(len(tokens), dtype=np.int32) for entry, _, tokens in prompts]
            output_rows = np.concatenate([output_rows, *scored])
        return Sampling(
            entries=owners,
            seats=entries.seats[owners],
            positions=(entries.positions + entries.counts)[owners] - ahead,
            offsets=offsets,
            prompts=prompts,
            output_rows=output_rows,
        )

    def _prompts(self, step: Step) -> list[tuple[int, int, Array]]:
        prompts = []
        for entry in range(step.generating, len(step.seats)):
            request, first = self._scoring_prompt.get(step.seats[entry]), step.positions[entry] + 1
            if request and len(tokens := request.prompt[first : first + step.counts[entry]]):
                prompts.append((entry, request.params.prompt_logprobs or 0, np.array(tokens, np.int64)))
        return prompts

    def draw_inputs(self, sampling: Sampling) -> DrawInputs[Array]:
        seats = sampling.seats
        temperature, top_p, min_p = self._shapes.take(seats, axis=1)
        drawn = uniform(self._seeds[seats], sampling.positions) if temperature.any() else temperature
        return DrawInputs(seats, temperature, self._top_k[seats], top_p, min_p, drawn)

    def sample(self, sampling: Sampling, hidden: Tensor, draws: DrawInputs[Tensor], masks: Masks) -> None:
        sampling.masked = masks
        rows, chosen = len(sampling.seats), []
        processed = self._processed_rows(sampling)
        reporting = (self._alternatives[sampling.seats] >= 0).any()
        parts = zip(*(each.split(SLICE_ROWS) for each in draws), strict=True) if rows > SLICE_ROWS else [draws]
        for begin, fields in zip(range(0, rows, SLICE_ROWS), parts, strict=False):
            part, draw = slice(begin, min(begin + SLICE_ROWS, rows)), DrawInputs(*fields)
            tokens = self._choose(sampling, part, hidden[part], draw, processed.get(begin, []), bool(reporting))
            chosen.append(tokens)
            sampling.tokens.append(self._device.download(tokens))
            if sampling.computed is None:
                self._remember(sampling.seats[part], draw.seats, tokens)
        if sampling.computed is not None:
            self._verify(sampling, draws.seats, torch.cat(chosen), sampling.computed)
        for entry, alternatives, prompt in sampling.prompts:
            for tokens in self._device.upload(prompt)[0].split(self._prompt_rows):
                logits = self._model.logits(hidden[rows : rows + len(tokens)]).float()
                sampling.prompt_scores.append((entry, self._score(logits, tokens, alternatives)))
                rows += len(tokens)

    def _choose(
        self,
        sampling: Sampling,
        part: slice,
        hidden: Tensor,
        draw: DrawInputs[Tensor],
        processed: list[Row],
        reporting: bool,
    ) -> Tensor:
        raw = logits = self._model.logits(hidden).float().contiguous()
        alternatives = self._alternatives[sampling.seats[part]] if reporting else np.zeros(0, np.int32)
        counts = set(alternatives.tolist()) - {-1}
        if processed:
            logits = raw.clone() if counts else raw
            self._processors.apply(logits, processed, sampling.computed)
        tokens = self._draw(
            logits,
            Draw(
                temperature=draw.temperature, top_k=draw.top_k, top_p=draw.top_p, min_p=draw.min_p, uniform=draw.uniform
            ),
        )
        # Reading every logit again would cost more. NaN in a hidden state reaches them all, and an overflow is chosen.
        chosen = raw.gather(1, tokens.long().unsqueeze(1)).squeeze(1)
        sampling.checksums.append(self._device.download(chosen.add_(hidden.sum(1, dtype=torch.float32))))
        # Rows go by their own number of alternatives, since the order of ties among the top depends on it.
        for count in counts:
            asking = np.flatnonzero(alternatives == count)
            (index,) = self._device.upload(asking)
            scores = self._score(raw.index_select(0, index), tokens.index_select(0, index), count)
            sampling.scores.append(((asking + part.start).tolist(), scores))
        return tokens

    def _score(self, logits: Tensor, tokens: Tensor, alternatives: int) -> Scores:
        scores = self._model.kernels.logprobs(logits, tokens, min(alternatives, self._vocabulary))
        return Scores(*map(self._device.download, scores))

    def _processed_rows(self, sampling: Sampling) -> dict[int, list[Row]]:
        """By the first row of their slice."""
        asking = sampling.positions < self._processors.until[sampling.seats]
        if sampling.masked:
            asking |= np.isin(sampling.entries, list(sampling.masked))
        (rows,) = asking.nonzero()
        if not len(rows):
            return {}
        slices: dict[int, list[Row]] = {}
        columns = (
            each[rows].tolist() for each in (sampling.entries, sampling.seats, sampling.positions, sampling.offsets)
        )
        for row, entry, seat, position, offset in zip(rows.tolist(), *columns, strict=True):
            place, drafts = row % SLICE_ROWS, range(row + 1 - offset, row + 1)
            mask = masks[offset] if offset < len(masks := sampling.masked.get(entry, ())) else None
            slices.setdefault(row - place, []).append(Row(place, seat, position, drafts, mask))
        return slices

    def _remember(self, seats: Array, uploaded: Tensor, tokens: Tensor) -> None:
        self.last_tokens.index_put_((uploaded,), tokens)
        self._processors.count(seats, uploaded, tokens)

    def _verify(self, sampling: Sampling, seats: Tensor, tokens: Tensor, computed: Tensor) -> None:
        """Keep each entry's rows up to the first draft that is not the token chosen in the row before."""
        offsets = sampling.offsets
        unruled = np.zeros(len(offsets), np.uint8)  # rows whose grammar or bad words could not be applied
        if self._processors.outputs:
            unruled |= np.isin(sampling.seats, list(self._processors.outputs))
        for entry, masks in sampling.masked.items():
            unruled |= (sampling.entries == entry) & (offsets >= len(masks))
        firsts, lasts, barred = self._device.upload(
            np.arange(len(offsets)) - offsets, np.flatnonzero(np.append(offsets[1:], 0) == 0), unruled
        )
        misses = ((computed != tokens.roll(1)) | barred).cumsum(0)
        lost = misses != misses[firsts]
        self.rejected.zero_().index_add_(0, seats, lost.int())
        owners = seats[lasts]
        self.last_tokens.index_put_((owners,), tokens[lasts - self.rejected[owners]])
        self._processors.count(sampling.seats, seats, tokens, lost)
        sampling.lost = self._device.download(lost)

    def collect(self, step: Step, sampling: Sampling) -> StepResult:
        """Once the device has finished. No seat of the step has been given to another sequence yet."""
        drawn = _joined(sampling.tokens)
        scored = {row: each for rows, scores in sampling.scores for row, each in zip(rows, scores.read(), strict=True)}
        broken = np.flatnonzero(~np.isfinite(_joined(sampling.checksums))).tolist()
        if sampling.lost is None:
            tokens = drawn[:, None].tolist()
            self._processors.collected(sampling.seats, drawn)
        else:
            kept = ~sampling.lost.numpy()
            tokens = [each.tolist() for each in np.split(drawn[kept], np.flatnonzero(sampling.offsets[kept] == 0)[1:])]
            self._processors.collected(sampling.seats[kept], drawn[kept])
            broken = [row for row in broken if kept[row]]
            scored = {row: each for row, each in scored.items() if kept[row]}
        logprobs: dict[int, list[Logprob]] = {}
        for row, logprob in scored.items():
            logprobs.setdefault(int(sampling.entries[row]), []).append(logprob)
        prompt_logprobs: dict[int, list[Logprob]] = {}
        for entry, scores in sampling.prompt_scores:
            prompt_logprobs.setdefault(entry, []).extend(scores.read())
        not_finite = {int(sampling.entries[row]) for row in broken}
        not_finite |= {entry for entry, scores in sampling.prompt_scores if not scores.values.isfinite().all()}
        return StepResult(tokens, logprobs, prompt_logprobs, not_finite=not_finite, drafts=step.drafts)
