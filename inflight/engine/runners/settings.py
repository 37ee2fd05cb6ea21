"""What a runner of a real model is built from."""

from dataclasses import dataclass

from inflight.models.settings import ModelSettings
from inflight.scheduler.settings import SchedulingSettings
from inflight.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class ParallelSettings(Settings):
    tp_size: int = setting(
        1, "Split the model over this many GPUs, or CPU processes.", minimum=1, aliases=["tensor_parallel_size"]
    )


@dataclass(frozen=True, kw_only=True)
class RunnerSettings(SchedulingSettings, ParallelSettings, ModelSettings):
    pass
