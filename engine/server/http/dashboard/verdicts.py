"""Says in plain words whether a server is healthy, and whether speculation pays."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

import msgspec

from engine.core.messages import Level
from engine.release.state import Event, VersionState
from engine.server.http.dashboard.events import cause_text
from engine.server.http.dashboard.figures import Drafting

FAULTS = {"internal_error", "non_finite", "request_killed_core", "core_died"}  # the rest: refusals
SILENT_SECONDS = 2.5  # of the core. It is called hung only later if its longest launch is long
_EVEN = 0.03  # within which an estimated gain is no gain, and no loss
_SELDOM = 0.1  # of the rounds. Probes stay below it


class Verdict(msgspec.Struct, frozen=True):
    tone: Literal["good", "neutral", "warn", "bad"]
    title: str
    detail: str
    live: bool = True  # whether the figures beside it still describe the server


class Vitals(NamedTuple):
    draining: bool = False
    in_flight: int = 0
    core_up: bool = True
    core_stalled: bool = False
    silent_seconds: float = 0.0
    saturated: bool = False
    crashes: int = 0  # in the last minute, as are the errors
    errors: Mapping[str, int] = {}
    journal_error: str | None = None


def health(vitals: Vitals) -> Verdict:
    """The worst that holds."""
    silent = f"The core has not answered for {vitals.silent_seconds:.0f} s."
    if vitals.draining:
        left = f"It takes no new request, and has {_count(vitals.in_flight, 'answer')} to finish."
        return Verdict("warn", "Draining", f"The server is stopping. {left}", live=False)
    if not vitals.core_up:
        detail = "The core ended, and another is starting. Requests wait for it."
        return Verdict("bad", "Restarting", detail, live=False)
    if vitals.core_stalled:
        return Verdict("bad", "Hung", f"{silent} It is replaced if this lasts.", live=False)
    if vitals.silent_seconds >= SILENT_SECONDS:
        detail = f"{silent} It may be hung, or reading a long prompt."
        return Verdict("warn", "Stalled", detail, live=False)
    if failed := sum(count for code, count in vitals.errors.items() if code in FAULTS):
        detail = f"{_count(failed, 'request')} failed in the last minute, by the server's fault."
        return Verdict("warn", "Failing requests", detail)
    if full := vitals.errors.get("queue_full", 0) + vitals.errors.get("too_many_connections", 0):
        detail = f"It had no room for {_count(full, 'request')} in the last minute."
        return Verdict("warn", "Overloaded", detail)
    if vitals.saturated:
        return Verdict("warn", "Overloaded", "Requests come faster than they are answered.")
    if vitals.crashes:
        return Verdict(
            "warn", "Recovered", "The core crashed in the last minute, and was replaced."
        )
    if vitals.journal_error:
        detail = f"A restart would forget the latest changes: {vitals.journal_error}."
        return Verdict("warn", "Journal failing", detail)
    return Verdict("good", "Healthy", "The server takes requests, and its core answers.")


def speculation_off(state: VersionState, drafts: bool, events: Iterable[Event]) -> Verdict | None:
    """None if it is on. `drafts` says whether the policy has any K above 0."""
    policy = state.version.policy
    if not drafts and policy.startswith("adaptive"):
        return Verdict("neutral", "Off", "This bundle has no K above 0. Build it with --k.")
    if not drafts:
        return Verdict(
            "neutral", "Off", f"The server runs with --policy {policy}: it never drafts."
        )
    if state.level == Level.ENABLED:
        return None
    causes = [
        event.cause
        for event in events
        if (event.release, event.after) == (state.version.id, state.level)
        and event.cause.reason not in ("core_crashed", "restarted")  # these only keep a level
    ]
    why = cause_text(causes[-1]) if causes else "It was off when the server last ran."
    then = (
        "It will be tried again." if state.cooling else "`engine ctl speculation on` turns it on."
    )
    chosen = not causes or causes[-1].reason == "operator"
    return Verdict("neutral" if chosen else "warn", "Off", f"{why} {then}")


def speculation_on(figures: Drafting | None, adaptive: bool) -> Verdict:
    if figures is None:
        return Verdict("neutral", "Idle", "It is on, and has had nothing to draft for.")
    gain = figures.gain
    if figures.drafted_share < _SELDOM and abs((gain or 1) - 1) <= _EVEN:
        why = "The controller finds few that would pay." if adaptive else "The policy gives none."
        return Verdict("neutral", "Standing by", f"Few rounds or none had drafts. {why}")
    if gain is None:
        return Verdict("neutral", "On", "No round has been timed apart from other work yet.")
    basis = "Estimated, against decoding with no drafts."
    if gain > 1 + _EVEN:
        return Verdict("good", f"Paying {gain:.2f}\N{MULTIPLICATION SIGN}", basis)
    if gain < 1 - _EVEN:
        return Verdict("warn", f"Not paying {gain:.2f}\N{MULTIPLICATION SIGN}", basis)
    return Verdict("neutral", f"Even {gain:.2f}\N{MULTIPLICATION SIGN}", basis)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
