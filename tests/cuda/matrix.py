"""Every kernel and every choice of the tuner, for every GPU. `make test-compile` runs this."""

import pytest
from msgspec.structs import replace

from graphs.backends.cuda.lowering import lower
from graphs.programs import all_programs
from tests.cuda.test_compile import SHARED_KB, SPEC, assert_sound, products
from tools.selftest.subjects import QUANTISED


@pytest.mark.parametrize("arch", SHARED_KB)
def test_llama_8b_with_a_draft(arch, tmp_path):
    assert_sound(lower(SPEC, all_programs(SPEC), arch)[1], arch, tmp_path)


@pytest.mark.parametrize("arch", SHARED_KB)
@pytest.mark.parametrize("format", [*QUANTISED, "fp16"])
def test_other_formats(arch, format, tmp_path):
    assert_sound(products(format, ["gate_up", "down"], arch), arch, tmp_path)


@pytest.mark.parametrize("arch", [*SHARED_KB][1:])
def test_fp8_kv(arch, tmp_path):
    spec = replace(SPEC, kv="fp8", draft=None, trees=())
    kernels = lower(spec, all_programs(spec), arch)[1]
    assert_sound({k: v for k, v in kernels.items() if "branch" in v.types}, arch, tmp_path)
