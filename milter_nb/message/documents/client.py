"""Starts the parser process on demand, and sends it documents."""

import os
import signal
import socket
import struct
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from milter_nb.message.documents.content import MAX_ENCODED_BYTES, UNREAD, Content, decode_content

IDLE_SECONDS = 60.0
TIMEOUT_SECONDS = 10.0  # Wall time for one reply. Only a stopped or starved process reaches it.
# Isolated mode ignores PYTHONPATH, so the directory that holds this package is an argument.
_PROGRAM = (
    "import sys; sys.path.insert(0, sys.argv[1]); "
    "from milter_nb.message.documents.service import run_service; run_service(float(sys.argv[2]))"
)


class ParserProcess:
    """A handle of the process that runs `service`. It is thread-safe, and must not be used after a fork."""

    def __init__(self) -> None:
        self.pid = 0
        self._connection: Connection | None = None
        self._lock = threading.Lock()

    def parse_documents(self, documents: Sequence[bytes]) -> list[Content]:
        """Return the content of each of `documents`, which belong to one message and share its CPU limit."""
        with self._lock:
            while True:
                was_started = self._connection is not None
                try:
                    return _exchange_documents(self._connection or self._start_process(), documents)
                except (OSError, EOFError) as error:
                    self.stop_process()
                    # A process that was started earlier may have exited because it was idle.
                    if not was_started or isinstance(error, TimeoutError):
                        return [UNREAD]

    def stop_process(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)

    def _start_process(self) -> Connection:
        """Spawn a new interpreter. A fork would be unsafe with threads, and would map the caller's data."""
        connection, child_connection = Pipe()
        with child_connection:
            self.pid = os.posix_spawn(
                sys.executable,
                [sys.executable, "-I", "-c", _PROGRAM, str(Path(__file__).parents[3]), str(IDLE_SECONDS)],
                {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"},
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, child_connection.fileno(), 0),
                    (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                ],
                setpgroup=0,  # Ctrl-C is for the caller. The process exits when the socket closes.
                setsigmask=(),
                setsigdef=(signal.SIGPROF, signal.SIGALRM, signal.SIGCHLD),
            )
        # Sending blocks once the socket buffer is full, so it needs a timeout too.
        with socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as duplicate:
            duplicate.setsockopt(
                socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", int(TIMEOUT_SECONDS), 0)
            )
        self._connection = connection
        return connection


def _exchange_documents(connection: Connection, documents: Sequence[bytes]) -> list[Content]:
    connection.send_bytes(b"")
    contents = []
    for document in documents:
        connection.send_bytes(document)
        if not connection.poll(TIMEOUT_SECONDS):
            raise TimeoutError
        contents.append(decode_content(connection.recv_bytes(MAX_ENCODED_BYTES)))
    return contents


@cache
def _get_parser_process(owner_pid: int) -> ParserProcess:
    """Return the handle for `owner_pid`. A forked child must not share its parent's socket."""
    return ParserProcess()


def parse_documents(documents: Sequence[bytes]) -> list[Content]:
    """Parse the `documents` of one message, and block until done. A failure gives UNREAD."""
    return _get_parser_process(os.getpid()).parse_documents(documents)
