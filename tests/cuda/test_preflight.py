"""What would stop a GPU's build is named before the slow work, and the plan of memory is true."""

import bisect
import os

import pytest

from graphs.backends import cuda, has_nvidia_gpu
from graphs.backends.cuda import driver
from graphs.build import preflight
from graphs.build.prepared import prepare
from graphs.errors import UserError
from tests.checkpoints import build
from tests.graphs.test_hub import hub  # noqa: F401
from tests.standin import memory
from tests.standin.process import on_standin

OPTIONS = {"backend": "cuda", "batch": (2,), "k": (0,), "prefill": (4,), "max_context": 8}


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("CUDA=12040", "driver is too old: it supports CUDA 12.4"),
        ("FAULT=803", "CUDA error 803): its library and its kernel module"),
        ("SM=75", "needs sm_80 or later (an A100 or an RTX 30), not sm_75 (Stand-in"),
        ("SM=990", "pip install --upgrade triton"),
        ("MEMORY=100000000", "has 100.0 MB of memory free"),
    ],
)
def test_the_cause_is_named_before_any_weights_are_fetched(
    setting, named, gpu, monkeypatch, request
):
    for name, value in (gpu[1] | dict([f"STANDIN_{setting}".split("=")])).items():
        monkeypatch.setenv(name, value)
    server = request.getfixturevalue("hub")
    assert named in server.build("someone/plain", "--backend", "cuda", status=1)
    assert "model.safetensors" not in server.fetched


def test_an_absent_gpu_that_triton_does_not_know_is_refused_before_the_download(hub):  # noqa: F811
    said = hub.build("someone/plain", "--backend", "cuda", "--arch", "sm_990", status=1)
    assert "for sm_990" in said and "sm_100" in said and "model.safetensors" not in hub.fetched


@on_standin
def test_a_broken_driver_counts_as_no_gpu(harness):
    os.environ["STANDIN_FAULT"] = "803"
    assert not has_nvidia_gpu() and cuda.machine() is None


@on_standin
def test_cubins_need_a_driver_as_new_as_their_assembler(harness, target, tmp_path):
    """Even where cuda-python is old enough for the driver."""
    bundle = build(target, tmp_path / "bundle", **OPTIONS, arch="sm_80")
    os.environ["STANDIN_SM"], os.environ["STANDIN_CUDA"] = "80", "11080"
    driver.cu.CUDA_VERSION = 11080
    driver.find_gpu.cache_clear()
    with pytest.raises(UserError, match=r"CUDA 11\.8, and what Triton compiles for sm_80 needs"):
        prepare(bundle, 1, _no_work)


def _no_work(stage, done, total):
    raise AssertionError(f"{stage} began")


def _is_enough(size, spec):
    os.environ["STANDIN_MEMORY"] = str(size)
    try:
        preflight.require(cuda, spec, "sm_89")
    except UserError:
        return False
    return True


@pytest.mark.parametrize("weights", ["bf16", "int4"])
@on_standin
def test_the_plan_of_memory_is_right_to_the_byte(harness, weights, draft, tmp_path):
    """The stand-in's driver takes nothing for itself, so all that is planned must be used."""
    cuda.DRIVER_BYTES = 0
    with pytest.MonkeyPatch.context() as elsewhere:
        elsewhere.setattr(cuda, "machine", lambda: None)
        bundle = build(draft, tmp_path / "bundle", **OPTIONS, arch="sm_89", weights=weights)
    least = bisect.bisect(range(1 << 24), False, key=lambda size: _is_enough(size, bundle.spec))

    os.environ["STANDIN_MEMORY"] = str(least - 1)
    with pytest.raises(UserError, match=r"to tune and check 2 slots.*lower --batch or --prefill"):
        prepare(bundle, 1, _no_work)

    os.environ["STANDIN_MEMORY"] = str(least)
    prepared = prepare(bundle, 1)
    with pytest.raises(UserError, match="more memory than is free; lower --kv-tokens"):
        prepared.load(kv_tokens=33)
    runner = prepared.load(kv_tokens=32)
    assert memory.device.used == least
    runner.device.close()
