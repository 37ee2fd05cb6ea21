"""Starting or joining Ray, and deploying replicas on it. Ray is imported only once its environment is set."""

import logging
import os
import secrets
from dataclasses import replace
from importlib.util import find_spec
from typing import Any
from unittest import mock

from inflight.engine.build import LoopSettings
from inflight.errors import InflightError

OBJECT_STORE_BYTES = 256 << 20  # only large messages pass through it
CALLS_AT_ONCE = 100_000  # Ray's default is 5, and the frontend keeps its own queue limit


def start_ray(address: str | None) -> None:
    """Call it on the main thread: Ray's processes die with the thread that started them."""
    if find_spec("ray") is None:
        raise InflightError(
            "Replicas need Ray Serve: install inflight with its extra, as in pip install '.[replicas]'."
        )
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # Despite its name, this keeps a new Ray on loopback, and Ray from probing a public address to learn its own.
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    os.environ.setdefault("PYTHONWARNINGS", "ignore:This API is deprecated")  # Serve warns of its own calls
    import ray.serve

    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    try:
        if address:
            ray.init(address, logging_level=logging.ERROR)
            return
        # Even with the dashboard and the statistics off, this process would query cloud metadata addresses.
        with mock.patch("ray._private.node.Node.start_api_server"):
            ray.init(
                "local", include_dashboard=False, object_store_memory=OBJECT_STORE_BYTES, logging_level=logging.ERROR
            )
    except (OSError, ValueError, RuntimeError) as error:
        doing = f"join Ray at --ray-address {address}" if address else "start Ray"
        raise InflightError(f"Cannot {doing}: {' '.join(str(error).split())}") from error


class Deployment:
    """One frontend's replicas, under a name of their own."""

    def __init__(self, settings: LoopSettings, count: int, address: str | None) -> None:
        if settings.device not in (None, "cpu", "cuda"):
            raise InflightError("With replicas, --device must be cpu or cuda: choose GPUs by CUDA_VISIBLE_DEVICES.")
        if "://" in (address or ""):
            raise InflightError("--ray-address takes the head's HOST:PORT, and this machine must be one of its nodes.")
        start_ray(address)
        from ray import serve

        from inflight.replicas.replica import Replica
        from inflight.replicas.router import ByName

        self._name, self._shared = f"inflight-{secrets.token_hex(4)}", address is not None
        resources = _resources(settings, count, can_grow=self._shared)
        quiet = {"log_level": "ERROR", "enable_access_log": False}
        serve.start(proxy_location="Disabled", logging_config=quiet)
        application = serve.deployment(
            num_replicas=count,
            ray_actor_options=resources,
            max_ongoing_requests=CALLS_AT_ONCE,
            request_router_config=serve.config.RequestRouterConfig(request_router_class=ByName),
            health_check_period_s=1,
            graceful_shutdown_wait_loop_s=0.1,
            graceful_shutdown_timeout_s=5,
            logging_config=quiet,
        )(Replica).bind(replace(settings, device="cuda" if resources["num_gpus"] else "cpu"))
        target = serve.RunTarget(application, self._name, route_prefix=None)
        self.handle: Any = serve.run_many([target], wait_for_applications_running=False)[0]

    def failure(self) -> str | None:
        """Why Ray will start no more replicas, if that is so."""
        from ray import serve

        status = serve.status().applications.get(self._name)
        if status is None:
            return "The replicas were deleted from the Ray cluster."
        causes = " ".join(each.message for each in status.deployments.values())
        return (
            f"Ray cannot start the replicas: {causes or status.message}" if status.status == "DEPLOY_FAILED" else None
        )

    def close(self) -> None:
        import ray
        from ray import serve

        if self._shared:
            serve.delete(self._name, _blocking=False)
        ray.shutdown()


def _resources(settings: LoopSettings, count: int, can_grow: bool) -> dict[str, int]:
    """Of one replica. Ray sets OMP_NUM_THREADS to its CPUs, and that is how replicas divide the cores."""
    import ray

    if settings.cost_profile():
        return {"num_cpus": 0, "num_gpus": 0}
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if settings.device == "cuda" or (gpus and settings.device is None and settings.backend != "cpu"):
        if gpus < count * settings.tp_size and not can_grow:
            raise InflightError(f"{count} replicas need {count * settings.tp_size} GPUs, and Ray sees {gpus}.")
        return {"num_cpus": 0, "num_gpus": settings.tp_size}
    nodes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    fitting = (cores for cores in range(1, max(nodes) + 1) if sum(each // cores for each in nodes) >= count)
    return {"num_cpus": max(fitting, default=0), "num_gpus": 0}
