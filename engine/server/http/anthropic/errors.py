"""Our errors, with Anthropic's statuses and in its shape."""

from typing import Any

from engine.server.http.calls import Reply, json_reply
from engine.server.http.errors import status_of
from engine.text.errors import ContextTooLong, RequestError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_OVERLOADED = 529


def error_body(error: RequestError) -> dict[str, Any]:
    message = str(error)
    if isinstance(error, ContextTooLong):  # Claude Code reads the two numbers, and compacts
        sizes = f"{error.count} {error.unit} > {error.context - 1} maximum"
        message = f"prompt is too long: {sizes}; shorten it, or build with a larger --max-context"
    elif error.field and error.field not in message:
        message = f"{error.field}: {message}"
    kind = _TYPES.get(status_of(error), "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def error_reply(error: RequestError) -> Reply:
    status = status_of(error)
    return json_reply(error_body(error), _OVERLOADED if status == 503 else status)
