"""Cache groups: layers that keep alike things share a pool or a state, and a branch."""

from typing import NamedTuple

from msgspec.structs import replace

from graphs.models.architecture import DeltaNet
from graphs.models.quantize import float_type
from graphs.program.buffers import FLOAT, Buffer
from graphs.program.ops import Advance, Commit
from plugins.records import PAGE


class CacheGroup(NamedTuple):
    """Paged: one page number serves every group, so all are shared by prefix and freed together.

    Only groups with a `window` have numbers of their own. It is rebuilt by prefilling again.
    """

    pool: str
    branch: str
    layers: tuple[int, ...]  # of its model
    kv_heads: int
    head_dim: int
    window: int | None = None  # the widest, if its pages are freed behind it
    format: str = "fp16"  # the branch's too, so that a key is the same wherever it is read

    @property
    def page_bytes(self) -> int:
        return self.buffers(0, pages=1)[self.pool].nbytes

    def buffers(self, entries: int, pages: int) -> dict[str, Buffer]:
        layers, heads, size = len(self.layers), self.kv_heads, self.head_dim
        type = float_type(self.format)
        return {
            self.branch: Buffer((layers, entries, 2, heads, size), type),  # written by rope
            # Written by commit. The order inside a page is the back end's own.
            self.pool: Buffer((pages, layers, 2, heads, PAGE, size), type),
        }

    def commit(self, moves: str, entries: int) -> Commit:
        own = Commit(count=entries, moves=moves, branch=self.branch, pool=self.pool)
        return replace(own, sliding=bool(self.window))


class StateGroup(NamedTuple):
    """Recurrent: a state for each slot, and after those some snapshots, which serve prefixes.

    It is rebuilt by prefilling the tokens again, from a snapshot or from the start.
    """

    state: str
    layers: tuple[int, ...]  # of its model
    mixer: DeltaNet

    @property
    def tail(self) -> str:
        return f"{self.state}.tail"

    @property
    def inputs(self) -> str:
        return f"{self.state}.inputs"

    @property
    def steps(self) -> str:
        return f"{self.state}.steps"

    def buffers(self, entries: int, copies: int) -> dict[str, Buffer]:
        layers, own = len(self.layers), self.mixer
        return {
            # Its branch, written by convolve.
            self.inputs: Buffer((layers, entries, own.channels), FLOAT),
            self.steps: Buffer((layers, entries, own.channels + 2 * own.heads), FLOAT),
            # Written by advance, and by the host's copies.
            self.state: Buffer((copies, layers, own.heads, own.key_dim, own.value_dim), FLOAT),
            self.tail: Buffer((copies, layers, own.taps - 1, own.channels), FLOAT),
        }

    def commit(self, moves: str, entries: int, slots: int) -> Advance:
        own = {name: getattr(self, name) for name in ("inputs", "steps", "state", "tail")}
        return Advance(count=entries, slots=slots, moves=moves, **own)
