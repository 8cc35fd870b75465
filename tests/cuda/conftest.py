import pytest

from tests import standin


@pytest.fixture(scope="module")
def gpu(tmp_path_factory, cache):
    """A folder, and the environment of a process that sees the stand-in GPU."""
    folder = tmp_path_factory.mktemp("gpu")
    return folder, standin.environment(folder)
