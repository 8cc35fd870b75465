import os
import shutil

import pytest
from hypothesis import settings

from tests import standin
from tests.checkpoints import build, write_checkpoint

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # the tests already run side by side
os.environ["DRAFTGRAPH_KEEP_PROFILE"] = "1"  # so a shared bundle's never changes under a test


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    os.environ["DRAFTGRAPH_CACHE"] = str(folder)
    if "PYTEST_XDIST_WORKER" in os.environ:  # so that no kernel is compiled by two workers
        (kernels := tmp_path_factory.getbasetemp().parent / "triton").mkdir(exist_ok=True)
        (folder / "triton").symlink_to(kernels)
    return folder


@pytest.fixture(scope="module", autouse=True)
def no_bundles_from_other_files(cache):
    """Which files share a process changes from run to run. Compiled kernels are kept."""
    shutil.rmtree(cache / "bundles", ignore_errors=True)


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("models") / "target")


@pytest.fixture(scope="session")
def draft(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("models") / "draft", num_hidden_layers=1)


@pytest.fixture(scope="session")
def bundle(tmp_path_factory, target, draft):
    out = tmp_path_factory.mktemp("bundles") / "pair"
    return build(target, out, draft, batch=(1, 2, 4), k=(0, 1, 2, 3, 4, 5), max_context=512)


@pytest.fixture(scope="module")
def gpu(tmp_path_factory, cache):
    """A folder, and the environment of a process that sees the stand-in GPU."""
    folder = tmp_path_factory.mktemp("gpu")
    return folder, standin.environment(folder)
