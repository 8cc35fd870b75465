"""The `engine` command: finds the subcommand, and turns a user's mistake into one message."""

import errno
import importlib
import os
import signal
import sys
from typing import NoReturn

import click

from graphs.errors import UserError, tell

_COMMANDS = (
    "build",
    "serve",
    "batch",
    "draft-serve",
    "bench",
    "profile",
    "plan",
    "eval",
    "faults",
    "release",
    "ctl",
    "inspect",
    "cache",
    "selftest",
    "demo",
)


class _Commands(click.Group):
    """Imports only the subcommand that runs."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        name = cmd_name.replace("-", "_")
        command: click.Command = getattr(importlib.import_module(f"tools.commands.{name}"), name)
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="draftgraph")
def engine() -> None:
    """draftgraph: speculative decoding, built ahead of time and replayed."""


def _fail(message: str, status: int = 1) -> NoReturn:
    tell(f"error: {message}")
    sys.exit(status)


def main() -> None:
    run(engine, "engine")


def run(command: click.Command, name: str) -> None:
    # NumPy's idle BLAS threads spin, and would take cores from ours.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # All unwind alike, so that what was half written is removed.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    try:
        sys.exit(command.main(prog_name=name, standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        _fail("interrupted; nothing half written was kept", 130)
    except UserError as error:
        _fail(str(error))
    except MemoryError:
        _fail("out of memory; try smaller --weights, --batch or --max-context")
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "; free some disk space or write elsewhere" if full else ""
        _fail(f"{error.strerror or error}{where}{remedy}")
