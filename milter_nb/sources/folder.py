"""Defines the interface, result types and errors that all mail sources share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from milter_nb.errors import SourceError
from milter_nb.escaping import escape_unprintable
from milter_nb.message import limits

MAX_MESSAGE_BYTES = limits.MAX_MESSAGE_BYTES
MAX_READ_BYTES = MAX_MESSAGE_BYTES + 1  # One byte over the limit, so that the parser can detect truncation.


class Entry(NamedTuple):
    """One item in a folder listing: a file or an IMAP message."""

    name: str  # Opaque outside the folder that listed it.
    key: bytes | None  # Changes when the content changes. None if changes cannot be detected.
    unread: bool  # Always False except in Maildirs and IMAP folders.


class Mail(NamedTuple):
    """One raw message and its location."""

    source: str  # The location to display. Escape it before printing.
    raw: bytes
    is_standalone: bool  # The user named this one message, or gave it on standard input.


class NotMail(NamedTuple):
    """Content at `source` that was skipped, and the `reason` to display."""

    source: str
    reason: str


class Folder(ABC):
    """A mail folder. Listing is cheap, so a caller can read only the entries that it has not seen."""

    identity: str  # An absolute path, or a URL without a password.
    forkable = True  # Whether a forked child may call `read_messages`.

    @abstractmethod
    def list_entries(self) -> list[Entry]:
        """Return the entries that are not flagged as deleted, in no particular order."""

    @abstractmethod
    def read_messages(self, entry: Entry) -> Iterator[Mail | NotMail]:
        """Yield the messages of `entry`: several for an mbox, and none if it no longer exists."""

    @abstractmethod
    def get_stored_time(self, entry: Entry) -> float:
        """Return the Unix time when `entry` was stored, or the current time if it no longer exists."""

    def filter_entries(self, entries: Iterable[Entry], text: bytes) -> Iterator[Entry]:
        """Yield the `entries` whose first lines contain `text`. Others may be yielded too."""
        yield from entries

    def plan_reads(self, entries: Sequence[Entry]) -> None:  # noqa: B027
        """Declare that `entries` will be read in this order, so a remote folder can batch its fetches."""


def create_format_error(path: str, format_name: str) -> SourceError:
    return SourceError(
        f"cannot read {escape_unprintable(path)}: Dovecot's {format_name} format is not supported. "
        "Read this mail over IMAP instead: give imaps://USER@HOST/FOLDER to --spam or --ham, "
        "or to the setting spam or ham."
    )


def create_read_error(path: str, error: OSError) -> SourceError:
    remedy = (
        "Run as a user who may read it, or give this user access."
        if isinstance(error, PermissionError)
        else "Check the path."
    )
    return SourceError(f"cannot read {escape_unprintable(path)}: {error.strerror}. {remedy}")
