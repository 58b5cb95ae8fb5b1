"""OpenAI's form of an error."""

import sys
import traceback
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from fusee._text.task_file import Refusal

_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
# The rest of the body has not been read.
_HEADERS |= dict.fromkeys((408, 413), {"connection": "close"})


def json_response(body: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HTTPException):
        return Refusal(f"{error.detail}.", status=error.status_code)
    # The engine raises these for what a request asks.
    if isinstance(error, ValueError | IndexError) and str(error).startswith("fusee: "):
        return Refusal(str(error).removeprefix("fusee: "))
    # Its message may quote a prompt, and so is not logged.
    print(f"fusee: a request failed with {type(error).__name__}:", file=sys.stderr)
    traceback.print_tb(error.__traceback__)
    return Refusal(f"The server failed: {error}", status=500)


def error_body(refusal: Refusal) -> dict[str, Any]:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.parameter, "code": refusal.code}}


def error_response(error: Exception) -> Response:
    refusal = as_refusal(error)
    return json_response(error_body(refusal), refusal.status, getattr(error, "headers", _HEADERS.get(refusal.status)))
