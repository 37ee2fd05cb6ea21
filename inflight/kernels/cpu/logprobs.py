"""Log probabilities without a softmax: a row is read for its likeliest tokens, and once more for its sum."""

import numpy as np

from inflight.kernels.cpu.primitives.functions import LOG2_E, exp2
from inflight.kernels.cpu.primitives.jit import LANES, helper, kernel
from inflight.kernels.cpu.primitives.pointers import Pointer, at, start_of
from inflight.kernels.cpu.primitives.rows import load_until, row_max
from inflight.kernels.cpu.primitives.simd import splat, total
from inflight.kernels.cpu.primitives.threads import Mailboxes, in_parallel, share
from inflight.kernels.cpu.sampling import RUN, Floats, Ints


@kernel
def score_rows(mailboxes: Mailboxes, logits: Floats, sums: Floats, top: Floats, ids: Ints) -> None:
    """`top` and `ids`, [rows, 1 or more], get the largest logits, and `sums` log(sum(exp(logits - the largest)))."""
    in_parallel(start_of(mailboxes), _score_share, min(len(mailboxes), len(logits)), (logits, sums, top, ids))


@helper
def _score_share(part: int, parts: int, logits: Floats, sums: Floats, top: Floats, ids: Ints) -> None:
    (rows, size), count = logits.shape, top.shape[1]
    for row in range(*share(rows, part, parts)):
        values = at(start_of(logits), row * size)
        _find_top(values, size, at(start_of(top), row * count), at(start_of(ids), row * count), count)
        peak, weight = top[row, 0], 0.0
        for start in range(0, size, RUN):  # in runs, since one long sum in float32 would lose the light tokens
            run = splat(0)
            for index in range(start, min(start + RUN, size), LANES):
                run += exp2((load_until(values, index, size, -np.inf) - peak) * LOG2_E)
            weight += total(run)
        sums[row] = np.log(weight)


@helper
def _find_top(logits: Pointer, size: int, top: Pointer, ids: Pointer, count: int) -> None:
    """By insertion, largest first. Few runs hold a logit that passes the least so far."""
    for place in range(count):
        top[place], ids[place] = -np.inf, place
    for start in range(0, size, RUN):
        if row_max(at(logits, start), min(RUN, size - start)) > top[count - 1]:
            for token in range(start, min(start + RUN, size)):
                if logits[token] > top[count - 1]:
                    place = count - 1
                    while place and logits[token] > top[place - 1]:
                        top[place], ids[place] = top[place - 1], ids[place - 1]
                        place -= 1
                    top[place], ids[place] = logits[token], token
