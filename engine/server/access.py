"""Where clients reach the server, who may use or control it, and within which limits."""

import asyncio
import enum
import hmac
import ipaddress
import os
from pathlib import Path
from typing import NamedTuple

from engine.text.errors import RequestError
from graphs.errors import UserError
from graphs.textfiles import read_text

API_KEY, OPERATOR_KEY = "DRAFTGRAPH_API_KEY", "DRAFTGRAPH_OPERATOR_KEY"
MAX_REQUEST_BYTES = 8 << 20  # of a line, or of an HTTP body


class Role(enum.IntEnum):
    NONE = 0
    USER = 1
    OPERATOR = 2


class Keys(NamedTuple):
    api: str | None = None
    operator: str | None = None

    def __repr__(self) -> str:
        return "Keys(…)"  # so that no log or traceback shows them

    def anonymous_role(self, loopback: bool) -> Role:
        """The role of a network client that shows no key."""
        if self.api:
            return Role.NONE
        return Role.OPERATOR if loopback and not self.operator else Role.USER

    def role_of(self, shown: str) -> Role:
        for key, role in ((self.operator, Role.OPERATOR), (self.api, Role.USER)):
            if key and hmac.compare_digest(key.encode(), shown.encode(errors="replace")):
                return role
        return Role.NONE


class Listeners(NamedTuple):
    """Where a server listens, and on what terms. With no address it reads standard input."""

    socket: str | None = None
    http: str | None = None
    keys: Keys = Keys()
    max_connections: int = 1024  # for each address
    drain_seconds: float = 30
    cors_origins: tuple[str, ...] = ()
    served_model_name: str | None = None


def read_key(variable: str, path: Path | None) -> str | None:
    """Never from a flag, which every user of the machine can read."""
    if path is None and variable not in os.environ:
        return None
    key = (read_text(path) if path else os.environ[variable]).strip()
    if not (key and key.isascii() and key.isprintable()):
        raise UserError(f"{path or variable} must hold a key: one line of plain ASCII, not empty")
    return key


def client_of(transport: asyncio.BaseTransport) -> str:
    peer = transport.get_extra_info("peername")
    return str(peer[0]) if isinstance(peer, tuple) else "unix"


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def too_many_connections(limit: int) -> RequestError:
    message = f"the server has its {limit} connections; try later, or raise --max-connections"
    return RequestError("too_many_connections", message)
