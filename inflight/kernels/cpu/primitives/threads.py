"""Running a function on several threads, hundreds of times a step.

The caller posts a part of the work in each helper's mailbox, does its own, and then does any that no helper has taken.
So a helper that is asleep, or has lost its core to the frontend, holds nobody up. OpenMP waits for every thread,
spinning: when two of them shared a core, a step took hundreds of times as long.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from inflight.host import cpu_quota
from inflight.kernels.cpu.primitives.jit import helper, inlined, kernel
from inflight.kernels.cpu.primitives.memory import aligned
from inflight.kernels.cpu.primitives.pointers import I32, Pointer, at, call, start_of

Index = cgutils.intp_t
Mailboxes = NDArray[np.int64]  # [threads, MAILBOX_WORDS]. The first is the caller's, and says whether more will come.
MAILBOX_WORDS = 16  # two cache lines, which processors fetch together
STATE, FUNCTION, DATA, TICKETS = range(4)
EMPTY, POSTED, TAKEN = range(3)
EAGER_LOOKS = 20_000  # some microseconds, after which a waiting thread offers its core to others between looks
IDLE_LOOKS = EAGER_LOOKS + 1_000  # some hundreds of microseconds, after which an idle helper goes to sleep
PART = ir.FunctionType(ir.VoidType(), [Index, Index])  # takes the part's number, and the address of the shared data


class Team:
    """As many threads as torch and a container's quota allow, the caller's own included."""

    def __init__(self) -> None:
        self.size = max(1, int(min(torch.get_num_threads(), cpu_quota())))
        self._mailboxes = aligned((self.size, MAILBOX_WORDS), np.int64)
        self._mailboxes[:] = EMPTY
        self._openmp = ThreadpoolController().select(user_api="openmp").lib_controllers
        self._alarms = [threading.Lock() for _ in range(1, self.size)]
        dismissed = threading.Event()
        _serve(self._mailboxes, 0, 0)  # compiled here, so that helpers never compile
        for part, alarm in enumerate(self._alarms, 1):
            alarm.acquire()
            threading.Thread(target=_help, args=(self._mailboxes, part, alarm, dismissed), daemon=True).start()
        weakref.finalize(self, _dismiss, self._alarms, dismissed).atexit = False

    def run(self, function: Any, *args: Any) -> None:
        """Call a kernel, with the mailboxes as its first argument."""
        self._mailboxes[0, STATE] = POSTED
        _wake(self._alarms)
        try:
            function(self._mailboxes, *args)
        finally:
            self._mailboxes[0, STATE] = EMPTY

    @contextlib.contextmanager
    def sole_threads(self) -> Iterator[None]:
        """Keep the torch calls of this thread on it, since torch's own threads would spin on the helpers' cores."""
        before = torch.get_num_threads()
        for library in self._openmp:
            library.set_num_threads(1)
        try:
            yield
        finally:
            for library in self._openmp:
                library.set_num_threads(before)


def _help(mailboxes: Mailboxes, part: int, alarm: threading.Lock, dismissed: threading.Event) -> None:
    while not dismissed.is_set() and alarm.acquire():
        _serve(mailboxes, part, IDLE_LOOKS)


def _wake(alarms: list[threading.Lock]) -> None:
    for alarm in alarms:
        if alarm.locked():
            alarm.release()


def _dismiss(alarms: list[threading.Lock], dismissed: threading.Event) -> None:
    dismissed.set()
    _wake(alarms)


@kernel
def _serve(mailboxes: Mailboxes, part: int, patience: int) -> None:
    first, looks = start_of(mailboxes), 0
    while looks < patience or _state(first) == POSTED:
        looks = 0 if _try_part(first, part) else _rest(looks)


@helper
def share_out(mailboxes: Pointer, parts: int, function: int, data: int) -> None:
    for part in range(parts):
        tickets_of(mailboxes, part)[0] = 0
    for part in range(1, parts):
        mailbox = at(mailboxes, part * MAILBOX_WORDS)
        mailbox[FUNCTION], mailbox[DATA] = function, data
        _set_state(mailbox, POSTED)
    _call_part(function, 0, data)
    for part in range(1, parts):
        _try_part(mailboxes, part)
    for part in range(1, parts):
        looks = 0
        while _state(at(mailboxes, part * MAILBOX_WORDS)) != EMPTY:
            looks = _rest(looks)


@inlined
def tickets_of(mailboxes: Pointer, part: int) -> Pointer:
    """A counter for `take_ticket`. Each part has one, which is 0 when the work is shared out."""
    return at(mailboxes, part * MAILBOX_WORDS + TICKETS)


@inlined
def _try_part(mailboxes: Pointer, part: int) -> bool:
    mailbox = at(mailboxes, part * MAILBOX_WORDS)
    if _state(mailbox) != POSTED or not _take(mailbox):
        return False
    _call_part(mailbox[FUNCTION], part, mailbox[DATA])
    _set_state(mailbox, EMPTY)
    return True


@inlined
def _rest(looks: int) -> int:
    if looks >= EAGER_LOOKS:
        _offer_core()
    return looks + 1


@inlined
def share(total: int, part: int, parts: int) -> tuple[int, int]:
    """The start and end of one part of `total` items."""
    return total * part // parts, total * (part + 1) // parts


@intrinsic
def _state(typing: Any, mailbox: Any) -> Any:
    return types.int64(mailbox), lambda context, builder, _, args: builder.load_atomic(args[0], "acquire", 8)


@intrinsic
def _set_state(typing: Any, mailbox: Any, state: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store_atomic(args[1], args[0], "release", 8)

    return types.void(mailbox, types.int64), emit


@intrinsic
def _take(typing: Any, mailbox: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(args[0], Index(POSTED), Index(TAKEN), "acquire", "monotonic"), 1)

    return types.boolean(mailbox), emit


@intrinsic
def _offer_core(typing: Any) -> Any:
    return types.int32(), lambda context, builder, _, args: call(builder, "sched_yield", I32)


@intrinsic
def _call_part(typing: Any, function: Any, part: Any, data: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.call(builder.inttoptr(args[0], PART.as_pointer()), args[1:])

    return types.void(types.intp, types.intp, types.intp), emit


@intrinsic
def call_with(typing: Any, function: Any, number: Any, record: Any) -> Any:
    """Call a function that `address_of` compiled, with a number and the address of a record."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.ptrtoint(cgutils.alloca_once_value(builder, args[2]), Index)
        builder.call(builder.inttoptr(args[0], PART.as_pointer()), [args[1], address])

    return types.void(types.intp, types.intp, record), emit


@intrinsic
def in_parallel(typing: Any, mailboxes: Any, work: Any, parts: Any, job: Any) -> Any:
    """Call `work(part, parts, *job)` for each part, and wait for all. There must be a mailbox for each."""
    work_signature = typing.resolve_function_type(work, (types.intp, types.intp, *job), {})
    sharing = typing.resolve_function_type(types.Dispatcher(share_out), (mailboxes, *[types.intp] * 3), {})

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        compiled, sharer = work.dispatcher.overloads[work_signature.args], share_out.overloads[sharing.args]
        context.add_linking_libs([compiled.library, sharer.library])
        shared = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, args[2:]))
        addresses = (
            builder.ptrtoint(each, Index) for each in (_emit_part(context, builder.module, compiled, shared), shared)
        )
        context.call_internal(builder, sharer.fndesc, sharing, (args[0], args[2], *addresses))

    return types.void(mailboxes, work, types.intp, job), emit


def _emit_part(context: Any, module: Any, compiled: Any, shared: Any) -> Any:
    function = ir.Function(module, PART, module.get_unique_name("part"))
    function.linkage = "internal"
    builder = ir.IRBuilder(function.append_basic_block())
    part, address = function.args
    parts, job = cgutils.unpack_tuple(builder, builder.load(builder.inttoptr(address, shared.type)), 2)
    args = part, parts, *cgutils.unpack_tuple(builder, job, len(compiled.signature.args) - 2)
    context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, args)
    builder.ret_void()
    return function
