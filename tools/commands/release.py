"""`engine release`"""

import tempfile
from pathlib import Path

import click
import msgspec

from engine.release import store
from graphs.bundle.source import Bundle
from graphs.errors import UserError
from graphs.storage import require_writable, write_record
from tools.commands.faults import run_and_show
from tools.flags import FILE, FOLDER, PATH, option
from tools.tables import print_table

store_flag = option(
    "--store folder",
    FOLDER,
    store.DEFAULT_STORE,
    "The folder of releases.",
    envvar=store.STORE_VARIABLE,
    show_envvar=True,
)


@click.group()
def release() -> None:
    """Create, verify and list releases: a bundle, a policy and the evidence for them."""


@release.command()
@click.argument("source", metavar="BUNDLE", type=PATH)
@click.option(
    "--evidence",
    "reports",
    type=FILE,
    multiple=True,
    required=True,
    help="A JSON report of `engine eval` or `engine faults`. May be repeated.",
)
@click.option("--parent", metavar="RELEASE", help="What a rollback returns to.")
@click.option(
    "--skip-speed-gate",
    is_flag=True,
    help="Take an evaluation that failed on speed alone. The release says so.",
)
@store_flag
def create(
    source: Path, reports: tuple[Path, ...], parent: str | None, skip_speed_gate: bool, folder: Path
) -> None:
    """Make a release, and print its folder. With no fault report, the fault suite runs first."""
    bundle = Bundle(source)
    before = store.find(parent, folder) if parent else None
    found = [store.read_evidence(bundle, path, skip_speed_gate) for path in reports]
    if not any(one.kind == "evaluation" for one in found):
        raise UserError("a release needs an evaluation; give --evidence a report of `engine eval`")
    require_writable(folder / store.JOURNAL)
    with tempfile.TemporaryDirectory() as scratch:
        if not any(one.kind == "faults" for one in found):
            report = run_and_show(bundle, found[0].subject.threads, err=True)
            if not report.passed:
                raise UserError(f"only {report.summary}, so no release was made")
            reports += (Path(scratch, "faults.json"),)
            write_record(reports[-1], report)
        click.echo(store.create(bundle, reports, before, folder, skip_speed_gate).path)


@release.command()
@click.argument("names", metavar="[RELEASE]...", nargs=-1)
@store_flag
def verify(names: tuple[str, ...], folder: Path) -> int:
    """Check every byte of these releases, or of all in the store. Exits 1 if any has changed."""
    failures, names = 0, names or tuple(map(str, store.folders(folder)))
    if not names:
        raise UserError(f"there are no releases in {folder}")
    for name in names:
        try:
            store.verify(found := store.find(name, folder))
            click.echo(f"{found.id} is intact: {len(found.manifest.files)} files")
        except (UserError, OSError) as error:
            failures += 1
            click.echo(f"error: {error}", err=True)
    return min(failures, 1)


@release.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print the manifests as JSON.")
@store_flag
def list_releases(as_json: bool, folder: Path) -> None:
    """Show the store's releases, the oldest first."""
    found = []
    for path in store.folders(folder):
        try:
            found.append(store.open_release(path))
        except (UserError, OSError) as error:
            click.echo(f"warning: {error}", err=True)
    if as_json:
        listed = [{"id": r.id, "path": str(r.path), "manifest": r.manifest} for r in found]
        click.echo(msgspec.json.format(msgspec.json.encode(listed)))
    elif found:
        header = ("release", "model", "policy", "threads", "parent", "evidence")
        print_table(f"Releases in {folder}", header, map(_row, found), text=True)
    else:
        click.echo(f"There are no releases in {folder}.")


def _row(found: store.Release) -> tuple[object, ...]:
    manifest, model = found.manifest, Bundle(found.path).spec.target
    evidence = "\n".join(f"{one.kind}: {one.summary}" for one in manifest.evidence)
    own, parent = found.id[: store.SHORT], (manifest.parent or "")[: store.SHORT]
    name = f"{model.name} {model.format}"
    return own, name, manifest.policy, manifest.subject.threads, parent, evidence
