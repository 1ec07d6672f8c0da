"""The exception types. Each message names the cause and the remedy, and is shown without a traceback."""

import re

OUT_OF_MEMORY = (
    "there is not enough memory. What was learned is safe, and the last table stays in use. "
    "Free some memory or add swap, or lower max_lessons, then repeat the command."
)
# The out-of-memory messages of the dynamic loader, the kernel, threading and zstd.
_NO_MEMORY = re.compile(
    r"failed to map segment|cannot map zero-fill|Cannot allocate memory"
    r"|can't start new thread|Allocation error"
)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether `error` or any of its causes is an allocation failure.

    Libraries wrap these in exceptions of many types.
    """
    while error is not None:
        is_application_error = isinstance(error, MilterNbError)  # Its text may quote mail.
        if isinstance(error, MemoryError) or (not is_application_error and _NO_MEMORY.search(str(error))):
            return True
        error = error.__cause__ or error.__context__
    return False


class MilterNbError(Exception):
    """A failure that the user can fix."""


class ConfigError(MilterNbError):
    """A setting or the configuration file is wrong."""


class OptionError(ConfigError):
    """A value on the command line is wrong."""


class SourceError(MilterNbError):
    """A path or an IMAP folder cannot be read."""


class StoreError(MilterNbError):
    """The database cannot be read or written."""


class ServerError(MilterNbError):
    """The milter cannot start, or cannot be reached."""


class CompilationError(MilterNbError):
    """The kernels cannot be compiled into the cache."""


class RelayError(MilterNbError):
    """Redis cannot be reached, or sent something unusable."""


class ProtocolError(MilterNbError):
    """The peer does not speak the milter protocol."""
