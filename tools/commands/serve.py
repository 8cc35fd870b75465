"""`engine serve`"""

import asyncio
import os
import sys
from pathlib import Path
from typing import Any

import click

from engine.control.policy import fixed_k
from engine.core.messages import Start
from engine.front import server
from graphs.builder import Build
from graphs.bundle import Bundle, is_bundle
from graphs.errors import UserError
from graphs.options import parse_options
from graphs.prepared import is_prepared, prepare
from tools.flags import build_flags, kv_tokens_flag, threads_flag
from tools.progress import show_progress


@click.command()
@click.argument("source", metavar="BUNDLE|MODEL")
@click.option("--socket", "address", metavar="PATH|HOST:PORT", help="[default: standard input]")
@click.option("--policy", default="adaptive", show_default=True, help="adaptive, off or fixed:K.")
@kv_tokens_flag
@threads_flag
@build_flags
def serve(
    source: str,
    address: str | None,
    policy: str,
    kv_tokens: int | None,
    threads: int,
    preset: Path | None,
    **flags: Any,
) -> None:
    """Serve a bundle over the line protocol. A MODEL is first built into a cache."""
    path = Path(source)
    if not is_bundle(path):
        planned = Build(source, parse_options(flags, preset))
        path = planned.cached_path()
        if not path.exists():
            fixed_k(policy, planned.spec)
            with show_progress() as progress:
                planned.write(path, threads, progress)
            _start_afresh()
    elif given := [
        name for name, value in {**flags, "preset": preset}.items() if value is not None
    ]:
        flag = given[0].replace("_", "-")
        raise UserError(
            f"--{flag} is a build option, and {source} is a bundle that is already built"
        )

    bundle = Bundle(path)
    fixed_k(policy, bundle.spec)
    if not is_prepared(bundle, threads):
        with show_progress() as progress:
            prepare(bundle, threads, progress)
        _start_afresh()
    asyncio.run(server.serve(bundle, Start(str(path), policy, threads, kv_tokens), address))


def _start_afresh() -> None:
    """A build leaves torch, a GPU context and a large heap behind. A server should hold none."""
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
