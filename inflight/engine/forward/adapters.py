"""The adapters on the device. Each lies in a slot, and one that a step needs replaces the one unused for longest."""

import numpy as np
import torch
from torch import Tensor

from inflight.engine.forward.device import Array, Device
from inflight.kernels.batch import SeatAdapters
from inflight.scheduler.step import Step

MEMORY_SHARE = 0.1  # of what is free on a GPU, if --max-loras is not given


class AdapterSlots:
    """The scheduler keeps a step to `slots` adapters. Copies queue behind the step in flight, and spare it."""

    def __init__(self, device: Device, names: list[str], weights: Tensor, slots: int, seats: int) -> None:
        self._device, self._numbers = device, {name: number for number, name in enumerate(names)}
        self._weights, self._swaps = weights, 0 < slots < len(names)
        held = slots if self._swaps else len(names)
        # By adapter, with one more entry for the base, whose number is -1:
        self._slot_of = np.full(len(names) + 1, -1, np.int32)
        self._slot_of[:held] = range(held)
        self._last_used = np.zeros(len(names) + 1, np.int64)
        self._of_seat = np.full(seats, -1, np.int32)
        self._held = SeatAdapters(
            weights[:held].to(device.torch_device, copy=self._swaps),
            torch.full((seats,), -1, dtype=torch.int32, device=device.torch_device),
        )
        self.needed: SeatAdapters | None = self._held  # by the step in hand

    def update(self, step: Step, seats: Array) -> None:
        for start in step.starts:
            self._of_seat[start.seat] = self._numbers[start.request.adapter] if start.request.adapter else -1
        wanted, changed = self._of_seat[seats], bool(step.starts)
        if self._swaps:
            self._last_used[wanted] = self._last_used.max() + 1
            for adapter in np.unique(wanted[(self._slot_of[wanted] < 0) & (wanted >= 0)]):
                self._swap_in(adapter)
                changed = True
        if changed:
            self._held.slots.copy_(self._device.upload(self._slot_of[self._of_seat])[0])
        # A CPU skips their kernels in a step that has none, but for the warm-up. A GPU's graphs hold those for good.
        self.needed = self._held if self._device.is_gpu or step.number < 0 or wanted.max() >= 0 else None

    def _swap_in(self, adapter: int) -> None:
        held = np.flatnonzero(self._slot_of >= 0)
        oldest = held[self._last_used[held].argmin()]
        assert self._last_used[oldest] < self._last_used[adapter], "the step has more adapters than there are slots"
        slot, self._slot_of[oldest] = self._slot_of[oldest], -1
        (uploaded,) = self._device.upload(self._weights[adapter].view(torch.uint8).numpy())
        self._held.memory[slot].view(torch.uint8).copy_(uploaded)
        self._slot_of[adapter] = slot
