"""Starting or joining Ray, and running actors on it. No other file imports Ray."""

import contextlib
import logging
import os
import secrets
import signal
from collections.abc import Awaitable
from dataclasses import replace
from typing import Any, TypeVar

import psutil

from inflight.engine.build import LoopSettings
from inflight.errors import EngineError, InflightError
from inflight.replicas.replica import Replica

# Ray reads these on import. Despite its name, the second keeps a new Ray on loopback, and keeps Ray from probing a
# public address to learn its own.
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
try:
    import ray
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray._private.node import Node
    from ray._private.parameter import RayParams
except ImportError:
    raise InflightError("Replicas need Ray: install the extra, as in pip install '.[replicas]'.") from None

T = TypeVar("T")
OBJECT_STORE_BYTES = 256 << 20  # only large messages pass through it


class LocalRay(Node):  # type: ignore[misc]
    """What `ray.init()` would start, less what would query cloud metadata addresses.

    Make it on the main thread: Ray's processes die with the thread that started them.
    """

    def __init__(self) -> None:
        if not hasattr(Node, "start_api_server"):
            raise InflightError(f"Ray {ray.__version__} is not supported: pip install '.[replicas]' gets one that is.")
        ensure_token_if_auth_enabled()
        params = RayParams(
            include_dashboard=False,
            no_monitor=True,  # the autoscaler
            object_store_memory=OBJECT_STORE_BYTES,
            resources={"TPU": 0},  # Ray asks the metadata server about any TPU that it finds
        )
        # systemd sends SIGTERM to every process of a service. Ray's inherit this mask, and so outlast the drain.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            super().__init__(params, head=True, shutdown_at_exit=False)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def start_api_server(self, **_: Any) -> None:
        """Not started: even with the dashboard and the statistics off, this process queries metadata addresses."""

    def stop(self) -> None:
        """Ray's agents are the raylet's children, and would outlive it by a minute."""
        agents = [each for _, process in self.live_processes() for each in psutil.Process(process.pid).children()]
        self.kill_all_processes(check_alive=False)
        for agent in agents:
            with contextlib.suppress(psutil.NoSuchProcess):
                agent.kill()


class Cluster:
    """The Ray at `address`, or a new one. Ray ends the actors when this process ends, however it ends."""

    def __init__(self, settings: LoopSettings, count: int, address: str | None) -> None:
        if settings.device not in (None, "cpu", "cuda"):
            raise InflightError("With replicas, --device must be cpu or cuda: choose GPUs by CUDA_VISIBLE_DEVICES.")
        if "://" in (address or ""):
            raise InflightError("--ray-address takes the head's HOST:PORT, and this machine must be one of its nodes.")
        try:
            self._own = None if address else LocalRay()
            ray.init(self._own.address if self._own else address, logging_level=logging.ERROR)
        except (OSError, ValueError, RuntimeError) as error:
            doing = f"join Ray at --ray-address {address}" if address else "start Ray"
            raise InflightError(f"Cannot {doing}: {' '.join(str(error).split())}") from error
        try:
            resources = _resources(settings, count, can_grow=self._own is None)
        except InflightError:
            self.close()
            raise
        self.count = count
        self.settings = replace(settings, device="cuda" if resources["num_gpus"] else "cpu")
        self._actor_class = ray.remote(scheduling_strategy="SPREAD", **resources)(Replica)

    def start_replica(self) -> Any:
        """A handle on a `Replica`, which starts once the cluster has resources for it."""
        if log := self.settings.step_log:
            log = log.with_suffix(f".{secrets.token_hex(4)}{log.suffix}")
        return self._actor_class.remote(replace(self.settings, step_log=log))

    def kill(self, actor: Any) -> None:
        ray.kill(actor)

    def close(self) -> None:
        ray.shutdown()
        if self._own:
            self._own.stop()


async def result_of(call: Awaitable[T]) -> T:
    """An actor's answer, or its error without the traceback that Ray wraps it in."""
    try:
        return await call
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), InflightError):
            raise cause from None
        raise EngineError(f"Ray lost the replica: {type(cause or error).__name__}.") from error


def _resources(settings: LoopSettings, count: int, can_grow: bool) -> dict[str, int]:
    """What one replica gets. Ray sets OMP_NUM_THREADS to its CPUs, and that is how replicas divide the cores."""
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
