"""Debian's OpenDKIM on loopback. It takes its keys from a file, and so uses no DNS."""

import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.waiting import find_free_port, wait_until

OPENDKIM = shutil.which("opendkim") or shutil.which("opendkim", path="/usr/sbin")
needs_opendkim = pytest.mark.skipif(not OPENDKIM, reason="needs OpenDKIM")


@contextmanager
def run_opendkim(root, keys, **settings):
    """Yield its address, as `smtpd_milters` has it."""
    port, config, key_file = find_free_port(), root / "opendkim.conf", root / "keys"
    key_file.write_text("".join(f"{name} {record.decode()}\n" for name, record in keys.items()))
    settings |= {"Socket": f"inet:{port}@127.0.0.1", "Mode": "v", "TestPublicKeys": key_file}
    config.write_text("".join(f"{name} {value}\n" for name, value in settings.items()))
    with subprocess.Popen([OPENDKIM, "-f", "-x", config]) as process:
        try:
            wait_until(lambda: _is_listening(port))
            yield f"inet:127.0.0.1:{port}"
        finally:
            process.kill()  # It takes seconds over SIGTERM.


def _is_listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))
