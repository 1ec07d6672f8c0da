"""Reads raw messages from a file, directory, Maildir, mbox, IMAP folder or standard input."""

from collections.abc import Iterable, Iterator

from milter_nb.config import Settings
from milter_nb.sources.folder import MAX_MESSAGE_BYTES, Entry, Folder, Mail, NotMail
from milter_nb.sources.special_use import SpecialFolders
from milter_nb.sources.tree import find_local_folders
lazy from milter_nb.sources.imap import ImapFolder

__all__ = ["MAX_MESSAGE_BYTES", "Entry", "Folder", "Mail", "NotMail", "open_source", "read_mail"]


def open_source(path: str, settings: Settings, *, ham: bool = False) -> Iterator[Folder]:
    """Yield the mail folders at `path`, which is a local path, "-" or an IMAP URL.

    If `ham` is true, skip the Junk, Unsure, Trash, Drafts and Sent folders below `path`.
    """
    if path.lower().startswith(("imap://", "imaps://")):
        yield ImapFolder(path, settings)
    else:
        yield from find_local_folders(path, SpecialFolders(settings), ham)


def read_mail(paths: Iterable[str], settings: Settings, *, ham: bool = False) -> Iterator[Mail | NotMail]:
    """Yield every message in `paths`, in the order given. Each folder's entries are sorted by name."""
    for path in paths:
        for folder in open_source(path, settings, ham=ham):
            entries = sorted(folder.list_entries())
            folder.plan_reads(entries)
            for entry in entries:
                yield from folder.read_messages(entry)
