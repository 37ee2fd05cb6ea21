"""Loads adapters beside the linear layers that they change. Each becomes one row of numbers, and all rows lie alike."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from inflight.errors import InflightError
from inflight.host import available_memory
from inflight.kernels.interface import AnyKernels, LowRank, LowRankPart
from inflight.kernels.low_rank import factors_of, laid_out
from inflight.models.checkpoints.adapters import CONFIG, MERGE, Adapter
from inflight.models.checkpoints.weights import UNUSED, open_tensors, plain_name
from inflight.models.layers.linear import Cut, StoredRows

FACTOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<side>[AB])\.weight")


class Factors(NamedTuple):
    """A layer's product gains x @ a.T @ b.T * scale."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


class Placed(NamedTuple):
    """Where one module's factors go within a part."""

    factors: Factors
    adapter: int
    first_rank: int
    columns: Tensor  # of the part
    rows: Tensor  # of b, for those columns


class AdapterLoader:
    def __init__(self, adapters: Sequence[Adapter], kernels: AnyKernels) -> None:
        self._kernels, self._files = kernels, [AdapterFile(each) for each in adapters]
        self._parts: list[tuple[LowRankPart, Cut, list[Placed]]] = []
        self._size = 0

    def low_rank(self, stretches: Sequence[StoredRows], inputs: Cut) -> LowRank | None:
        """For a matrix whose rows are these, one stretch under the other. None if no adapter changes it."""
        modules = {each.module: each.whole for each in stretches}
        found = {name: [it.take(name, whole, inputs.whole) for it in self._files] for name, whole in modules.items()}
        if not any(map(any, found.values())):
            return None
        runs = [list(run) for _, run in groupby(stretches, lambda each: each.module)]
        # A part for each module. Modules whose rows are interleaved share one, in which each has ranks of its own.
        placed = [_place(run, found) for run in (runs if len(runs) == len(modules) else [stretches])]
        sizes = [(rank, columns) for rank, columns, _ in placed]
        layer = laid_out(self._size, sizes, inputs.size, self._kernels.options.device)
        self._parts += [(part, inputs, own) for part, (_, _, own) in zip(layer.parts, placed, strict=True)]
        self._size += layer.size
        return layer

    def discard(self, module: str) -> None:
        """Of a layer that checkpoints hold and the model never uses."""
        for file in self._files:
            file.untaken.discard(module)

    def finish(self) -> Tensor:
        """[adapters, size], on the host."""
        for file in self._files:
            file.finish()
        memory = self._kernels.adapter_memory(len(self._files), self._size)
        if memory.nbytes > available_memory():
            raise InflightError(f"The adapters need {memory.nbytes / 2**30:.1f} GiB, which is not free: give fewer.")
        memory.zero_()
        for part, inputs, placed in self._parts:
            for (a, b, scale), adapter, first, columns, rows in placed:
                own_a, own_b = (each[first : first + len(a)] for each in factors_of(memory[adapter], part, inputs.size))
                own_a.copy_(a.narrow(1, inputs.start, inputs.size))
                own_b[:, columns] = (b[rows].float() * scale).T.to(memory.dtype)
        for file, row in zip(self._files, memory, strict=True):
            if not torch.stack(row.aminmax()).isfinite().all():
                raise InflightError(f"{file.adapter} holds NaN, infinity or more than {row.dtype} can: use another.")
        return memory


def _place(stretches: Sequence[StoredRows], found: dict[str, list[Factors | None]]) -> tuple[int, int, list[Placed]]:
    """A part's rank and width, and what it holds."""
    modules, rank, placed = list(dict.fromkeys(each.module for each in stretches)), 0, []
    rows = torch.cat([torch.tensor(each.rows) for each in stretches])
    owners = torch.cat([torch.full((len(each.rows),), modules.index(each.module)) for each in stretches])
    for index, module in enumerate(modules):
        columns = (owners == index).nonzero()[:, 0]
        own = rows[columns]
        placed += [Placed(each, adapter, rank, columns, own) for adapter, each in enumerate(found[module]) if each]
        rank += max(len(each.a) if each else 0 for each in found[module])
    return rank, len(rows), placed


class AdapterFile:
    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self._file = open_tensors(adapter.checkpoint.weight_file("adapter_model.safetensors"))
        self._keys: dict[str, tuple[str, dict[str, str]]] = {}  # by our name of a module: peft's, and its two tensors
        for key in self._text_keys():
            if not (match := FACTOR.fullmatch(key)):
                raise InflightError(f"{adapter} has the tensor {key}, which is not implemented: {MERGE}")
            if adapter.targets(module := match["module"]):
                self._keys.setdefault(plain_name(f"{module}.")[:-1], (module, {}))[1][match["side"]] = key
        if not self._keys:
            raise InflightError(f"{adapter} has no tensors for its target_modules: use the {CONFIG} saved with it.")
        ours, (theirs, _) = next(iter(self._keys.items()))
        self._prefix = theirs.removesuffix(ours)
        self.untaken = set(self._keys)

    def _text_keys(self) -> Iterator[str]:
        keys: list[str] = self._file.keys()
        return (key for key in keys if not UNUSED.search(plain_name(key.removeprefix("base_model.model."))))

    def take(self, name: str, outputs: int, inputs: int) -> Factors | None:
        adapter, (module, keys) = self.adapter, self._keys.get(name, (self._prefix + name, {}))
        if not adapter.targets(module):
            return None
        if len(keys) < 2:
            raise self._misfit(f"it lacks a tensor for {module}")
        self.untaken.discard(name)
        a, b = (self._file.get_tensor(keys[side]) for side in "AB")
        if a.shape[1:] != (inputs,) or b.shape[:-1] != (outputs,):
            shapes = f"{list(a.shape)} and {list(b.shape)}"
            raise self._misfit(f"its factors are {shapes} for {module}, of {inputs} inputs and {outputs} outputs")
        if not len(a) == b.shape[1] == (rank := adapter.rank(module)):
            raise InflightError(f"{adapter} has rank {len(a)} for {module}, and its {CONFIG} says {rank}: mend that.")
        if not all(each.is_floating_point() and each.itemsize > 1 for each in (a, b)) or not (a.any() or b.any()):
            raise InflightError(f"{adapter} has only zeros or no floats for {module}: download it again.")
        return Factors(a, b, adapter.scale(module))

    def finish(self) -> None:
        if self.untaken:
            raise InflightError(
                f"{self.adapter} changes {min(self.untaken)}, which this model lacks or cannot adapt: "
                f"serve it on {self.adapter.base or 'its own base'}, or {MERGE}"
            )

    def _misfit(self, cause: str) -> InflightError:
        base = self.adapter.base or "its own base"
        return InflightError(f"{self.adapter} does not fit this model, since {cause}: serve it on {base}.")
