"""Plugs releases into a server: a generator on a deployment, and that deployment's metrics."""

import contextlib
from collections.abc import AsyncIterator, Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from engine.core.messages import Ready
from engine.release.deployment import Deployment, Setup
from engine.release.state import Event
from engine.release.store import SHORT
from engine.server.generation import Generator, running
from engine.server.log import Log
from engine.server.metrics import PREFIX, counter, gauge
from graphs.bundle.source import Bundle


@contextlib.asynccontextmanager
async def deployed(
    bundle: Bundle,
    setup: Setup,
    log: Log | None = None,
    warm: bool = False,
    model_name: str | None = None,
) -> AsyncIterator[tuple[Generator, Ready]]:
    """A generator whose cores are guarded, and can be replaced by other releases."""
    deployment = Deployment(setup)
    policy = deployment.active.version.policy
    async with running(bundle, deployment, policy, warm, model_name) as (generator, ready):

        def on_event(event: Event) -> None:
            generator.jobs.set_context(deployment.serving.spec.max_context)
            if log:
                log.event("journal", _fields(event))

        # The journal may have left another release serving than the one that was named.
        generator.jobs.set_context(deployment.serving.spec.max_context)
        deployment.on_event = on_event
        generator.on_end = deployment.finished
        generator.metrics.extra = lambda: _metrics(deployment)
        yield generator, ready


def _fields(event: Event) -> dict[str, object]:
    move = {"release": event.release[:SHORT], "before": event.before, "after": event.after}
    return move | {"reason": event.cause.reason, "detail": event.cause.detail or None}


def _metrics(deployment: Deployment) -> Iterator[Metric]:
    labels = ["release", "stage", "level"]
    cores = GaugeMetricFamily(PREFIX + "release", "Those that take requests", labels=labels)
    stages = ["active", deployment.candidate.rollout.stage if deployment.candidate else ""]
    for instance, stage in zip(deployment.instances, stages, strict=False):
        cores.add_metric([instance.version.id, stage, instance.core.level], 1)
    yield cores
    yield gauge("failure_epoch", "It rises at each move", deployment.epoch)
    yield counter("events", "Journal records", deployment.reasons, "reason")
