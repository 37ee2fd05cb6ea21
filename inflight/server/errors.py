"""From an exception to a status. The error's body is each protocol's own."""

import logging

from starlette.requests import ClientDisconnect

from inflight.errors import EngineError, InflightError, ModelError, RequestError

logger = logging.getLogger(__name__)


class HttpError(RequestError):
    """A refusal with another status than 400."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message, param, code)
        self.status = status


def hung_up() -> HttpError:
    """No client sees it, but the metrics do, and must not count a failure of the server. The status is nginx's."""
    return HttpError(499, "The client hung up.")


def for_client(error: Exception) -> InflightError:
    """An unexpected exception is logged and not shown, since its text might quote another client's prompt."""
    if isinstance(error, InflightError):
        return error
    if isinstance(error, ClientDisconnect):
        return hung_up()
    logger.error("A request failed unexpectedly.", exc_info=error)
    return HttpError(500, f"The server failed with {type(error).__name__}. Its log has the details.")


def status_of(error: InflightError) -> int:
    if isinstance(error, HttpError):
        return error.status
    if isinstance(error, ModelError):
        return 500
    return 503 if isinstance(error, EngineError) else 400
