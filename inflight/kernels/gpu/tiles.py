"""Tile shapes: one table by card and case, and those that `inflight check --only tiles` found to be faster here."""

import json
import logging
import re
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path
from typing import NamedTuple

import torch
import triton

from inflight.host import cache_folder
from inflight.kernels.gpu.device import Gpu, TileShape
from inflight.kernels.interface import CacheShape, KernelOptions
from inflight.records import writing

# By compute capability and case. Those of 90 were timed on an H100, with heads of 128. Those of 0 are for any card,
# and are chosen to fit its registers and shared memory. A limit on registers makes a kernel spill a little, but lets
# more programs run at once.
TILES = {
    (90, "context"): TileShape(128, 64, 8, 3, 128),
    (90, "context, fp8 cache"): TileShape(128, 64, 8, 5),
    (90, "context, fp8 queries"): TileShape(64, 64, 4, 3, 168),
    (90, "context, batch-invariant"): TileShape(128, 64, 8, 5),
    (90, "generation, fp8 cache"): TileShape(16, 32, 1, 5, 200),
    (90, "product"): TileShape(64, 256, 4, 5),  # for few tokens. Its rows are outputs, and its columns bytes of them
    (90, "product, few outputs"): TileShape(64, 512, 4, 4),
    (0, "context"): TileShape(128, 32, 8, 5),
    (0, "generation"): TileShape(16, 64, 4, 5),
    (0, "context, large heads"): TileShape(64, 32, 8, 3),
    (0, "generation, large heads"): TileShape(16, 32, 4, 5),
    (0, "context, huge heads"): TileShape(32, 16, 8, 3),
    (0, "generation, huge heads"): TileShape(16, 16, 4, 3),
    (0, "float32"): TileShape(16, 32, 8, 2),  # which has no tensor cores
    (0, "float32, large heads"): TileShape(16, 16, 8, 2),
}
_CONTEXTS = (
    (128, 64, 8, 3, 128),
    (128, 64, 8, 5),
    (128, 128, 8, 3),
    (128, 32, 8, 5),
    (64, 64, 4, 3, 168),
    (64, 32, 4, 3),
)
_GENERATIONS = (16, 32, 1, 5, 200), (16, 32, 2, 5), (16, 32, 4, 5), (16, 64, 2, 5), (16, 64, 4, 3), (16, 128, 4, 3)
CANDIDATES = {"context": [TileShape(*it) for it in _CONTEXTS], "generation": [TileShape(*it) for it in _GENERATIONS]}
FEW_TOKENS = 32  # the most that the products' tiles were timed at


class AttentionTiles(NamedTuple):
    context: TileShape
    generation: TileShape


def split_queries(shape: CacheShape) -> CacheShape:
    """A latent has more query heads than a tile has rows. So it is read as several KV heads, with up to 16 each."""
    if not shape.latent:
        return shape
    return replace(shape, kv_heads=next(n for n in count(-(-shape.heads // 16)) if shape.heads % n == 0))


def rounds_queries(gpu: Gpu, shape: CacheShape, options: KernelOptions) -> bool:
    """Whether the context tile multiplies queries by keys in FP8. That costs accuracy, so FP8 weights opt in to it."""
    fp8 = options.quantization == options.kv_cache_dtype == "fp8" and options.dtype != torch.float32
    return (
        fp8 and gpu.capability == 90 and 64 <= shape.head_dim <= 128 and not (options.batch_invariant or shape.latent)
    )


def usual_tiles(gpu: Gpu, shape: CacheShape, options: KernelOptions) -> AttentionTiles:
    group = triton.next_power_of_2(shape.heads // shape.kv_heads)
    applies = {  # the first that has a tile decides
        ", huge heads": shape.head_dim > 256,
        ", large heads": shape.head_dim > 128,
        ", batch-invariant": options.batch_invariant,
        ", fp8 queries": rounds_queries(gpu, shape, options),
        ", fp8 cache": options.kv_cache_dtype == "fp8",
        "": True,
    }

    def look_up(kind: str) -> TileShape:
        kind = "float32" if options.dtype == torch.float32 else kind
        keys = [(card, kind + case) for case in applies if applies[case] for card in (gpu.capability, 0)]
        # A tile holds a whole group of heads. One that was timed has no registers to spare for more rows.
        tile = next(TILES[key] for key in keys if key in TILES and (TILES[key].rows >= group or not key[0]))
        return tile._replace(rows=max(tile.rows, group))

    return AttentionTiles(*map(look_up, AttentionTiles._fields))


def chosen_tiles(gpu: Gpu, shape: CacheShape, options: KernelOptions) -> AttentionTiles:
    """Tuned, if this GPU has been. `--batch-invariant` never is, since its bits would then depend on a timing."""
    usual = usual_tiles(gpu, shape, options)
    return _read_tiles(_tiles_file(gpu, shape, options), usual) if gpu.name and not options.batch_invariant else usual


def save_tiles(gpu: Gpu, shape: CacheShape, options: KernelOptions, tiles: AttentionTiles) -> Path:
    path = _tiles_file(gpu, shape, options)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(tiles._asdict()) + "\n")
    return path


def _tiles_file(gpu: Gpu, shape: CacheShape, options: KernelOptions) -> Path:
    heads = f"{shape.heads // shape.kv_heads}x{shape.head_dim} blocks of {shape.block_size}"
    precision = f"{options.dtype} weights {options.quantization} cache {options.kv_cache_dtype}"
    name = re.sub(r"\W+", "-", f"{gpu.name} triton {triton.__version__} {heads} {precision}".lower())
    return cache_folder() / "tiles" / f"{name}.json"


@cache  # so that a server keeps to the tiles that its start compared with the reference
def _read_tiles(path: Path, usual: AttentionTiles) -> AttentionTiles:
    try:
        saved = json.loads(path.read_bytes())
        known = {kind: {tile: tile for tile in (own, *CANDIDATES[kind])} for kind, own in usual._asdict().items()}
        return AttentionTiles(*(known[kind][TileShape(*saved[kind])] for kind in known))
    except FileNotFoundError:
        return usual
    except (OSError, ValueError, TypeError, KeyError):
        logging.getLogger(__name__).warning("The tiles in %s are not used: run `inflight check --only tiles`.", path)
        return usual


def product_tile(gpu: Gpu, weight: torch.Tensor) -> TileShape | None:
    """For few tokens. None leaves them to torch: on a card that was not timed, or with a matrix unlike those timed."""
    outputs, inputs = weight.shape
    programs = outputs / 64 / gpu.processors  # for each multiprocessor. An H100 read at its full speed from 0.48 on
    tile = TILES.get((gpu.capability, "product" if programs > 0.5 else "product, few outputs"))
    if not tile or programs < 0.45 or weight.itemsize > 2:
        return None
    return None if outputs % tile.rows or inputs * weight.itemsize % tile.columns else tile
