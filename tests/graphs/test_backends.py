"""The back-end suite on the host's back ends. tests/cuda runs it on the GPU kernels."""

import pytest

from plugins.cpu import _native
from tools.selftest.harness import Harness
from tools.selftest.suite import CHECKS


@pytest.fixture(scope="module", params=["reference", *(f"cpu-{i}" for i in _native.isas())])
def harness(request, tmp_path_factory):
    backend, _, isa = request.param.partition("-")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DRAFTGRAPH_ISA", isa)
        yield Harness(
            backend, tmp_path_factory.mktemp("derived"), 1 if backend == "reference" else 3
        )


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_suite(harness, check):
    check(harness)
