import pytest

from tests.support.dovecot import run_dovecot
from tests.support.host import run_filtered_host


@pytest.fixture(scope="session")
def dovecot():
    with run_dovecot() as server:
        yield server


@pytest.fixture(scope="session")
def new_host(tmp_path_factory, _trained_db, dovecot):
    """Makes a trained mail host, to be used in a `with` statement."""
    return lambda kind=run_filtered_host, **options: kind(
        tmp_path_factory.mktemp("host"), _trained_db, dovecot, **options
    )
