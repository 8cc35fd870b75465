"""How long `engine serve MODEL` takes from downloaded weights to a first token.

Run as `python -m tools.bench.first_start MODEL [options of engine serve]`.
"""

import json
import os
import tempfile
import time
from pathlib import Path

import click

from graphs import host
from graphs.build import early
from graphs.build.prepared import stored_profile
from graphs.bundle.priors import read_priors
from graphs.bundle.source import Bundle
from graphs.errors import UserError
from graphs.storage import read_record
from tools.cli import run
from tools.flags import option, threads_flag
from tools.load.servers import Child, family, serving
from tools.stats import median_and_range

_QUESTION = {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 1}
_PAUSE_SECONDS, _LATER_PROBES = 8, 7


def _probe_ms(server: Child, pause: float) -> float:
    """For one token after a prompt of one, which is one round."""
    time.sleep(pause)
    began = time.monotonic()
    server.ask({"prompt_ids": [1], "max_tokens": 1})
    return 1000 * (time.monotonic() - began)


def _idle_work(server: Child, cache: Path, threads: int) -> dict[str, object]:
    [bundle], began = map(Bundle, cache.glob("bundles/*")), time.monotonic()
    paths = [*bundle.path.glob("measured/*/early-*.json")]
    guess = paths and read_record(paths[0], early.Findings, early.FORMAT_VERSION, "").surface
    if not guess:
        raise UserError("this start left nothing for later")
    core, during = server.ask({"op": "stats"})["stats"]["core_pid"], []
    while not read_priors(bundle) and len(family(core)) > 1:
        during.append(_probe_ms(server, _PAUSE_SECONDS))
    seconds = time.monotonic() - began
    if not (profile := stored_profile(bundle, threads)):
        raise UserError("the server did not finish its profile")
    shapes = [(cell.program, cell.rows, cell.tokens) for cell in profile.surface.cells]
    percents = [
        100 * guess.costs[name].ms(*shape) / profile.surface.costs[name].ms(*shape)
        for name, *shape in shapes
    ]
    after = [_probe_ms(server, 2) for _ in range(_LATER_PROBES)]
    return {
        "idle_seconds": round(seconds),
        "round_ms_meanwhile": median_and_range(during),
        "round_ms_afterwards": median_and_range(after),
        "estimate_percent_of_profile": median_and_range(percents),
    }


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, required=True, metavar="MODEL [OPTIONS]")
@option("--starts", click.IntRange(min=1), 3)
@click.option("--idle", is_flag=True, help="Let the last server finish, and probe it meanwhile.")
@threads_flag
def first_start(arguments: tuple[str, ...], starts: int, idle: bool, threads: int) -> None:
    """Start a server on an empty cache, and time its first token. Prints JSON."""
    seconds, later = [], dict[str, object]()
    for start in range(starts):
        with tempfile.TemporaryDirectory() as cache:
            os.environ["DRAFTGRAPH_CACHE"], began = cache, time.monotonic()
            with serving("tools", "serve", *arguments, "--threads", threads) as server:
                server.ask(_QUESTION)
                seconds.append(round(time.monotonic() - began, 1))
                if idle and start == starts - 1:
                    later = _idle_work(server, Path(cache), threads)
    subject = {"arguments": arguments, "machine": host.processor(), "threads": threads}
    report = {"format_version": 1, **subject, "first_token_seconds": seconds, **later}
    click.echo(json.dumps(report, indent=2))


if __name__ == "__main__":
    run(first_start, "python -m tools.bench.first_start")
