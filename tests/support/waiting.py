"""Finds free ports for private servers, and polls until a condition holds."""

import socket
import time
from contextlib import ExitStack


def wait_until(condition, timeout=60, log=str):
    """Return the first true result of `condition`. After `timeout` seconds, fail with what `log` returns."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out\n{log()}"
        time.sleep(0.02)
    return result


def find_free_ports(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def find_free_port():
    return find_free_ports(1)[0]
