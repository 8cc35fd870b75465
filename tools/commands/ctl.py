"""`engine ctl`"""

import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click
import msgspec

from engine.release.orders import Deploy, GetStatus, Order, Promote, Rollback, Speculation, Status
from engine.release.state import ROLLBACKS, Plan
from engine.server.access import API_KEY, OPERATOR_KEY, read_key
from graphs.errors import UserError
from tools.control import display
from tools.control.client import Server
from tools.flags import FILE, Between, Positive, kv_tokens_flag, option, stacked

_SERVER = "DRAFTGRAPH_SERVER"
_POLL_SECONDS = 0.5
_COUNT = click.IntRange(0, 10**6)


class _Call(NamedTuple):
    server: Server
    as_json: bool

    def show(self, status: Status, show: Callable[[Status], None] = display.show_status) -> None:
        if self.as_json:
            click.echo(msgspec.json.format(msgspec.json.encode(status)))
        else:
            show(status)

    def run(self, order: Order) -> None:
        self.show(self.server.ask(order))


# They may stand before the subcommand or after it.
_flags = stacked(
    click.option("--server", metavar="URL|PATH|HOST:PORT", help=f"[default: ${_SERVER}]"),
    option("--key-file", FILE, help=f"[default: ${OPERATOR_KEY}, or ${API_KEY}]"),
    click.option("--json", "as_json", is_flag=True, help="Print the whole status as JSON."),
)


@click.group()
@_flags
def ctl(**flags: Any) -> None:
    """Look at a running server, switch speculation, deploy and roll back."""


def _order(command: Callable[..., int | None]) -> click.Command:
    @functools.wraps(command)
    def run(server: str | None, key_file: Path | None, as_json: bool, **own: Any) -> int | None:
        parent = click.get_current_context().parent
        outer = parent.params if parent else {}
        if not (address := server or outer["server"] or os.environ.get(_SERVER)):
            raise UserError(f"say which server: --server http://127.0.0.1:8000, or ${_SERVER}")
        key = read_key(OPERATOR_KEY, key_file or outer["key_file"]) or read_key(API_KEY, None)
        return command(_Call(Server(address, key), as_json or outer["as_json"]), **own)

    return ctl.command()(_flags(run))


@_order
def status(call: _Call) -> None:
    """What is serving, at which level, and the latest events."""
    call.run(GetStatus())


@_order
def why(call: _Call) -> None:
    """Why the last K was chosen."""
    call.show(call.server.ask(GetStatus()), display.show_why)


@_order
def events(call: _Call) -> None:
    """The latest 200 records of the journal."""
    call.show(call.server.ask(GetStatus()), lambda status: display.show_events(status.events))


@_order
@click.argument("switch", type=click.Choice(["on", "off"]))
def speculation(call: _Call, switch: str) -> None:
    """Turn speculation on or off. Running requests go on."""
    call.run(Speculation(switch == "on"))


@_order
@click.argument("release")
@option("--shadow", _COUNT, Plan().shadow, "Requests that are repeated on it, and compared.")
@option(
    "--canary",
    _COUNT,
    Plan().canary,
    "The most requests that it answers before its speed is judged.",
)
@option("--share", Positive(0.5), Plan().share, "Of the traffic, for the canary.")
@option("--margin", Between(0, 100), Plan().margin, "By which the canary may be slower.")
@click.option(
    "--skip-speed-gate",
    is_flag=True,
    help="Judge only its faults, as it is not meant to be faster. The journal says so.",
)
@option("--full", _COUNT, Plan().full, "Requests at full traffic, before the old core is stopped.")
@click.option("--auto", is_flag=True, help="Go on from a canary that passes, with no `promote`.")
@click.option(
    "--wait", is_flag=True, help="Follow it until it ends or waits. Exits 1 if it aborts."
)
@kv_tokens_flag
def deploy(call: _Call, release: str, wait: bool, kv_tokens: int | None, **plan: Any) -> int:
    """Start RELEASE (an id, or a folder that the server can read) beside what is serving."""
    name = str(Path(release).resolve()) if release and Path(release).is_dir() else release
    status = call.server.ask(Deploy(name, Plan(**plan), kv_tokens))
    if wait:
        status = _follow(call.server, status)
    call.show(status)
    stages = [e.after for e in status.events if e.after in ("shadow", "aborted")]
    return int(stages[-1:] == ["aborted"])


def _follow(server: Server, status: Status) -> Status:
    told = ""
    while (deploy := status.deploy) and not deploy.verdict:
        if (stage := display.describe_stage(deploy)) != told:
            click.echo(told := stage, err=True)
        time.sleep(_POLL_SECONDS)
        status = server.ask(GetStatus())
    return status


@_order
@click.option("--force", is_flag=True, help="Even if the stage has not passed its gate.")
def promote(call: _Call, force: bool) -> None:
    """Move the deploy to its next stage."""
    call.run(Promote(force))


@_order
@click.argument("level", type=click.Choice(ROLLBACKS, case_sensitive=False), required=False)
def rollback(call: _Call, level: Any) -> None:
    """Walk down to LEVEL. With none: end the deploy under way, or else go to TARGET_ONLY."""
    call.run(Rollback(level))
