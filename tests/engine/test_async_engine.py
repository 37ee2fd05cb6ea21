import asyncio
from contextlib import aclosing

import psutil
import pytest

from inflight import AsyncEngine, InflightError, Policy, SamplingParams
from inflight.engine.frontend.frontend import RequestOptions

SETTINGS = {"model": "llama-3.2-1b", "random_weights": True, "step_time": 0.001}


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


def test_leaving_a_stream_frees_its_blocks_and_the_idle_process_sleeps_until_closed():
    async def main():
        async with AsyncEngine(**SETTINGS) as engine:
            (child,) = (each for each in psutil.Process().children() if each.pid not in others)
            async with aclosing(engine.generate([1, 2])) as stream:
                await anext(stream)
                assert engine.stats.blocks_used > 0
            await until(lambda: engine.stats.blocks_used == 0 and child.status() == psutil.STATUS_SLEEPING)
            wakings = child.num_ctx_switches().voluntary
            await asyncio.sleep(0.3)
            assert child.num_ctx_switches().voluntary <= wakings + 1
        assert not child.is_running()

    others = {each.pid for each in psutil.Process().children()}
    asyncio.run(main())


def test_a_reader_that_falls_behind_gets_the_tokens_joined_and_a_group_waits_out_its_delay():
    async def main():
        async with AsyncEngine(**SETTINGS, preferred_batch_size=4, max_queue_delay_ms=50) as engine:
            generation = engine.submit(engine.frontend.choices([[1]], SamplingParams(max_tokens=20), RequestOptions()))
            await until(lambda: engine.stats.steps == 20)
            (delta,) = await generation.read()
            assert len(delta.token_ids) == 20 and delta.timings.queue_ms >= 50 and await generation.read() == []

    asyncio.run(main())


def test_a_policy_that_the_other_process_cannot_import_is_refused_with_advice():
    class Local(Policy):
        pass

    with pytest.raises(InflightError, match=r"FILE\.py:CLASS"):
        AsyncEngine(**SETTINGS, policy=Local())
