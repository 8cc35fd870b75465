"""Which web pages of other origins may call the server, and the headers that tell a browser so."""

from collections.abc import Iterable, Mapping
from urllib.parse import urlsplit

from engine.server.access import is_loopback
from graphs.errors import UserError

_DEFAULT_PORTS = {"http": 80, "https": 443}
_PREFLIGHT_SECONDS = 600


class Origins:
    def __init__(self, allowed: Iterable[str] = ()) -> None:
        self._allowed = frozenset(map(read_origin, allowed))

    def allows(self, headers: Mapping[str, str]) -> bool:
        """Whether a page sent these headers, and the operator has allowed its origin."""
        origin = headers.get("Origin", "")
        return _is_plain(origin) and not self._allowed.isdisjoint((origin, "*"))

    def is_guest(self, headers: Mapping[str, str]) -> bool:
        """An allowed page that is not our dashboard. It may use the model, and not control it."""
        if not self.allows(headers):
            return False
        origin = headers["Origin"]
        return not (origin == f"http://{headers.get('Host')}" and is_local(origin))

    def reply_headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        if not self.allows(headers):
            return {"Vary": "Origin"} if self._allowed else {}
        return {
            "Vary": "Origin",
            "Access-Control-Allow-Origin": headers["Origin"],
            "Access-Control-Expose-Headers": "*",
        }


def is_preflight(method: str, headers: Mapping[str, str]) -> bool:
    return method == "OPTIONS" and "Access-Control-Request-Method" in headers


def preflight_headers(headers: Mapping[str, str]) -> dict[str, str]:
    # The wildcard does not cover `Authorization`, and each SDK adds names of its own.
    asked = headers.get("Access-Control-Request-Headers", "")
    return {
        "Access-Control-Allow-Methods": "GET, HEAD, POST, DELETE",
        "Access-Control-Allow-Headers": asked if _is_plain(asked) else "authorization, *",
        "Access-Control-Allow-Private-Network": "true",  # a public page, and we on this machine
        "Access-Control-Max-Age": str(_PREFLIGHT_SECONDS),
    }


def is_local(origin: str) -> bool:
    try:
        return is_loopback(urlsplit(origin).hostname or "")
    except ValueError:
        return False


def read_origin(text: str) -> str:
    """As a browser would write it, from how people copy it out of the address bar."""
    if text == "*":
        return text
    try:
        url = urlsplit(text.strip().lower())
        more = url.path.strip("/") or url.query or url.fragment or set(url.netloc) & set("@*, ")
        if url.scheme and url.hostname and _is_plain(url.netloc) and not more:
            default = url.port and url.port == _DEFAULT_PORTS.get(url.scheme)
            return f"{url.scheme}://{url.netloc.rpartition(':')[0] if default else url.netloc}"
    except ValueError:
        pass
    raise UserError(
        f"--cors-origin takes one origin with no path, such as http://localhost:3000, or * for "
        f"all; not {text!r}"
    )


def _is_plain(text: str) -> bool:
    return bool(text) and text.isascii() and text.isprintable()
