"""`engine cache`"""

import contextlib
import time
from pathlib import Path

import click

from graphs.build import upkeep
from graphs.build.upkeep import Entry
from graphs.bundle.inputs import read_inputs
from graphs.checkpoints.hub import LOCAL
from graphs.errors import UserError
from graphs.host import cache_folder
from tools.flags import option
from tools.tables import megabytes, model_names, print_table

_DAY = 86400


@click.group()
def cache() -> None:
    """Show or prune what `engine serve MODEL` and the compilers keep."""


@cache.command("list")
def list_entries() -> None:
    """Show each cached bundle, its size, and when it was last served."""
    found = upkeep.entries()
    rows = [_row(one.path.name, _describe(one), [one]) for one in found if one.kind == "bundles"]
    for kind in sorted({one.kind for one in found} - {"bundles"}):
        rows.append(
            _row(f"{kind}/", "made again when needed", [e for e in found if e.kind == kind])
        )
    if rows:
        print_table("Cache", ["name", "holds", "size", "not shared", "last used"], rows, text=True)
    click.echo(f"{megabytes(upkeep.size(one.path for one in found))} in {cache_folder()}")


def _row(name: str, holds: str, entries: list[Entry]) -> list[str]:
    paths = [entry.path for entry in entries]
    used = time.strftime("%Y-%m-%d", time.localtime(entries[0].used))
    return [name, holds, megabytes(upkeep.size(paths)), megabytes(upkeep.own_size(paths)), used]


def _describe(entry: Entry) -> str:
    if entry.bundle is None:
        return "an unfinished or damaged bundle" if entry.broken else "a later release's bundle"
    spec, backend = entry.bundle.spec, entry.bundle.manifest.source.backend
    names = model_names(spec)
    with contextlib.suppress(UserError):
        for role, one in read_inputs(entry.bundle).items():
            names[role] += "" if one.revision.startswith(LOCAL) else f" at {one.revision[:7]}"
    shape = f"{backend}, batch {spec.slots}, context {spec.max_context}"
    return "\n".join([*names.values(), shape])


@cache.command()
@click.argument("names", nargs=-1, metavar="[NAME|MODEL]...")
@option(
    "--older-than days", click.IntRange(min=0), 30, "Unused for so long. 0 is all.", metavar="DAYS"
)
@click.option("--dry-run", is_flag=True, help="Only tell what would be removed.")
def prune(names: tuple[str, ...], days: int, dry_run: bool) -> None:
    """Remove the named bundles, or else all that is long unused, damaged or outdated.

    A bundle that is being built or served stays.
    """
    found, doomed = upkeep.entries(), list[Path]()
    if unknown := set(names).difference(*map(_names, found)):
        raise UserError(f"the cache has no {min(unknown)}; `engine cache list` shows what it has")
    with contextlib.ExitStack() as locks:
        for entry in found:
            paths = [entry.path] * bool(_names(entry) & {*names}) if names else _stale(entry, days)
            # Only bundles are ever held, and each lock takes a descriptor.
            locked = paths and entry.kind == "bundles"
            if locked and not locks.enter_context(upkeep.unless_in_use(entry)):
                click.echo(f"{entry.path.name} is in use, and stays")
            else:
                doomed += paths
        freed = megabytes(upkeep.own_size(doomed))
        for path in doomed:
            click.echo(path.relative_to(cache_folder()))
            if not dry_run:
                upkeep.remove(path)
    click.echo(f"{freed} would be freed" if dry_run else f"{freed} freed")


def _names(entry: Entry) -> set[str]:
    return {entry.path.name, *([entry.bundle.spec.target.name] if entry.bundle else [])}


def _stale(entry: Entry, days: int) -> list[Path]:
    if entry.broken or not days or entry.used < time.time() - days * _DAY:
        return [entry.path]
    return upkeep.outdated_sets(entry.bundle) if entry.bundle else []
