import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("ids.hospital", "origins.kinds", "origins.published")

IN_CI = bool(os.environ.get("CI"))
SERVERS = {"postgres_server", "mariadb", "s3_server", "spark", "context", "engine"}
"""The fixtures that start a server or a browser. `engine` asks for its server only once the test runs."""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SERVERS.intersection(item.fixturenames) or item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def corpus():
    """Public data with reference results, which is kept outside the repository."""
    folder = Path(os.environ.get("SUTURE_CORPUS", Path(__file__).parents[2] / "shared" / "corpus"))
    if not folder.is_dir():
        pytest.skip("the corpus is absent; set SUTURE_CORPUS to its folder")
    return folder.resolve()


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """Tests stay out of the user's own cache and bindings."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SUTURE_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        for name in ("SOURCE", "TARGET", "VOCAB", "MEMORY_LIMIT"):
            patch.delenv(f"SUTURE_{name}", raising=False)
        yield folder


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if IN_CI and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"A skip is a failure in CI: {report.longrepr[2]}"
    return report
