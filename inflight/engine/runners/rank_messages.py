"""What rank 0 sends to the other ranks."""

from typing import NamedTuple

from inflight.engine.runners.settings import RunnerSettings
from inflight.engine.sampling.masks import Masks
from inflight.scheduler.step import Step


class StartRank(NamedTuple):
    """The first message, and the only one that is answered: with None, or with why the rank cannot load."""

    settings: RunnerSettings
    rank: int
    threads: int
    meeting_file: str


class LaunchStep(NamedTuple):
    step: Step


class SampleStep(NamedTuple):
    number: int
    masks: Masks


class CollectStep(NamedTuple):
    number: int


ToRank = StartRank | LaunchStep | SampleStep | CollectStep
