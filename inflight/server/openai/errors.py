"""Errors as OpenAI's clients expect them."""

from starlette.responses import Response

from inflight.errors import InflightError, RequestError
from inflight.server.errors import status_of
from inflight.server.http import Json, error_response

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


def error_body(error: InflightError) -> Json:
    status = status_of(error)
    kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
    param, code = (error.param, error.code) if isinstance(error, RequestError) else (None, None)
    # LangChain looks for this code in the openai package's exception, which shows only the message.
    message = f"{error} ({code})" if code == "context_length_exceeded" else str(error)
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def openai_error(error: InflightError) -> Response:
    return error_response(error, error_body(error))
