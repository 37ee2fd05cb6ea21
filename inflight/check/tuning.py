"""Times attention with other tile shapes, and keeps the fastest for later starts on this GPU."""

from dataclasses import replace
from statistics import geometric_mean
from typing import Any

import torch
from triton.errors import TritonError

from inflight.check.kernel_times import attention_seconds, cache_shape
from inflight.check.subject import Rows, Subject
from inflight.kernels.gpu.backend import TritonKernels
from inflight.kernels.gpu.device import find_gpu
from inflight.kernels.gpu.tiles import CANDIDATES, save_tiles, usual_tiles
from inflight.kernels.interface import Attention
from inflight.kernels.reference_checks import ReferenceChecks
from inflight.kernels.synthetic import Span

CASES = {
    "context": ([Span(0, 2048)] * 4, [Span(0, 128)] * 64),
    "generation": ([Span(1023, 1)] * 256, [Span(2047, 1)] * 4),
}
# A tile is kept for every model with these heads, so it must be right, and fit the GPU, with a window and a cap too.
MASKS: tuple[dict[str, Any], ...] = {}, {"window": 300, "softcap": 30.0}
GAIN = 1.03  # over the usual tile, below which the difference may be noise


def tiles(subject: Subject) -> Rows:
    gpu = find_gpu(subject.device)
    for variant, changes in subject.precisions().items():
        model = subject.one_layer(**changes)
        shape, options = cache_shape(model), model.kernels.options
        if options.batch_invariant or options.dtype == torch.float32 or shape.head_dim > 256:  # which keep their tiles
            continue
        layers = [Attention(layer=0, scale=shape.head_dim**-0.5, **each) for each in MASKS]
        best = usual = usual_tiles(gpu, shape, options)
        for kind, own in usual._asdict().items():
            times = {}
            fitting = [tile for tile in CANDIDATES[kind] if tile.rows >= shape.heads // shape.kv_heads]
            for tile in dict.fromkeys([own, *fitting]):
                kernels = TritonKernels(options, replace(gpu, tiles=usual._replace(**{kind: tile})))
                try:
                    error = max(ReferenceChecks(kernels).attention(shape, layer) for layer in layers)
                except TritonError:  # it needs more registers or shared memory than there are
                    continue
                seconds = geometric_mean(
                    attention_seconds(subject, replace(model, kernels=kernels), spans) for spans in CASES[kind]
                )
                if error <= 1:
                    times[tile] = seconds / (GAIN if tile == own else 1)
                row = {"variant": variant, "case": kind, "tile": str(tuple(tile)), "us": seconds * 1e6}
                yield row | {"faults": "wrong" * (error > 1)}
            best = best._replace(**{kind: min(times, key=times.__getitem__, default=own)})
        path = save_tiles(gpu, shape, options, best)
        yield {"variant": variant, "case": "kept", "tile": " and ".join(str(tuple(it)) for it in best), "in": str(path)}
