"""Times every program as the loop would run it: write, replay, read."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np

from graphs.backends import Progress
from graphs.build.samples import SampleLog, Times
from graphs.bundle import surface
from graphs.bundle.surface import Cell, Cost, Shape, Surface, Timing
from graphs.memory import declare
from graphs.program.buckets import Bucket, Chunk
from graphs.program.buffers import pages_for
from graphs.rig import ENDLESS, Rig
from graphs.runner import Cursor, Piece, Runner, empty_plan
from graphs.spec import Spec
from plugins.records import MAX_K, PAGE, Task

CONTEXT = 200  # tokens behind each request in the short cells
PROFILE_TOKENS = CONTEXT + MAX_K + 1  # that each slot of a rig must hold for them
LEAST_BLOCKS = 3
_MOST_BLOCKS = 25
_ENOUGH_SECONDS = 1.0
# By default the long cells hold as many tokens as add this to a plain round, or else one context.
_REACH_MS = 50.0


class Effort(NamedTuple):
    blocks: int = LEAST_BLOCKS  # at least; small models get more
    reach: int | None = None  # the most tokens that a cell's requests hold together


class Trial(NamedTuple):
    program: Bucket | Chunk
    widths: tuple[int, ...]  # each lane's rows, but for a tree's leaves
    length: int  # of each lane's request; for a chunk, where it starts

    @property
    def shape(self) -> Shape:
        rows, lanes = sum(self.widths), len(self.widths)
        leaves = (rows - lanes) * (isinstance(self.program, Bucket) and self.program.tree)
        return Shape(self.program.name, rows + leaves, self.length * lanes)


class Cells(NamedTuple):
    """A program's trials."""

    short: Trial
    thin: Trial
    long: Trial

    @property
    def all(self) -> list[Trial]:
        return [*dict.fromkeys(self)]


class Bench:
    """Runs trials. Pages are dealt from the pool's start, so short trials touch little of it."""

    def __init__(self, runner: Runner, log: SampleLog | None = None) -> None:
        self.runner, self.spec, self._log = runner, runner.spec, log
        # Apart, so that a profile which is resumed has the same trials in the same order.
        self.random, self._random_tokens = np.random.default_rng(0), np.random.default_rng(1)
        self._tokens = self._random_tokens.integers(
            self.spec.vocab, size=self.spec.max_context, dtype=np.int32
        )
        buffers = declare(self.spec, runner.pages)
        # A device that queues has memory of its own, where no page needs touching.
        caches = [] if runner.device.queues else self.spec.caches
        self._pools = {cache.pool: buffers[cache.pool] for cache in caches}
        self._touched = 0

    def time(self, trial: Trial) -> Times:
        run = partial(self._run, trial)
        return self._log.take(trial.shape, run) if self._log else run()

    def _run(self, trial: Trial) -> Times:
        runner, (program, widths, length) = self.runner, trial
        self._deal(len(widths), pages_for(length + widths[0]))
        if isinstance(program, Chunk):
            runner.wait()
            start = time.perf_counter()
            runner.prefill(program, {0: Piece(Task.CACHE, length, self._tokens[: widths[0]])})
            collect: Callable[[], object] = runner.wait
        else:
            plan = self._plan(program, widths, length)
            runner.wait()
            start = time.perf_counter()
            collect = runner.launch(program, plan).results
        launched = time.perf_counter()
        collect()
        return 1000 * (time.perf_counter() - start), 1000 * (launched - start)

    def blocks(
        self, trials: Sequence[Trial], least: int, progress: Progress, stage: str
    ) -> list[Cell]:
        """Each block runs every trial in a new order, so a change of speed favours none."""
        samples: list[list[Times]] = [[] for _ in trials]
        started, total = time.perf_counter(), least * len(trials)
        for block in range(max(least, _MOST_BLOCKS)):
            sampled = sum(ms for own in samples for ms, _ in own) / 1000  # at an earlier start too
            if block >= least and max(sampled, time.perf_counter() - started) > _ENOUGH_SECONDS:
                break
            order = self.random.permutation(len(trials))
            for done, index in enumerate(order, block * len(trials) + 1):
                samples[index].append(self.time(trials[index]))
                progress(stage, min(done, total), total)
        return [cell_of(trial, timed) for trial, timed in zip(trials, samples, strict=True)]

    def _plan(self, bucket: Bucket, widths: tuple[int, ...], length: int) -> np.ndarray:
        """Every row has a token of its own, or rows would share their experts."""
        plan = empty_plan(bucket.batch)
        for slot, width in enumerate(widths):
            own = self._random_tokens.integers(self.spec.vocab, size=MAX_K + 2, dtype=np.int32)
            last = own[: min(2, length)]
            cursor = Cursor(last, length, length - 1, omitted=length - len(last))
            self.runner.load(slot, ENDLESS, cursor)
            hosted = not bucket.drafted or width == 1
            plan[slot] = (slot, width - 1, hosted, -1, own[2:])
        return plan

    def _deal(self, lanes: int, each: int) -> None:
        pages = np.arange(lanes * each, dtype=np.int32)
        for slot in range(lanes):
            self.runner.map_pages(slot, 0, pages[slot::lanes].tolist())
        # Untouched host memory is all one page, which would stay in cache and flatter attention.
        for name, ((size, *shape), dtype) in self._pools.items():
            zeros = np.zeros(shape, dtype)
            for page in range(self._touched, min(len(pages), size)):
                self.runner.device.write(name, zeros, page * zeros.size)
        self._touched = max(self._touched, len(pages))


def cell_of(trial: Trial, timed: list[Times]) -> Cell:
    whole, launch = ([round(ms, 5) for ms in column] for column in zip(*timed, strict=True))
    return Cell(*trial.shape, surface.summarise(whole), float(np.median(launch)), whole)


def _programs(spec: Spec) -> list[Bucket | Chunk]:
    return [*spec.buckets, *spec.chunks]


def _full(spec: Spec, program: Bucket | Chunk, tokens: int, context: int) -> Trial:
    """With no padding, and up to `context` behind each lane in a pool of `tokens`."""
    if isinstance(program, Chunk):
        room = min(tokens, spec.max_context)
        return Trial(program, (program.size,), max(0, min(context, room - program.size)))
    room = min(tokens // PAGE // program.batch * PAGE, spec.max_context)
    length = max(1, min(context, room - program.k - 1))
    return Trial(program, (program.k + 1,) * program.batch, length)


def _short(spec: Spec, program: Bucket | Chunk, tokens: int) -> Trial:
    return _full(spec, program, tokens, 0 if isinstance(program, Chunk) else CONTEXT)


def _thin(spec: Spec, full: Trial) -> Trial:
    """With the fewest rows for which the loop would pick this program."""
    program = full.program
    if isinstance(program, Chunk):
        rows = 1 + max((size for size in spec.chunk_sizes if size < program.size), default=0)
        return full._replace(widths=(rows,))
    others = max((batch for batch in spec.batches if batch < program.batch), default=0)
    return full._replace(widths=(program.k + 1, *[1] * others))


def _between(thin: Trial, long: Trial, random: np.random.Generator) -> Trial:
    lanes = int(random.integers(len(thin.widths), len(long.widths) + 1))
    first = int(random.integers(thin.widths[0], long.widths[0] + 1))
    widths = (first, *random.integers(1, first + 1, size=lanes - 1).tolist())
    shortest, longest = sorted((thin.length, long.length))
    length = int(random.integers(shortest, longest + 1))
    return Trial(long.program, widths, length)


def _default_reach(bench: Bench, pool: int) -> int:
    spec = bench.spec
    if pool <= spec.max_context or spec.max_context <= PROFILE_TOKENS:
        return pool
    bucket = spec.bucket_for(1, 0)
    short, long = (_full(spec, bucket, pool, context) for context in (CONTEXT, pool))
    short_ms, long_ms = (min(bench.time(trial)[0] for _ in range(2)) for trial in (short, long))
    token_ms = max(long_ms - short_ms, 1e-6) / max(long.shape.tokens - short.shape.tokens, 1)
    return min(pool, max(spec.max_context, int(_REACH_MS / token_ms)))


def plan_cells(spec: Spec, pool: int, reach: int) -> Iterator[Cells]:
    for program in _programs(spec):
        short, long = _short(spec, program, pool), _full(spec, program, reach, reach)
        # A slope is taken only over a distance at which it can be told from noise. A batch that
        # fills the reach at the short context gets its slope from a far shorter one.
        if long.length <= 1.25 * short.length + PAGE:
            long = short._replace(length=PAGE) if short.length >= CONTEXT else short
        yield Cells(short, _thin(spec, short), long)


def _work(program: Bucket | Chunk, cell: Cell) -> dict[str, float]:
    """How much of each kind a cell has. The price of a row changes with how many there are."""
    rows, tokens = cell.rows, cell.tokens
    if isinstance(program, Chunk) and program.role == "draft":
        return {"draft passes": 1, "draft rows": rows, "draft attention": rows * tokens}
    work: dict[str, float] = {"passes": 1, "rows": rows}
    work |= {f"rows up to {most}": min(rows, most) for most in (4, 8, 16, 64)}
    if isinstance(program, Chunk):
        return work | {"prompt rows": rows, "prompt attention": rows * tokens}
    lanes = min(program.batch, rows - program.k * (1 + program.tree))
    steps = program.k * program.drafted
    work |= {"heads": 1, "KV": tokens, "attention": tokens * rows / lanes}
    return work | {"steps": steps, "step rows": steps * lanes, "step KV": steps * tokens}


def fit_costs(spec: Spec, cells: list[Cell]) -> dict[str, Cost]:
    experts = spec.target.architecture.experts
    programs = {program.name: program for program in _programs(spec)}
    work = [_work(programs[cell.program], cell) for cell in cells]
    costs = surface.fit(cells, experts[0].missed if experts else 1.0, work)
    for bucket in spec.buckets:
        # A cell stops short of its pages' end by the round's own rows. The support need not.
        cost = costs[bucket.name]
        reached = cost.reach + bucket.batch * (bucket.k + 1)
        costs[bucket.name] = msgspec.structs.replace(cost, reach=reached)
    return costs


def measure(
    runner: Runner, progress: Progress, effort: Effort | None = None, log: SampleLog | None = None
) -> Surface:
    """Three cells for each program, then one shape between them to see how well they predict."""
    spec, bench, pool = runner.spec, Bench(runner, log), runner.pages * PAGE
    blocks, reach = effort or Effort()
    reach = min(reach, pool) if reach else _default_reach(bench, pool)
    planned = [*plan_cells(spec, pool, reach)]
    unseen = [_between(own.thin, own.long, bench.random) for own in planned]
    trials = [trial for own in planned for trial in own.all]
    cells = bench.blocks(trials, blocks, progress, "Timing buckets")
    costs, timed = fit_costs(spec, cells), []
    for done, index in enumerate(bench.random.permutation(len(unseen)), 1):
        timed.append((unseen[index].shape, bench.time(unseen[index])[0]))
        progress("Checking the timings", done, len(unseen))
    return Surface(costs, cells, surface.residuals(costs, timed))


def short_timings(cells: list[Cell]) -> dict[str, Timing]:
    """Each program's time when it is full and its context is short."""
    timings: dict[str, Timing] = {}
    for cell in cells:
        timings.setdefault(cell.program, cell.timing)
    return timings


def time_programs(rig: Rig, progress: Progress, least_sweeps: int = 3) -> dict[str, Timing]:
    """The short cells alone. The rig gets its own pages back."""
    spec, runner = rig.spec, rig.runner
    trials = [_short(spec, one, runner.pages * PAGE) for one in _programs(spec)]
    cells = Bench(runner).blocks(trials, least_sweeps, progress, "Timing buckets")
    rig.map_own_pages()
    return short_timings(cells)
