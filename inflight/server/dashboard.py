"""GET /dashboard: a page that holds no data of its own, and the recent figures that it polls for."""

import base64
import hashlib
import re
import time
from collections import deque
from pathlib import Path

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from inflight.errors import InflightError
from inflight.scheduler.policies import policy_names
from inflight.scheduler.stats import Stats
from inflight.server.common.service import Service
from inflight.server.errors import status_of
from inflight.server.http import Json, Route
from inflight.server.openai.errors import openai_error

STEPS_SHOWN = 240
PAGE = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(re.findall("(?s)<script>(.*)</script>", PAGE)[0].encode()).digest())
CONTENT_POLICY = (
    f"default-src 'none'; script-src 'sha256-{_SCRIPT_HASH.decode()}'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; form-action 'none'; frame-ancestors 'none'"
)


def routes(service: Service) -> list[Route]:
    engine, policies = service.engine, policy_names()
    steps: deque[tuple[float, Stats]] = deque(maxlen=STEPS_SHOWN)
    engine.watchers.append(lambda stats: steps.append((time.monotonic(), stats)))

    async def dashboard(request: Request) -> Response:
        return _page(200)

    async def dashboard_data(request: Request) -> Json:
        settings, now = await engine.reconfigure({}), time.monotonic()
        answers = [
            {"age": now - end, "ttft_ms": 1000 * ttft, "tpot_ms": tpot and 1000 * tpot, "waited_for": waited_for}
            for end, ttft, tpot, waited_for in service.metrics.recent
        ]
        about = {"model": service.settings.model_names[0], "settings": settings, "policies": policies}
        recent = [_row(stats) | {"age": now - end} for end, stats in steps]
        latest = _row(engine.stats) | {"refused": service.metrics.refused}
        return about | {"now": latest, "steps": recent, "answers": answers}

    return [Route("GET", "/dashboard", dashboard, on_error=_refusal), Route("GET", "/dashboard/data", dashboard_data)]


def _page(status: int) -> Response:
    return HTMLResponse(PAGE, status, {"content-security-policy": CONTENT_POLICY})


def _refusal(error: InflightError) -> Response:
    """A browser cannot send a key when it opens a page, so the 401 is the page itself, which then asks for one."""
    return _page(401) if status_of(error) == 401 else openai_error(error)


def _row(stats: Stats) -> Json:
    return {
        "step": stats.steps,
        "ms": 1000 * stats.step_seconds,
        "context": stats.step_context_tokens,
        "generation": stats.step_generation_tokens,
        "output": stats.step_output_tokens,
        "running": stats.running,
        "waiting": stats.waiting,
        "cause": stats.queue_cause,
        "used": stats.blocks_used / max(1, stats.blocks),
        "cached": stats.blocks_cached / max(1, stats.blocks),
        "hit_share": stats.cached_tokens / max(1, stats.prompt_tokens),
        "pauses": stats.pauses,
    }
