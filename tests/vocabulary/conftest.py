import pytest


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """Indexes and models stay out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SUTURE_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        patch.delenv("SUTURE_VOCAB", raising=False)
        yield folder
