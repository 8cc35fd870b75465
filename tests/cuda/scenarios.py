"""Checks that must run inside a process that has the stand-in driver. Run one by its name."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from graphs.backends.cuda import driver, tiling, transfers
from graphs.backends.cuda.memory import Memory
from graphs.buffers import declare
from graphs.errors import UserError
from graphs.rig import Lane
from graphs.selfcheck import first_logits, relative_error
from graphs.spec import Bucket
from tests.standin import driver as standin
from tests.standin import memory
from tools.selftest.harness import Harness, Subject
from tools.selftest.models import TINY, make_spec, random_weights

SCENARIOS = {}
ONE_LAYER = replace(TINY, layers=1)


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def subject(name="small", format="bf16"):
    return Subject(
        name, make_spec(ONE_LAYER, None, format, (1,), (0, 3), (8,), 800), random_weights
    )


@scenario
def a_round_is_one_launch_between_two_copies(harness):
    with harness.rig(subject()) as rig:
        rig.start(0, np.arange(3, dtype=np.int32))
        before, allocations = standin.calls.copy(), dict(memory.device.sizes)
        rig.round(Bucket(1, 3, False), [Lane(0, drafts=[1, 2])])
        assert memory.device.sizes == allocations
        work = ["cuMemcpyHtoDAsync", "cuGraphLaunch", "cuMemcpyDtoHAsync"]
        waiting = ["cuEventRecord", "cuEventSynchronize"]
        assert standin.calls - before == dict.fromkeys(work + waiting, 1)
    assert not memory.device.sizes
    assert not any(isinstance(one, standin.Executable) for one in standin.objects.values())


@scenario
def copies_larger_than_the_staging_memory_arrive_whole(harness):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transfers, "STAGING_BYTES", 256)
        with harness.rig(subject()) as rig:
            values = np.arange(4 * TINY.vocab, dtype=np.float32)
            for start in range(0, 100, 10):
                rig.device.write("target.logits", values[start : start + 10], start)
            rig.device.write("target.logits", values[100:], 100)
            np.testing.assert_array_equal(rig.device.read("target.logits", 4).ravel(), values)


@scenario
def splits_give_the_same_bits_however_programs_share_them(harness):
    """Four splits, of which only the later rows of the tile reach the last."""
    found, prompt = [], np.arange(767, dtype=np.int32) % 50
    for sharers in (1, 2, 4):
        model = subject(f"shared by {sharers}")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tiling, "attention_sharers", partial(lambda n, *_: n, sharers))
            harness.recipe(model)
        with harness.with_oracle(model) as rigs:
            shape, dtype = declare(model.spec, rigs[0].runner.pages)["target.pool"]
            pool = np.random.default_rng(0).standard_normal(shape).astype(dtype)
            logits = []
            for rig in rigs:
                rig.device.write("target.pool", pool)
                rig.load(0, prompt)
                rig.round(Bucket(1, 3, False), [Lane(0, drafts=[1, 2, 3])])
                logits.append(rig.logits(Bucket(1, 3, False)))
        assert relative_error(*logits) < 0.01
        found.append(logits[0].tobytes())
    assert len(set(found)) == 1


@scenario
def fp16_and_fp32_weights_agree_with_the_reference(harness):
    for format in ("fp16", "fp32"):
        with harness.with_oracle(subject(format, format)) as (rig, oracle):
            assert relative_error(first_logits(rig)[0], first_logits(oracle)[0]) < 0.002


@scenario
def running_out_of_device_memory_is_a_clear_error(harness):
    recipe = harness.recipe(subject())
    with pytest.raises(UserError, match="lower --kv-tokens"):
        harness.backend.load(recipe, 10**7, 1, {})
    assert not memory.device.sizes


@scenario
def the_stand_in_refuses_what_a_driver_would_get_wrong(harness):
    driver.use_gpu()
    held, stream, refused = Memory(), driver.call("cuStreamCreate", 1), driver.CudaError
    address, pinned, pageable = held.on_device(64), held.pinned(64), np.zeros(64, np.uint8)
    for source, size in ((pageable, 64), (pinned, 65)):
        with pytest.raises(refused):
            driver.call("cuMemcpyHtoDAsync", address, source.ctypes.data, size, stream)
    driver.call("cuMemsetD8Async", address, 7, 64, stream)
    driver.call("cuMemcpyDtoHAsync", pinned.ctypes.data, address, 64, stream)
    assert pinned[0] != 7, "work must wait until the host does"

    driver.call("cuStreamBeginCapture", stream, driver.cu.CUstreamCaptureMode(1))
    with pytest.raises(refused, match="CAPTURE"):
        driver.call("cuStreamSynchronize", stream)
    with pytest.raises(UserError, match="Capture"):
        held.on_device(64)
    driver.call("cuStreamEndCapture", stream)
    driver.call("cuStreamSynchronize", stream)
    assert pinned[0] == 7

    with harness.rig(subject()) as rig, pytest.raises(refused):
        rig.start(0, np.array([10**6, 1], np.int32))  # a token far past the embedding
        rig.runner.wait()


if __name__ == "__main__":
    SCENARIOS[sys.argv[1]](Harness("cuda", Path(sys.argv[2]), 1))
