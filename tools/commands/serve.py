"""`engine serve`"""

import asyncio
import contextlib
import os
import sys
from pathlib import Path
from typing import Any, get_args

import click
from click.core import ParameterSource
from msgspec.structs import replace

from engine.api.opening import open_bundle
from engine.calibration import ensure_priors
from engine.control.names import read_policy
from engine.control.remote_records import RemoteDraft, RemoteMode
from engine.core.messages import Limits, Start
from engine.cores.supervisor import HANG_SECONDS
from engine.early import early_start
from engine.proposers.remote.policy import require_use
from engine.proposers.remote.wire import split_address
from engine.release import store, versions
from engine.release.deployment import Setup
from engine.release.guards import Guards
from engine.release.journal import Journal
from engine.release.state import Version
from engine.server import main as server
from engine.server.access import API_KEY, OPERATOR_KEY, Keys, Listeners, read_key
from engine.server.http.cors import read_origin
from engine.server.log import JsonLines, LogFormat, Logging, LogLevel
from graphs.build.prepared import is_prepared, prepare, retake_profile
from graphs.build.upkeep import hold
from graphs.bundle.source import Bundle
from graphs.errors import UserError, tell
from tools.chat import chat
from tools.config import config_flag
from tools.flags import (
    FILE,
    Between,
    Positive,
    build_flags,
    core_flags,
    grouped,
    option,
    policy_flag,
    prefix_cache_flag,
)
from tools.progress import show_progress


@click.command()
@click.argument("bundle", metavar="BUNDLE|RELEASE|MODEL")
@config_flag("model", "release")
@click.option("--socket", metavar="PATH|HOST:PORT", help="For the line protocol.")
@click.option("--http", metavar="HOST:PORT", help="For the OpenAI API. The host may be left out.")
@option("--served-model-name", str, metavar="NAME", help="In replies.  [default: the model's own]")
@click.option(
    "--cors-origin",
    "cors_origins",
    multiple=True,
    metavar="ORIGIN",
    callback=lambda _, __, given: tuple(map(read_origin, given)),
    help="Lets this origin's web pages call the APIs. It may be repeated; * allows all.",
)
@option("--api-key-file", FILE, help=f"For HTTP and TCP.  [default: ${API_KEY}]")
@option("--operator-key-file", FILE, help=f"For control.  [default: ${OPERATOR_KEY}]")
@option("--log-format", click.Choice(get_args(LogFormat)), "text", "Of standard error.")
@option(
    "--log-level",
    click.Choice(get_args(LogLevel)),
    help="info adds each request, and a summary while busy.  [default: info]",
)
@option("--log-prompts/--no-log-prompts", bool, False, "Log what was asked and answered too.")
@option(
    "--max-connections",
    click.IntRange(1, 2**19),
    Listeners().max_connections,
    "For each address. Any more are refused.",
)
@option(
    "--drain-seconds",
    Between(0, 86400),
    Listeners().drain_seconds,
    "How long running requests may go on after SIGTERM.",
)
@option(
    "--hang-seconds",
    Between(1, 86400),
    HANG_SECONDS,
    "A core that is silent for this long is replaced.",
)
@option(
    "--journal",
    FILE,
    help="Keeps events, and the state for a restart.  [default: for a release, beside it]",
)
@click.option(
    "--guards/--no-guards",
    "enabled",
    default=None,
    help="Rest speculation while it is slower than none.  [default: for adaptive and releases]",
)
@option(
    "--slo-tpot slo_tpot_ms",
    Positive(),
    metavar="MS",
    help="A time a token that the guards defend.",
)
@policy_flag
@click.option("--remote-draft", metavar="HOST:PORT", help="Of an `engine draft-serve`.")
@option("--remote-key-file", FILE, help="For that drafter.  [default: the API key]")
@option(
    "--remote-mode",
    click.Choice(get_args(RemoteMode)),
    "auto",
    "Wait for each round's drafts, or have them made during the round before.",
)
@option(
    "--remote-deadline",
    Positive(10_000),
    metavar="MS",
    help="The longest that a round waits for drafts.  [default: from the profile]",
)
@option(
    "--max-queue",
    click.IntRange(0, 2**24),
    Limits().max_queue,
    "Requests that may wait for a slot. Any more are refused.",
)
@prefix_cache_flag
@core_flags
@grouped("start", Start)
@grouped("listeners", Listeners)
@grouped("logging", Logging)
@grouped("guards", Guards)
@build_flags
def serve(
    start: Start,
    listeners: Listeners,
    logging: Logging,
    guards: Guards,
    api_key_file: Path | None,
    operator_key_file: Path | None,
    hang_seconds: float,
    journal: Path | None,
    remote_draft: str | None,
    remote_key_file: Path | None,
    remote_mode: RemoteMode,
    remote_deadline: float | None,
    preset: Path | None,
    **flags: Any,
) -> None:
    """Serve a bundle on standard input, a socket or HTTP. A MODEL is first built into a cache."""
    on_screen = not (listeners.socket or listeners.http) and os.isatty(1)  # the answers are
    chats = on_screen and os.isatty(0)
    if not _is_given("log_level"):
        logging = logging._replace(log_level="warning" if on_screen and os.isatty(2) else "info")
    if logging.log_format == "json" and sys.stderr and not chats:
        sys.stderr = JsonLines(sys.stderr)
    keys = Keys(read_key(API_KEY, api_key_file), read_key(OPERATOR_KEY, operator_key_file))
    _check_remote(remote_draft, start.policy.partition("@")[2] or start.proposer)
    if remote_draft is not None:
        key = read_key(API_KEY, remote_key_file) if remote_key_file else keys.api
        start = replace(start, remote=RemoteDraft(remote_draft, key, remote_mode, remote_deadline))
    # Only tried here, so that a fault in them is told before a download or a build.
    with server.binding(listeners), contextlib.closing(Journal(journal)):
        pass
    bundle = _open(start, flags, preset)
    start, version = _make_ready(bundle, replace(start, bundle=str(bundle.path)))
    start = replace(start, policy=version.policy, threads=version.threads)
    if chats:
        chat(bundle, start)
        return
    if version.released:
        journal = journal or versions.store_of(version) / store.JOURNAL
    with contextlib.closing(Journal(journal)) as record:
        state, cause = versions.resume(record, version)
        setup = Setup(start, state, cause, record, guards, hang_seconds)
        asyncio.run(server.serve(bundle, setup, listeners._replace(keys=keys), logging))


def _check_remote(address: str | None, proposer: str) -> None:
    if address is None:
        for name in ("remote_key_file", "remote_mode", "remote_deadline"):
            if _is_given(name):
                raise UserError(f"--{name.replace('_', '-')} needs --remote-draft HOST:PORT")
        return
    split_address(address, "--remote-draft")
    require_use(proposer)


def _open(start: Start, flags: dict[str, Any], preset: Path | None) -> Bundle:
    with show_progress() as progress:
        bundle, loaded = open_bundle(start, flags, preset, progress)
    if loaded:
        _start_afresh()
    hold(bundle.path)
    return bundle


def _make_ready(bundle: Bundle, start: Start) -> tuple[Start, Version]:
    """How its cores begin, and what they are to run."""
    if not bundle.is_release:
        read_policy(start.policy, bundle.spec, start.proposer, bool(start.remote))
        if not (early := early_start(bundle, start)):
            _prepare(bundle, start.threads)
        elif not is_prepared(bundle, start.threads):
            tell("Starting on a short check; the full one and the profile follow when idle...")
        return early or start, versions.of_bundle(bundle, start.policy, start.threads)
    for name in ("policy", "proposer"):
        if _is_given(name):
            raise UserError(f"a release has its own {name}; leave out --{name}, or serve a bundle")
    release = store.open_release(bundle.path)
    version = versions.of_release(release, start.threads if _is_given("threads") else None)
    _prepare(bundle, version.threads)
    return start, version


def _is_given(flag: str) -> bool:
    return click.get_current_context().get_parameter_source(flag) != ParameterSource.DEFAULT


def _prepare(bundle: Bundle, threads: int) -> None:
    with show_progress() as progress:
        if measured := not is_prepared(bundle, threads):
            prepare(bundle, threads, progress)
            ensure_priors(bundle, threads, progress)
        else:
            measured = retake_profile(bundle, threads, progress)
    if measured:
        _start_afresh()


def _start_afresh() -> None:
    """A build leaves torch, a GPU context and a large heap behind. A server should hold none."""
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
