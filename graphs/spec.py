"""All that decides a bundle's programs: the models, their formats and the buckets."""

import bisect
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, Union

import msgspec

from graphs.discovery import subclasses
from graphs.drafters.draft_model import DraftModel
from graphs.drafters.drafter import Drafter
from graphs.models.caches import CacheGroup, StateGroup
from graphs.models.model import Model
from graphs.program.buckets import Bucket, Chunk, Role
from graphs.program.buffers import pages_for
from plugins.records import MAX_K, PAGE, SPLIT

Numerics = Literal["exact", "fast"]  # "fast" may give up equal bits for speed
KvFormat = Literal["fp16", "fp8"]
ActivationBits = Literal[8, 16]
_MOST_TREES = 4  # in one launch
DRAFTERS: list[type[Drafter]] = [
    kind for kind in subclasses("graphs.drafters", Drafter) if kind.propose is not Drafter.propose
]
if TYPE_CHECKING:
    AnyDrafter = Drafter
else:
    AnyDrafter = Union[*DRAFTERS]  # so that a manifest's `kind` picks the class


class Spec(msgspec.Struct, frozen=True):
    target: Model
    draft: AnyDrafter | None
    batches: tuple[int, ...]  # ascending, as are the next two
    ks: tuple[int, ...]  # always has 0
    chunk_sizes: tuple[int, ...]
    max_context: int
    numerics: Numerics = "exact"
    trees: tuple[int, ...] = ()  # those of `ks` at which the drafter may propose a tree
    kv: KvFormat = "fp16"
    activation_bits: ActivationBits = 16  # what the CPU multiplies int8 weights with

    def __post_init__(self) -> None:
        assert not isinstance(self.target, Drafter), (
            "a drafter's buffers are too small for a target"
        )

    @property
    def slots(self) -> int:
        return self.batches[-1]

    @property
    def vocab(self) -> int:
        return self.target.architecture.vocab

    @property
    def models(self) -> dict[Role, Model]:
        if self.draft is None:
            return {"target": self.target}
        return {"target": self.target, "draft": self.draft}

    @property
    def checkpointed(self) -> dict[Role, Model]:
        """The models that were each read from a checkpoint of their own."""
        return {"target": self.target} if self.draft and self.draft.keyword else self.models

    @property
    def followed(self) -> bool:
        """Whether there is a drafter that takes in every launch."""
        return self.draft is not None and self.draft.follows

    @property
    def halts(self) -> bool:
        """Whether a round of the drafter may stop short of its K."""
        return isinstance(self.draft, DraftModel) and self.draft.halts

    @property
    def caches(self) -> list[CacheGroup]:
        return [cache for role in self.models for cache in self.caches_of(role)]

    def caches_of(self, role: Role) -> list[CacheGroup]:
        return [cache._replace(format=self.kv) for cache in self.models[role].caches(role)]

    @property
    def states(self) -> list[StateGroup]:
        """Only a target may have any."""
        return self.target.states("target")

    @property
    def snapshots(self) -> range:
        """Where they lie in a state's buffers."""
        return range(self.slots, self.slots + min(max(2 * self.slots, 8), 32))

    @property
    def window(self) -> int:
        """The widest of the target's layers that slide, or 0."""
        return max(cache.window or 0 for cache in self.target.caches("target"))

    @property
    def table_width(self) -> int:
        """A slot's row of the page table has a second half, if there are layers that slide."""
        return pages_for(self.max_context) * (2 if self.window else 1)

    def pages_near(self, window: int, cached: int) -> slice:
        """What sliding layers may read or write in two launches. Kernels skip whole splits."""
        first = max(0, cached - window) // SPLIT * SPLIT
        return slice(first // PAGE, pages_for(cached + 2 * (self.chunk_sizes[-1] + MAX_K + 2)))

    def window_pages(self, pages: int) -> int:
        """The sliding layers' pool, beside one of `pages`. A third is left for the prefix cache."""
        if not (window := self.window):
            return pages
        most = pages_for(window + SPLIT) + self.pages_near(window, 0).stop + 1
        return min(pages, self.slots * (most + most // 2))

    @property
    def buckets(self) -> list[Bucket]:
        """Those that only decode."""
        plain = [Bucket(batch, k, False) for batch in self.batches for k in self.ks]
        drafted = [bucket._replace(drafted=True) for bucket in plain if bucket.k and self.draft]
        return plain + drafted + self.tree_buckets

    @property
    def tree_buckets(self) -> list[Bucket]:
        """Only a small batch has rows to spare, and none may outgrow the buffers."""
        batches = (one for one in self.batches if one <= max(_MOST_TREES, self.batches[0]))
        trees = (Bucket(batch, k, True, tree=True) for batch in batches for k in self.trees)
        return [one for one in trees if one.rows <= self.mixed(self.chunk_sizes[-1]).samples]

    @property
    def mixed_buckets(self) -> list[Bucket]:
        """Those that read prompts too."""
        kinds = (False, True) if self.draft and self.ks[-1] else (False,)
        return [self.mixed(size, drafted) for drafted in kinds for size in self.chunk_sizes]

    @property
    def chunks(self) -> list[Chunk]:
        roles: list[Role] = ["target"] if self.followed else [*self.models]
        return [Chunk(role, size) for role in roles for size in self.chunk_sizes]

    def bucket_for(self, requests: int, k: int) -> Bucket:
        """The smallest bucket in which the drafter takes `requests` to depth `k`."""
        return Bucket(self.batches[bisect.bisect_left(self.batches, requests)], k, k > 0)

    def fitter(self) -> Callable[[int, int, int], Bucket]:
        """Finds the smallest bucket for so many lanes, drafts in all, and steps of the drafter."""
        buckets = {tuple(bucket[:3]): bucket for bucket in self.buckets if not bucket.tree}
        batch_for = [self.bucket_for(lanes, 0).batch for lanes in range(self.slots + 1)]
        k_for = [self.k_for(depth) for depth in range(self.ks[-1] + 1)]

        def fit(lanes: int, drafts: int, steps: int) -> Bucket:
            batch = batch_for[lanes]
            depth = steps or (drafts and ((lanes + drafts - 1) // batch or 1))
            return buckets[batch, k_for[depth], steps > 0]

        return fit

    def k_for(self, depth: int) -> int:
        return self.ks[bisect.bisect_left(self.ks, depth)]

    def chunk_for(self, role: Role, tokens: int) -> Chunk:
        """The smallest chunk that holds `tokens`, or else the largest."""
        fitting = (size for size in self.chunk_sizes if size >= tokens)
        return Chunk(role, next(fitting, self.chunk_sizes[-1]))

    def mixed(self, tokens: int, drafted: bool = False) -> Bucket:
        """The bucket that holds any round, and a chunk for `tokens` of prompts beside it."""
        return Bucket(self.slots, self.ks[-1], drafted, self.chunk_for("target", tokens).size)
