"""inflight serve"""

import os
import sys

from inflight.cli.options import with_settings
from inflight.server.listener import bind
from inflight.server.settings import ServerSettings


@with_settings(ServerSettings, argument="model")
def serve(settings: ServerSettings) -> None:
    """Serve a model through OpenAI's and Anthropic's APIs. vLLM's flags are understood too."""
    listener = bind(settings)
    # This process needs only transformers' tokenizers, which work without torch. That saves 230 MB and 2 seconds.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its pool of threads would spin on the kernels' cores

    from inflight.engine.async_engine import AsyncEngine

    engine: AsyncEngine
    if settings.replicas > 1 or settings.ray_address:
        from inflight.replicas.engine import ReplicatedEngine

        engine = ReplicatedEngine(settings, settings.replicas, settings.ray_address)
    else:
        engine = AsyncEngine(settings)  # its process loads the model while this one imports the server

    import uvloop

    from inflight.server.run import run_server

    uvloop.run(run_server(engine, settings, listener))
