import shutil

import pytest
from hypothesis import HealthCheck, settings

from tests.support.site import Site
lazy from milter_nb.compilation.compiler import fill_writable_cache

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session):
    """Fill the kernel cache first, or compiler progress would appear in the output of a command under test."""
    if not hasattr(session.config, "workerinput"):  # Set in the processes that pytest-xdist starts.
        fill_writable_cache()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr[-1]}"
    return report


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path / "site")


@pytest.fixture(scope="session")
def _trained_db(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("trained"))
    site.train_samples()
    return site.db


@pytest.fixture
def trained(site, _trained_db):
    """Return a site that has learned 200 sample messages of each class."""
    shutil.copytree(_trained_db, site.db)
    return site
