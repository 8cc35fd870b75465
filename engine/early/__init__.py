"""A core that serves before its bundle's check, profile and calibration are whole."""

from msgspec.structs import replace

from engine.core.messages import Start
from graphs.build.early import has_work_for_later
from graphs.bundle.source import Bundle

PROGRAM = ("engine.early.core",)


def may_start_early(start: Start) -> bool:
    """A remote drafter's deadline and a bound that the user set are judged by measured times."""
    return start.remote is None and start.limits.max_gap_ms is None


def early_start(bundle: Bundle, start: Start) -> Start | None:
    """None if the bundle lacks nothing, or what it lacks cannot wait."""
    if may_start_early(start) and has_work_for_later(bundle, start.threads):
        return replace(start, program=PROGRAM)
    return None
