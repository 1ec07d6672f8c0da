"""The daemon's log: lines on standard error, for systemd to keep."""

import os
import select
import traceback

from milter_nb.escaping import escape_unprintable

_STDERR = 2
_writable = select.poll()
_writable.register(_STDERR, select.POLLOUT)


def log(text: str) -> None:
    """Write one line. If nobody is reading the log, the line is dropped so that mail is not held up."""
    try:
        if _writable.poll(0):
            os.write(_STDERR, escape_unprintable(text[:900]).encode(errors="replace") + b"\n")
    except OSError:
        pass


def describe_error(error: BaseException) -> str:
    """Return the type and source location of `error`. Its message is omitted, because it may quote mail."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {frame.filename}:{frame.lineno}"
