"""The share of a forward pass that gated DeltaNet's recurrence takes on the CPU, at Qwen3.5-0.8B's shape.

python benchmarks/recurrence.py
"""

from dataclasses import replace

import torch
from steps import BLOCK_SIZE, STEPS, median_seconds

from inflight.kernels.reference_checks import ReferenceChecks
from inflight.kernels.synthetic import SyntheticBatches
from inflight.models.checkpoints.weights import RandomWeights
from inflight.models.config import read_config
from inflight.models.layers.cache import CacheSize
from inflight.models.loading import build_decoder, kernels_for
from inflight.models.settings import ModelSettings
from inflight.models.shapes import SHAPES

CPU = torch.device("cpu")
SHAPE = SHAPES["qwen3.5-9b"] | {
    **{"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24, "tie_word_embeddings": True},
    **{"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16},
}


def report(model, name: str, spans) -> None:
    kernels, layout, batches = model.kernels, model.cache_layout, SyntheticBatches(spans, BLOCK_SIZE, CPU)
    cache, batch = layout.allocate(kernels, CacheSize(BLOCK_SIZE, batches.blocks, len(spans))), batches.step()
    batch = replace(batch, output_rows=batch.query_starts[1:] - 1)
    cache[-1].seats.zero_()
    cache[-1].pool.zero_()
    whole = median_seconds(lambda: model.logits(model.forward(batch, cache)))
    layer, x, gates = ReferenceChecks(kernels).make_recurrence(layout.state, len(batch.positions))
    layers, plan = (
        [replace(layer, layer=at) for at in range(layout.state.layers)],
        kernels.plan_states(batch, cache[-1]),
    )
    own = median_seconds(lambda: [kernels.recur(x, gates, each, plan) for each in layers])
    moved = 2 * len(spans) * layout.state_bytes() / own / 1e9
    print(
        f"{name:34}{whole * 1e3:7.1f} ms, recurrence {own * 1e3:6.1f} ms {own / whole:4.0%}, states {moved:3.0f} GB/s"
    )


if __name__ == "__main__":
    config = read_config(SHAPE)
    model = build_decoder(config, kernels_for(ModelSettings(device="cpu"), config), RandomWeights(CPU))
    with model.kernels.active():
        for name, spans in STEPS.items():
            report(model, name, spans)
