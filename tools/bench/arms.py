"""The arms of a benchmark, which take turns at blocks of requests."""

import itertools
from collections.abc import Callable, Sequence
from time import perf_counter

from engine.control.names import make_policy
from engine.core.loop import Core
from engine.core.messages import Emitted, Limits
from graphs.backends import Progress
from graphs.build.prepared import Prepared
from graphs.errors import UserError
from graphs.memory import attended_bytes, streamed_bytes
from graphs.runner import Runner
from graphs.spec import Spec
from plugins.records import Status
from tools.load.generator import Block, CoreTarget, Job, Target, run_load
from tools.progress import track


class Arm:
    """One of our policies, or another server, at one concurrency."""

    def __init__(self, name: str, concurrency: int, target: Target[Job]) -> None:
        self.name, self.concurrency, self.target = name, concurrency, target
        self.blocks: list[Block] = []

    def run(self, jobs: Sequence[Job]) -> Block:
        self.blocks.append(block := run_load(self.target, jobs, self.concurrency))
        return block


class MeteredCore(CoreTarget):
    """Counts the bytes read and the time taken, over the steps that were a round and no prefill."""

    def __init__(self, core: Core, spec: Spec, clock: Callable[[], float] = perf_counter) -> None:
        super().__init__(core, clock)
        self.streamed_bytes, self.streamed_seconds = 0, 0.0
        self._drafter = spec.draft
        self._weights = {role: streamed_bytes(role, model) for role, model in spec.models.items()}
        self._kv = {role: spec.caches_of(role) for role in spec.models}

    def step(self, until: float | None = None) -> list[Emitted]:
        counters = self.core.counters
        prefills, drafts = counters.prefills, counters.drafted_rounds
        began, events = self.now(), super().step()
        if counters.prefills == prefills and events:
            self.streamed_seconds += self.now() - began
            by_model = counters.drafted_rounds > drafts
            self.streamed_bytes += self._bytes_read(events, by_model)
        if any(event.status == Status.BROKEN for event in events):
            raise UserError("the model gave logits that are not finite")
        return events

    def _bytes_read(self, events: list[Emitted], by_model: bool) -> int:
        """The least that a round must read: each pass's weights once, and its requests' KV."""
        lengths = [
            len(self.requests[e.key].prompt) + len(self.served[e.key].tokens) - len(e.tokens)
            for e in events
        ]
        total = self._weights["target"]
        total += sum(attended_bytes(self._kv["target"], length) for length in lengths)
        if by_model and self._drafter:
            passes = [self._drafter.passes(event.drafted - event.leaves) for event in events]
            total += max(passes) * self._weights["draft"]
            for count, length in zip(passes, lengths, strict=True):
                total += count * attended_bytes(self._kv["draft"], length)
        return total


def new_core(prepared: Prepared, runner: Runner, policy: str, limits: Limits | None = None) -> Core:
    made = make_policy(policy, runner.spec, prepared.profile.surface, prepared.priors)
    return Core(runner, made, limits=limits)


def block_of(work: Sequence[Job], concurrency: int, index: int) -> list[Job]:
    """Blocks follow each other through the work, and round again."""
    # A block of one is the finest interleaving. With more in flight it must be long enough to fill.
    size = 1 if concurrency == 1 else 2 * concurrency
    return [work[(index * size + offset) % len(work)] for offset in range(size)]


def interleave(
    arms: Sequence[Arm],
    work: Sequence[Job],
    repeats: int,
    bandwidth: Callable[[], float],
    progress: Progress,
) -> list[float]:
    """Runs each block on every arm before the next, taking turns to go first.

    Returns the memory bandwidth, as measured after each turn.
    """
    concurrency = arms[0].concurrency
    count = -(-len(work) // len(block_of(work, concurrency, 0))) * repeats
    bandwidths: list[float] = []
    turns = [*itertools.product(range(count), range(len(arms)))]
    for index, turn in track(turns, f"Concurrency {concurrency}", progress):
        arms[(index + turn) % len(arms)].run(block_of(work, concurrency, index))
        bandwidths.append(bandwidth())
    return bandwidths
