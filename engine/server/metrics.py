"""Prometheus metrics: what the front counts itself, and what it asks the core at each scrape."""

import asyncio
import contextlib
import time
from bisect import bisect_left
from collections import Counter as Tally
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Info, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from engine.control.decisions import Decision
from engine.control.remote_records import RemoteStats
from engine.core.messages import AskDecisions, AskStats, Emitted, Stats
from engine.cores.routing import Cores
from engine.server.recent import Recent, Timing
from engine.text.answer import Answer
from engine.text.errors import RequestError
from graphs.bundle.source import Bundle

PREFIX = "draftgraph_"
_FRESH_SECONDS = 0.5  # that a scrape waits for the core, before its last answer must do
_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)]


class _Gaps:
    """A histogram for every round of every answer. The library's, with its locks, is too slow."""

    def __init__(self) -> None:
        self._counts, self._sum, self._created = [0] * (len(_SECONDS) + 1), 0.0, time.time()

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(_SECONDS, seconds)] += 1
        self._sum += seconds

    def metric(self) -> Metric:
        name, text = PREFIX + "inter_token_latency_seconds", "Between two rounds of an answer"
        buckets = zip([*map(str, _SECONDS), "+Inf"], accumulate(self._counts), strict=True)
        family = HistogramMetricFamily(name, text, [*buckets], self._sum)
        family.add_sample(name + "_created", {}, self._created)
        return family


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()

        def count(name: str, text: str, *labels: str) -> Counter:
            return Counter(PREFIX + name, text, labels, registry=registry)

        def latency(name: str, text: str) -> Histogram:
            return Histogram(f"{PREFIX}{name}_seconds", text, buckets=_SECONDS, registry=registry)

        self._info = Info(PREFIX + "server", "What is being served", registry=registry)
        self._answers = count("requests", "Answers that ended", "finish_reason")
        self._errors = count("request_errors", "Requests refused or failed", "code")
        self._prompt = count("prompt_tokens", "Of answers that ended")
        self._cached = count("cached_prompt_tokens", "Found in the prefix cache")
        self._output = count("generation_tokens", "Delivered by answers that were not cancelled")
        self._first = latency("time_to_first_token", "From arrival")
        self._each = latency("time_per_output_token", "An answer's mean, after its first round")
        self._gap = _Gaps()
        self._whole = latency("e2e_request_latency", "From arrival to the end")
        self._lanes: Tally[tuple[int, int]] = Tally()  # by drafts made and accepted
        self.recent = Recent()
        self._asked: list[Metric] = []
        self._decision: Decision | None = None
        self._asking: asyncio.Task[None] | None = None
        self._scraping: asyncio.Task[bytes] | None = None
        self.extra: Callable[[], Iterable[Metric]] = list  # asked at each scrape too
        registry.register(self)

    def set_info(self, bundle: Bundle, **labels: str) -> None:
        served = {"model": bundle.spec.target.name, "bundle": bundle.manifest.id}
        self._info.info(served | {"backend": bundle.manifest.source.backend} | labels)

    def round(self, event: Emitted, gap: float | None) -> None:
        if event.drafted:
            self._lanes[event.drafted, event.accepted] += 1
        if gap is not None:
            self._gap.observe(gap)

    def answered(
        self, answer: Answer, ttft_ms: float | None, tpot_ms: float | None, total_ms: float
    ) -> None:
        self.recent.ended(Timing(ttft_ms, tpot_ms), answer.finish_reason == "cancelled")
        self._answers.labels(answer.finish_reason).inc()
        self._prompt.inc(answer.prompt_tokens)
        self._cached.inc(answer.cached_tokens)
        if ttft_ms is not None:
            self._first.observe(ttft_ms / 1000)
        if answer.finish_reason != "cancelled":
            self._output.inc(len(answer.tokens))
            self._whole.observe(total_ms / 1000)
            if tpot_ms is not None:
                self._each.observe(tpot_ms / 1000)

    def failed(self, code: str) -> None:
        self.recent.failed(code)
        self._errors.labels(code).inc()

    async def scrape(self, core: Cores) -> bytes:
        """Scrapes that overlap share their work, so that no number of them loads the core."""
        if self._scraping is None or self._scraping.done():
            self._scraping = asyncio.create_task(self._scrape(core))
        return await asyncio.shield(self._scraping)

    async def _scrape(self, core: Cores) -> bytes:
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._ask(core))
        await asyncio.wait([self._asking], timeout=0 if core.trouble else _FRESH_SECONDS)
        self._asked = [
            gauge("core_up", "0 while it is stalled or being replaced", not core.trouble),
            gauge("core_fresh", "0 if its figures are from an earlier answer", self._asking.done()),
            counter("core_restarts", "After a crash or a hang", core.restarts),
        ]
        if stats := core.stats:
            self._asked += [*self._drafting(len(stats.reached_by_depth)), *_of_core(stats)]
        if self._decision:
            self._asked += _of_decision(self._decision)
        return generate_latest(self._registry)

    async def _ask(self, core: Cores) -> None:
        with contextlib.suppress(RequestError):  # it is lost, which `trouble` tells
            _, explained = await asyncio.gather(core.ask(AskStats()), core.ask(AskDecisions()))
            self._decision = next(reversed(explained.decisions), None)

    def collect(self) -> list[Metric]:
        return [self._gap.metric(), *self._asked, *self.extra()]

    def _drafting(self, deepest: int) -> Iterator[Metric]:
        """Meant as in vLLM, and named so but for the prefix."""
        lanes, name = self._lanes.items(), "spec_decode_num_"
        drafted, accepted = (sum(n * lane[side] for lane, n in lanes) for side in (0, 1))
        places = {at: sum(n for (_, kept), n in lanes if kept > at) for at in range(deepest)}
        yield counter(name + "drafts", "Times that a request had drafts", self._lanes.total())
        yield counter(name + "draft_tokens", "Tokens drafted", drafted)
        yield counter(name + "accepted_tokens", "Drafts accepted", accepted)
        yield counter(name + "accepted_tokens_per_pos", "By place, from 0", places, "position")


def _family(
    kind: Any, name: str, text: str, values: float | Mapping[Any, float], label: str = ""
) -> Any:
    if not isinstance(values, Mapping):
        return kind(PREFIX + name, text, value=values)
    family = kind(PREFIX + name, text, labels=[label])
    for key, value in values.items():
        family.add_metric([str(key)], value)
    return family


counter = partial(_family, CounterMetricFamily)
gauge = partial(_family, GaugeMetricFamily)


def _of_core(stats: Stats) -> Iterator[Metric]:
    pages = stats.pages
    uses = {"used": pages.used, "free": pages.free, "cached": pages.cached}
    reached, accepted = (
        dict(enumerate(counts, 1)) for counts in (stats.reached_by_depth, stats.accepted_by_depth)
    )
    yield gauge("num_requests_running", "Holding a slot", stats.running)
    yield gauge("num_requests_waiting", "In the queue", stats.waiting)
    yield gauge("kv_pages", "By use", uses, "state")
    yield gauge("cache_states", "Running requests, by their KV", stats.cache_states, "state")
    yield gauge("speculation_enabled", "The operator's switch", stats.speculation)
    yield gauge("saturated", "Whether the saturation gate is shut", stats.saturated)
    yield counter("committed_tokens", "Published by the core, wanted or not", stats.tokens)
    yield counter("rounds", "By their bucket's K", stats.rounds_by_k, "k")
    yield counter("proposer_rounds", "By who drafted", stats.rounds_by_proposer, "proposer")
    yield counter("drafts_reached", "Drafts whose turn came", reached, "depth")
    yield counter("drafts_accepted", "Of those that were reached", accepted, "depth")
    yield counter("preemptions", "Requests that lost their slot", stats.preemptions)
    yield counter(
        "stale_results", "Late, repeated or malformed, and dropped", stats.dropped_results
    )
    if stats.drift:
        yield gauge("round_time_ratio", "Measured over profiled", stats.drift.time_ratio)
        yield gauge("drift", "The verdict on the profile", {stats.drift.verdict: 1}, "verdict")
    if stats.remote:
        yield from _of_remote(stats.remote)


def _of_remote(remote: RemoteStats) -> Iterator[Metric]:
    totals = remote.totals
    replies = totals.replies | {"malformed": remote.malformed}
    fates = {"reused": totals.reused, "invalidated": totals.invalidated}
    stages = {"network": totals.network_ms, "queue": totals.queue_ms, "compute": totals.compute_ms}
    seconds = {stage: ms / 1000 for stage, ms in stages.items()}
    trouble = {remote.trouble: 1} if remote.trouble else {}
    yield gauge("remote_connected", "Whether the drafter has taken this server", remote.connected)
    yield gauge("remote_trouble", "Why the drafter is not in use", trouble, "kind")
    yield gauge("remote_mode", "The controller's choice", {remote.mode: 1}, "mode")
    yield counter("remote_connections", "Each is a failure epoch", remote.connections)
    yield counter("remote_rounds", "By their coordination", totals.rounds, "mode")
    yield counter("remote_waits", "Rounds that waited for drafts", totals.waits)
    yield counter("remote_timeouts", "Rounds that gave up waiting", totals.missed)
    yield counter("remote_wait_seconds", "The target's idle time", totals.wait_ms / 1000)
    yield counter("remote_requests", "Sent to the drafter", totals.requests)
    yield counter("remote_send_seconds", "To encode and send them", totals.send_ms / 1000)
    yield counter("remote_replies", "By what became of them", replies, "outcome")
    yield counter("remote_parallel_drafts", "Made during a round", fates, "fate")
    yield counter("remote_drafts", "Replies with drafts, as in the next two", totals.timed)
    yield counter("remote_draft_seconds", "From request to reply", seconds, "stage")
    yield counter("remote_foreign_lanes", "Other targets' in the same steps", totals.foreign_lanes)
    if remote.invalidation_ratio is not None and remote.critical_ratio is not None:
        yield gauge("remote_invalidation_ratio", "r, as estimated", remote.invalidation_ratio)
        yield gauge("remote_critical_ratio", "Parallel pays for r below it", remote.critical_ratio)


def _of_decision(decision: Decision) -> Iterator[Metric]:
    feasible = {(one.proposer, one.k): one for one in decision.candidates if not one.refused}
    refusals = Tally(one.refused for one in decision.candidates if one.refused)
    yield gauge("decision_round", "Of the latest decision, as are the next", decision.round)
    yield gauge("decision_epoch", "It rises when speculation is switched", decision.epoch)
    yield gauge("decision_k", "The depth chosen", decision.k)
    yield gauge("feasible_actions", "K=0 among them", len(feasible))
    yield gauge("refused_actions", "By why", refusals, "reason")
    plain, chosen = feasible.get(("none", 0)), feasible.get((decision.proposer, decision.k))
    if plain and chosen:
        bounds = {"mean": chosen.tokens / chosen.ms, "low": chosen.tokens_low / chosen.ms_high}
        gains = {name: rate * plain.ms / plain.tokens for name, rate in bounds.items()}
        yield gauge("expected_speedup", "Of the choice over K=0", gains, "estimate")
