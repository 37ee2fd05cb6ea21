"""Who may do what. Every request passes here first, so a route added later is covered too."""

import hashlib
import hmac
import ipaddress
import re
import time
from collections.abc import Awaitable, Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from inflight.server.dashboard import dashboard_page
from inflight.server.errors import HttpError
from inflight.server.http import error_response
from inflight.server.service import Caller, Service
from inflight.server.view import new_id

READING = ("GET", "HEAD", "OPTIONS")
_REQUEST_ID = re.compile(r"[\x20-\x7e]{1,256}")


class Guard:
    """Plain ASGI, since Starlette's BaseHTTPMiddleware hides hang-ups."""

    def __init__(self, app: ASGIApp, service: Service, on_loopback: bool) -> None:
        settings = service.settings
        self._metrics = service.metrics
        self._app = app
        self._settings = settings
        self._on_loopback = on_loopback
        self._api_keys = [_hashed(key.encode()) for key in settings.api_key]
        self._admin_keys = [_hashed(settings.admin_key.encode())] if settings.admin_key else []
        self._public = ("/health", "/metrics") if settings.public_metrics else ("/health",)
        self._names = {name.lower() for name in ("localhost", settings.host, *settings.allowed_host)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        given_id = headers.get("x-request-id", "")
        request_id = given_id if _REQUEST_ID.fullmatch(given_id) else new_id("req_")

        def send_with_id(message: Message) -> Awaitable[None]:  # no coroutine of its own: every token passes here
            if "status" in message:
                self._metrics.responded(message["status"])
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            return send(message)

        try:
            self._check_page(headers)
            key_name = self._check_key(scope["method"], scope["path"], headers)
            self._check_body(scope["method"], headers)
        except HttpError as error:
            # A browser cannot send a key when it opens a page, so the refusal is the page, which asks for one.
            asks_for_key = error.status == 401 and scope["path"] == "/dashboard"
            await (dashboard_page(401) if asks_for_key else error_response(error))(scope, receive, send_with_id)
            return
        scope["caller"] = Caller(request_id, key_name, time.monotonic())
        await self._app(scope, self._bounded(receive), send_with_id)

    def _check_page(self, headers: Headers) -> None:
        """Keep web pages out, also one whose own name has been pointed at this machine."""
        host = headers.get("host", "localhost").lower()
        name = re.sub(r":\d*$", "", host).strip("[]")
        trusted = name in self._names or _is_address(name)
        if self._on_loopback and not trusted:
            raise HttpError(403, f"The Host {name!r:.100} is not trusted: name it with --allowed-host.")
        origin, allowed = headers.get("origin"), self._settings.allowed_origin
        if origin is None or origin in allowed or "*" in allowed:
            return
        if not trusted or origin.lower().partition("://")[2] != host:
            raise HttpError(403, f"The Origin {origin!r:.100} may not call this server: name it with --allowed-origin.")

    def _check_key(self, method: str, path: str, headers: Headers) -> str:
        """The name under which the caller's requests are accounted and cached."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = _hashed(token.encode("latin-1") if scheme.lower() == "bearer" else b"")
        key, is_admin = _find(given, self._api_keys), _find(given, self._admin_keys) is not None
        if self._api_keys and key is None and not is_admin and path not in self._public:
            raise HttpError(401, "Send a valid key as 'Authorization: Bearer KEY'.", code="invalid_api_key")
        changes = method not in READING and path.startswith(("/admin", "/reset_prefix_cache"))
        if changes and not is_admin and (self._admin_keys or self._api_keys or not self._on_loopback):
            raise HttpError(403, "This route changes the server, and needs the key given to it as --admin-key.")
        return "" if not self._api_keys else "admin" if key is None else f"key-{key}"

    def _check_body(self, method: str, headers: Headers) -> None:
        length = int(headers.get("content-length", 0))
        self._check_size(length)
        kind = headers.get("content-type", "").partition(";")[0].strip().lower()
        if method not in READING and (length or "transfer-encoding" in headers) and kind != "application/json":
            raise HttpError(415, "Send the body with 'Content-Type: application/json'.")

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body_bytes):
            raise HttpError(
                413, f"The body passes the limit of {limit} bytes (--max-body-bytes).", code="limit_exceeded"
            )

    def _bounded(self, receive: Receive) -> Receive:
        """A chunked body does not say its size ahead."""
        size = 0

        async def counting() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            self._check_size(size)
            return message

        return counting


def _hashed(key: bytes) -> bytes:
    """Of one length, so that a comparison does not reveal the key's. A key from a file may end in a newline."""
    return hashlib.sha256(key.strip()).digest()


def _find(given: bytes, keys: Sequence[bytes]) -> int | None:
    matches = [hmac.compare_digest(given, key) for key in keys]
    return matches.index(True) if any(matches) else None


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
