"""The operations that a model is made of. `reference.py` specifies them; the other backends make them fast.

This file does not import torch, so that a model can be described and counted without it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar

from inflight.kernels.batch import Batch
from inflight.kernels.quantized import BITS, Coding, Quantized
from inflight.kernels.states import States

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Activation = Literal["silu", "gelu", "gelu_tanh", "sigmoid", "clamped_silu"]
Quantization = Literal["int4", "int8", "fp8"]
# gpt-oss's is x * sigmoid(SLOPE * x), with x held below CLAMP. What it gates is held within +-CLAMP, and has 1 added.
CLAMP, SLOPE = 7.0, 1.702
MAX_RANK = 512  # of an adapter

# Each backend lays these out as it likes.
Matrix = TypeVar("Matrix")
Cache = TypeVar("Cache")
Plan = TypeVar("Plan")


@dataclass(frozen=True, kw_only=True)
class KernelOptions:
    device: torch.device
    dtype: torch.dtype
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    quantization: Quantization | None = None
    stored: Coding | None = None  # of the checkpoint, if that is quantized
    batch_invariant: bool = False

    def __str__(self) -> str:
        weights = f" with {self.quantization} weights" if self.quantization else ""
        cache = " and an fp8 cache" if self.kv_cache_dtype == "fp8" else ""
        return f"{self.device} in {str(self.dtype).removeprefix('torch.')}{weights}{cache}"


@dataclass(frozen=True)
class Linear:
    """A linear layer as a checkpoint holds it: quantized or in any float type, on the host."""

    weight: Tensor | Quantized  # [outputs, inputs]
    bias: Tensor | None = None  # [outputs]
    activation: Activation | None = None
    gated: bool = False  # the result is activation(first half of the outputs) * second half
    vocabulary: bool = False  # `embed` can read its rows, and its products are logits
    sensitive: bool = False  # small, and its errors are costly: a backend that can spare it `quantization` does


class LowRankPart(NamedTuple):
    """The two factors for a stretch of a layer's outputs: see `low_rank.factors_of`."""

    start: int  # in an adapter's row
    rank: int  # the largest of any adapter, which the others fill up with zeros; perhaps 0
    column: int  # the first
    columns: int


@dataclass(frozen=True, eq=False)
class LowRank:
    """Where every adapter keeps what it adds to one linear layer."""

    parts: Sequence[LowRankPart]  # side by side, they cover the outputs
    table: Tensor  # [parts, 4], int64, on the device: the same
    inputs: int
    outputs: int  # before the gate
    size: int  # in an adapter's row


@dataclass(frozen=True, eq=False)
class Norm:
    """RMS norm, or layer norm if it has a bias."""

    weight: Tensor  # [width], float32, on the device
    eps: float
    bias: Tensor | None = None  # like weight


@dataclass(frozen=True, kw_only=True)
class CacheShape:
    """What one block holds. By default, that is one token of one layer."""

    heads: int  # of queries
    kv_heads: int
    head_dim: int
    layers: int = 1
    block_size: int = 1
    latent: int = 0  # if not 0, there is one key head, and its last so many elements are the value

    @property
    def value_dim(self) -> int:
        return self.latent or self.head_dim

    @property
    def sides(self) -> int:
        """Keys and values, or keys alone."""
        return 1 if self.latent else 2

    @property
    def elements(self) -> int:
        return self.sides * self.layers * self.block_size * self.kv_heads * self.head_dim


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention:
    """One layer's attention."""

    layer: int  # its index among its cache group's layers
    scale: float
    # [positions, n], float32, on the device: cosines, then sines. Of a head's first n elements, i turns with i + n / 2.
    rotary: Tensor | None = None
    query_norm: Norm | None = None  # RMS norms over each head, before the rotation; both or neither
    key_norm: Norm | None = None
    value_norm: Norm | None = None  # only beside those two
    query_scales: Tensor | None = None  # [positions], like rotary: a query is multiplied by that of its position
    sinks: Tensor | None = None  # [heads], likewise: a score that joins the head's softmax, and has no value
    window: int = 0  # a token sees this many positions, its own included; 0 for all
    softcap: float = 0.0  # scores become softcap * tanh(score / softcap); 0 for none
    causal: bool = True
    cache_factors: tuple[float, float] = 1.0, 1.0  # keys and values are stored times these. Only for an FP8 cache


@dataclass(frozen=True, eq=False, kw_only=True)
class Recurrence:
    """One layer of gated DeltaNet. Its tensors are float32, on the device."""

    layer: int  # its index among the recurrent layers
    convolution: Tensor  # [key_heads, taps, channels]; the last tap is for the token itself
    rates: Tensor  # [value heads]: a token decays the matrix by exp(-rate * softplus(its gate + bias))
    biases: Tensor  # like rates
    norm: Norm  # over each value head


@dataclass(frozen=True, eq=False, kw_only=True)
class Router:
    """How a token's logits choose its experts, and weigh them."""

    choices: int
    sigmoid: bool  # gives the scores, in place of a softmax
    bias: Tensor  # [experts], float32, on the device: experts are ranked by score + bias, and weighed by score
    groups: int  # of neighbouring experts. A group ranks by the sum of its two best.
    kept_groups: int  # the best, from which alone experts are chosen
    normalized: bool  # the chosen scores are divided by their sum
    scales: Tensor  # like bias: each expert's weight is then multiplied by its own


@dataclass(frozen=True, kw_only=True)
class Draw:
    """How to choose a token from each row of logits. Every tensor is [rows], on the device."""

    temperature: Tensor  # float32; 0 takes the first largest logit
    top_k: Tensor  # int32, from 1 to the vocabulary's size
    top_p: Tensor  # float32
    min_p: Tensor  # float32
    uniform: Tensor  # float32 in [0, 1): all of the draw's randomness


class Kernels(Protocol[Matrix, Cache, Plan]):
    """A backend subclasses this. Activations are contiguous tensors of a float type that the backend chooses."""

    options: KernelOptions
    block_size: int = 16  # its default
    capturable: bool = False  # no call waits for the device, so a CUDA graph can hold a forward pass
    needs_warmup: bool = True  # first calls compile code or take memory, so the runner makes them at start
    ignores_nan: bool = True  # the unwritten slots of a sequence's last block may hold NaN

    @property
    def weight_bytes(self) -> float:
        """The memory that one packed weight takes, not counting scales."""
        code = self.options.quantization or (self.options.stored and self.options.stored.code)
        return BITS[code] / 8 if code else self.options.dtype.itemsize

    def active(self) -> AbstractContextManager[Any]:
        """Wraps all torch calls made beside these kernels, so that a backend can keep torch's threads off its cores."""
        return nullcontext()

    def replay(
        self, layers: Callable[[Tensor, Sequence[Plan]], tuple[Tensor, ...]], x: Tensor, plans: Sequence[Plan]
    ) -> tuple[Tensor, ...]:
        """`layers(x, plans)`, for a function that does nothing but call these kernels, the same ones at every step.

        A backend may record the calls once, and then repeat them without Python. Recording raises an InflightError if
        the function does anything else with a tensor. The results last until the next replay.
        """
        return layers(x, plans)

    def pack(self, linear: Linear) -> Matrix:
        """Move a layer to the device, in the layout and precision that the products want."""

    def stack(self, matrices: Sequence[Matrix]) -> Any:
        """Packed layers that differ only in their numbers, for `grouped_linear`."""

    def block_bytes(self, shape: CacheShape) -> int:
        """The memory that one block takes, over all layers."""

    def allocate(self, shape: CacheShape, blocks: int, memory: Tensor | None = None) -> Cache:
        """A KV cache. No result may depend on a slot that its sequence has not written.

        Given `memory` from `pool_memory`, each block lies within its own row of that. So caches of several shapes can
        share it, while each block serves one at a time.
        """

    def plan(self, batch: Batch, cache: Cache, group: int = 0, window: int = 0) -> Plan:
        """Whatever `write_kv` and `attend` need of a step, worked out once for all the layers of a cache group.

        With a `window`, no layer of the group has a wider one. A table's entries for blocks wholly behind it are stale:
        they may name any block, even one full of NaN, and no result may depend on them.
        """

    def plan_states(self, batch: Batch, states: States) -> Any:
        """Whatever `recur` needs of a step."""
        return batch, states

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        """[tokens] -> [tokens, width]"""

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        """[tokens, width] -> [tokens, width]"""

    def linear(self, x: Tensor, matrix: Matrix, addend: Tensor | None = None) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs], with the layer's bias, activation and gate.

        `addend`, [tokens, outputs before the gate], is added to the product before the activation.
        """

    def norm_linear(self, residual: Tensor, delta: Tensor | None, norm: Norm, matrix: Matrix) -> Tensor:
        """Add `delta` to `residual` in place, then return `linear(norm(residual))`."""

    def mlp(self, residual: Tensor, delta: Tensor | None, norm: Norm, up: Matrix, down: Matrix) -> Tensor:
        """Two layers in a row, so that a backend may keep what lies between them in a form of its own."""
        return self.linear(self.norm_linear(residual, delta, norm, up), down)

    def adapter_memory(self, adapters: int, size: int) -> Tensor:
        """[adapters, size], unwritten, on the host, in the type that `low_rank` reads."""
        import torch

        return torch.empty((adapters, size), dtype=self.options.dtype)

    def plan_adapters(self, memory: Tensor, slots: Tensor) -> Any:
        """Whatever `low_rank` needs of a step. `slots`, [tokens] int32, has each token's row of `memory`, or -1."""

    def low_rank(self, x: Tensor, layer: LowRank, plan: Any) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs]: what each token's adapter adds to a layer, or zeros."""

    def multiply_add(self, x: Tensor, factor: Tensor | float = 1.0, addend: Tensor | None = None) -> None:
        """x = x * factor + addend, in place. A tensor `factor` is like x, or [tokens, 1]."""
        if not isinstance(factor, float) or factor != 1:
            x *= factor
        if addend is not None:
            x += addend

    def columns(self, x: Tensor, start: int, width: int) -> Tensor:
        """A copy of so many of x's."""
        return x.narrow_copy(1, start, width)

    def join(self, *parts: Tensor) -> Tensor:
        """Side by side: [tokens, the sum of their widths]."""

    def route(self, logits: Tensor, router: Router) -> Any:
        """[tokens, experts] -> each token's experts and their weights. Even a row of NaN gets distinct experts."""

    def grouped_linear(self, x: Tensor, stack: Any, routes: Any = None) -> Tensor:
        """`linear` by each matrix that a token chose, or without `routes` by all in turn: [tokens, choices * outputs].

        x is [tokens, inputs], or [tokens, choices * inputs] if each choice has an input of its own.
        """

    def combine(self, x: Tensor, routes: Any) -> Tensor:
        """[tokens, choices * width] -> [tokens, width]: the sum of each token's choices, by their weights."""

    def write_kv(self, qkv: Tensor, attention: Attention, plan: Plan) -> None:
        """Norm and rotate the queries in place, do the same to the keys, and store keys and values in the cache.

        qkv is [tokens, (heads + 2 * kv_heads) * head_dim]: queries, keys, values. For a latent it ends with the key.
        A layer that uses another's keys and values gives the queries alone, and nothing is stored.
        """

    def attend(self, qkv: Tensor, attention: Attention, plan: Plan) -> Tensor:
        """The queries' attention over their sequences' cached keys and values: [tokens, heads * value_dim]."""

    def recur(self, x: Tensor, gates: Tensor, layer: Recurrence, plan: Any) -> Tensor:
        """Gated DeltaNet: [tokens, value heads * value_dim]. It updates the seats' states, and writes their copies.

        For each key head in turn, x has a query, a key, its values v and as many z, and `gates` has each value head's b
        and then each one's a. All but z and the gates pass through the convolution and SiLU. Queries and keys are made
        unit vectors, and queries divided by sqrt(key_dim). Then each token does this with a value head's matrix S:

            S *= exp(-rate * softplus(a + bias));  S += outer(key, sigmoid(b) * (v - key @ S))

        and gives norm(query @ S) * silu(z). At position 0 a sequence begins from zeros, whatever its seat holds.
        """

    def sample(self, logits: Tensor, draw: Draw) -> Tensor:
        """[rows, vocabulary] float32 -> [rows] int32. `logits` is left as it is.

        A token's weight is exp((logit - largest) / temperature). Keep the `top_k` heaviest; of those, the fewest
        heaviest that hold `top_p` of their weight; of those, the ones that weigh `min_p` or more. Ties with a kept
        token are kept. The choice is the first kept token, by id, at which the running weight passes `uniform` times
        the total. A row with NaN or no finite logit still gives an id within the vocabulary.
        """

    def logprobs(self, logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """From float32 logits, [rows, vocabulary], the log probabilities of `tokens`, [rows].

        Then those of the `count` likeliest tokens, and their ids: each [rows, count], likeliest first.
        """
        rows, size = logits.shape
        if size % 4:  # on a GPU torch orders a row's sum by its address, so all must be aligned alike
            logits, unaligned = logits.new_full((rows, size + -size % 4), float("-inf")), logits
            logits[:, :size] = unaligned
        logprobs = logits.log_softmax(dim=-1)[:, :size]
        values, ids = logprobs.topk(count)
        return logprobs.gather(1, tokens.long().unsqueeze(1)).squeeze(1), values, ids


AnyKernels = Kernels[Any, Any, Any]
