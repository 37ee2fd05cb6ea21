"""What the kernels are told to do: records of addresses and sizes, which native code reads from plain memory."""

import struct
from typing import Any, NamedTuple

from numba import types
from numba.extending import intrinsic

Address = int  # 0 for none


class NormJob(NamedTuple):
    weight: Address = 0
    bias: Address = 0
    eps: float = 0.0


class MatrixJob(NamedTuple):
    panels: Address = 0
    panel_count: int = 0
    panel_bytes: int = 0
    factors: Address = 0  # [panels, 3, COLUMNS]: each column's scale, its bias, and its surplus as int32
    inputs: int = 0
    outputs: int = 0  # after the gate
    activation: int = 0
    gated: int = 0
    depth: int = 0  # the inputs, with padding
    rotated: int = 0  # see `ROTATION`
    order: Address = 0  # [depth], int32: the input that each weight meets, or -1. 0 if they are in order
    # These two are for weights that are stored as codes:
    first_tile: Address = 0  # a function, which takes a number of rows and the address of a `CodedTile`
    group_size: int = 0


class CodedTile(NamedTuple):
    """See `multiply_panel`."""

    sums: Address
    rows: Address
    stride: int
    stored: Address
    groups: int
    group_steps: int
    surplus: Address
    copy: Address
    copy_stride: int
    resumes: int
    ends: int


class Scratch(NamedTuple):
    """Room for a projection's rows, once they are ready to multiply."""

    operands: Address
    scales: Address
    surplus: Address
    private: Address  # a part for each thread
    private_bytes: int


class Grouping(NamedTuple):
    """How the rows of a projection are divided among a stack of matrices."""

    stack: Address = 0  # a MatrixJob for each
    matrices: int = 1
    routes: Address = 0  # 0 if each row chooses all
    choices: int = 1
    sources: int = 1  # inputs in a row: one, or one for each choice
    starts: Address = 0  # [matrices + 1] int32: where each one's pairs begin in `order`
    order: Address = 0  # int32: the pair at each place. This and the rest have a place for each input and each pair.
    operands: Address = 0  # these three are as in Scratch
    scales: Address = 0
    surplus: Address = 0


class Projection(NamedTuple):
    """result = activation(norm(x += delta) @ matrix + bias + addend)"""

    x: Address
    delta: Address
    norm: NormJob
    matrix: MatrixJob
    addend: Address
    result: Address
    following: MatrixJob  # to fetch ahead
    grouping: Grouping = Grouping()


class Routing(NamedTuple):
    """See `Router`."""

    logits: Address
    experts: int
    choices: int
    sigmoid: int
    bias: Address
    groups: int
    kept_groups: int
    normalized: int
    scales: Address
    room: Address  # [rows, 3 * experts]
    result: Address


class Combining(NamedTuple):
    x: Address
    width: int  # of the result
    routes: Address
    choices: int
    result: Address


class Scaling(NamedTuple):
    """result = x * constant * factors + addend"""

    x: Address
    stride: int
    width: int
    result: Address
    result_stride: int
    constant: float = 1.0
    factors: Address = 0
    factor_width: int = 0  # 1, or `width`
    addend: Address = 0


class Normalization(NamedTuple):
    x: Address
    width: int
    norm: NormJob
    result: Address


class Writing(NamedTuple):
    qkv: Address
    width: int
    paging: int  # where its cache group's `Paging` begins among the step's, in bytes
    layer: int
    rotary: Address
    rotary_dim: int
    query_scales: Address
    query_norm: NormJob
    key_norm: NormJob
    value_norm: NormJob


class Attending(NamedTuple):
    qkv: Address
    width: int
    paging: int  # where its cache group's `Paging` begins among the step's, in bytes
    layer: int
    scale: float
    softcap: float
    window: int
    causal: int
    sinks: Address
    result: Address


class Paging(NamedTuple):
    """A step's view of one cache group."""

    cache: Address
    head_stride: int  # in bytes, like the next two and the offsets
    panel_stride: int
    shelf_stride: int
    heads: int
    kv_heads: int
    head_dim: int
    latent: int
    block_size: int
    positions: Address
    slots: Address
    tasks: Address  # [tasks + 1, 2]: the first tile, and the lanes that its tiles share
    task_count: int
    tiles: Address  # [tiles, 4]: first query row, rows, the sequence's start in `offsets`, and its length
    offsets: Address  # of each sequence's panels in the cache, the last one repeated for loops that look ahead


class Separate(NamedTuple):
    """How a job begins whose function is compiled apart, and only for a model that needs it."""

    function: Address
    step: int  # where the record that it needs of a step begins among the step's pagings, in bytes


class Adapting(NamedTuple):
    """See `Kernels.low_rank`."""

    function: Address  # these two are as in Separate
    step: int
    x: Address
    inputs: int
    parts: Address
    part_count: int
    size: int
    outputs: int
    result: Address


class AdapterStep(NamedTuple):
    memory: Address
    size: int  # of a slot, in elements
    bfloat16: int
    slots: Address
    tiles: Address  # from `tiles_of`
    tile_count: int  # of those that are not empty
    base_tokens: int  # which have no adapter, and come first
    threads: int


class Recurring(NamedTuple):
    """See `Kernels.recur`."""

    function: Address  # these two are as in Separate
    step: int
    x: Address
    gates: Address
    layer: int
    convolution: Address
    rates: Address
    biases: Address
    norm: NormJob
    result: Address


class StateStep(NamedTuple):
    """A step's view of the `States`."""

    query_starts: Address
    lengths: Address
    seats: Address
    states: Address
    pool: Address
    marks: Address
    sequences: int
    seat_rows: int
    block_rows: int
    marks_width: int
    # As in `StateShape`:
    key_heads: int
    group: int
    key_dim: int
    value_dim: int
    taps: int
    channels: int
    ring: int
    row: int
    cell_rows: int


def encode(job: Any) -> bytes:
    """Eight bytes a field."""
    return b"".join(
        struct.pack("q" if kind is int else "d", field) if kind in (int, float) else encode(field)
        for field, kind in zip(job, type(job).__annotations__.values(), strict=True)
    )


def _layout(kind: Any) -> Any:
    if kind in (int, float):
        return types.int64 if kind is int else types.float64
    return types.BaseTuple.from_types([_layout(field) for field in kind.__annotations__.values()], kind)


@intrinsic
def decode(typing: Any, start: Any, kind: Any) -> Any:
    """The record of the class `kind` that was encoded at `start`."""
    layout = _layout(kind.instance_class)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.bitcast(args[0], context.get_value_type(layout).as_pointer()), align=1)

    return layout(start, kind), emit
