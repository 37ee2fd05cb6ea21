"""Tensor parallelism. Rank 0 sits behind the scheduler; the others are processes that replay its calls."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from inflight.engine.process.channel import Channel
from inflight.engine.process.child import join_parent, spawn
from inflight.engine.runners.interface import ReadDrafts
from inflight.engine.runners.model import ModelRunner
from inflight.engine.runners.rank_messages import CollectStep, LaunchStep, SampleStep, StartRank, ToRank
from inflight.engine.runners.settings import RunnerSettings
from inflight.engine.sampling.masks import Masks
from inflight.errors import InflightError
from inflight.host import cpu_quota
from inflight.kernels.backends import choose_device
from inflight.kernels.interface import Draw
from inflight.models.config import ModelConfig, load_config
from inflight.models.decoder import Decoder
from inflight.models.loading import load_model
from inflight.models.settings import ModelSettings
from inflight.scheduler.step import Step, StepResult


class RankRunner(ModelRunner):
    def __init__(self, model: Decoder, settings: RunnerSettings, on_end: list[Callable[[], None]]) -> None:
        self._group = model.ranks
        on_end.append(self._leave_group)  # now, since a rank may die while the graphs are captured
        super().__init__(model, settings)

    def _leave_group(self) -> None:
        """NCCL's abort waits until every graph that holds one of its sums is gone."""
        self._graphs = self._speculation = None
        self._group.abort()

    def _free_memory(self) -> int:
        """The same on all ranks, so that they choose the same limits. On a CPU they share one memory."""
        least = min(self._group.numbers(super()._free_memory()))
        return least if self.device.is_gpu else least // self._group.size

    def _largest(self, size: int) -> int:
        """Of any rank, since all must hold as many blocks and seats."""
        return max(self._group.numbers(size))

    def _draw_function(self) -> Callable[[Tensor, Draw], Tensor]:
        """All take the first rank's choice, since GPUs that rounded differently would go on with different texts."""
        group, sample = self._group, super()._draw_function()
        return lambda logits, draw: group.gather(sample(logits, draw))[0]


class Followers:
    """The other ranks' processes. When one is lost, all are ended."""

    def __init__(self, count: int) -> None:
        self.failure: str | None = None
        self.on_lost: Callable[[str], None] | None = None
        self.on_end: list[Callable[[], None]] = []  # after a loss, and at closing
        self._children, sockets = zip(*(spawn(__name__) for _ in range(count)), strict=True)
        self.connections = [Channel[ToRank, str | None](each) for each in sockets]
        for rank, child in enumerate(self._children, 1):
            threading.Thread(target=self._watch, args=(rank, child), daemon=True).start()

    def send(self, message: ToRank) -> None:
        if self.failure:
            raise InflightError(self.failure)
        for connection in self.connections:
            connection.send(message)

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """An error on any rank ends them all, since their collective calls would no longer match."""
        try:
            yield
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # whose variables may keep a graph alive
            if isinstance(error, InflightError):
                self.fail(str(error))
                raise
            self.fail(f"A rank failed or died: {error!r:.200}")
            raise InflightError(self.failure) from error
        if self.failure:  # an aborted sum leaves rubbish, and raises nothing
            raise InflightError(self.failure)

    def fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        for child in self._children:
            child.kill()
        if on_lost := self.on_lost:
            on_lost(self.failure)
        for listener in self.on_end:
            listener()

    def close(self) -> None:
        self.on_lost = None
        self.fail("The ranks have been closed.")
        self.on_end = []

    def _watch(self, rank: int, child: "subprocess.Popen[bytes]") -> None:
        self.fail(f"Rank {rank} ended with status {child.wait()}.")


class Ranks:
    """Implements `Runner`. Once it serves, the loss of a rank is told to `on_lost`, and fails every later step."""

    def __init__(self, settings: RunnerSettings, config: ModelConfig, on_lost: Callable[[str], None]) -> None:
        size = settings.tp_size
        config.shard(0, size)  # a refusal should not wait for processes
        # Only rank 0 schedules, and the others may be unable to import a policy given as an object.
        each_rank = [
            replace(settings, device=device, policy=RunnerSettings.policy) for device in _devices(settings, size)
        ]
        threads = max(1, int(min(torch.get_num_threads(), cpu_quota())) // size)
        self._followers = followers = Followers(size - 1)
        weakref.finalize(self, followers.close)
        with tempfile.TemporaryDirectory() as folder, followers.in_step():
            for rank, connection in enumerate(followers.connections, 1):
                connection.send(StartRank(each_rank[rank], rank, threads, f"{folder}/ranks"))
            before = torch.get_num_threads()
            try:
                torch.set_num_threads(threads)
                model = load_model(each_rank[0], config, 0, size)
            finally:
                torch.set_num_threads(before)
            for connection in followers.connections:
                if refusal := connection.receive():  # connecting would wait for a rank that never loads
                    raise InflightError(refusal)
            model.ranks.connect(f"{folder}/ranks")
            self._own = RankRunner(model, settings, followers.on_end)
        followers.on_lost = on_lost
        self.limits, self.ceiling, self.depth = self._own.limits, self._own.ceiling, self._own.depth
        self.description = f"{size} ranks from {self._own.description}"

    def launch(self, step: Step) -> ReadDrafts | None:
        with self._followers.in_step():
            self._followers.send(LaunchStep(step))
            return self._own.launch(step)

    def sample(self, step: Step, masks: Masks) -> None:
        with self._followers.in_step():
            self._followers.send(SampleStep(step.number, masks))
            self._own.sample(step, masks)

    def collect(self, step: Step) -> StepResult:
        with self._followers.in_step():
            self._followers.send(CollectStep(step.number))
            return self._own.collect(step)


def _devices(settings: ModelSettings, size: int) -> list[str]:
    first = choose_device(settings.device, settings.backend)
    if first.type != "cuda":
        return ["cpu"] * size
    if first.index + size > (count := torch.cuda.device_count()):
        raise InflightError(f"--tp-size {size} needs {size} GPUs from {first} on, and torch sees {count} in all.")
    return [f"cuda:{first.index + rank}" for rank in range(size)]


def _follow(leader: Channel[str | None, ToRank]) -> None:
    start = leader.receive()
    assert isinstance(start, StartRank)
    settings, rank, threads, meeting_file = start
    torch.set_num_threads(threads)
    try:
        model = load_model(settings, load_config(settings), rank, settings.tp_size)
    except InflightError as error:
        leader.send(str(error))
        leader.receive()  # until rank 0 ends this process: to exit now would be reported as a death
        raise
    leader.send(None)
    model.ranks.connect(meeting_file)
    runner, steps = RankRunner(model, settings, []), {}
    while True:
        match leader.receive():
            case LaunchStep(step):
                steps[step.number] = step
                runner.launch(step)
            case SampleStep(number, masks):
                runner.sample(steps[number], masks)
            case CollectStep(number):
                runner.collect(steps.pop(number))


if __name__ == "__main__":
    try:
        _follow(Channel(join_parent()))
    except InflightError as error:
        print(f"inflight: {error}", file=sys.stderr, flush=True)
    except ConnectionError:
        pass
    except BaseException:
        sys.excepthook(*sys.exc_info())
    os._exit(1)  # tearing a group down may wait for ranks that have gone
