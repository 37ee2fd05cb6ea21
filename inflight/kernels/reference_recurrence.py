"""`Kernels.recur` in plain torch."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from inflight.kernels.batch import Batch
from inflight.kernels.interface import Recurrence
from inflight.kernels.states import COPY_TABLES, UNIT_EPS, States, StateShape

RUN = 64  # tokens that are solved for together


def recur(x: Tensor, gates: Tensor, layer: Recurrence, batch: Batch, states: States) -> Tensor:
    shape, (_, block_rows, _) = states.shape, states.pool.shape
    x, gates = (each.unflatten(1, (shape.key_heads, -1)) for each in (x, gates))
    given = torch.cat([x[..., : shape.channels], gates], dim=2).float()
    result = given.new_zeros((len(x), shape.key_heads, shape.group, shape.value_dim))
    rows = torch.arange(shape.key_heads * shape.cell_rows, device=x.device)
    rows += layer.layer * len(rows)
    spans = pairwise(batch.query_starts.tolist())
    for (start, end), length, seat in zip(spans, batch.lengths.tolist(), batch.seats.tolist(), strict=True):
        if start == end:
            continue
        replayed, drafts, *copy_at = states.marks[seat, :COPY_TABLES].tolist()
        first, sure = length - (end - start), length - drafts
        cells = states.seats[seat, rows] if first else given.new_zeros((len(rows), shape.row))
        matrices, ring = cells.view(shape.key_heads, -1).tensor_split([shape.group * shape.key_dim * shape.row], dim=1)
        matrices = matrices.unflatten(1, (shape.group, shape.key_dim, -1))[..., : shape.value_dim]
        ring = ring[:, : shape.ring * given.shape[2]].unflatten(1, (shape.ring, -1)).transpose(0, 1)
        positions = torch.arange(first - replayed - shape.taps + 1, length, device=x.device)
        inputs = torch.cat([ring[positions[: -(end - start)] % shape.ring], given[start:end]])
        begin, after = first - replayed, matrices
        cuts = {*range(begin, sure, RUN), *(at for at in copy_at if begin < at < sure), first, sure, length}
        for low, high in pairwise(sorted(cuts)):
            seen = slice(low - begin, high - begin + shape.taps - 1)
            read, after = _delta_rule(inputs[seen], after, layer, shape)
            ring[positions[seen][-shape.ring :] % shape.ring] = inputs[seen][-shape.ring :]
            if low >= first:
                result[start + low - first : start + high - first] = read
            if high <= sure:
                matrices.copy_(after)
                for table, at in zip(states.marks[seat, COPY_TABLES:].chunk(len(copy_at)), copy_at, strict=True):
                    if at == high:
                        states.pool[table[rows // block_rows], rows % block_rows] = cells
        states.seats[seat, rows] = cells
    normed = functional.rms_norm(result, (shape.value_dim,), layer.norm.weight, layer.norm.eps).flatten(2)
    return (normed * functional.silu(x[..., shape.channels :].float())).flatten(1).to(x.dtype)


def _delta_rule(inputs: Tensor, matrices: Tensor, layer: Recurrence, shape: StateShape) -> tuple[Tensor, Tensor]:
    """What some tokens read, and the matrices after them. `inputs` begin with the `taps - 1` tokens before.

    Each token's correction depends on those before it, which makes a triangular system.
    """
    channels, strengths, forgetting = inputs.split([shape.channels, shape.group, shape.group], dim=2)
    convolved = functional.silu((channels.unfold(0, shape.taps, 1) * layer.convolution.mT).sum(dim=3)).transpose(0, 1)
    query, key, value = convolved[:, None].tensor_split([shape.key_dim, 2 * shape.key_dim], dim=3)
    query, key = (each * (each.square().sum(dim=3, keepdim=True) + UNIT_EPS).rsqrt() for each in (query, key))
    value = value[:, 0].unflatten(2, (shape.group, -1)).transpose(1, 2)  # [key_heads, group, tokens, value_dim]
    logs = -layer.rates * functional.softplus(forgetting.flatten(1) + layer.biases)
    strength, logs = (
        each[shape.taps - 1 :].flatten(1).T.reshape(*value.shape[:3], 1) for each in (strengths.sigmoid(), logs)
    )
    logs = logs.double().cumsum(dim=2)
    since_start, between = logs.exp().float(), (logs - logs.mT).exp().tril().float()
    wanted = strength * (value - since_start * (key @ matrices))
    corrections = torch.linalg.solve_triangular(
        strength * between * (key @ key.mT), wanted, upper=False, unitriangular=True
    )
    read = since_start * (query @ matrices) + (between * (query @ key.mT)) @ corrections
    after = since_start[:, :, -1:] * matrices + (key.mT * between[:, :, -1:]) @ corrections
    return read.permute(2, 0, 1, 3) * shape.key_dim**-0.5, after
