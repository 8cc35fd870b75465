"""The cache: what bundles share in it, and what `engine cache` shows and removes."""

import os
import shutil
import time

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from graphs.build import upkeep
from graphs.build.cache import ensure_cached
from graphs.bundle.source import Bundle
from graphs.errors import UserError
from tests.checkpoints import SMALL, write_checkpoint
from tests.driving import engine, running_server
from tools.commands.cache import cache as command

OPTIONS = replace(SMALL, k=(0,), prefill=(16,), max_context=32)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTGRAPH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def cached(model, **options):
    def write(planned, path):
        planned.write(path, 1, early=True)

    return ensure_cached(str(model), replace(OPTIONS, **options), write)


def run(*arguments):
    return CliRunner().invoke(command, [*map(str, arguments)], catch_exceptions=False).output


def age(path, days):
    os.utime(path, (then := time.time() - days * 86400, then))


def test_a_build_with_another_batch_adds_little_and_outlives_the_first(folder, tmp_path):
    model = write_checkpoint(tmp_path / "model", hidden_size=64, vocab_size=33_000)
    first, before = cached(model), upkeep.size([folder])
    second = cached(model, batch=(1, 2))
    assert second != first and before > 16e6 and upkeep.size([folder]) < 1.05 * before
    assert run("prune", first.name).endswith("\n0.0 MB freed\n") and not first.exists()
    Bundle(second).verify()
    assert run("prune", model).endswith(f"{before / 1e6:.1f} MB freed\n")


def test_a_damaged_file_is_not_shared(folder, target):
    shard = cached(target) / "source/target/embed.safetensors"
    shard.write_bytes(shard.read_bytes()[:-4] + b"\1\2\3\4")
    (second := Bundle(cached(target, max_context=48))).verify()
    assert (second.source_folder / "target/head.safetensors").stat().st_nlink == 2


def test_prune_takes_the_unused_the_damaged_and_the_outdated_and_nothing_else(
    folder, target, monkeypatch
):
    recent = cached(target)
    old, damaged = (shutil.copytree(recent, recent.with_name(f"m-{d * 12}")) for d in "01")
    own = shutil.copytree(recent, recent.with_name("my-bundle"))
    (damaged / "manifest.json").unlink()
    (compiled := folder / "triton/abc/kernel").parent.mkdir(parents=True)
    compiled.write_text("x")
    for path in (old, own, compiled):
        age(path, 31)
    listed = run("list")
    assert recent.name in listed and "damaged" in listed and own.name not in listed
    assert old.name in run("prune", "--dry-run") and old.exists()
    run("prune")
    assert {*folder.glob("bundles/*")} == {recent, own} and not compiled.exists()
    assert [*recent.glob("derived/*")]
    monkeypatch.setattr(upkeep, "code_hash", lambda backend: "of a later version")
    run("prune")
    assert [path.name for path in recent.glob("[dm]*/*")] == ["inputs.json"]
    with pytest.raises(UserError, match="the cache has no my-bundle"):
        run("prune", own.name)


def test_a_bundle_that_is_being_served_stays_and_counts_as_used(folder, target):
    age(path := cached(target), 31)
    with running_server(path):
        assert "is in use" in engine("cache", "prune", "--older-than", 0).stdout
    run("prune")
    Bundle(path).verify()
    run("prune", "--older-than", 0)
    assert upkeep.entries() == []
