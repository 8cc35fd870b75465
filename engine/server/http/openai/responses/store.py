"""Finished responses, kept in memory so that later requests can name them."""

import secrets
import threading
from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple

from engine.server.access import MAX_REQUEST_BYTES
from engine.text.errors import RequestError

MAX_STORED, MAX_STORE_BYTES = 4096, 256 << 20
_ID_LENGTH = 32


class Stored(NamedTuple):
    """Each is JSON, which only a worker reads."""

    response: bytes
    input: bytes  # with all of its history, so that it outlasts the responses before it
    output: bytes

    @property
    def size(self) -> int:
        return sum(map(len, self))


Recalled = Mapping[str, Stored]


class Needs(Exception):
    """A request cannot be read without the `previous` response, and the `others`' output."""

    def __init__(self, previous: str | None, others: set[str]) -> None:
        super().__init__(previous, others)
        self.previous, self.others = previous, others


def new_id() -> str:
    return f"resp_{secrets.token_hex(_ID_LENGTH // 2)}"


def item_id(kind: str, response: str, index: int) -> str:
    """It holds its response's id, so that items need no index of their own."""
    return f"{kind}_{response.removeprefix('resp_')}{index}"


def response_of(item: str) -> str:
    return f"resp_{item.partition('_')[2][:_ID_LENGTH]}"


class Store:
    """Past either limit, the one that was used longest ago goes."""

    def __init__(self, most: int = MAX_STORED, most_bytes: int = MAX_STORE_BYTES) -> None:
        self._most, self._most_bytes, self._bytes = most, most_bytes, 0
        self._stored: OrderedDict[str, Stored] = OrderedDict()
        self._lock = threading.RLock()  # a response with many logprobs is put from a thread

    def put(self, id: str, stored: Stored) -> None:
        if stored.size > self._most_bytes:
            return
        with self._lock:
            self._stored[id] = stored
            self._bytes += stored.size
            while len(self._stored) > self._most or self._bytes > self._most_bytes:
                self.delete(next(iter(self._stored)))

    def get(self, id: str, code: str = "not_found", field: str | None = None) -> Stored:
        with self._lock:
            if id in self._stored:
                self._stored.move_to_end(id)
                return self._stored[id]
        kept = f"its latest {self._most}, within {self._most_bytes >> 20} MiB, until it stops"
        reason = f"the response `{id[:100]}` was not found. This server keeps {kept}"
        raise RequestError(code, reason, field)

    def delete(self, id: str) -> None:
        with self._lock:
            self._bytes -= self.get(id).size
            del self._stored[id]

    def recall(self, needs: Needs, body_bytes: int) -> tuple[Recalled, int]:
        """What a worker needs of them, and the request's size with that."""
        found = {id: Stored(b"", b"", self.get(id, field="input").output) for id in needs.others}
        if needs.previous:
            stored = self.get(needs.previous, "previous_response_not_found", "previous_response_id")
            found[needs.previous] = stored._replace(response=b"")
        if (size := body_bytes + sum(one.size for one in found.values())) > MAX_REQUEST_BYTES:
            reason = f"a body and the history that it names may have {MAX_REQUEST_BYTES} bytes"
            raise RequestError("body_too_large", reason)
        return found, size
