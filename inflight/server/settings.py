"""The server's settings."""

import os
from dataclasses import dataclass

from inflight.engine.settings import EngineSettings
from inflight.errors import InflightError
from inflight.settings import setting


@dataclass(frozen=True, kw_only=True)
class ServerSettings(EngineSettings):
    host: str = setting("127.0.0.1", "The address to listen on.")
    port: int = setting(8000, "The port to listen on; 0 takes any free one.", minimum=0)
    served_model_name: tuple[str, ...] = setting((), "The model's name in the API; repeatable. Default: MODEL.")
    api_key: tuple[str, ...] = setting((), "A key that clients must send; repeatable.", env="INFLIGHT_API_KEY")
    admin_key: str | None = setting(None, "The key for routes that change the server.", env="INFLIGHT_ADMIN_KEY")
    public_metrics: bool = setting(False, "Let /metrics be read without a key, as gateways and Prometheus do.")
    allowed_host: tuple[str, ...] = setting((), "A name of this server to trust beside localhost; repeatable.")
    allowed_origin: tuple[str, ...] = setting((), "A web origin whose pages may call the server (CORS); repeatable.")
    replicas: int = setting(1, "Engines behind this server, on Ray.", minimum=1)
    ray_address: str | None = setting(None, "Run the replicas on this Ray cluster: HOST:PORT, or auto.")
    max_queue_size: int = setting(
        4096, "Waiting sequences, for each replica, at which new requests get 429.", minimum=0
    )
    max_body_bytes: int = setting(8 << 20, "Largest request body.", minimum=1)
    max_prompts: int = setting(2048, "Most prompts, times n, in one request.", minimum=1)
    max_request_tokens: int = setting(8 << 20, "Most prompt tokens, times n, in one request.", minimum=1)
    max_answer_bytes: int = setting(128 << 20, "Largest answer, or unread part of a stream.", minimum=1)
    max_n: int = setting(128, "Most choices for one prompt.", minimum=1)
    max_stops: int = setting(128, "Most stop strings, and most stop tokens, in one request.", minimum=0)
    max_stop_length: int = setting(1024, "Longest stop string, in characters.", minimum=1)
    max_schema_bytes: int = setting(256 << 10, "Largest schema or grammar, enforced tools' together.", minimum=1)
    stall_timeout: float = setting(20.0, "Seconds after which a client that does not read is dropped.", minimum=0)
    shutdown_timeout: float = setting(20.0, "Seconds that open requests get to finish after SIGTERM.", minimum=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        # The command line takes an empty variable for an unset one, which would leave the server open.
        api_keys = self.api_key or [os.environ.get("INFLIGHT_API_KEY")]
        if any(key is not None and not key.strip() for key in (*api_keys, self.admin_key)):
            raise InflightError("A key is empty: give --api-key, --admin-key and INFLIGHT_API_KEY a value, or none.")
        if taken := self.adapter_paths.keys() & self.served_model_name:
            raise InflightError(f"--lora has the name {min(taken)!r}, which --served-model-name has too: change one.")
        if self.port > 65535:
            raise InflightError(f"--port must be at most 65535, not {self.port}.")

    @property
    def model_names(self) -> tuple[str, ...]:
        """The first is the default."""
        return *(self.served_model_name or (self.model,)), *self.adapter_paths
