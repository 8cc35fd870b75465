"""All that the dashboard shows, from what the front knows. It never waits for a core."""

import time

import msgspec

from engine.control.decisions import Decision
from engine.control.names import read_policy
from engine.release.deployment import Deployment
from engine.release.history import Point
from engine.release.state import Version
from engine.release.store import SHORT
from engine.release.versions import manifest_of
from engine.server.generation import Generator
from engine.server.http.dashboard import figures, verdicts
from engine.server.http.dashboard.events import Entry, entry
from engine.server.http.dashboard.figures import Drafting, Throughput
from engine.server.http.dashboard.verdicts import FAULTS, Verdict, Vitals
from engine.server.recent import SECONDS, Minute, Timing

_EVENTS = 30


class Errors(msgspec.Struct, frozen=True):
    code: str
    fault: bool  # the server's own, or else a refusal
    last_minute: int
    total: int


class Overview(msgspec.Struct, frozen=True):
    """It comes with the page that reads it, and is no API."""

    time: float
    model: str
    policy: str
    health: Verdict
    running: int
    waiting: int
    minute: Minute
    throughput: Throughput | None
    speculation: Verdict
    drafting: Drafting | None
    drafting_seconds: float  # that it covers, which is less than a minute after a change
    decision: Decision | None
    errors: list[Errors]
    facts: dict[str, str]
    events: list[Entry]  # the latest first
    history: list[Point]


def overview(generator: Generator, deployment: Deployment, since: float) -> Overview:
    now, instance, recent = time.time(), deployment.serving, generator.metrics.recent
    version, stats, events = instance.version, deployment.stats, deployment.journal.events
    minute = recent.minute(Timing(one.ttft_ms, one.tpot_ms) for one in generator.in_flight)
    points = figures.last_minute(deployment.history, now)
    # Rounds from before speculation was switched, or the release changed, say nothing of now.
    current = [point for point in points if point.epoch == deployment.epoch]
    off = verdicts.speculation_off(instance.state, _drafts(version), events)
    drafting = None if off else figures.drafting(current)
    adaptive = version.policy.startswith("adaptive")
    return Overview(
        time=now,
        model=generator.model_name,
        policy=version.policy,
        health=verdicts.health(_vitals(generator, deployment, minute, now)),
        running=stats.running if stats else 0,
        waiting=stats.waiting if stats else 0,
        minute=minute,
        throughput=figures.throughput(points),
        speculation=off or verdicts.speculation_on(drafting, adaptive),
        drafting=drafting,
        drafting_seconds=sum(one.seconds for one in current) if current != points else SECONDS,
        decision=instance.decision if drafting else None,
        errors=[
            Errors(code, code in FAULTS, minute.errors.get(code, 0), total)
            for code, total in recent.all_errors.most_common()
        ],
        facts=_facts(deployment),
        events=[entry(event) for event in [*reversed(events)][:_EVENTS]],
        history=[point for point in deployment.history if point.time > since],
    )


def _drafts(version: Version) -> bool:
    spec = manifest_of(version.id, version.path).source.spec
    ks, _ = read_policy(version.policy.partition("@")[0], spec)
    return ks is None or any(ks)


def _vitals(generator: Generator, deployment: Deployment, minute: Minute, now: float) -> Vitals:
    core, stats = deployment.serving.core, deployment.stats
    return Vitals(
        draining=generator.refusal is not None,
        in_flight=len(generator.in_flight),
        core_up=core.up,
        core_stalled=core.trouble is not None,
        silent_seconds=core.silent_seconds,
        saturated=bool(stats and stats.saturated and stats.waiting),  # an idle gate stays as it was
        crashes=sum(
            event.cause.reason == "core_crashed" and event.time > now - SECONDS
            for event in deployment.journal.events
            if event.release == deployment.serving.version.id
        ),
        errors=minute.errors,
        journal_error=deployment.journal.error,
    )


def _facts(deployment: Deployment) -> dict[str, str]:
    version, stats = deployment.active.version, deployment.stats
    facts = {"Release" if version.released else "Bundle": version.id[:SHORT]}
    if deployment.candidate:
        instance, rollout = deployment.candidate
        stage = f"{rollout.stage}, {rollout.done} of {rollout.bound} requests"
        verdict = f", {rollout.verdict}" if rollout.verdict else ""
        facts["Deploying"] = f"{instance.version.id[:SHORT]}: {stage}{verdict}"
    if deployment.loading:
        facts["Starting a core"] = f"for the {deployment.loading.purpose}"
    if deployment.prior:
        facts["Prior release"] = deployment.prior[-1].id[:SHORT]
    facts["Back end"] = manifest_of(version.id, version.path).source.backend
    if deployment.history and (resident := deployment.history[-1].resident_bytes):
        facts["Core's host memory"] = f"{resident / 1e6:,.0f} MB"
    facts["Core restarts"] = str(deployment.restarts)
    if stats:
        facts["Preemptions"] = f"{stats.preemptions:,}"
        facts["Stale results"] = f"{stats.dropped_results:,}"
    return facts
