"""`engine serve`"""

import asyncio
import os
import sys
from pathlib import Path
from typing import Any

import click

from engine.control.names import read_policy
from engine.core.messages import DraftPrefill, Limits, Start
from engine.front import server
from engine.front.access import API_KEY, OPERATOR_KEY, Keys, read_key
from graphs.builder import Build
from graphs.bundle import Bundle, is_bundle
from graphs.errors import UserError
from graphs.options import parse_options
from graphs.prepared import is_prepared, prepare
from tools.calibration import ensure_priors
from tools.chat import chat
from tools.flags import (
    build_flags,
    draft_prefill_flag,
    kv_tokens_flag,
    max_gap_flag,
    proposer_flag,
    threads_flag,
)
from tools.progress import show_progress

_FILE = click.Path(path_type=Path, dir_okay=False)


@click.command()
@click.argument("source", metavar="BUNDLE|MODEL")
@click.option("--socket", "address", metavar="PATH|HOST:PORT", help="For the line protocol.")
@click.option("--http", metavar="HOST:PORT", help="For the OpenAI API. The host may be left out.")
@click.option("--api-key-file", type=_FILE, help=f"For HTTP and TCP.  [default: ${API_KEY}]")
@click.option("--operator-key-file", type=_FILE, help=f"For control.  [default: ${OPERATOR_KEY}]")
@click.option(
    "--max-connections",
    type=click.IntRange(1, 2**19),
    default=server.Doors().max_connections,
    show_default=True,
    help="For each address. Any more are refused.",
)
@click.option(
    "--drain-seconds",
    type=click.FloatRange(0, 86400),
    default=server.Doors().drain_seconds,
    show_default=True,
    help="How long running requests may go on after SIGTERM.",
)
@click.option(
    "--hang-seconds",
    type=click.FloatRange(1, 86400),
    default=server.Doors().hang_seconds,
    show_default=True,
    help="A core that is silent for this long is replaced.",
)
@click.option(
    "--policy",
    default="adaptive",
    show_default=True,
    help="adaptive, off, fixed:K or schedule:1-2=5,3-8=1.",
)
@proposer_flag
@draft_prefill_flag
@max_gap_flag
@click.option(
    "--max-queue",
    type=click.IntRange(0, 2**24),
    default=Limits().max_queue,
    show_default=True,
    help="Requests that may wait for a slot. Any more are refused.",
)
@click.option(
    "--prefix-cache/--no-prefix-cache",
    default=True,
    show_default=True,
    help="Keep the KV of earlier requests for those that begin alike.",
)
@kv_tokens_flag
@threads_flag
@build_flags
def serve(
    source: str,
    address: str | None,
    http: str | None,
    api_key_file: Path | None,
    operator_key_file: Path | None,
    max_connections: int,
    drain_seconds: float,
    hang_seconds: float,
    policy: str,
    proposer: str,
    draft_prefill: DraftPrefill,
    max_gap_ms: float | None,
    max_queue: int,
    prefix_cache: bool,
    kv_tokens: int | None,
    threads: int,
    preset: Path | None,
    **flags: Any,
) -> None:
    """Serve a bundle on standard input, a socket or HTTP. A MODEL is first built into a cache."""
    keys = Keys(read_key(API_KEY, api_key_file), read_key(OPERATOR_KEY, operator_key_file))
    path = Path(source)
    if not is_bundle(path):
        planned = Build(source, parse_options(flags, preset))
        path = planned.cached_path()
        if not path.exists():
            read_policy(policy, planned.spec, proposer)
            with show_progress() as progress:
                ensure_priors(planned.write(path, threads, progress), threads, progress)
            _start_afresh()
    elif given := [
        name for name, value in {**flags, "preset": preset}.items() if value is not None
    ]:
        flag = given[0].replace("_", "-")
        raise UserError(
            f"--{flag} is a build option, and {source} is a bundle that is already built"
        )

    bundle = Bundle(path)
    read_policy(policy, bundle.spec, proposer)
    if not is_prepared(bundle, threads):
        with show_progress() as progress:
            prepare(bundle, threads, progress)
            ensure_priors(bundle, threads, progress)
        _start_afresh()
    limits = Limits(
        max_queue=max_queue,
        max_gap_ms=max_gap_ms,
        draft_prefill=draft_prefill,
        prefix_cache=prefix_cache,
    )
    start = Start(str(path), policy, threads, kv_tokens, proposer, limits)
    if not (address or http) and os.isatty(0) and os.isatty(1):
        chat(start)
    else:
        doors = server.Doors(address, http, keys, max_connections, drain_seconds, hang_seconds)
        asyncio.run(server.serve(bundle, start, doors))


def _start_afresh() -> None:
    """A build leaves torch, a GPU context and a large heap behind. A server should hold none."""
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
