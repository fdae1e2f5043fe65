import pytest
from vocabulary.clinic import write_clinic

from suture import load_vocabulary


@pytest.fixture(scope="session")
def clinic(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clinic")
    load_vocabulary(write_clinic(folder / "athena"), folder / "vocab.duckdb")
    return folder / "vocab.duckdb"
