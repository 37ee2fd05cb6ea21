"""An engine of our own, with no HTTP between, as a load's target."""

from dataclasses import asdict
from typing import Any

from inflight.bench.load.generator import Failure, now
from inflight.bench.load.prompts import Prompts
from inflight.bench.reports.metrics import Outcome
from inflight.bench.workloads.rows import WorkloadRow
from inflight.engine.async_engine import AsyncEngine
from inflight.engine.frontend.frontend import RequestOptions
from inflight.errors import InflightError, RequestError
from inflight.params import SamplingParams


class EngineTarget:
    def __init__(self, engine: AsyncEngine) -> None:
        self._engine = engine
        self.max_seq_len: int | None = engine.frontend.limits.max_seq_len

    async def settings(self) -> dict[str, Any]:
        return await self._engine.reconfigure({})

    async def answer(self, row: WorkloadRow, prompts: Prompts, history: list[Any], outcome: Outcome) -> None:
        try:
            history += self._tokens(row, prompts)
            await self._generate(row, history, outcome)
        except RequestError as error:
            raise Failure("too_long" if error.code == "context_length_exceeded" else "refused", str(error)) from error
        except InflightError as error:
            raise Failure("error", str(error)) from error

    def _tokens(self, row: WorkloadRow, prompts: Prompts) -> list[int]:
        frontend = self._engine.frontend.for_adapter(row.adapter)
        if row.messages:
            return frontend.encode(frontend.render(prompts.marked_messages(row.messages), {}), special_tokens=False)
        return frontend.encode(prompts.marked(row), not row.follows) if row.prompt else prompts.synthetic_ids(row)

    async def _generate(self, row: WorkloadRow, history: list[int], outcome: Outcome) -> None:
        params = SamplingParams(max_tokens=outcome.asked_tokens, ignore_eos=True)
        options = RequestOptions(
            priority=row.priority,
            tenant=row.tenant,
            cache_salt=row.cache_salt,
            target_ttft_ms=row.target_ttft_ms,
            tags={"request_id": outcome.request_id},
        )
        outcome.prompt_tokens = len(history)
        async for delta in self._engine.generate(history, params, options, row.adapter):
            outcome.finish = now()
            outcome.token_times.append(outcome.finish)
            outcome.output_tokens += len(delta.token_ids)
            history += delta.token_ids
            if delta.timings:
                outcome.cached_tokens = delta.cached_tokens
                outcome.take_timings(asdict(delta.timings))
