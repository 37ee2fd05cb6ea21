"""The routes for operators: health, metrics, and changing the scheduler."""

from typing import Any

from pydantic import ConfigDict, Field, model_validator
from starlette.requests import Request
from starlette.responses import Response

from inflight.server.common.bodies import Body, without_nulls
from inflight.server.common.service import Service
from inflight.server.http import Json, Route


class SchedulerBody(Body):
    """The scheduler judges the settings that are not listed here, and suggests the right name for a wrong one."""

    model_config = ConfigDict(extra="allow")
    policy: str | None = Field(
        None,
        pattern=r"^[\w-]+(\([\w =.,+-]{0,200}\))?$",
        description="A registered name, never a path. Its arguments may be numbers, True, False or None.",
    )
    max_num_tokens: int | None = None
    max_batch_size: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_absent(cls, given: Any) -> Any:
        return without_nulls(given)  # an empty list turns preferred_batch_size off


def routes(service: Service) -> list[Route]:
    engine = service.engine

    async def health(request: Request) -> Json:
        engine.check_health()
        return {"status": "ok"}

    async def metrics(request: Request) -> Response:
        return Response(service.metrics.text(), media_type=service.metrics.media_type)

    async def reset_prefix_cache(request: Request) -> Json:
        await engine.reset_prefix_cache()
        return {"success": True}

    async def scheduler(request: Request) -> Json:
        return await engine.reconfigure({})

    async def reconfigure(request: Request) -> Json:
        return await engine.reconfigure(SchedulerBody.parse(await request.body()).model_dump(exclude_unset=True))

    return [
        Route("GET", "/health", health),
        Route("GET", "/metrics", metrics),
        Route("POST", "/reset_prefix_cache", reset_prefix_cache),
        Route("GET", "/admin/scheduler", scheduler),
        Route("PUT", "/admin/scheduler", reconfigure, SchedulerBody),
    ]
