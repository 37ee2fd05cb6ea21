"""Parts that the product does not have, given to a family as a new file would give them."""

import pytest
import torch

from inflight import InflightError
from inflight.engine.runners.model import ModelRunner
from inflight.models.layers.mlp import Mlp
from inflight.models.settings import ModelSettings
from inflight.scheduler.settings import SchedulingSettings
from tests.models.test_families import TOKENS, logits_in_steps
from tests.support import save_tiny_model

OUTSIDE = torch.zeros(64, 96)
PLANTED = {
    "a product": lambda run, mlp, x: x * 0.5,
    "a product in place": lambda run, mlp, x: x.mul_(0.5),
    "NumPy": lambda run, mlp, x: torch.from_numpy(x.numpy() / 2),
    "the number of rows": lambda run, mlp, x: x if len(x) % 2 else run.linear(run.linear(x, mlp.up), mlp.down),
    "a side effect": lambda run, mlp, x: (OUTSIDE.zero_(), x)[1],
    "a tensor from outside": lambda run, mlp, x: OUTSIDE,
}


def plant(monkeypatch, change):
    forward = Mlp.forward
    monkeypatch.setattr(Mlp, "forward", lambda mlp, run, x: change(run, mlp, forward(mlp, run, x)))


@pytest.mark.parametrize("name", PLANTED)
def test_what_the_cpu_backend_cannot_record_is_refused_at_load(tiny_model, monkeypatch, name):
    plant(monkeypatch, PLANTED[name])
    with pytest.raises(InflightError, match=r"cannot record: .* `replayable = False`"):
        ModelRunner(ModelSettings(model=tiny_model, backend="cpu"), SchedulingSettings())


def test_a_part_that_is_not_replayable_may_use_torch(tmp_path, monkeypatch):
    oracle = save_tiny_model(tmp_path).requires_grad_(False)
    for layer in oracle.model.layers:
        layer.mlp.down_proj.weight *= 0.5
    plant(monkeypatch, PLANTED["a product"])
    monkeypatch.setattr(Mlp, "replayable", False)
    ours = logits_in_steps(tmp_path, backend="cpu", dtype="float32")
    torch.testing.assert_close(ours, oracle(TOKENS).logits, atol=2e-4, rtol=0)
