"""The journal's events in plain words. One that has none here keeps the journal's own."""

import msgspec

from engine.core.messages import Level
from engine.release.state import PRIOR_RELEASE, Cause, Event
from engine.release.store import SHORT

_MOVES = {
    Level.ENABLED: "Speculation on",
    Level.DRAINING: "Speculation stopping",
    Level.TARGET_ONLY: "Speculation off",
    Level.PROPOSER_QUIESCED: "Proposers stopped",
    Level.UNLOADED: "Drafter unloaded",
    PRIOR_RELEASE: "Rolled back",
    "shadow": "Deploy began",
    "canary": "Deploy on a canary",
    "full": "Deploy takes all requests",
    "held": "Deploy waits for promotion",
    "active": "Deploy finished",
    "aborted": "Deploy aborted",
}
_CAUSES = {
    "operator": "An operator ordered it.",
    "started": "",
    "restarted": "It came back as the journal left it.",
    "gate_passed": "The stage passed.",
    "gate_inconclusive": "The canary was inconclusive.",
}


class Entry(msgspec.Struct, frozen=True):
    time: float
    what: str
    why: str
    where: str  # what finds it in the journal, and among the controller's decisions


def entry(event: Event) -> Entry:
    cause = event.cause
    where = f"{cause.reason}, {event.release[:SHORT]}, epoch {event.epoch}"
    if cause.decision is not None:
        where += f", round {cause.decision}"
    return Entry(event.time, _move_text(event), cause_text(cause), where)


def cause_text(cause: Cause) -> str:
    if not cause.detail:
        return _CAUSES.get(cause.reason, cause.reason)
    text = cause.detail[0].upper() + cause.detail[1:]
    if cause.observed is not None and cause.threshold:
        text += f" ({cause.observed:.3g}, against a limit of {cause.threshold:.3g})"
    return f"{_CAUSES.get(cause.reason, '')} {text.removesuffix('.')}.".lstrip()


def _move_text(event: Event) -> str:
    if event.cause.scope == "round":
        return "Drafts held back"
    if event.cause.reason == "core_crashed" and event.before == event.after:
        return "Core crashed"
    if event.cause.reason in ("started", "restarted"):
        return "Server started"
    if event.before == "none" and event.after == Level.ENABLED:
        return "Prior release serves"
    return _MOVES.get(event.after, event.after)
