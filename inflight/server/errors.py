"""Errors as OpenAI's clients expect them."""

import logging
from typing import Any

from inflight.errors import EngineError, InflightError, ModelError, RequestError

logger = logging.getLogger(__name__)
Json = dict[str, Any]
_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


class HttpError(RequestError):
    """A refusal with another status than 400."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message, param, code)
        self.status = status


def as_told(error: Exception) -> InflightError:
    """What the client hears of any error. A fault of ours is logged, since its text might quote another's prompt."""
    if isinstance(error, InflightError):
        return error
    logger.error("A request failed unexpectedly.", exc_info=error)
    return HttpError(500, f"The server failed with {type(error).__name__}. Its log has the details.")


def status_of(error: InflightError) -> int:
    if isinstance(error, HttpError):
        return error.status
    if isinstance(error, ModelError):
        return 500
    return 503 if isinstance(error, EngineError) else 400


def error_body(error: InflightError) -> Json:
    status = status_of(error)
    kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
    param, code = (error.param, error.code) if isinstance(error, RequestError) else (None, None)
    # LangChain looks for this code in the openai package's exception, which shows only the message.
    message = f"{error} ({code})" if code == "context_length_exceeded" else str(error)
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
