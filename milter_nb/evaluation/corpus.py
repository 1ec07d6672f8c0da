"""Reads labeled mail once, under the trainer's rules, into a corpus for evaluation."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from milter_nb.config import Settings
from milter_nb.dataset.parsing import parse_mail
from milter_nb.dataset.writer import Observer
from milter_nb.evaluation.other_filters import FilterVerdict, parse_filter_verdicts
from milter_nb.ingest.importer import ImportTask, is_old_enough, may_learn
from milter_nb.message.header_fields import Header
from milter_nb.sources import Entry, Mail, NotMail
from milter_nb.store.keys import (
    SHARED_ID,
    build_key,
    get_key_owner,
)
from milter_nb.store.records import LabelPriority, LabelSource
from milter_nb.training.fitting import Example

MIN_CLASS_SIZE = 10  # Fewer examples than this cannot be evaluated.
_SUMMARY_FIELDS = (b"from", b"subject")
_MAX_FIELD_BYTES = 1000


class LabeledMessage(NamedTuple):
    """One owner's copy of a message."""

    example: Example
    source: str = ""
    summary_header: bytes = b""  # The From and Subject fields, as a header-only message.
    other_verdicts: Mapping[str, FilterVerdict] = MappingProxyType({})
    is_learned: bool = True  # False for mail whose label no user has confirmed; the trainer skips it.
    is_scored: bool = True


class Corpus(NamedTuple):
    """The labeled `messages`, and what was excluded from them."""

    messages: list[LabeledMessage]  # Oldest first. Undated mail has the arrival time 0.
    duplicates: int
    disputed: list[str]  # The source of each message that was labeled both spam and ham.
    gtube: int
    unconfirmed_learned: bool  # Unconfirmed mail was used because too little was confirmed.


def read_corpus(
    tasks: Sequence[ImportTask], since: float | None, settings: Settings, observer: Observer
) -> Corpus:
    """Read and deduplicate the mail of `tasks` that was received at or after `since`."""
    now, gtube_count = int(time.time()), 0
    copies: defaultdict[bytes, list[LabeledMessage]] = defaultdict(list)
    for task, entry, mail in _iter_messages(tasks, observer):
        parsed, request = parse_mail(mail.raw), task.label_request
        if parsed.compressed_excerpt is None:
            gtube_count += 1
        elif since is None or parsed.received_at >= since:
            priority = LabelPriority.EXPLICIT if mail.is_standalone else request.priority
            key, header = build_key(parsed.digest, request.owner), Header(mail.raw)
            copies[parsed.digest].append(
                LabeledMessage(
                    Example(
                        min(parsed.received_at, now),
                        key,
                        bool(request.is_spam),
                        priority,
                        parsed.compressed_excerpt,
                    ),
                    mail.source,
                    b"".join(
                        b"%s: %s\n" % (name, header.get_first_value(name)[:_MAX_FIELD_BYTES])
                        for name in _SUMMARY_FIELDS
                    ),
                    parse_filter_verdicts(mail.raw),
                    mail.is_standalone
                    or (
                        is_old_enough(task, entry, settings, now)
                        and may_learn(entry, parsed.prior_verdict, request)
                    ),
                    # Unread mail in an inbox may be spam that nobody has seen yet.
                    not (request.label_source == LabelSource.SCAN and entry.unread and not request.is_spam),
                )
            )
    confirmed_counts = Counter(
        copy.example.is_spam for group in copies.values() for copy in group if copy.is_learned
    )
    messages: list[LabeledMessage] = []
    disputed, duplicates, unconfirmed_learned = [], 0, False
    for group in copies.values():
        if any(
            not copy.is_learned and confirmed_counts[copy.example.is_spam] < MIN_CLASS_SIZE for copy in group
        ):
            group = [copy._replace(is_learned=True, is_scored=True) for copy in group]
            unconfirmed_learned = True
        kept = _deduplicate_copies(group)
        messages += kept
        if any(copy.is_scored for copy in kept):
            duplicates += len(group) - 1
        elif not _have_same_label(group):
            disputed.append(group[-1].source)
    messages.sort(key=lambda copy: copy.example)
    return Corpus(messages, duplicates, disputed, gtube_count, unconfirmed_learned)


def _iter_messages(
    tasks: Sequence[ImportTask], observer: Observer
) -> Iterator[tuple[ImportTask, Entry, Mail]]:
    for task in tasks:
        if (
            task.label_request.label_source == LabelSource.REPORT
        ):  # A message attached to a report differs from what the milter saw.
            continue
        entries = sorted(task.folder.list_entries())
        task.folder.plan_reads(entries)
        for entry in entries:
            for item in task.folder.read_messages(entry):
                if isinstance(item, NotMail):
                    observer.warn(f"{item.source}: skipped: {item.reason}")
                else:
                    yield task, entry, item


def _deduplicate_copies(copies: list[LabeledMessage]) -> list[LabeledMessage]:
    """Keep one of `copies` per owner, as the store does.

    Only the first is scored, and only if all labels agree.
    """
    explicit = [copy for copy in copies if get_key_owner(copy.example.key) == SHARED_ID]
    copies = explicit or copies  # Explicit labels override those inferred by a scan.
    by_key: defaultdict[bytes, list[LabeledMessage]] = defaultdict(list)
    for copy in sorted(
        copies,
        key=lambda copy: (not copy.is_learned, copy.example.received_at, copy.example.compressed_excerpt),
    ):
        by_key[copy.example.key].append(copy)
    kept = sorted(
        (group[0] for group in by_key.values() if _have_same_label(group)), key=lambda copy: copy.example
    )
    is_scored = _have_same_label(copies) and any(copy.is_scored for copy in copies)
    return [copy._replace(is_scored=is_scored and not index) for index, copy in enumerate(kept)]


def _have_same_label(copies: list[LabeledMessage]) -> bool:
    return len({copy.example.is_spam for copy in copies}) == 1
