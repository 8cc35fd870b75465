"""The cache: what bundles share in it, and what `engine cache` shows and removes."""

import os
import shutil
import time
from pathlib import Path

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from graphs.backends import cpu
from graphs.backends.cuda.packing import write_packed
from graphs.build import upkeep
from graphs.build.builder import Build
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


@pytest.mark.parametrize(
    "options",
    [{"batch": (2,)}, {"k": (0, 2), "tree": (2,)}, {"max_context": 48}, {"activation_bits": 16}],
    ids=lambda options: next(iter(options)),
)
def test_other_sizes_need_no_build_and_give_the_bundle_that_a_build_would(
    options, folder, target, draft, tmp_path
):
    pair = {"draft": str(draft), "weights": "int8", "k": (0, 1)}
    first, wanted = cached(target, **pair), replace(OPTIONS, **pair | options)
    second = ensure_cached(str(target), wanted, write=None)
    built = Build(str(target), wanted).write(tmp_path / "built", 1)
    assert second != first and Bundle(second).manifest == built.manifest
    assert ensure_cached(str(target), wanted, write=None) == second


def test_other_weights_are_built_and_share_only_what_is_equal(folder, target, draft):
    alone, drafted = cached(target), Bundle(cached(target, draft=str(draft), k=(0, 1)))
    smaller, layer = Bundle(cached(target, weights="int8")), "source/target/layer-000.safetensors"
    assert drafted.spec.draft and (drafted.path / layer).samefile(alone / layer)
    assert (smaller.path / layer).stat().st_size < (alone / layer).stat().st_size


def test_what_a_back_end_derives_from_the_weights_is_shared_too(folder, target, monkeypatch):
    monkeypatch.setattr(cpu, "derive", write_packed)  # as the cuda back end does
    paths = [cached(target, weights="int8", batch=(size,)) for size in (1, 2)]
    packed = [[*path.glob("derived/*/packed/*")] for path in paths]
    assert packed[0] and {file.stat().st_nlink for files in packed for file in files} == {2}


def test_where_links_cannot_be_made_each_bundle_is_built_whole(folder, target, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    first, second = cached(target), cached(target, max_context=48)
    assert {*folder.glob("bundles/*")} == {first, second}
    assert upkeep.own_size([second]) == upkeep.size([second])


def test_prune_takes_nothing_of_the_users_from_a_folder_that_has_our_names(folder):
    for name in ("gguf/llama.gguf", "tensorrt/engines/a.plan", "triton/repo/x", "verified/x"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("theirs")
    before = {*folder.rglob("*")}
    assert run("prune", "--older-than", 0) == "0.0 MB freed\n" and {*folder.rglob("*")} == before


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
    (compiled := folder / "triton/0123456789abcdef/kernel").parent.mkdir(parents=True)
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
    assert [*folder.glob("*/*")] == []
