"""Who owns each KV page, and the prefix cache. One page number serves every cache group."""

import struct
from collections import OrderedDict
from collections.abc import Iterable
from hashlib import blake2b
from itertools import takewhile

from engine.request import Sequence
from graphs.program.buffers import pages_for
from graphs.runner import Runner
from plugins.records import PAGE

_MOST_SPARE = 16  # pages that a request takes before it needs them


class PageTable:
    """A page is free, owned by one or more requests, or cached: unowned, with a known prefix."""

    def __init__(self, runner: Runner, prefix_cache: bool) -> None:
        self._runner, self._prefix_cache = runner, prefix_cache
        drafter = runner.spec.draft
        self._lookahead, self._followed = drafter.lookahead if drafter else 0, runner.spec.followed
        self.total, self._slots = runner.pages, runner.spec.slots
        # A stack: the pages used last are used next, so memory is touched only as load needs it.
        self._free = list(reversed(range(self.total)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # the longest unused first
        self._owners = [0] * self.total
        self._by_digest: dict[bytes, int] = {}
        self._digest: dict[int, bytes] = {}
        self._drafted: set[int] = set()  # known pages whose draft half is filled too

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def grow(self, request: Sequence, positions: int) -> bool:
        """Gives the request room for `positions`, if there are that many pages."""
        missing = pages_for(positions) - len(request.pages)
        if missing > len(self._free) + len(self._cached):
            return False
        for _ in range(missing):
            if self._free:
                page = self._free.pop()
            else:
                self._forget(page := self._cached.popitem(False)[0])
            self._owners[page] = 1
            request.pages.append(page)
        return True

    def seat(self, request: Sequence, positions: int, spare: int, counted: bool) -> bool:
        """Gives a request its first pages, known ones if it can, if `spare` would be left."""
        before = request.cached_tokens
        self.reuse(request, counted)
        if pages_for(positions) - len(request.pages) + spare <= self.available:
            return self.grow(request, positions)
        self.release(request)
        request.cached_tokens = before
        return False

    def make_room(self, request: Sequence, ahead: int, depth: int) -> int:
        """Near the end of its pages or of its budget. Returns the depth that both allow."""
        # The last token of a budget needs no draft: the target emits one of its own.
        limit, depth = request.limit, min(depth, request.limit - request.length - 1)
        longest = min(request.length + ahead, limit)
        # Each change of the table costs a write, so it takes up to half its share of what is left.
        spare = PAGE * min(self.available // (2 * self._slots), _MOST_SPARE)
        if not self.grow(request, min(longest + depth + spare, limit)):
            depth = 0
        self.map(request)
        assert request.room >= longest, "a round was planned with no page for its token"
        return depth

    def advance(self, request: Sequence, target_length: int, draft_length: int) -> None:
        request.target_length = target_length
        request.draft_length = draft_length

    def map(self, request: Sequence, afresh: bool = False) -> None:
        """Tells the device of the pages that it does not know yet."""
        pages, first = request.pages, 0 if afresh else request.mapped
        if first < len(pages):
            self._write(request.slot, first, pages[first:])
            request.mapped, request.room = len(pages), min(len(pages) * PAGE, request.limit)

    def reuse(self, request: Sequence, counted: bool = True) -> None:
        """Takes known pages in place of those that the request would prefill next."""
        if request.target_length % PAGE:
            return
        for index, page in enumerate(self._take_up(request), request.target_length // PAGE):
            self._owners[page] += 1
            self._cached.pop(page, None)
            if index < len(request.pages):
                self._drop([request.pages[index]])
            request.pages[index : index + 1] = [page]
            request.mapped = min(request.mapped, index)
            # What the draft had written is in the page that was just given up.
            request.draft_length = min(request.draft_length, index * PAGE)
            if request.draft_length == index * PAGE and page in self._drafted:
                request.draft_length += PAGE
            request.target_length += PAGE
            request.cached_tokens += PAGE * counted

    def next_stop(self, request: Sequence) -> int:
        """A position that no piece of its prompt may run across."""
        return request.length

    def read_to(self, request: Sequence, end: int) -> None:
        """A piece that is only cached has just been launched."""

    def will_share(self, request: Sequence, others: Iterable[Sequence]) -> bool:
        """Whether the page that it would prefill next is one that another has yet to make known."""
        index, partial = divmod(request.target_length, PAGE)
        if partial or not self._prefix_cache or index >= (request.length - 1) // PAGE:
            return False
        # `reuse` has hashed the prompt of every request that is being read.
        own = [self._digest_of(request, index)]
        return any(other.digests[index : index + 1] == own for other in others)

    def share(self, request: Sequence) -> None:
        """Makes the request's full pages known. Nothing writes to them again but equal values."""
        if not self._prefix_cache:
            return
        full, known, claim = request.target_length // PAGE, self._digest, self._by_digest.setdefault
        for page, digest in zip(request.pages[:full], self._digests(request, full), strict=False):
            if claim(digest, page) == page:
                known[page] = digest
        # A head's half is always filled. Its length tells whether it has a state.
        if not self._followed:
            drafted = request.pages[: min(full, request.draft_length // PAGE)]
            self._drafted.update(filter(known.__contains__, drafted))

    def rewind(self, request: Sequence, length: int) -> None:
        """Forgets the KV from `length` on. A known page is given up, as others may read it."""
        length = min(length, request.target_length)
        whole = length // PAGE
        if length % PAGE and request.pages[whole] in self._digest:
            length = whole * PAGE
        kept = pages_for(length)
        self._drop(request.pages[kept:])
        del request.pages[kept:], request.digests[whole:]
        request.target_length, request.mapped = length, min(request.mapped, kept)

    def release(self, request: Sequence, corrupt: bool = False) -> None:
        """A corrupt request met a value that is not finite, so none of its pages is trusted."""
        if corrupt:
            for page in request.pages:
                self._forget(page)
        else:
            self.share(request)
        self._drop(request.pages)
        request.pages = []
        request.mapped = request.room = request.target_length = request.draft_length = 0

    def _write(self, slot: int, first: int, pages: list[int]) -> None:
        self._runner.map_pages(slot, first, pages)

    def _known(self, request: Sequence) -> list[int]:
        """The run of known pages from the one that it would prefill next."""
        if not self._prefix_cache:
            return []
        # The frontier's page is never shared, as the request will write to it.
        first, end = request.target_length // PAGE, (request.length - 1) // PAGE
        digests = map(self._digests(request, end).__getitem__, range(first, end))
        return [self._by_digest[one] for one in takewhile(self._by_digest.__contains__, digests)]

    def _take_up(self, request: Sequence) -> list[int]:
        """Those of them that it will go on from."""
        return self._known(request)

    def _drop(self, pages: list[int]) -> None:
        """The last page first, so that a prefix outlives what continues it."""
        owners = self._owners
        for page in reversed(pages):
            owners[page] = left = owners[page] - 1
            if left:
                continue
            if page in self._digest:
                self._cached[page] = None
            else:
                self._free.append(page)

    def _forget(self, page: int) -> None:
        if digest := self._digest.pop(page, None):
            del self._by_digest[digest]
            self._drafted.discard(page)

    def _digest_of(self, request: Sequence, index: int) -> bytes:
        return self._digests(request, index + 1)[index]

    def _digests(self, request: Sequence, pages: int) -> list[bytes]:
        """For so many pages at least, each of all the tokens that the page depends on.

        The hash is cryptographic, so no prompt passes for another.
        """
        digests = request.digests
        if missing := max(0, pages - len(digests)):
            tokens = request.tokens[len(digests) * PAGE : pages * PAGE + self._lookahead]
            text, digest = struct.pack(f"{len(tokens)}i", *tokens), digests[-1] if digests else b""
            width = 4 * (PAGE + self._lookahead)
            for at in range(0, 4 * PAGE * missing, 4 * PAGE):
                digests.append(digest := blake2b(digest + text[at : at + width]).digest())
        return digests
