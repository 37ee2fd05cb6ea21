"""How products are divided among more threads than the test machine has."""

import numba
import numpy as np
import pytest
import torch

from inflight.kernels.backends import choose_kernels
from inflight.kernels.cpu.primitives.jobs import Grouping, MatrixJob, NormJob, Projection, encode
from inflight.kernels.cpu.primitives.tile import COLUMNS
from inflight.kernels.cpu.products.panel import PANEL_ROWS
from inflight.kernels.cpu.products.shares import READING_ROWS, cost_of_groups, share_of_all, share_of_group
from inflight.kernels.interface import Linear

THREADS = 8, 12, 16, 24, 32, 48, 64
LLAMA_8B = (4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)  # a layer's inputs and outputs


@numba.njit
def dense_rows(part, parts, rows, job):
    """Counted once for each panel that they meet."""
    group = share_of_all(part, parts, rows, job)
    return (group.end_task - group.first_task) * group.rows / np.ceil(group.rows / PANEL_ROWS)


@numba.njit
def expert_tiles(part, parts, job):
    tiles, cost, spent = [], cost_of_groups(job), 0
    for number in range(job.matrices):
        group, spent = share_of_group(part, parts, job, number, cost, spent)
        tiles.append(group.end_task - group.first_task)
    return tiles


@pytest.mark.parametrize(("rows", "least"), [(1, 0.8), (32, 0.95), (512, 0.99)])
def test_the_busiest_thread_has_little_more_of_a_layer_than_the_mean(rows, least):
    matrices = [MatrixJob(panel_count=outputs // COLUMNS, inputs=inputs) for inputs, outputs in LLAMA_8B]
    jobs = [Projection(0, 0, NormJob(), each, 0, 0, each) for each in matrices]
    for parts in THREADS:
        work = np.array([[dense_rows(at, parts, rows, job) * job.matrix.inputs for at in range(parts)] for job in jobs])
        assert work.sum(axis=1) == pytest.approx([rows * each.panel_count * each.inputs for each in matrices])
        assert work.mean(axis=1).sum() / work.max(axis=1).sum() >= least, parts


@pytest.mark.parametrize("tokens", [1, 32, 512])
def test_experts_of_uneven_popularity_are_divided_evenly(tokens):
    """Qwen3-30B-A3B's 128 experts, 8 a token."""
    rng, popularity, panels = np.random.default_rng(0), 1 / np.arange(3, 131), 1536 // COLUMNS
    chosen = [rng.choice(128, 8, replace=False, p=popularity / popularity.sum()) for _ in range(tokens)]
    rows = np.bincount(np.ravel(chosen), minlength=128)
    starts, stack = np.cumsum([0, *rows], dtype=np.int32), np.frombuffer(encode(MatrixJob(0, panels)) * 128, np.uint8)
    job, tiles = Grouping(stack.ctypes.data, 128, starts=starts.ctypes.data), -(-rows // PANEL_ROWS)
    for parts in THREADS:
        taken = np.array([expert_tiles(part, parts, job) for part in range(parts)])
        assert (taken.sum(axis=0) == panels * tiles).all()
        work = taken @ ((rows + READING_ROWS) / tiles.clip(1))
        assert work.mean() / work.max() >= 0.97, parts


def products_on(threads, linear, inputs, monkeypatch):
    monkeypatch.setattr("inflight.kernels.cpu.primitives.threads.cpu_quota", lambda: threads)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    kernels = choose_kernels(backend="cpu")
    matrix = kernels.pack(linear)
    return torch.cat([kernels.linear(x, matrix) for x in inputs])


def test_bits_do_not_depend_on_the_threads_nor_on_how_many_tiles_meet_a_panel(monkeypatch):
    x, linear = torch.randn(700, 1000), Linear(torch.randn(200, 1000))
    monkeypatch.setattr("inflight.kernels.cpu.primitives.threads._help", lambda *_: None)
    cases = (1, 1), (1, 700), (6, 700), (64, 700)
    results = [products_on(threads, linear, x.split(rows), monkeypatch) for threads, rows in cases]
    assert all(results[0].equal(each) for each in results[1:])


def test_threads_that_race_for_each_others_shares_leave_no_tile_out(monkeypatch):
    """There are more threads than cores here, so they come at all times and are interrupted anywhere."""
    torch.manual_seed(0)
    linear, inputs = Linear(torch.randn(3000, 256)), [torch.randn(rows, 256) for rows in (1, 23, 200) * 20]
    results = [products_on(threads, linear, inputs, monkeypatch) for threads in (1, 2, 5)]
    assert all(results[0].equal(each) for each in results[1:])
