"""Records correspondents from the users' Sent folders, and erases a user's correspondents."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import cached_property

from milter_nb.config import DAY, Settings
from milter_nb.dataset.parsing import get_reader, parse_timestamp
from milter_nb.errors import MilterNbError, SourceError, StoreError
from milter_nb.owners import OwnerResolver
from milter_nb.senders.addresses import HASH_BYTES, extract_addresses, hash_parts
from milter_nb.senders.correspondents import (
    MAX_RECIPIENTS,
    RETENTION_DAYS,
    CorrespondentRecord,
    CorrespondentStore,
    create_erasure_record,
)
from milter_nb.senders.sender import parse_stored_sender
from milter_nb.senders.sent_records import build_sent_records
from milter_nb.sources import Entry, Folder, Mail
from milter_nb.sources.scan import find_sent_folders
from milter_nb.store.keys import compute_owner_id
lazy from milter_nb.message.reader import Message
lazy from milter_nb.scoring.scorer import Scorer

_RECORDS_PER_TRANSACTION = 500  # Bounds a write transaction, which may block the milter.
_MIN_BULK_SPAM_MESSAGES = 5  # In one folder on one day.


def erase_correspondents(settings: Settings, owner: bytes) -> int:
    """Erase the correspondents of `owner` and return their count. Earlier sent mail cannot add them again."""
    with closing(CorrespondentStore(settings)) as correspondents:
        return correspondents.add_records([create_erasure_record(owner)])


def scan_sent_folders(settings: Settings) -> list[MilterNbError]:
    """Record correspondents from new messages in the scan_sent folders. Return the errors that occurred."""
    failures: list[MilterNbError] = []
    with closing(CorrespondentStore(settings)) as correspondents:
        scanner = _SentScanner(settings, correspondents)
        for result in find_sent_folders(settings):
            try:
                if isinstance(result, SourceError):
                    raise result
                scanner.scan_folder(result.folder, result.user)
            except SourceError as error:
                failures.append(error)
            except StoreError as error:
                return [*failures, error]
    return failures


class _SentScanner:
    def __init__(self, settings: Settings, correspondents: CorrespondentStore) -> None:
        self._settings, self._correspondents, self._owners = settings, correspondents, OwnerResolver(settings)
        self._now = time.time()

    @cached_property
    def _scorer(self) -> Scorer:
        """Created on first use, so that a run with no new messages does not load Numba."""
        scorer = Scorer(replace(self._settings, allow=(), block=()))
        scorer.refresh()
        return scorer

    def scan_folder(self, folder: Folder, user: str) -> None:
        """Record correspondents from the entries of `folder` that are not in its scan cache."""
        owner = self._owners.get_owner(user)
        entries = {hash_parts(entry.key or b""): entry for entry in folder.list_entries()}
        scan_cache = self._correspondents.get_checkpoint(cache_name := f"{owner} {folder.identity}")
        seen_keys = {
            scan_cache[start : start + HASH_BYTES] for start in range(0, len(scan_cache), HASH_BYTES)
        }
        records: list[CorrespondentRecord] = []
        new_entries = [entries[key] for key in entries.keys() - seen_keys]
        for message, stored_at in self._select_messages(folder, new_entries, owner):
            records += self._build_records(message, stored_at, owner)
            if len(records) >= _RECORDS_PER_TRANSACTION:
                self._correspondents.add_records(records)
                records = []
        if entries.keys() != seen_keys:
            self._correspondents.add_records(records)
            self._correspondents.set_checkpoint(cache_name, b"".join(entries))

    def _select_messages(
        self, folder: Folder, entries: list[Entry], owner: str
    ) -> Iterator[tuple[Message, float]]:
        """Yield the sent messages in `entries` with their storage times, except spam that was sent in bulk.

        A short note can score as spam, so spam is skipped only on a day when most of the mail was spam.
        """
        ham_counts: Counter[float] = Counter()
        spam_entries: defaultdict[float, list[Entry]] = defaultdict(list)
        for entry in entries:
            for message, stored_at in self._read_sent_messages(folder, entry, owner):
                if self._scorer.score_with_model(message).name == "spam":
                    spam_entries[stored_at // DAY].append(entry)  # Read again later, to bound the memory.
                else:
                    ham_counts[stored_at // DAY] += 1
                    yield message, stored_at
        for day, day_entries in spam_entries.items():
            if len(day_entries) < _MIN_BULK_SPAM_MESSAGES or len(day_entries) <= ham_counts[day]:
                for entry in day_entries:
                    yield from self._read_sent_messages(folder, entry, owner)

    def _read_sent_messages(
        self, folder: Folder, entry: Entry, owner: str
    ) -> Iterator[tuple[Message, float]]:
        """Yield the message in `entry` with its storage time, unless it is expired or received mail."""
        stored_at = min(folder.get_stored_time(entry), self._now)
        for mail in folder.read_messages(entry) if stored_at > self._now - RETENTION_DAYS * DAY else ():
            if not isinstance(mail, Mail):
                continue
            message = get_reader().read_stored(mail.raw)
            sender = parse_stored_sender(message)
            # Some users file received mail in Sent, next to their replies.
            if not sender.hop() or self._owners.get_owner(sender.address.decode(errors="replace")) == owner:
                yield message, stored_at

    def _build_records(self, message: Message, stored_at: float, owner: str) -> list[CorrespondentRecord]:
        header = message.header
        recipient_fields = [*header.get_values(b"to"), *header.get_values(b"cc"), *header.get_values(b"bcc")]
        return build_sent_records(
            message,
            compute_owner_id(owner),
            extract_addresses(recipient_fields, MAX_RECIPIENTS),
            min(parse_timestamp(header.get_first_value(b"date")) or stored_at, stored_at),
            self._correspondents.has_record,
        )
