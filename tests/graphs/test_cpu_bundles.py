"""What is particular to a bundle for the CPU: its activations, and one copy of its weights."""

import shutil

import numpy as np
import pytest

from engine.release import versions
from graphs.build.selfcheck import relative_error
from graphs.bundle.source import Bundle
from graphs.errors import UserError
from graphs.rig import Lane
from tests.checkpoints import build
from tests.driving import rig_of
from tests.graphs.test_damage import flip


@pytest.fixture(scope="module")
def usual(target, tmp_path_factory):
    return build(target, tmp_path_factory.mktemp("usual") / "bundle", weights="int8")


def logits(bundle):
    with rig_of(bundle) as rig:
        rig.start(0, np.arange(5, 9, dtype=np.int32))
        rig.round(rig.spec.bucket_for(1, 0), [Lane(0)])
        return rig.logits()[0]


def test_activations_have_8_bits_unless_16_are_asked_for(usual, target, tmp_path):
    wide = build(target, tmp_path / "wide", weights="int8", activation_bits=16)
    assert (usual.spec.activation_bits, wide.spec.activation_bits) == (8, 16)
    assert 1e-4 < relative_error(logits(usual), logits(wide)) < 0.05
    ours, theirs = (versions.of_bundle(one, "off", 1) for one in (usual, wide))
    assert versions.give_same_tokens(ours, ours) and not versions.give_same_tokens(ours, theirs)
    with pytest.raises(UserError, match="--activation-bits is for the cpu back end"):
        build(target, tmp_path / "other", backend="reference", activation_bits=8)


def test_nothing_that_is_derived_holds_weights(usual):
    derived = {path.name for path in usual.path.glob("derived/*/*")}
    assert derived == {"derived.json", "programs.json"}


def test_a_weight_that_changes_after_its_check_is_never_packed(usual, tmp_path):
    copy = Bundle(shutil.copytree(usual.path, tmp_path / "bundle"))
    logits(copy)
    flip(copy.source_folder / "target/layer-001.safetensors")
    with pytest.raises(UserError, match=r"layer-001\.safetensors has changed"):
        logits(copy)
