"""Describes the stored examples and their owners, for `milter-nb lessons` and for warnings."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

import zstandard

from milter_nb.config import Settings
from milter_nb.errors import SourceError
from milter_nb.message.excerpt import split_sections
from milter_nb.owners import OwnerResolver
from milter_nb.store.examples import ExampleStore
from milter_nb.store.keys import (
    SHARED_ID,
    ExampleKey,
    compute_owner_id,
    get_key_owner,
)
from milter_nb.store.records import USER_ACTION_SOURCES, LabelPriority, LabelSource, TrainingExample
lazy from milter_nb.sources.scan import find_user_folders

_FROM_HEADER = re.compile(rb"^from:[ \t]*+(.{0,400})", re.IGNORECASE | re.MULTILINE)
_FROM_NAME_ANNOTATION = re.compile(rb"^from-name (.{1,200})", re.MULTILINE)
_HEX_OWNER_ID = re.compile(r"[0-9a-f]{16}")
LABEL_SOURCE_NAMES: dict[int, str] = {
    LabelSource.SCAN: "scan",
    LabelSource.FOLDER: "folder",
    LabelSource.SINGLE_FILE: "named alone",
    LabelSource.LEGACY_CORRECTION: "correction",
    LabelSource.MOVE: "move",
    LabelSource.APPEND: "append",
    LabelSource.REPORT: "report",
}


class UserSummary(NamedTuple):
    """The counts of one owner's examples."""

    name: str  # Empty for shared examples.
    spam_count: int
    ham_count: int
    move_count: int
    bulk_move_count: int  # The moves that were demoted to LabelPriority.INFERRED.
    excluded_count: int
    last_stored_at: float
    is_unreliable: bool


class ExampleDescription(NamedTuple):
    """One example, as displayed."""

    owner: str
    is_spam: bool
    stored_at: float
    labeled_at: float
    label_source: str
    exclusion_reason: str  # Why the fit excluded it. Empty if it is used.
    previous_is_spam: bool | None  # Whether the previous version was spam. None if there is none.
    sender: str
    subject: str


class ExampleListing:
    """The examples in `store` of `user` (empty for all) that were stored at or after `since`."""

    def __init__(self, store: ExampleStore, settings: Settings, user: str, since: float | None) -> None:
        self._store = store
        with store.begin_transaction():
            candidates = (
                store.iterate_owner_examples(resolve_owner_id(user, settings))
                if user
                else store.list_examples()
            )
            self._selected = [item for item in candidates if since is None or item[1].stored_at >= since]
            self._exclusion_reasons = store.get_exclusions()
            self._names = resolve_owner_names(
                store, settings, {get_key_owner(key) for key, _ in self._selected}
            )

        if user and resolve_owner_id(user, settings).hex() != user:
            self._names = dict.fromkeys(self._names, OwnerResolver(settings).get_owner(user))

    def summarize_users(self) -> list[UserSummary]:
        """Return one row per owner, unreliable users first."""
        groups: defaultdict[bytes, list[TrainingExample]] = defaultdict(list)
        excluded_priorities: defaultdict[bytes, list[int]] = defaultdict(list)  # Label priorities.
        for key, example in self._selected:
            groups[get_key_owner(key)].append(example)
            if key in self._exclusion_reasons:
                excluded_priorities[get_key_owner(key)].append(example.priority)
        rows = []
        for owner, examples in groups.items():
            spam_count = sum(example.is_spam for example in examples)
            move_priorities = (
                [example.priority for example in examples if example.label_source in USER_ACTION_SOURCES]
                if owner != SHARED_ID
                else []
            )
            bulk_count, last_stored_at = (
                move_priorities.count(LabelPriority.INFERRED),
                max(example.stored_at for example in examples),
            )
            counts = (
                spam_count,
                len(examples) - spam_count,
                len(move_priorities),
                bulk_count,
                len(excluded := excluded_priorities[owner]),
            )
            is_unreliable = owner != SHARED_ID and (
                bulk_count > 0
                or has_high_exclusion_rate(
                    len(excluded), len(examples), excluded.count(LabelPriority.EXPLICIT)
                )
            )
            rows.append(UserSummary(self._names[owner], *counts, last_stored_at, is_unreliable))
        return sorted(
            rows,
            key=lambda row: (
                not row.is_unreliable,
                not row.name,
                -row.bulk_move_count - row.excluded_count,
                row.name,
            ),
        )

    def describe_examples(self) -> list[ExampleDescription]:
        """Return the selected examples, oldest first."""
        decompress = zstandard.ZstdDecompressor().decompress

        def describe_example(key: ExampleKey, example: TrainingExample) -> ExampleDescription:
            excerpt = split_sections(decompress(self._store.get_excerpt(example)))
            is_bulk = (
                example.label_source in USER_ACTION_SOURCES and example.priority == LabelPriority.INFERRED
            )
            history = self._store.get_label_history(key)
            return ExampleDescription(
                self._names[get_key_owner(key)],
                example.is_spam,
                example.stored_at,
                example.labeled_at,
                "bulk " * is_bulk + LABEL_SOURCE_NAMES[example.label_source],
                self._exclusion_reasons.get(key, ""),
                history[-1].is_spam if history else None,
                _format_sender(excerpt.headers, excerpt.annotations),
                excerpt.subject.decode(errors="replace"),
            )

        self._selected.sort(key=lambda item: (item[1].stored_at, item[1].labeled_at, item[1].serial))
        with self._store.begin_transaction():
            return [describe_example(*item) for item in self._selected]


def _format_sender(headers: bytes, annotations: bytes) -> str:
    sender = match[1].strip() if (match := _FROM_HEADER.search(headers)) else b""
    # Use the decoded name.
    if b"=?" in sender and b"<" in sender and (name := _FROM_NAME_ANNOTATION.search(annotations)):
        sender = name[1] + b" " + sender[sender.rindex(b"<") :]
    return sender.decode(errors="replace")


def has_high_exclusion_rate(excluded_count: int, total_count: int, excluded_explicit_count: int) -> bool:
    """Return whether a user has an unusual number of excluded examples.

    Every user has a few apparent label errors. An explicit label is excluded only because of its user, so
    `excluded_explicit_count` has the lowest threshold.
    """
    return (
        excluded_explicit_count >= 2
        or excluded_count >= max(3, total_count / 10)
        or excluded_count >= max(10, total_count / 50)
    )


def resolve_owner_id(user: str, settings: Settings) -> bytes:
    """Return the owner id for the argument `user`: an address, a login name, or an owner id in hex."""
    return (
        bytes.fromhex(user)
        if _HEX_OWNER_ID.fullmatch(user)
        else compute_owner_id(OwnerResolver(settings).get_owner(user))
    )


def resolve_owner_names(
    store: ExampleStore, settings: Settings, owners: Collection[bytes]
) -> dict[bytes, str]:
    """Return the address of each of `owners`, or the id in hex if no known address matches.

    Format 1 stored only the ids.
    """
    names = {SHARED_ID: ""} | store.get_owner_names()
    if not names.keys() >= set(owners):
        names = {compute_owner_id(name): name for name in _iterate_known_users(settings)} | names
    return {owner: names.get(owner, owner.hex()) for owner in owners}


def _iterate_known_users(settings: Settings) -> Iterator[str]:
    owners = OwnerResolver(settings)
    yield from owners.get_mapped_owners()
    yield from map(owners.get_owner, settings.scan_skip_users)
    for user_folder in find_user_folders(settings):
        if not isinstance(user_folder, SourceError):
            yield owners.get_owner(user_folder.user)
