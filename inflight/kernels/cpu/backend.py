"""The kernel interface on the CPU. Activations are float32 tensors, which the kernels take by address."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import wraps
from itertools import accumulate, takewhile
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from inflight.errors import InflightError
from inflight.kernels.batch import Batch
from inflight.kernels.cpu.attention.cache import MAX_HEAD_DIM, PanelCache, block_shape
from inflight.kernels.cpu.attention.plan import plan_tiles
from inflight.kernels.cpu.logprobs import score_rows
from inflight.kernels.cpu.primitives.jit import address_of
from inflight.kernels.cpu.primitives.jobs import (
    AdapterStep,
    Adapting,
    Attending,
    Combining,
    Grouping,
    Normalization,
    NormJob,
    Paging,
    Projection,
    Recurring,
    Routing,
    Scaling,
    Scratch,
    StateStep,
    Writing,
    encode,
)
from inflight.kernels.cpu.primitives.memory import Arena, aligned
from inflight.kernels.cpu.primitives.threads import Team
from inflight.kernels.cpu.primitives.tile import COLUMNS
from inflight.kernels.cpu.products import packing
from inflight.kernels.cpu.products.arithmetic import choose_arithmetic
from inflight.kernels.cpu.products.lookup import look_up
from inflight.kernels.cpu.products.low_rank import HEIGHT, adapt_rows
from inflight.kernels.cpu.products.packing import PackedMatrix
from inflight.kernels.cpu.products.panel import TEN_BITS
from inflight.kernels.cpu.program import Bytes, Job, as_bytes, assemble, run
from inflight.kernels.cpu.recording import Recording
from inflight.kernels.cpu.recurrence import MAX_CHANNELS, RUN, recur_cells
from inflight.kernels.cpu.sampling import sample_rows
from inflight.kernels.interface import (
    Attention,
    CacheShape,
    Draw,
    KernelOptions,
    Kernels,
    Linear,
    LowRank,
    Norm,
    Recurrence,
    Router,
)
from inflight.kernels.low_rank import tiles_of
from inflight.kernels.quantized import require_alike
from inflight.kernels.states import States

Method = TypeVar("Method", bound=Callable[..., Any])


class CpuPlan(NamedTuple):
    shape: Any  # a `CacheShape` or a `StateShape`; None for adapters
    paging: bytes
    referred_to: object  # what must outlive the addresses in `paging`


class CpuStack(NamedTuple):
    matrices: Sequence[PackedMatrix]
    jobs: Bytes  # each one's `MatrixJob`
    starts: Tensor  # room for `Grouping.starts`


class Replay(NamedTuple):
    program: Bytes
    given: Tensor
    results: tuple[Tensor, ...]
    buffers: list[Tensor]  # which must outlive the addresses in `program`


def recordable(method: Method) -> Method:
    """Marks a kernel that does all its work in jobs. Any other raises if it is called while recording."""

    @wraps(method)
    def call(self: "CpuKernels", *arguments: Any, **named: Any) -> Any:
        if self._recording is None:
            return method(self, *arguments, **named)
        with self._recording.kernel_call([*arguments, *named.values()]):
            return method(self, *arguments, **named)

    return cast(Method, call)


class CpuKernels(Kernels[PackedMatrix, PanelCache, CpuPlan]):
    def __init__(self, options: KernelOptions) -> None:
        self.options, self._arithmetic = options, choose_arithmetic(options)
        self._team = Team()
        operands, weights, _, values, *_ = self._arithmetic
        self._types = [np.empty(0, np.uint8 if each is TEN_BITS else each) for each in (operands, weights, values)]
        self._arena = Arena()
        self._widest = self._scratch_rows = 0
        self._recording: Recording | None = None
        self._replays: dict[object, Replay] = {}  # a model and its drafter share these kernels

    @property
    def weight_bytes(self) -> float:
        weights, stored = self._arithmetic.weights, self.options.stored
        if self.options.quantization == "int4" or (stored and self._arithmetic.keeps_codes):
            return super().weight_bytes
        return 10 / 8 if weights is TEN_BITS else int(np.dtype(weights).itemsize)

    def active(self) -> AbstractContextManager[None]:
        return self._team.sole_threads()

    def pack(self, linear: Linear) -> PackedMatrix:
        matrix = packing.pack(linear, self._arithmetic, self._arena, self._team)
        self._widest, self._scratch_rows = max(self._widest, matrix.job.depth), 0
        return matrix

    def stack(self, matrices: Sequence[PackedMatrix]) -> CpuStack:
        require_alike([(each.job._replace(panels=0, factors=0, order=0), each.order) for each in matrices])
        jobs = as_bytes(b"".join(encode(each.job) for each in matrices))
        return CpuStack(matrices, jobs, torch.empty(len(matrices) + 1, dtype=torch.int32, device="cpu"))

    def block_bytes(self, shape: CacheShape) -> int:
        return 4 * math.prod(block_shape(shape, self._arithmetic.values))

    def allocate(self, shape: CacheShape, blocks: int, memory: Tensor | None = None) -> PanelCache:
        if shape.head_dim > MAX_HEAD_DIM:
            raise InflightError(f"The cpu backend takes heads of up to {MAX_HEAD_DIM}: use --backend reference.")
        return PanelCache(shape, blocks, self._arithmetic.values, None if memory is None else memory.numpy())

    def plan(self, batch: Batch, cache: PanelCache, group: int = 0, window: int = 0) -> CpuPlan:
        shape, slots = cache.shape, batch.slots[group]
        tasks, tiles, offsets = plan_tiles(batch, cache, group, window)
        paging = Paging(
            cache.address,
            cache.head_stride,
            cache.panel_stride,
            cache.shelf_stride,
            shape.heads,
            shape.kv_heads,
            shape.head_dim,
            shape.latent,
            shape.block_size,
            batch.positions.data_ptr(),
            slots.data_ptr(),
            tasks.ctypes.data,
            len(tasks) - 1,
            tiles.ctypes.data,
            offsets.ctypes.data,
        )
        plan = CpuPlan(shape, encode(paging), (batch, cache, tasks, tiles, offsets))
        cache.clear_new_blocks(slots.numpy(), plan.paging, self._team)
        return plan

    def plan_states(self, batch: Batch, states: States) -> CpuPlan:
        shape, seats, pool, marks = states
        if shape.channels + 2 * shape.group > MAX_CHANNELS or shape.drafts > RUN:
            raise InflightError("The cpu backend has no recurrent heads this large: use --backend reference.")
        addresses = (each.data_ptr() for each in (batch.query_starts, batch.lengths, batch.seats, seats, pool, marks))
        sizes = len(batch.seats), seats.shape[1], pool.shape[1], marks.shape[1]
        named = (getattr(shape, name) for name in StateStep._fields[StateStep._fields.index("key_heads") :])
        return CpuPlan(shape, encode(StateStep._make((*addresses, *sizes, *named))), (batch, states))

    def adapter_memory(self, adapters: int, size: int) -> Tensor:
        dtype = torch.bfloat16 if self.options.dtype == torch.bfloat16 else torch.float32
        return torch.from_numpy(aligned((adapters, size * dtype.itemsize), np.uint8)).view(dtype)

    def plan_adapters(self, memory: Tensor, slots: Tensor) -> CpuPlan:
        tiles = tiles_of(slots, len(memory), HEIGHT)
        held = memory.data_ptr(), memory.shape[1], memory.dtype == torch.bfloat16
        counts = int((tiles.numpy()[:, 0] >= 0).sum()), int((slots.numpy() < 0).sum()), self._team.size
        step = AdapterStep(*held, slots.data_ptr(), tiles.data_ptr(), *counts)
        return CpuPlan(None, encode(step), (memory, slots, tiles))

    def replay(
        self, layers: Callable[[Tensor, Sequence[CpuPlan]], tuple[Tensor, ...]], x: Tensor, plans: Sequence[CpuPlan]
    ) -> tuple[Tensor, ...]:
        rows, replay = len(x), self._replays.get(layers)
        if replay is None or len(replay.given) < rows:
            recording = Recording(plans)
            given = recording.empty(2 * rows, x.shape[1])
            self._recording = recording
            try:
                with recording:
                    results = layers(given, plans)
            finally:
                self._recording = None
            recording.require_own(results)
            self._replays[layers] = replay = Replay(assemble(recording.jobs), given, results, recording.buffers)
        replay.given[:rows] = x
        self._run(rows, replay.program, b"".join(plan.paging for plan in plans))
        return tuple(result[:rows] for result in replay.results)

    def embed(self, token_ids: Tensor, table: PackedMatrix) -> Tensor:
        result = torch.empty(len(token_ids), table.job.inputs, dtype=torch.float32, device="cpu")
        job = (
            token_ids.contiguous().numpy(),
            as_bytes(encode(table.job)),
            result.numpy(),
            self._arithmetic.weights is TEN_BITS,
        )
        self._team.run(look_up, *job, *self._types[:2])
        return result

    @recordable
    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        result = self._empty(x, x.shape[1])
        self._do(x, Normalization(x.data_ptr(), x.shape[1], _norm_job(norm), result.data_ptr()))
        return result

    @recordable
    def linear(self, x: Tensor, matrix: PackedMatrix, addend: Tensor | None = None) -> Tensor:
        return self._project(x, None, None, matrix, addend)

    @recordable
    def norm_linear(self, residual: Tensor, delta: Tensor | None, norm: Norm, matrix: PackedMatrix) -> Tensor:
        return self._project(residual, delta, norm, matrix, None)

    @recordable
    def low_rank(self, x: Tensor, layer: LowRank, plan: CpuPlan) -> Tensor:
        result, given = self._empty(x, layer.outputs), (address_of(adapt_rows), self._paging_offset(plan), *_rows(x))
        parts = layer.table.data_ptr(), len(layer.parts), layer.size, layer.outputs
        self._do(x, Adapting(*given, *parts, result.data_ptr()), plan.paging)
        return result

    @recordable
    def multiply_add(self, x: Tensor, factor: Tensor | float = 1.0, addend: Tensor | None = None) -> None:
        factors = (1.0, _address(factor), factor.shape[1]) if isinstance(factor, Tensor) else (factor, 0, 0)
        sides = x.data_ptr(), x.shape[1], x.shape[1], x.data_ptr(), x.shape[1]
        self._do(x, Scaling(*sides, *factors, _address(addend)))

    @recordable
    def columns(self, x: Tensor, start: int, width: int) -> Tensor:
        result = self._empty(x, width)
        self._do(x, Scaling(*_rows(x, start), width, *_rows(result)))
        return result

    @recordable
    def join(self, *parts: Tensor) -> Tensor:
        *starts, width = accumulate((part.shape[1] for part in parts), initial=0)
        result = self._empty(parts[0], width)
        for part, start in zip(parts, starts, strict=True):
            self._do(part, Scaling(*_rows(part), part.shape[1], *_rows(result, start)))
        return result

    @recordable
    def route(self, logits: Tensor, router: Router) -> Tensor:
        experts = logits.shape[1]
        room, routes = self._empty(logits, 3 * experts), self._empty(logits, 2 * router.choices)
        ranking = router.choices, router.sigmoid, _address(router.bias), router.groups, router.kept_groups
        weighing = router.normalized, _address(router.scales)
        self._do(logits, Routing(logits.data_ptr(), experts, *ranking, *weighing, room.data_ptr(), routes.data_ptr()))
        return routes

    @recordable
    def grouped_linear(self, x: Tensor, stack: CpuStack, routes: Tensor | None = None) -> Tensor:
        first, count = stack.matrices[0].job, len(stack.matrices)
        choices, sources = count if routes is None else routes.shape[1] // 2, x.shape[1] // first.inputs
        words = first.depth * np.dtype(self._arithmetic.operands).itemsize // 4
        room = [self._empty(x, (sources + choices) * width) for width in (1, words, 1, 1)]
        addresses = (each.data_ptr() for each in (stack.starts, *room))
        grouping = Grouping(stack.jobs.ctypes.data, count, _address(routes), choices, sources, *addresses)
        result = self._empty(x, choices * first.outputs)
        self._do(x, Projection(x.data_ptr(), 0, NormJob(), first, 0, result.data_ptr(), first, grouping))
        return result

    @recordable
    def combine(self, x: Tensor, routes: Tensor) -> Tensor:
        choices = routes.shape[1] // 2
        result = self._empty(x, x.shape[1] // choices)
        self._do(x, Combining(x.data_ptr(), result.shape[1], routes.data_ptr(), choices, result.data_ptr()))
        return result

    @recordable
    def write_kv(self, qkv: Tensor, attention: Attention, plan: CpuPlan) -> None:
        rotary = (0, 0) if attention.rotary is None else _rows(attention.rotary)
        norms = map(_norm_job, (attention.query_norm, attention.key_norm, attention.value_norm))
        place = *_rows(qkv), self._paging_offset(plan), attention.layer
        self._do(qkv, Writing(*place, *rotary, _address(attention.query_scales), *norms), plan.paging)

    @recordable
    def attend(self, qkv: Tensor, attention: Attention, plan: CpuPlan) -> Tensor:
        result = self._empty(qkv, plan.shape.heads * plan.shape.value_dim)
        scoring = attention.scale, attention.softcap, attention.window, attention.causal, _address(attention.sinks)
        place = *_rows(qkv), self._paging_offset(plan), attention.layer
        self._do(qkv, Attending._make((*place, *scoring, result.data_ptr())), plan.paging)
        return result

    @recordable
    def recur(self, x: Tensor, gates: Tensor, layer: Recurrence, plan: CpuPlan) -> Tensor:
        result = self._empty(x, plan.shape.key_heads * plan.shape.group * plan.shape.value_dim)
        given = address_of(recur_cells), self._paging_offset(plan), x.data_ptr(), _address(gates), layer.layer
        weights = _address(layer.convolution), _address(layer.rates), _address(layer.biases), _norm_job(layer.norm)
        self._do(x, Recurring(*given, *weights, result.data_ptr()), plan.paging)
        return result

    def sample(self, logits: Tensor, draw: Draw) -> Tensor:
        scratch, chosen = (self._team.size, logits.shape[1]), np.empty(len(logits), np.int32)
        fields = draw.temperature, draw.top_k, draw.top_p, draw.min_p, draw.uniform
        by_row = tuple(field.contiguous().numpy() for field in fields)
        self._team.run(
            sample_rows,
            logits.contiguous().numpy(),
            by_row,
            np.empty(scratch, np.float32),
            np.empty(scratch, np.int32),
            chosen,
        )
        return torch.from_numpy(chosen)

    def logprobs(self, logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        rows, found = len(logits), max(count, 1)
        sums, top, ids = logits.new_empty(rows), logits.new_empty(rows, found), np.empty((rows, found), np.int32)
        self._team.run(score_rows, logits.contiguous().numpy(), sums.numpy(), top.numpy(), ids)
        values = logits.gather(1, tokens.long().unsqueeze(1)).squeeze(1)
        return values - top[:, 0] - sums, top[:, :count] - top[:, :1] - sums[:, None], torch.from_numpy(ids[:, :count])

    def _project(
        self, x: Tensor, delta: Tensor | None, norm: Norm | None, matrix: PackedMatrix, addend: Tensor | None
    ) -> Tensor:
        assert x.shape[1] == matrix.job.inputs
        result = self._empty(x, matrix.job.outputs)
        inputs = x.data_ptr(), _address(delta), _norm_job(norm), matrix.job, _address(addend)
        self._do(x, Projection(*inputs, result.data_ptr(), following=matrix.job))
        return result

    def _paging_offset(self, plan: CpuPlan) -> int:
        """A replay is given the pagings of all the cache groups, and a single call only its own."""
        before = takewhile(lambda each: each is not plan, self._recording.plans if self._recording else ())
        return sum(len(each.paging) for each in before)

    def _empty(self, like: Tensor, width: int) -> Tensor:
        rows = like.shape[0]
        return self._recording.empty(rows, width) if self._recording else like.new_empty(rows, width)

    def _do(self, x: Tensor, job: Job, paging: bytes = b"") -> None:
        assert x.is_contiguous() and x.dtype == torch.float32
        if self._recording:
            self._recording.add(job)
        elif rows := x.shape[0]:
            self._run(rows, assemble([job]), paging)

    def _run(self, rows: int, program: Bytes, pagings: bytes) -> None:
        if rows > self._scratch_rows:
            most = 2 * rows
            operands, by_row = aligned((most, self._widest), self._arithmetic.operands), aligned((2, most), np.float32)
            private = aligned((self._team.size, self._widest, COLUMNS), np.int16)
            scales, surplus = (each.ctypes.data for each in by_row)
            scratch = Scratch(operands.ctypes.data, scales, surplus, private.ctypes.data, private[0].nbytes)
            # Assigned last, so that the old buffers stay in use if an allocation fails.
            self._scratch, self._scratch_buffers = as_bytes(encode(scratch)), (operands, by_row, private)
            self._scratch_rows = most
        self._team.run(run, rows, program, self._scratch, as_bytes(pagings), *self._types)


def _address(tensor: Tensor | None) -> int:
    assert tensor is None or (tensor.is_contiguous() and tensor.dtype == torch.float32)
    return 0 if tensor is None else tensor.data_ptr()


def _rows(tensor: Tensor, column: int = 0) -> tuple[int, int]:
    """The address of a column, and the tensor's width."""
    return _address(tensor) + 4 * column, tensor.shape[1]


def _norm_job(norm: Norm | None) -> NormJob:
    if norm is None:
        return NormJob()
    return NormJob(norm.weight.data_ptr(), _address(norm.bias), norm.eps)
