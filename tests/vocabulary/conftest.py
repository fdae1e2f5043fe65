import pytest
from vocabulary.clinic import write_clinic

from suture import load_vocabulary


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """Indexes and models stay out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SUTURE_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        patch.delenv("SUTURE_VOCAB", raising=False)
        yield folder


@pytest.fixture(scope="session")
def clinic(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clinic")
    load_vocabulary(write_clinic(folder / "athena"), folder / "vocab.duckdb")
    return folder / "vocab.duckdb"
