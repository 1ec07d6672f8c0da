"""Checks that the scan reaches the mailboxes, and looks in the newest mail for another filter's headers."""

import heapq
import time
from collections.abc import Iterator

from milter_nb.config import Settings
from milter_nb.doctor.findings import HEADER_CONFLICT_REMEDY, Finding, make_error, make_ok
from milter_nb.errors import SourceError
from milter_nb.message.header_fields import Header
from milter_nb.message.status_header import parse_status
from milter_nb.sources import Folder, Mail
from milter_nb.sources.scan import find_sent_folders, find_user_folders

_MAX_FOLDERS = 200
_MESSAGES_PER_FOLDER = 3
_RECENT_SECONDS = 86_400


def check_mailboxes(settings: Settings) -> Iterator[Finding]:
    folders = []
    for result in find_user_folders(settings):
        if isinstance(result, SourceError):
            yield make_error(str(result))
        else:
            folders.append(result.folder)
    yield from (
        make_error(str(result)) for result in find_sent_folders(settings) if isinstance(result, SourceError)
    )
    if folders:
        yield make_ok(f"The scan finds {len(folders)} folders.")
    # Check only the newest message with a verdict, so that a fix shows at the next delivery.
    for mail in _iter_recent_messages(folders[:_MAX_FOLDERS]):
        header = Header(mail.raw)
        values = [header.get_values(name.lower().encode()) for name in settings.header_names]
        if not any(values):
            continue
        if max(map(len, values)) == 1 and any(map(parse_status, values[-1])):
            yield make_ok(f"The newest mail with {settings.header_prefix} headers has only ours.")
        else:
            yield make_error(
                f"Another filter wrote {settings.header_prefix} headers in {mail.source}.",
                f"{HEADER_CONFLICT_REMEDY} Then deliver a message, and check again. "
                "If the milter was down, they came with the message.",
            )
        return


def _iter_recent_messages(folders: list[Folder]) -> Iterator[Mail]:
    recent, since = [], time.time() - _RECENT_SECONDS
    for folder in folders:
        # A Maildir's file names start with the time of delivery.
        for entry in heapq.nlargest(
            _MESSAGES_PER_FOLDER, folder.list_entries(), lambda item: item.name.partition("/")[2]
        ):
            if (stored_time := folder.get_stored_time(entry)) > since:
                recent.append((stored_time, folder, entry))
    for _, folder, entry in sorted(recent, key=lambda item: -item[0]):
        yield from (mail for mail in folder.read_messages(entry) if isinstance(mail, Mail))
