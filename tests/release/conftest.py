import pytest

from tests.release.making import make_release


@pytest.fixture(scope="session")
def releases(bundle, tmp_path_factory):
    """A release and its child."""
    folder = tmp_path_factory.mktemp("released") / "store"
    old = make_release(bundle, folder, "fixed:2")
    return old, make_release(bundle, folder, "fixed:3", old)
