"""Stand-ins for the CUDA calls alone, each strict about one way in which code can be wrong only on a GPU."""

from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from inflight.check.host import NoGpu
from inflight.kernels.gpu.device import Gpu, Interpreter

aten = torch.ops.aten


def tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


class Lagging(NoGpu):
    """A download holds rubbish until a later mark is waited for. A graph runs its Python again."""

    def __init__(self, name="cpu"):
        super().__init__(name)
        self.pending, self.replays, self.waits = [], 0, 0

    def download(self, tensor):
        with _disable_current_modes():
            target = torch.full(tensor.shape, -7, dtype=tensor.dtype)
            made_up = 0 if tensor.dtype == torch.bool else 5  # every token is 5, and no draft is lost
            self.pending.append((target, torch.full_like(target, made_up) if tensor.is_meta else tensor.clone()))
        return target

    def mark(self):
        pending, self.pending = self.pending, []

        def wait():
            self.waits += 1
            for target, value in pending:
                target.copy_(value)

        return wait

    def capture(self, work):
        work()
        replay = self.record(work)

        def counted():
            self.replays += 1
            replay()

        return counted

    def record(self, work):
        return work


@dataclass(frozen=True)
class RecordedGpu(Interpreter):
    tapes: list = field(default_factory=list)

    def launch(self, *arguments, **constants):
        def run():
            with _disable_current_modes():
                Interpreter.launch(self, *arguments, **constants)

        self.tapes[-1].append(run) if self.tapes else run()


class Recorder(TorchDispatchMode):
    def __init__(self, tape):
        super().__init__()
        self.tape = tape

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert torch.Tag.data_dependent_output not in op.tags, f"{op} reads the device during a capture"
        first = op(*args, **kwargs)

        def again():
            for old, new in zip(tensors(first), tensors(op(*args, **kwargs)), strict=True):
                if "empty" in op.__name__:
                    old.fill_(torch.nan if old.is_floating_point() else -1)
                elif old is not new:
                    old.copy_(new)

        if not op.is_view:
            self.tape.append(again)
        return first


class Freezing(Lagging):
    """A graph repeats the operations and launches that it saw, with their first arguments, grids and buffers."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def record(self, work):
        tape = []
        self.gpu.tapes.append(tape)
        with Recorder(tape):
            work()
        self.gpu.tapes.pop()
        return lambda: [call() for call in tape]


class Remote(Lagging):
    """The meta device plays the GPU: its tensors have no values, so whatever would wait for one raises."""

    def __init__(self):
        super().__init__("meta")
        self.pinned = None

    def _pinned(self, size):
        self.pinned = super()._pinned(size)
        return self.pinned

    def record(self, work):
        return lambda: None


@dataclass(frozen=True)
class RemoteGpu(Gpu):
    launches: list = field(default_factory=list)

    def launch(self, kernel, grid, *arguments, **constants):
        dense = (each[0] if each.dim() == 4 else each for each in tensors(arguments))  # a cache's blocks have a stride
        assert all(each.is_meta and each.is_contiguous() for each in dense), kernel
        self.launches.append((kernel, arguments, constants))


class Border(TorchDispatchMode):
    """Lets nothing cross between host and device but copies from pinned memory that do not wait, and counts those."""

    def __init__(self, device):
        super().__init__()
        self.device, self.copies = device, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if len({each.device for each in tensors(args, kwargs, result)}) > 1:
            assert op is aten._to_copy.default and kwargs.get("non_blocking"), f"{op} mixes devices"
            assert args[0] is self.device.pinned
            self.copies += 1
        return result
