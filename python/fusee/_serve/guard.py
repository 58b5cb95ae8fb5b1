"""Decides who may ask, before anything of a request's body is read."""

import hmac
import ipaddress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from fusee._serve.errors import error_response
from fusee._text.task_file import Refusal


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Guard:
    """A web page can reach loopback under a name of its own that resolves there, so `Host` has to name loopback."""

    def __init__(self, app: ASGIApp, key: str | None, is_local: bool) -> None:
        self._app, self._key, self._is_local = app, key, is_local

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["path"]) if scope["type"] == "http" else None
        await (error_response(refusal) if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> Refusal | None:
        host = headers.get("host", "")
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if self._is_local and not is_loopback(name):
            return Refusal("This server answers only as localhost or a loopback address.", None, "invalid_host", 403)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if self._key is None or path == "/health":
            return None
        if scheme.lower() == "bearer" and hmac.compare_digest(token.encode("latin-1"), self._key.encode()):
            return None
        return Refusal("The API key is missing or wrong.", None, "invalid_api_key", 401)
