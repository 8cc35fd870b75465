"""What `serve run` imports: the two deployments, and what each asks of Ray."""

from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig

from engine.replicas.ingress import Ingress
from engine.replicas.replica import Replica
from engine.replicas.settings import Settings, read_settings
from graphs.bundle.source import Bundle

# A conversation goes to its own replica, or round the ring to the first that has room.
_ROUTER: dict[str, Any] = {
    "request_router_class": "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter",
    "request_router_kwargs": {"num_fallback_replicas": 1024},
}
# By default the router passes over a replica that takes 0.1 s to answer, and so over its prefix.
_ROUTER_DEADLINE = {"RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1"}
_HEALTH = {"health_check_period_s": 2.0, "health_check_timeout_s": 10.0}


def build(args: dict[str, Any]) -> serve.Application:
    settings, bundle = read_settings(args)
    shared: dict[str, Any] = {**_HEALTH, "graceful_shutdown_timeout_s": settings.drain_seconds}
    shared["logging_config"] = {"enable_access_log": False}  # the ingress writes our own line
    replica = serve.deployment(Replica).options(
        ray_actor_options=resources(settings, bundle),
        # A batch, and as many again in the core's own queue, so that no slot waits for Ray.
        max_ongoing_requests=2 * bundle.spec.slots,
        max_queued_requests=settings.max_queue,
        request_router_config=RequestRouterConfig(**_ROUTER),
        **shared,
    )
    ingress = serve.deployment(Ingress).options(
        ray_actor_options={"num_cpus": 0, "runtime_env": {"env_vars": _ROUTER_DEADLINE}},
        max_ongoing_requests=settings.max_connections,
        max_queued_requests=settings.max_connections,
        **shared,
    )
    return ingress.bind(settings, bundle.manifest.id, replica.bind(settings, bundle.manifest.id))


def resources(settings: Settings, bundle: Bundle) -> dict[str, int]:
    """Ray shows a replica only its own GPU, and the core inherits that."""
    if bundle.manifest.source.backend in ("cuda", "tensorrt"):
        return {"num_cpus": 1, "num_gpus": 1}
    return {"num_cpus": settings.threads}
