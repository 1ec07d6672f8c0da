from contextlib import ExitStack

import pytest

from tests.support.redis import run_redis
from tests.support.relay import RelayHost


@pytest.fixture
def server(tmp_path):
    with run_redis(tmp_path / "redis") as redis_server:
        yield redis_server


@pytest.fixture
def create_host(tmp_path, server):
    """A factory for hosts whose relay is not yet started. The host named `trainer` has that role."""
    with ExitStack() as exit_stack:

        def create_relay_host(name, **settings):
            role = "trainer" if name == "trainer" else "member"
            defaults = {"redis_url": server.url, "redis_role": role, "redis_publish_seconds": 1}
            host = RelayHost(tmp_path / name, min_lessons=5, **defaults | settings)
            exit_stack.callback(host.kill_relay)
            return host

        yield create_relay_host
