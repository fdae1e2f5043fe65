import os
from pathlib import Path

import pytest

IN_CI = bool(os.environ.get("CI"))


@pytest.fixture(scope="session")
def corpus():
    """Public data with reference results, which is kept outside the repository."""
    folder = Path(os.environ.get("SUTURE_CORPUS", Path(__file__).parents[2] / "shared" / "corpus"))
    if not folder.is_dir():
        pytest.skip("the corpus is absent; set SUTURE_CORPUS to its folder")
    return folder.resolve()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if IN_CI and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"A skip is a failure in CI: {report.longrepr[2]}"
    return report
