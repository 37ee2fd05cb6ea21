"""The time of single forward passes on the CPU, with the arithmetic and the memory traffic that each needs."""

import argparse
import statistics
import time
from dataclasses import replace

import torch

from inflight.kernels.synthetic import Span, SyntheticBatches
from inflight.models.layers.cache import CacheSize
from inflight.models.loading import load_model
from inflight.models.settings import ModelSettings

BLOCK_SIZE = 16
STEPS = {
    "1 generating, 200 cached": [Span(200, 1)],
    "32 generating, 200 cached each": [Span(200, 1)] * 32,
    "16 generating, 1,100 cached each": [Span(1100, 1)] * 16,
    "512 context tokens": [Span(0, 512)],
}


def median_seconds(work) -> float:
    work()  # which compiles the kernels
    times, end = [], time.perf_counter() + 2
    while (start := time.perf_counter()) < end:
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def report(model, name: str, spans: list[Span]) -> None:
    layout = model.cache_layout
    batches = SyntheticBatches(spans, BLOCK_SIZE, torch.device("cpu"))
    cache = layout.allocate(model.kernels, CacheSize(BLOCK_SIZE, batches.blocks, len(spans)))
    model.forward(replace(batches.everything(), output_rows=torch.zeros(1, dtype=torch.int32)), cache)
    batch = batches.step()
    batch = replace(batch, output_rows=batch.query_starts[1:] - 1)
    seconds = median_seconds(lambda: model.logits(model.forward(batch, cache)))

    layers = [(each.mixer.qkv, each.mixer.out, each.feed_forward.up, each.feed_forward.down) for each in model.layers]
    matrices = [each.matrix for layer in layers for each in layer] + [model.head.matrix]
    sizes = [each.job.inputs * each.job.outputs * (1 + each.job.gated) for each in matrices]
    pairs = sum(span.new * (span.cached + span.new / 2) for span in spans)
    # After the last attention, only the rows that yield a token go on.
    products = sum(sizes[:-4]) * len(batch.positions) + sum(sizes[-4:]) * len(spans)
    products += pairs * sum(layer.mixer.pair_flops for layer in model.config.layers) / 2
    read = sum(each.panels.nbytes for each in matrices) + batches.blocks * layout.block_bytes(model.kernels, BLOCK_SIZE)
    print(
        f"{name:34}{seconds * 1e3:6.1f} ms {2 * products / seconds / 1e9:6.0f} GOP/s {read / seconds / 1e9:5.0f} GB/s"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("quantization", nargs="?", choices=["int8", "int4"])
    parser.add_argument("--model", default=ModelSettings.model)
    model = load_model(ModelSettings(device="cpu", **vars(parser.parse_args())))
    with model.kernels.active():
        for name, spans in STEPS.items():
            report(model, name, spans)
