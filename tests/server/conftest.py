import shutil

import pytest

from tests.support.site import Site


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory, _trained_db):
    """Like `trained`, for a milter that serves a whole module."""
    site = Site(tmp_path_factory.mktemp("site"))
    shutil.copytree(_trained_db, site.db)
    return site
