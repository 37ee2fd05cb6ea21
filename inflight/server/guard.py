"""Who may do what. Every request passes here first, so a route added later is covered too."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import Message, Receive

from inflight.server.errors import HttpError
from inflight.server.settings import ServerSettings

READING = ("GET", "HEAD", "OPTIONS")


class Guard:
    def __init__(self, settings: ServerSettings, on_loopback: bool) -> None:
        self._settings = settings
        self._on_loopback = on_loopback
        self._api_keys = [_hashed(key.encode()) for key in settings.api_key]
        self._admin_keys = [_hashed(settings.admin_key.encode())] if settings.admin_key else []
        self._public = ("/health", "/metrics") if settings.public_metrics else ("/health",)
        self._names = {name.lower() for name in ("localhost", settings.host, *settings.allowed_host)}

    def admit(self, request: Request) -> str:
        """Raises an HttpError, or returns the name under which the caller's requests are accounted and cached."""
        self._check_page(request.headers)
        key_name = self._check_key(request.method, request.scope["path"], request.headers)
        self._check_body(request.method, request.headers)
        return key_name

    def bounded(self, receive: Receive) -> Receive:
        """`receive`, with the limit on a body's size. A chunked one does not give its size ahead."""
        size = 0

        async def counting() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            self._check_size(size)
            return message

        return counting

    def _check_page(self, headers: Headers) -> None:
        """Keep web pages out, also one whose own name has been pointed at this machine (DNS rebinding)."""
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
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = _hashed((token if scheme.lower() == "bearer" else headers.get("x-api-key", "")).encode("latin-1"))
        key, is_admin = _find(given, self._api_keys), _find(given, self._admin_keys) is not None
        if self._api_keys and key is None and not is_admin and path not in self._public:
            raise HttpError(
                401, "Send a valid key as 'Authorization: Bearer KEY', or in x-api-key.", code="invalid_api_key"
            )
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
