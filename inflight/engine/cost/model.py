"""Profiles: how long a step takes on some device, as a formula."""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from inflight.engine.runners.memory import seats_within
from inflight.errors import InflightError
from inflight.models.config import ModelConfig, load_config
from inflight.models.layers.cache import Kept
from inflight.models.settings import ModelSettings
from inflight.records import save
from inflight.scheduler.settings import Limits
from inflight.scheduler.step_time import Work
from inflight.settings import Settings, setting, suggestion

VERSION = 1
SOURCES = {"fixed": "", "computed": " (computed, not measured)", "fitted": " (fitted)"}  # with their labels
AMPLE = Limits(max_num_tokens=8192, max_batch_size=2048, max_seq_len=1 << 22, block_size=16, kv_cache_tokens=1 << 22)


@dataclass(frozen=True, kw_only=True)
class CostSettings(Settings):
    step_time: float | None = setting(None, "Run no model: every step takes this many seconds.", minimum=0)
    profile: str | None = setting(
        None, "Run no model: steps take as long as this profile says. A file, or a name like llama-3.1-8b-h100."
    )

    def cost_profile(self) -> "Profile | None":
        if self.step_time is not None and self.profile:
            raise InflightError("Give --step-time or --profile, not both.")
        if self.step_time is not None:
            return Profile(name=f"{self.step_time:g} s a step", source="fixed", costs=Costs(step=self.step_time))
        return load_profile(self.profile) if self.profile else None


@dataclass(frozen=True, slots=True, kw_only=True)
class Costs:
    """Seconds for each unit of a step's `Work`."""

    step: float = 0.0
    weights: float = 0.0  # reading all the weights once, which is the least time that the matrix products take
    experts: float = 0.0  # reading all the routed experts, which `weights` leaves out
    chosen_experts: float = 0.0  # reading those that one token chooses
    token: float = 0.0  # in the matrix products
    generating: float = 0.0
    generation_read: float = 0.0
    shared_read: float | None = None  # replaces generation_read for a token that another sequence reads too
    context: float = 0.0
    context_pair: float = 0.0
    request: float = 0.0  # for a request, not a step: the frontend's time to pass one request on to the scheduler

    def seconds(self, work: Work) -> float:
        tokens = work.generating + work.context_tokens
        experts = self.experts and self.experts * (1 - (1 - self.chosen_experts / self.experts) ** tokens)
        return (
            self.step
            + max(self.weights + experts, self.token * tokens)
            + self.generating * work.generating
            + self.generation_read * work.generation_reads
            + (0 if self.shared_read is None else (self.shared_read - self.generation_read) * work.shared_reads)
            + self.context * work.contexts
            + self.context_pair * work.context_pairs
        )


@dataclass(frozen=True, kw_only=True)
class Profile:
    name: str
    source: Literal["fixed", "computed", "fitted"]
    costs: Costs
    limits: Limits = field(default=AMPLE)  # the device's defaults
    token_bytes: int = 0  # of the KV cache, on all ranks together; 0 if unknown

    def save(self, path: Path) -> None:
        save(path, json.dumps({"version": VERSION} | asdict(self), indent=2) + "\n")


class GpuSpec(NamedTuple):
    bytes_per_s: float
    flops: float  # dense, 16-bit
    memory: float
    link_bytes_per_s: float = 0.0  # to the other GPUs, in one direction


class Deployment(NamedTuple):
    weight_bytes: int = 2  # of a number in the layers' matrices; 1 is FP8, whose products are twice as fast
    cache_bytes: int = 2
    ranks: int = 1


PLAIN = Deployment()
GPUS = {"h100": GpuSpec(3.35e12, 989e12, 80 * 2**30, 450e9)}  # from the data sheet
# Assumed, since no sum over ranks has been timed: each takes this long, and its bytes move at this share of the link.
SUM_SECONDS, LINK_EFFICIENCY = 10e-6, 0.8
CACHE_TERMS = ("generation_read", "shared_read", "context_pair")
# Fitted by benchmarks/h100_profile.py to what release 0.1.0 measured, with the limits that it had there.
MEASURED = Profile(
    name="llama-3.1-8b-h100",
    source="fitted",
    costs=Costs(
        step=0.000971,
        weights=0.00536,
        token=2.09e-05,
        generating=3.36e-06,
        generation_read=4.76e-08,
        shared_read=3.92e-09,
        context=3.36e-06,
        context_pair=1.68e-09,
    ),
    limits=replace(AMPLE, max_batch_size=1024, max_seq_len=131072, kv_cache_tokens=475808),
    token_bytes=128 << 10,
)
MEASURED_FP8 = Profile(
    name="llama-3.1-8b-fp8-h100",
    source="fitted",
    costs=Costs(
        step=0.00181,
        weights=0.00324,
        token=1.27e-05,
        generating=5.53e-06,
        generation_read=2.62e-08,
        shared_read=3.92e-09,
        context=5.53e-06,
        context_pair=2.24e-09,
    ),
    limits=replace(MEASURED.limits, kv_cache_tokens=1052000),
    token_bytes=64 << 10,
)
BUILT_IN = ("llama-3.2-1b-h100", MEASURED.name, MEASURED_FP8.name)


def computed_profile(
    name: str, model: ModelConfig, gpu: GpuSpec, efficiency: float | None = None, deployment: Deployment = PLAIN
) -> Profile:
    """A model at the share `efficiency` of the GPU's peak rates. By default, each cost has an H100's share."""
    if model.fallback:
        raise InflightError("A model that runs through transformers has no computed profile: fit one with --calibrate.")
    token_bytes, ranks = deployment.cache_bytes * model.cache_layout.token_elements, deployment.ranks
    if ranks > 1:  # the first has the largest share, and sets the pace
        model = replace(model.shard(0, ranks), vocab_size=-(-model.vocab_size // ranks))
    layout, tables = model.cache_layout, (1 if model.tied else 2) * model.width * model.vocab_size
    free = 0.9 * gpu.memory - 2 * tables - deployment.weight_bytes * (model.parameters - tables)
    seats = seats_within(AMPLE.max_batch_size, int(free), state_bytes := layout.state_bytes())
    cache_tokens = int((free - seats * state_bytes) / (deployment.cache_bytes * layout.token_elements))
    if cache_tokens < AMPLE.block_size:
        raise InflightError(f"The weights of {name} leave no memory for a KV cache: choose a larger GPU, or --tp-size.")
    least, known = _least_costs(model, gpu, deployment), _shape("llama-3.1-8b")
    if efficiency:
        costs = Costs(**{term: cost / efficiency for term, cost in least.items()})
    else:
        theirs, by_bytes = _least_costs(known, GPUS["h100"], deployment), {2: MEASURED.costs, 1: MEASURED_FP8.costs}
        measured = asdict(by_bytes[deployment.weight_bytes])
        measured |= {term: getattr(by_bytes[deployment.cache_bytes], term) for term in CACHE_TERMS}
        slower = {term: cost / theirs[term] for term, cost in least.items()}
        slower |= {"step": len(model.layers) / len(known.layers), "shared_read": slower["context_pair"]}
        costs = Costs(**{term: measured[term] * factor for term, factor in slower.items()})
    # A sequence's state is read and written in each step, at the rate at which a cache is read.
    moving = 2 * state_bytes / gpu.bytes_per_s * costs.generation_read / least["generation_read"]
    costs = replace(costs, generating=costs.generating + moving, context=costs.context + moving)
    if ranks > 1:  # a layer sums over the ranks twice, and in a ring each sends 2 (ranks - 1) / ranks of a 16-bit row
        sums, sent = 2 * len(model.layers), 2 * (ranks - 1) / ranks * 2 * model.width
        sending = sums * sent / (LINK_EFFICIENCY * gpu.link_bytes_per_s)
        costs = replace(costs, step=costs.step + sums * SUM_SECONDS, token=costs.token + sending)
    dense = model.used_parameters(0)
    each = costs.weights / (dense + 2 / deployment.weight_bytes * model.width * model.vocab_size)  # to read one weight
    costs = replace(
        costs,
        experts=each * (model.used_parameters(math.inf) - dense),
        chosen_experts=each * (model.used_parameters() - dense),
    )
    limits = replace(AMPLE, max_seq_len=model.max_positions, kv_cache_tokens=cache_tokens, windows=layout.windows)
    state_tokens = layout.state_blocks(deployment.cache_bytes * layout.token_elements)
    limits = replace(limits, max_batch_size=seats, state_tokens=state_tokens)
    return Profile(name=name, source="computed", costs=costs, limits=limits, token_bytes=token_bytes)


def _shape(name: str) -> ModelConfig:
    return load_config(ModelSettings(model=name, random_weights=True))


def _least_costs(model: ModelConfig, gpu: GpuSpec, deployment: Deployment) -> dict[str, float]:
    """At the GPU's peak rates."""
    head = model.width * model.vocab_size
    mixers = [layer.mixer for layer in model.layers]
    shapes = [kept.shape for mixer in mixers for kept in mixer.keeps if isinstance(kept, Kept)]
    kv_bytes = sum(4 * shape.kv_heads * shape.head_dim for shape in shapes)
    return {
        "weights": (deployment.weight_bytes * model.used_parameters(0) + 2 * head) / gpu.bytes_per_s,
        "token": deployment.weight_bytes * model.used_parameters() / gpu.flops,
        "generating": 2 * head / gpu.flops,
        "generation_read": kv_bytes * deployment.cache_bytes / 2 / gpu.bytes_per_s,
        "context": 2 * head / gpu.flops,
        "context_pair": sum(mixer.pair_flops for mixer in mixers) / gpu.flops,
    }


def load_profile(name: str) -> Profile:
    for measured in MEASURED, MEASURED_FP8:
        if name.lower() == measured.name:
            return measured
    if name.lower() in BUILT_IN:
        model, _, gpu = name.lower().rpartition("-")
        return computed_profile(name.lower(), _shape(model), GPUS[gpu])
    try:
        saved = json.loads(Path(name).read_bytes())
        if saved.pop("version") != VERSION:
            raise ValueError(f"only version {VERSION} can be read")
        profile = Profile(**saved | {"costs": Costs(**saved["costs"]), "limits": Limits.of(saved["limits"])})
        if profile.source not in SOURCES:
            raise ValueError(f"its source must be one of {', '.join(SOURCES)}")
        costs = asdict(profile.costs) | {"shared_read": profile.costs.shared_read or 0, "bytes": profile.token_bytes}
        if not all(0 <= cost < float("inf") for cost in costs.values()):
            raise ValueError("a cost or a size must be 0 or more")
        if profile.costs.chosen_experts > profile.costs.experts:
            raise ValueError("chosen_experts cannot cost more than all experts")
        if unknown := saved["limits"].keys() - vars(profile.limits):
            raise ValueError(f"there is no limit {min(unknown)}")
    except FileNotFoundError:
        hint = suggestion(name, BUILT_IN) or f" Give a file, or one of {', '.join(BUILT_IN)}."
        raise InflightError(f"There is no profile {name!r}.{hint}") from None
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise InflightError(f"{name} is not a profile ({error}): make one with `inflight profile`.") from error
    return profile
