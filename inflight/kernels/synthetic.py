"""Synthetic batches over a shuffled cache, for testing and timing kernels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from inflight.kernels.batch import Batch
from inflight.kernels.quantized import BITS, Coding, Quantized


class Span(NamedTuple):
    """A sequence in a step."""

    cached: int  # positions before the step
    new: int  # tokens in it
    shared: int = 0  # of the cached positions, how many are the first sequence's too, in whole blocks


class SyntheticBatches:
    """Seats and blocks are shuffled, and each table ends in a block that no sequence writes. Groups share a table."""

    def __init__(self, spans: Sequence[Span], block_size: int, device: torch.device) -> None:
        self._block_size, self._device = block_size, device
        self._spans = [span._replace(shared=span.shared // block_size * block_size) for span in spans]
        sizes = [-(-(span.cached + span.new) // block_size) for span in spans]
        self.blocks = sum(sizes) + 1
        generator = torch.Generator().manual_seed(0)
        unused, *owned = torch.randperm(self.blocks, generator=generator).split([1, *sizes])
        self.unused_block = int(unused)
        self._seats = torch.randperm(len(spans), generator=generator)
        self._tables = unused.repeat(len(spans), max(sizes) + 1)
        for seat, span, blocks in zip(self._seats, self._spans, owned, strict=True):
            self._tables[seat, : len(blocks)] = blocks
            self._tables[seat, : span.shared // block_size] = owned[0][: span.shared // block_size]

    def everything(self) -> Batch:
        """A batch that writes each slot of the cache once."""
        tables = torch.arange(self.blocks)[:, None]
        return self._batch([(0, self._block_size)] * self.blocks, tables[:, 0], tables, 0)

    def history(self) -> Batch:
        """A batch that writes the cached positions."""
        return self._batch([(span.shared, span.cached) for span in self._spans], self._seats, self._tables, 0)

    def step(self, padding: int = 0, window: int = 0, groups: int = 1) -> Batch:
        """The step, with as many padding tokens as padding sequences. Entries behind `window` name the unused block."""
        tables = self._tables.clone()
        for seat, span in zip(self._seats, self._spans, strict=True) if window else ():
            tables[seat, : max(span.cached + 1 - window, 0) // self._block_size] = self.unused_block
        ranges = [(span.cached, span.cached + span.new) for span in self._spans]
        batch = self._batch(ranges, self._seats, tables, padding)
        return replace(batch, slots=[*batch.slots] * groups, block_tables=[*batch.block_tables] * groups)

    def _batch(self, ranges: list[tuple[int, int]], seats: Tensor, tables: Tensor, padding: int) -> Batch:
        def padded(values: Tensor, filler: int = 0) -> Tensor:
            return torch.cat([values, torch.full((padding,), filler)]).to(self._device, torch.int32)

        firsts, lengths = torch.tensor(ranges).T
        starts = torch.nn.functional.pad(lengths - firsts, (1, 0)).cumsum(0)
        owners = torch.repeat_interleave(lengths - firsts)
        rows = torch.arange(len(owners))
        positions = rows + (firsts - starts[:-1])[owners]
        slots = tables[seats[owners], positions // self._block_size] * self._block_size + positions % self._block_size
        return Batch(
            token_ids=padded(torch.zeros_like(rows)),
            positions=padded(positions),
            slots=[padded(slots, -1)],
            query_starts=padded(starts, len(rows)),
            lengths=padded(lengths),
            seats=padded(seats),
            block_tables=[tables.to(self._device, torch.int32)],
            output_rows=padded(rows),
        )


def random_codes(coding: Coding, like: torch.Tensor, generator: torch.Generator | None = None) -> Quantized:
    """A quantized matrix with the shape and about the size of another. Its scales are exact in any float type."""
    (outputs, inputs), code, size = like.shape, coding.code, coding.group_size or like.shape[1]

    def below(end: int, columns: int) -> torch.Tensor:
        return torch.randint(end, (outputs, columns), generator=generator, device=like.device, dtype=torch.uint8)

    codes, groups, half = below(1 << BITS[code], inputs), -(-inputs // size), 1 << BITS[code] - 1
    if code == "fp8":
        codes -= (codes & 127 == 127).byte()  # which is NaN
    zeros = (below(3, groups) + half - 1) * code.startswith("int")
    level = {"int4": 5, "int8": 74, "fp4": 3, "fp8": 100}[code]  # the root of their mean square
    step = (like[0].float().norm() / inputs**0.5 / level / 16).log2().round().exp2()
    return Quantized(code, codes, (below(16, groups) + 8) * step, zeros, size)
