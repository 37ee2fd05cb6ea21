"""Where a model's tensors come from: safetensors files, or a random generator."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from inflight.errors import InflightError
from inflight.kernels.quantized import Quantized, dequantized
from inflight.models.checkpoints.formats import MatrixReader, packed_names
from inflight.models.checkpoints.quantization import UNDECLARED, Scheme

PREFIX = re.compile(r"^(language_model\.|model\.|transformer\.|bert\.|roberta\.)*")
# Other names for the same tensors, as in the first BERT checkpoints, in Mixtral and in Granite.
RENAMED = {
    "Norm.gamma": "Norm.weight",
    "Norm.beta": "Norm.bias",
    ".block_sparse_moe.": ".mlp.",
    ".w1.": ".gate_proj.",
    ".w2.": ".down_proj.",
    ".w3.": ".up_proj.",
    ".input_linear.weight": ".experts.gate_up_proj",
    ".output_linear.weight": ".experts.down_proj",
    ".router.layer.": ".router.",
}
# Buffers that old checkpoints saved, scales for activations (we find our own), what sees images or hears sound,
# and Qwen's head for drafts.
UNUSED = re.compile(
    r"rotary_emb\.inv_freq$|\.attn\.(masked_)?bias$|position_ids$|\.[kv]_proj\.[kv]_bias$"
    r"|\.(input|input_global|output|activation|q|k|v|kv|prob)_(scale|zero_point)$"
    r"|^(vision_tower|vision_embedder|multi_modal_projector|audio_tower|embed_vision|embed_audio|visual|mtp)\."
)
TEAR_COLUMNS = 16  # even in a sparse matrix, so many zeros lie under so many other values once in 4 billion rows


class Weights(Protocol):
    def take(self, name: str, *shape: int) -> Tensor | Quantized:
        """The named tensor, which must have this shape. Stacked matrices, if quantized, lie one under the other."""

    def has(self, name: str) -> bool:
        """For choosing among the ways in which a part may be stored."""

    def discard(self, prefix: str) -> None:
        """Do without the tensors whose names begin so, if there are any."""

    def finish(self) -> None:
        """Refuse a checkpoint that holds tensors that were not taken."""


class StoredWeights:
    """Reads one tensor at a time, so that the files are never in memory beside the model."""

    def __init__(self, files: list[Path], scheme: Scheme | None) -> None:
        self.scheme = scheme
        for path in filter(_ends_in_zeros, files):
            raise _unwritten(path, "its last tensors")
        self.untaken = {plain_name(key): (path, key) for path in files for key in open_tensors(path).keys()}  # noqa: SIM118

    def take(self, name: str, *shape: int) -> Tensor | Quantized:
        tensor, found = self._weight(name)
        if found != shape:
            raise InflightError(
                f"The tensor {name} has shape {list(found)}, but config.json implies {list(shape)}: "
                "use the config.json that was saved with these weights."
            )
        if isinstance(tensor, Tensor) and not tensor.is_floating_point():
            raise InflightError(f"The tensor {name} is {tensor.dtype}: choose a checkpoint with float weights.")
        return tensor

    def has(self, name: str) -> bool:
        return any(each in self.untaken for each in (name, *packed_names(name)))

    def discard(self, prefix: str) -> None:
        self.untaken = {name: place for name, place in self.untaken.items() if not name.startswith(prefix)}

    def finish(self) -> None:
        unexpected = sorted(name for name in self.untaken if not UNUSED.search(name))
        if self.scheme:  # AutoGPTQ gave every layer a bias
            unexpected = [name for name in unexpected if not name.endswith(".bias") or self._read(name).any()]
        if unexpected:
            raise InflightError(
                f"The checkpoint has {len(unexpected)} unexpected tensor(s), such as {unexpected[0]}: "
                "use the config.json that was saved with these weights."
            )

    def readers(self) -> dict[str, Callable[[], Tensor]]:
        """For transformers: a function that reads each tensor, by its name as stored. FP8 is widened to 16 bits."""

        def read(name: str) -> Tensor:
            tensor, shape = self._weight(name)
            return dequantized(tensor).bfloat16().view(shape) if isinstance(tensor, Quantized) else tensor

        scales = ("weight_scale", "_scale_inv")
        return {key: partial(read, name) for name, (_, key) in self.untaken.items() if not name.endswith(scales)}

    def take_indices(self, name: str, count: int) -> Tensor:
        if (tensor := self._read(name)).shape != (count,) or tensor.is_floating_point():
            raise InflightError(f"The tensor {name} is not {count} integers: use the config.json saved with it.")
        return tensor

    def take_largest(self, name: str) -> float:
        """Of a tensor of any shape."""
        return float(self._read(name).float().max())

    def differ(self, *names: str) -> bool:
        """Whether the checkpoint holds both tensors, and they are not the same. A packed one never counts as that."""
        stored = [open_tensors(path).get_tensor(key) for path, key in filter(None, map(self.untaken.get, names))]
        return all(map(self.has, names)) and (len(stored) < 2 or not stored[0].equal(stored[1].to(stored[0].dtype)))

    def _weight(self, name: str) -> tuple[Tensor | Quantized, tuple[int, ...]]:
        if self.scheme:
            return MatrixReader(self.scheme, name, self.untaken, self._read).matrix()
        tensor = self._read(name)
        if tensor.is_floating_point() and tensor.dtype.itemsize == 1:
            return MatrixReader(UNDECLARED, name, self.untaken, self._read).unpack(tensor)
        return tensor, tensor.shape

    def _read(self, name: str) -> Tensor:
        if name not in self.untaken:
            raise InflightError(f"The checkpoint lacks the tensor {name}: check config.json, or download it again.")
        path, key = self.untaken.pop(name)
        # Each opening maps the file afresh, and the pages leave resident memory with the tensor.
        tensor: Tensor = open_tensors(path).get_tensor(key)
        if tensor.dim() >= 2 and _is_torn(tensor.flatten(0, 1).flatten(1) if tensor.dim() > 2 else tensor):
            raise _unwritten(path, f"a stretch of {key}")
        return tensor


class RandomWeights:
    """The same weights on every run, at a size that keeps activations near 1 through any depth."""

    def __init__(self, device: torch.device) -> None:
        self.generator = torch.Generator(device).manual_seed(0)

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=self.generator.device)
        if len(shape) == 1:
            return tensor.fill_(0.0 if name.endswith("bias") else 1.0)
        bound = (3 / shape[-1]) ** 0.5
        return tensor.uniform_(-bound, bound, generator=self.generator)

    def has(self, name: str) -> bool:
        return False

    def discard(self, prefix: str) -> None:
        pass

    def finish(self) -> None:
        pass


def plain_name(key: str) -> str:
    for old, new in RENAMED.items():
        key = key.replace(old, new)
    return PREFIX.sub("", key)


def open_tensors(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise InflightError(f"{path} is cut short or damaged ({error}): download it again.") from error


# A download that was cut leaves zeros in a file of the right size. Sound checkpoints have zeros too (padding rows,
# pruned heads, the outputs of an added layer), but theirs follow the model's structure. These two signs do not.


def _ends_in_zeros(path: Path) -> bool:
    """Whether the file's last two matrices are nothing but zeros."""
    file = open_tensors(path)
    matrices = [key for key in file.offset_keys() if len(file.get_slice(key).get_shape()) >= 2]
    matrices = [key for key in matrices if not key.endswith(("_zero_point", "qzeros"))]  # which may well be zeros
    last = (file.get_tensor(key).view(torch.uint8) for key in matrices[-2:])
    return len(matrices) > 1 and not any(each[:1].any() or each.any() for each in last)


def _is_torn(matrix: Tensor) -> bool:
    """Whether a run of zeros that holds a whole row begins or ends in the middle of another."""
    matrix = matrix.view(getattr(torch, f"int{8 * matrix.itemsize}"))  # a value that underflowed keeps its sign bit
    for columns, onward in (slice(-TEAR_COLUMNS, None), 1), (slice(TEAR_COLUMNS), -1):
        filled = matrix[:, columns] != 0
        # Rows that are empty at this edge, where their neighbour on the side away from the run is full.
        suspects = (~filled.any(1) & filled.all(1).roll(onward))[1:-1].nonzero()[:, 0] + 1
        if any(matrix[row].any() and not matrix[row + onward].any() for row in suspects.tolist()):
            return True
    return False


def _unwritten(path: Path, part: str) -> InflightError:
    return InflightError(f"{path} has zeros in place of {part}, as a cut download leaves: download it again.")
