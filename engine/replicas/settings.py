"""The `args` of a Serve config. Each is the flag of `engine serve` that has its name."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from engine.control.names import read_policy
from engine.core.messages import DraftPrefill, Limits, Start
from engine.cores.supervisor import HANG_SECONDS
from engine.server.access import Listeners
from engine.server.http.cors import read_origin
from engine.server.log import LogFormat, LogLevel
from graphs import host
from graphs.bundle.source import Bundle
from graphs.errors import UserError


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    bundle: str
    policy: str = "adaptive"
    proposer: str = "auto"
    threads: Annotated[int, Meta(ge=1, le=1024)] = msgspec.field(
        default_factory=host.default_threads
    )
    kv_tokens: Annotated[int, Meta(ge=1)] | None = None
    draft_prefill: DraftPrefill = "lazy"
    max_gap: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    prefix_cache: bool = True
    max_queue: Annotated[int, Meta(ge=1, le=2**24)] = Limits().max_queue
    max_connections: Annotated[int, Meta(ge=1, le=2**19)] = Listeners().max_connections
    drain_seconds: Annotated[float, Meta(ge=0, le=86400)] = Listeners().drain_seconds
    hang_seconds: Annotated[float, Meta(ge=1, le=86400)] = HANG_SECONDS
    served_model_name: str | None = None
    cors_origin: str | tuple[str, ...] = ()
    log_format: LogFormat = "text"
    log_level: LogLevel = "info"
    log_prompts: bool = False
    api_key_file: str | None = None  # never the key itself, as Ray logs these and shows them

    @property
    def cors_origins(self) -> tuple[str, ...]:
        given = self.cors_origin
        return tuple(map(read_origin, [given] if isinstance(given, str) else given))

    @property
    def start(self) -> Start:
        """`max_queue` is left out: requests wait in Ray's router, not in a core."""
        limits = Limits(
            max_gap_ms=self.max_gap,
            draft_prefill=self.draft_prefill,
            prefix_cache=self.prefix_cache,
        )
        return Start(self.bundle, self.policy, self.threads, self.kv_tokens, self.proposer, limits)


def read_settings(args: Mapping[str, Any]) -> tuple[Settings, Bundle]:
    """Paths become absolute, since each of Ray's nodes has its own working directory."""
    try:
        settings = msgspec.convert(args, Settings, strict=False)  # a command line gives strings
    except msgspec.ValidationError as error:
        names = ", ".join(Settings.__struct_fields__)
        raise UserError(f"the application's `args` are wrong: {error}; it takes {names}") from None
    bundle = Bundle(_absolute(settings.bundle))
    if bundle.is_release:
        raise UserError(
            f"{bundle.path} is a release, whose policy and guards replicas would not keep; "
            "give the bundle that it was made from"
        )
    read_policy(settings.policy, bundle.spec, settings.proposer)
    if settings.api_key_file is not None:
        settings = replace(settings, api_key_file=str(_absolute(settings.api_key_file)))
    return replace(settings, bundle=str(bundle.path), cors_origin=settings.cors_origins), bundle


def open_same(settings: Settings, bundle_id: str) -> Bundle:
    """With another bundle at the same path, a node would give a stream another model's tokens."""
    bundle = Bundle(Path(settings.bundle))
    if bundle.manifest.id != bundle_id:
        raise UserError(
            f"{bundle.path} on this node is not the bundle that was deployed, {bundle_id[:12]}; "
            "copy that one here, or deploy the new one from a path of its own"
        )
    return bundle


def _absolute(path: str) -> Path:
    return Path(path).expanduser().absolute()
