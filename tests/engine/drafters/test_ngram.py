from array import array

import pytest

from inflight.engine.drafters.ngram import continuation
from inflight.engine.loop import Loop
from inflight.engine.runners.model import ModelRunner
from inflight.scheduler.request import Request
from inflight.scheduler.settings import SchedulingSettings
from inflight.scheduler.speculation import DraftPlanner
from tests.engine.runners.test_gpu import model_of
from tests.engine.stand_ins import Lagging
from tests.scheduler.harness import drain, tokens_of


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 1, 2, 3], [4, 5, 6, 7]),
        ([9, 1, 2, 3, 4, 4, 4, 4, 1, 2, 3, 5, 9, 1, 2, 3], [4, 4, 4, 4]),  # the longer match, not the later
        ([1, 2, 1, 2, 1], [2, 1, 2, 1]),
        ([1, 2, 3, 4], []),
        ([1], []),
        ([256, 512, 768, 0, 7, 1, 2, 3], []),  # the same bytes, one out of step
    ],
)
def test_an_earlier_passage_is_continued(tokens, draft):
    assert continuation(array("i", tokens), 4) == draft


def test_copying_resumes_after_a_wrong_draft_at_depth_two(tiny_model, monkeypatch):
    """The prompt has the answer, with one token changed."""
    monkeypatch.setattr(DraftPlanner, "choose", lambda *_: {0: 6})
    script = list(range(100, 220))
    settings, model = SchedulingSettings(kv_cache_tokens=512, speculate="ngram"), model_of(tiny_model)

    class Scripted(ModelRunner):
        def _forward(self, batch):
            return batch.token_ids[batch.output_rows, None].float()

        def _draw_function(self):
            return lambda logits, draw: logits[:, 0].int() + 1

    object.__setattr__(model, "logits", lambda hidden: hidden.expand(-1, 300))
    loop = Loop(settings, Scripted(model, settings, Lagging()))
    loop.add(Request(id="0", prompt=[*script[:30], 7, *script[31:], *script[:4]], max_tokens=110))
    assert tokens_of(drain(loop), "0") == script[4:114]
    stats = loop.stats()
    assert stats.accepted_draft_tokens < stats.draft_tokens and stats.steps < 32
