"""Cuts a stream of bytes into lines, holding no more than one line's limit."""

import codecs
from collections.abc import AsyncIterator, Awaitable, Callable


async def read_lines(
    read: Callable[[], Awaitable[bytes]], limit: int
) -> AsyncIterator[bytes | None]:
    """Yields each line that is not blank, stripped, and None for one that is too long."""
    pending, skipping = bytearray(), False
    while True:
        data = await read()
        *ended, rest = (data or b"\n").split(b"\n")
        for piece in ended:
            pending += piece
            if not skipping and len(pending) > limit:
                yield None
            elif not skipping and (line := bytes(pending).removeprefix(codecs.BOM_UTF8).strip()):
                yield line
            pending, skipping = bytearray(), False
        if not data:
            return
        if not skipping:
            pending += rest
        if len(pending) > limit:
            pending, skipping = bytearray(), True
            yield None
