"""Llama 3.1 8B on an H100 80GB: what release 0.1.0 measured, what others have published, and this project's targets."""

from collections.abc import Iterator
from typing import Any, NamedTuple


class Figures(NamedTuple):
    released: float  # by `inflight check` of 0.1.0, not of this code
    published: float | None
    target: float

    def columns(self) -> dict[str, Any]:
        return {"H100, 0.1.0": self.released, "H100, published": self.published or "", "H100 target": self.target}


# Each has a pair: in bfloat16, and with FP8 weights and cache.
# Output tokens a second, by input and output length. TensorRT-LLM's are of its releases 0.15 and 1.0.
THROUGHPUT = {
    (128, 128): (Figures(17010, 16117, 18000), Figures(24729, 28312, 32300)),
    (2048, 128): (Figures(1968, 1972, 2100), Figures(2922, 3450, 3950)),
    (1000, 1000): (Figures(7846, 7721, 8300), Figures(12702, 15220, 16400)),
    (128, 2048): (Figures(11062, 9894, 11400), Figures(19167, 22714, 23500)),
    (2048, 2048): (Figures(4437, 4371, 4700), Figures(8333, 9305, 9700)),
}
# For one request. SGLang and NVIDIA NIM published theirs. Ours in FP8 is of the forward pass alone.
MS_A_TOKEN = Figures(6.37, 6.3, 5.7), Figures(5.06, 4.4, 3.3)
SHARING_GAIN = Figures(1.61, None, 2)
# The ms of a forward pass in 0.1.0, by its sequences, their length, and the new tokens of each.
STEPS = {
    (1, 256, 1): (6.18, 5.06),
    (16, 1024, 1): (7.31, None),
    (256, 1500, 1): (25.05, 16.33),
    (2048, 192, 1): (67.3, 47.3),
    (4, 2048, 2048): (186.5, 117.9),
}


def targets() -> Iterator[dict[str, Any]]:
    pairs = {f"output tokens/s, {inputs} / {outputs}": pair for (inputs, outputs), pair in THROUGHPUT.items()}
    for figure, pair in (pairs | {"ms a token, one request": MS_A_TOKEN}).items():
        for precision, figures in zip(("bfloat16", "fp8"), pair, strict=True):
            yield {"Llama 3.1 8B": figure, "precision": precision, **figures.columns()}
    yield {"Llama 3.1 8B": "gain from reading a shared prefix once", "precision": "bfloat16", **SHARING_GAIN.columns()}
