"""From settings to a running loop."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from inflight.engine.cost.model import CostSettings
from inflight.engine.cost.runner import CostRunner, WallClock
from inflight.engine.loop import Grammars, Loop
from inflight.engine.runners.interface import Runner
from inflight.engine.runners.settings import RunnerSettings
from inflight.errors import InflightError
from inflight.models.config import ModelConfig, load_config
from inflight.scheduler.policies import load_policy
from inflight.settings import setting


@dataclass(frozen=True, kw_only=True)
class LoopSettings(RunnerSettings, CostSettings):
    step_timeout: float = setting(300.0, "Seconds after which a server gives up on a step, and exits.", minimum=2)


def build_loop(
    settings: LoopSettings, grammars: Grammars | None = None, on_lost: Callable[[str], None] = lambda _: None
) -> Loop:
    """`on_lost` is told, on any thread, why the loop can run no more steps."""
    load_policy(settings.policy)  # a misspelt one should not wait for the weights
    profile = settings.cost_profile()
    config = load_config(settings)
    if not profile:
        return Loop(settings, _real_runner(settings, config, on_lost), grammars, about={"model": settings.model})
    defaults = profile.limits
    if profile.source == "fixed":
        defaults = replace(defaults, max_seq_len=config.max_positions)
        if not config.fallback:
            layout = config.cache_layout
            state_tokens = layout.state_blocks(2 * layout.token_elements)  # beside a cache of 16 bits
            defaults = replace(defaults, windows=layout.windows, state_tokens=state_tokens)
    # Special tokens and single bytes sit at the ends of a vocabulary, and words between.
    filler = range(config.vocab_size // 8, config.vocab_size // 4)
    runner = CostRunner(
        profile.costs,
        settings.limits(defaults),
        WallClock(),
        filler,
        None,
        settings.acceptance_rate,
        settings.draft_time,
    )
    return Loop(settings, runner, grammars, about={"model": settings.model, "profile": profile.name})


def _real_runner(settings: LoopSettings, config: ModelConfig, on_lost: Callable[[str], None]) -> Runner:
    # These import torch.
    from inflight.engine.drafters.loading import read_drafter
    from inflight.engine.runners.encoder import EncoderRunner
    from inflight.engine.runners.model import ModelRunner
    from inflight.engine.runners.ranks import Ranks
    from inflight.models.loading import load_encoder, load_generator

    if settings.acceptance_rate or settings.draft_time:
        raise InflightError("--acceptance-rate and --draft-time are for a cost model: add --step-time or --profile.")
    if settings.speculate and settings.speculate != "ngram":
        if config.head or settings.random_weights:
            raise InflightError(f"--speculate {settings.speculate} needs a model that generates text, and its weights.")
        read_drafter(settings.speculate, config)  # a refusal should not wait for the weights
    if settings.tp_size > 1:
        return Ranks(settings, config, on_lost)
    if config.head:
        return EncoderRunner(load_encoder(settings, config), settings)
    return ModelRunner(load_generator(settings, config), settings)
