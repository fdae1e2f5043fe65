import pytest

import suture


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The demo after its run. Tests must not change it."""
    folder = tmp_path_factory.mktemp("lineage") / "demo"
    suture.run_demo(folder)
    return folder
