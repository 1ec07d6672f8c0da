"""Parses socket addresses written as in `smtpd_milters`, and accepts connections."""

import ctypes
import errno
import os
import socket
from typing import Any

_accept4 = ctypes.CDLL(None, use_errno=True).accept4
_ACCEPT_FLAGS = int(socket.SOCK_NONBLOCK | socket.SOCK_CLOEXEC)


def accept_descriptor(listener: socket.socket) -> int:
    """Accept a connection as a non-blocking descriptor. Raises OSError.

    `socket.accept` makes two more system calls and a socket object, at 5% of the cost of a small message.
    """
    descriptor: int = _accept4(listener.fileno(), None, None, _ACCEPT_FLAGS)
    if descriptor < 0:
        error_number = ctypes.get_errno()
        raise OSError(error_number, os.strerror(error_number))
    return descriptor


def resolve_socket_address(address: str) -> tuple[socket.AddressFamily, Any]:
    """Return the family and socket address for `address`, `unix:PATH` or `inet:HOST:PORT`. Raises OSError."""
    kind, _, rest = address.partition(":")
    if kind == "unix":
        return socket.AF_UNIX, rest
    host, _, port = rest.rpartition(":")
    if int(port) > 0xFFFF:
        raise OSError(errno.EINVAL, "No such port")
    # As bytes, because the IDNA codec refuses a malformed name with an error of its own.
    results = socket.getaddrinfo(os.fsencode(host.strip("[]")), port, type=socket.SOCK_STREAM)
    family, *_, socket_address = min(results, key=lambda entry: entry[0])  # IPv4 first.
    return family, socket_address
