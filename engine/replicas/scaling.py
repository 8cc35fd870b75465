"""How many replicas there should be, by how full they are.

Ray pickles this module whole, and runs it in its controller.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.serve.config import AutoscalingContext

    from engine.core.messages import Stats


def load_of(requests: int, slots: int, stats: "Stats | None") -> float:
    """The share of its slots or of its KV that its requests need, whichever is more.

    It passes 1 when some wait. A count of requests cannot tell that: a GPU holds hundreds of short
    ones, and a few long ones fill its KV.
    """
    if not (stats and stats.running):
        return requests / slots
    kv_each = stats.pages.used / stats.pages.total / stats.running
    return requests * max(1 / slots, kv_each)


class ByLoad:
    """A policy for `autoscaling_config`, whose bounds and delays Ray still applies."""

    def __init__(self, target_load: float = 0.7) -> None:
        if not 0 < target_load <= 1:
            raise ValueError(f"target_load is a share, above 0 and at most 1, not {target_load}")
        self._target = target_load

    def __call__(self, context: "AutoscalingContext") -> tuple[float, dict[str, Any]]:
        metrics = context.aggregated_metrics or {}
        if not (loads := metrics.get("load")):
            return context.target_num_replicas, {}
        queued = (context.total_queued_requests or 0) / max(metrics["slots"].values())
        # One that has not reported yet is no reason to move either way.
        unheard = context.current_num_replicas - len(loads)
        return (sum(loads.values()) + queued) / self._target + unheard, {}
