"""Listens on and connects to the milter's socket, whose address is written as in `smtpd_milters`."""

import errno
import grp
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from milter_nb.errors import ProtocolError, ServerError
from milter_nb.milter import client
from milter_nb.sockets import resolve_socket_address

_BACKLOG = 4096
_REMEDIES = {
    errno.EADDRINUSE: "Stop the program that listens there, or choose another address.",
    errno.ENOENT: "Create its directory, or choose another address with --listen.",
    errno.EACCES: "Run as a user who may write there, or choose another address with --listen.",
}


@contextmanager
def open_listener(address: str, group: str | None) -> Iterator[socket.socket]:
    """Yield a non-blocking socket that listens on `address`. A Unix socket is assigned to `group`."""
    try:
        family, socket_address = resolve_socket_address(address)
        listener = socket.socket(family)
        try:
            _bind_unix(listener, socket_address, group) if family == socket.AF_UNIX else _bind_tcp(
                listener, socket_address
            )
            listener.listen(_BACKLOG)
        except BaseException:
            listener.close()
            raise
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "Check the address.")
        raise ServerError(f"cannot listen on {address}: {error.strerror or error}. {remedy}") from error
    listener.setblocking(False)
    try:
        yield listener
    finally:
        if family == socket.AF_UNIX:
            with suppress(OSError):
                os.unlink(socket_address)
        listener.close()


def request_headers(address: str, commands: list[tuple[int, bytes]]) -> dict[str, str]:
    """Send the `commands` of one message to the milter at `address`, and return the headers that it added."""
    try:
        family, socket_address = resolve_socket_address(address)
        with socket.socket(family) as connection, connection.makefile("rb") as replies:
            connection.settimeout(30)
            connection.connect(socket_address)
            return client.run_session(commands, connection.sendall, replies.read)
    except (OSError, ProtocolError) as error:
        raise ServerError(f"no answer from {address}: {error}. Start `milter-nb serve`.") from error


def _bind_tcp(listener: socket.socket, socket_address: Any) -> None:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit these two.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.bind(socket_address)


def _bind_unix(listener: socket.socket, path: str, group: str | None) -> None:
    with suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if stat.S_ISSOCK(os.lstat(path).st_mode) and probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)  # Left by a milter that was killed.
    listener.bind(path)
    os.chmod(path, 0o660)
    try:
        os.chown(path, -1, grp.getgrnam(group or "postfix").gr_gid)
    except (KeyError, OSError) as error:
        if group:
            os.unlink(path)
            raise ServerError(
                f"cannot give {path} to the group {group}. Check socket_group, and that this user is in it."
            ) from error
