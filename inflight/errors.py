"""The errors that users are meant to read."""


class InflightError(Exception):
    """Something the user can mend. The message is one line that names the cause and says what to do."""


class RequestError(InflightError, ValueError):
    """One request is at fault; the engine and the other requests are unharmed."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class EngineError(InflightError):
    """The engine could not finish a request, through no fault of the request."""


class ModelError(EngineError):
    """The model's arithmetic broke down on this input, and would again."""
