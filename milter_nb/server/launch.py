"""Runs a private milter as a child process, for `demo` and the benchmark."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from milter_nb.errors import ServerError


@contextmanager
def run_private_milter(directory: Path, *arguments: str) -> Iterator[tuple[str, int]]:
    """Yield the address and process ID of a milter whose socket and log are in `directory`."""
    socket_path, log_path = directory / "milter.sock", directory / "milter.log"
    command = [sys.executable, "-m", "milter_nb", "serve", "--listen", f"unix:{socket_path}", *arguments]
    with log_path.open("wb") as output, subprocess.Popen(command, stderr=output) as process:
        try:
            while b"listening on" not in log_path.read_bytes():
                if process.poll() is not None:
                    raise ServerError(f"the milter did not start: {log_path.read_text().strip()}")
                time.sleep(0.02)
            yield f"unix:{socket_path}", process.pid
        finally:
            process.terminate()
