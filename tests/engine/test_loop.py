import json

import pytest

from inflight import InflightError, RequestError
from inflight.engine.build import LoopSettings, build_loop
from inflight.engine.loop import Grammars
from inflight.errors import EngineError
from inflight.scheduler.request import Request
from inflight.scheduler.step import StepResult
from tests.scheduler.harness import answer, drain, tokens_of, toy_loop

REQUESTS = [Request(id=str(index), prompt=[index, 1, 2, 3, 4], max_tokens=6) for index in range(4)]


def loaded(depth=1, **settings):
    loop = toy_loop(depth, **settings)
    for request in REQUESTS:
        loop.add(request)
    return loop


def endings(updates):
    return [update.finish_reason for update in updates if update.finish_reason]


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("method", ["launch", "sample", "collect"])
def test_a_runner_that_raises_fails_the_running_and_spares_the_waiting(depth, method):
    loop = loaded(depth, max_batch_size=2)
    updates = loop.step() + loop.step()
    setattr(loop.runner, method, lambda *_: 1 / 0)
    updates += loop.step()
    assert loop.stats().failed_steps == 1
    delattr(loop.runner, method)
    updates += drain(loop)
    assert endings(updates) == ["error", "error", "length", "length"]
    assert {type(update.error) for update in updates if update.error} == {EngineError}
    assert tokens_of(updates, "3") == answer(REQUESTS[3])
    assert loop.stats().blocks_used == loop.stats().failed_steps == 0


def test_a_result_that_lacks_tokens_hangs_nobody():
    loop = loaded()
    loop.step()
    loop.runner.collect = lambda step: StepResult([[1]])
    assert endings(drain(loop)) == ["error"] * 4


def test_a_request_ended_with_a_step_in_flight_keeps_its_blocks_until_that_is_done():
    loop = toy_loop(2)
    loop.add(REQUESTS[0])
    loop.step()
    assert loop.end("0", "stop").finish_reason == "stop"
    assert (loop.stats().blocks_used, loop.end("0")) == (2, None)
    assert drain(loop) == []
    assert loop.stats().blocks_used == 0


def test_at_depth_two_masks_are_asked_for_after_the_step_before_is_heard():
    class Listener(Grammars):
        def masks(self, step, drafts):
            heard.append(f"mask {step.number}")
            return {}

        def advance(self, updates):
            heard.append(f"{len(updates)} tokens")

    heard = []
    loop = loaded(2, grammars=Listener())
    loop.step(), loop.step()
    assert heard == ["mask 1", "4 tokens", "mask 2"]


def test_policy_and_budgets_change_with_no_request_lost(tmp_path):
    loop = loaded(2, step_log=tmp_path / "log")
    updates = loop.step() + loop.step()
    assert loop.reconfigure({"policy": "fair", "max-num-seqs": 1, "max_num_tokens": "4"})["max_batch_size"] == 1
    updates += drain(loop)
    assert [tokens_of(updates, each.id) for each in REQUESTS] == [answer(each) for each in REQUESTS]
    assert all(len(step.ids) == 1 and step.counts[0] <= 4 for step in loop.runner.steps[2:])
    changes = [line["reconfigured"] for line in map(json.loads, (tmp_path / "log").open()) if "reconfigured" in line]
    assert changes[0][0]["settings"]["policy"] == "fair"


def test_budgets_rise_past_their_first_values_where_the_runner_has_room(tiny_model):
    loop = build_loop(LoopSettings(model=tiny_model, step_time=0, max_num_tokens=4, max_batch_size=1))
    loop.reconfigure({"max_num_tokens": 20, "max_batch_size": 4})
    for request in REQUESTS:
        loop.add(request)
    assert len(loop.step()) == 4


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"policy": "examples/my_policy.py:ShortAnswersFirst"}, "registered name"),
        ({"policy": "fiar", "max_batch_size": 2}, "Did you mean fair"),
        ({"max_batch_size": 9}, "cannot pass 8"),
        ({"max_num_tokens": 0}, "1 or more"),
        ({"block_size": 8}, "cannot change"),
        ({"step_log": "elsewhere"}, "cannot change"),
        ({"max_num_token": 8}, "Did you mean"),
    ],
)
def test_a_bad_change_changes_nothing(values, message):
    loop = loaded()
    before = loop.reconfigure({})
    with pytest.raises(InflightError, match=message):
        loop.reconfigure(values)
    assert loop.reconfigure({}) == before


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"id": "0"}, "already under way"),
        ({"prompt": []}, "empty"),
        ({"prompt": [1] * 65}, "not chunked"),
        ({"max_tokens": 100}, "maximum context length is 100"),
    ],
)
def test_a_request_that_could_never_run_is_refused_on_arrival(fields, message):
    loop = loaded(kv_cache_tokens=100)
    with pytest.raises(RequestError, match=message):
        loop.add(Request(**{"id": "new", "prompt": [1], "max_tokens": 1} | fields))
    assert endings(drain(loop)) == ["length"] * 4


def test_a_full_disk_ends_the_step_log_and_not_the_requests(tmp_path, caplog):
    loop = loaded(step_log=tmp_path / "log")

    def full(text):
        raise OSError("No space left on device")

    loop._scheduler._log._file.write = full
    assert endings(drain(loop)) == ["length"] * 4
    assert caplog.text.count("No space left") == 1
