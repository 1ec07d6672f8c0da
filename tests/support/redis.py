"""A private redis-server on loopback, with an append-only file. It can be killed and started again."""

import shutil
import subprocess
from contextlib import contextmanager

import pytest
import redis

from tests.support.waiting import find_free_port, wait_until

needs_redis = pytest.mark.skipif(not shutil.which("redis-server"), reason="needs redis-server")


class Redis:
    def __init__(self, root, config):
        self._root, self.port = root, find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, protocol=2)
        root.mkdir()
        base_config = (
            f'bind 127.0.0.1\nport {self.port}\nlogfile log\nsave ""\nappendonly yes\nappendfsync always\n'
        )
        (root / "redis.conf").write_text(base_config + config)

    def start(self):
        self._process = subprocess.Popen(["redis-server", "./redis.conf"], cwd=self._root)
        wait_until(self._is_accepting)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def _is_accepting(self):
        assert self._process.poll() is None, "redis-server did not start"
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False


@contextmanager
def run_redis(root, config=""):
    server = Redis(root, config)
    try:
        server.start()
        yield server
    finally:
        server.kill()
