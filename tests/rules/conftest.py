import pytest
from rules.harness import Converter


@pytest.fixture
def engine_flags():
    """The flags that choose the engine. Parametrize this, and every behaviour test runs on each."""
    return ()


@pytest.fixture
def convert(tmp_path, engine_flags):
    return Converter(tmp_path, engine_flags)
