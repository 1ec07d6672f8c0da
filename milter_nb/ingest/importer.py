"""Imports mail folders into the example store.

Each folder has a scan cache that maps its entries to the digests of their messages. An entry is opened only
if it is new, or if its excerpt must be stored again.
"""

import struct
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import chain, islice
from typing import NamedTuple

import xxhash

from milter_nb.config import DAY, Settings
from milter_nb.dataset.label_rules import Action, LabelRequest
from milter_nb.dataset.parsing import SPAM_VERDICTS, UNLEARNABLE, ParsedMail, PriorVerdict
from milter_nb.dataset.writer import ExampleWriter, WriteRequest
from milter_nb.errors import SourceError
from milter_nb.ingest import parallel_reader
from milter_nb.ingest.parallel_reader import Parser, ParseResult, ReadJob, parse_message, read_folders
from milter_nb.owners import OwnerResolver
from milter_nb.sources import Entry, Folder
from milter_nb.store.keys import DIGEST_BYTES, SHARED_ID, compute_owner_id
from milter_nb.store.records import LabelPriority, LabelSource

_CACHE_RECORD = struct.Struct(f">8s{DIGEST_BYTES}sB")  # Hash of the entry key, message digest, prior verdict.
_ENTRIES_PER_GROUP = 20_000  # Small folders are read together, until they have this many entries.
_REPORT_SAMPLE_SIZE = 100  # Messages sampled to decide whether a folder holds reports.
_MIN_REPORTS = 3
_SKIP_REQUEST = WriteRequest("", UNLEARNABLE, None)
_RELEASED_ENTRY = Entry("", None, False)


class ImportTask(NamedTuple):
    """A `folder` to import, and the label request that applies to its messages."""

    folder: Folder
    label_request: LabelRequest  # If its source is REPORT, the attached messages are learned.
    is_report_mailbox: bool = False  # If true, each example is owned by the user who sent the report.

    @property
    def cache_name(self) -> str:
        return (
            self.folder.identity
            + "\0reports" * (self.label_request.label_source == LabelSource.REPORT)
            + "!" * self.is_report_mailbox
        )

    @property
    def parser(self) -> Parser:
        if self.is_report_mailbox:
            return parallel_reader.parse_user_report
        parser = (
            parallel_reader.parse_attachments
            if self.label_request.label_source == LabelSource.REPORT
            else parse_message
        )
        return partial(parser, is_owned=self.label_request.owner != SHARED_ID)


class _ImportPlan(NamedTuple):
    """The entries of one task's folder, partitioned by whether they must be opened."""

    task: ImportTask
    skipped_count: int  # Entries that are not eligible, now or ever.
    cached_entries: list[tuple[Entry, bytes]]  # Each entry with its scan cache records.
    unopened_entries: list[Entry]
    new_cache: bytearray  # The scan cache to store after the import.


class FolderImporter:
    """Imports folders through `writer`. It collects the `reporters` it has seen, and any `failures`."""

    def __init__(self, writer: ExampleWriter) -> None:
        self._writer, self._store, self._observer = writer, writer.store, writer.observer
        self._get_owner = cache(OwnerResolver(writer.settings).get_owner)
        self.reporters: set[str] = set()
        self.failures: list[SourceError] = []  # A failure does not stop the import of other folders.

    def import_folders(self, tasks: Iterable[ImportTask]) -> None:
        """List, read and store the folder of each of `tasks`."""
        plans: list[_ImportPlan] = []
        entry_count = 0
        for task in tasks:
            try:
                entries = task.folder.list_entries()
                self._observer.add_total(len(entries))
                with self._store.begin_transaction():
                    plans.append(self._build_plan(task, entries))
            except SourceError as error:
                self.failures.append(error)
                continue
            entry_count += len(entries)
            # A large listing dominates memory use. Only the plan keeps entries, and frees each once read.
            del entries
            if entry_count >= _ENTRIES_PER_GROUP or not task.folder.forkable:
                self._import_group(plans)
                plans, entry_count = [], 0
        self._import_group(plans)

    def _import_group(self, plans: list[_ImportPlan]) -> None:
        completed_plans: list[_ImportPlan] = []  # A failed plan's cache may cover only part of an mbox.

        def generate_requests() -> Iterator[WriteRequest]:
            folder_results = read_folders(
                [ReadJob(plan.task.folder, plan.unopened_entries, plan.task.parser) for plan in plans]
            )
            for plan, results in zip(plans, folder_results, strict=True):
                yield from self._generate_cached_requests(plan)
                try:
                    yield from self._generate_parsed_requests(plan, results)
                except SourceError as error:
                    self.failures.append(error)
                else:
                    completed_plans.append(plan)

        self._writer.write_requests(generate_requests())
        with self._store.begin_transaction():
            for plan in completed_plans:
                records = sorted(
                    bytes(plan.new_cache[offset : offset + _CACHE_RECORD.size])
                    for offset in range(0, len(plan.new_cache), _CACHE_RECORD.size)
                )
                self._store.set_checkpoint(plan.task.cache_name, b"".join(records))

    def _build_plan(self, task: ImportTask, entries: list[Entry]) -> _ImportPlan:
        """Partition `entries` by using the scan cache of `task`. Must be called in a transaction."""
        scan_cache, label_request = self._store.get_checkpoint(task.cache_name), task.label_request
        records_by_key_hash: dict[bytes, bytes] = {}
        for start, end in _iter_record_ranges(scan_cache):
            records_by_key_hash[scan_cache[start : start + 8]] = scan_cache[start:end]
        user = label_request.mailbox_id if label_request.owner == SHARED_ID else label_request.owner
        erased_at = self._store.get_erasure_time(user) if label_request.is_low_priority else 0
        needs_excerpt = self._writer.rules.needs_excerpt
        skipped_count, cached_entries, unopened_entries, new_cache = 0, [], [], bytearray()
        for entry in entries:
            records = records_by_key_hash.get(_hash_entry_key(entry), b"") if entry.key else b""
            if task.is_report_mailbox and records:  # A report is applied only once.
                pass
            elif not self._is_eligible(task, entry, bool(records), erased_at):
                skipped_count += 1
            elif records and not any(
                may_learn(entry, prior_verdict, label_request) and needs_excerpt(digest, label_request)
                for _, digest, prior_verdict in _CACHE_RECORD.iter_unpack(records)
            ):
                cached_entries.append((entry, records))
            else:
                unopened_entries.append(entry)
                continue
            new_cache += records
        self._observer.add_progress(len(entries) - len(unopened_entries))
        return _ImportPlan(task, skipped_count, cached_entries, unopened_entries, new_cache)

    def _is_eligible(self, task: ImportTask, entry: Entry, is_cached: bool, erased_at: float) -> bool:
        """Return whether `entry` may be learned now. The scan skips mail stored before `erased_at`."""
        if erased_at and task.folder.get_stored_time(entry) <= erased_at:
            return False
        return is_old_enough(task, entry, self._writer.settings, self._writer.rules.now, is_cached)

    def _generate_cached_requests(self, plan: _ImportPlan) -> Iterator[WriteRequest]:
        """Yield the requests for the entries of `plan` that need not be opened."""
        yield from (_SKIP_REQUEST for _ in range(plan.skipped_count))
        label_request = plan.task.label_request
        plan.cached_entries.reverse()
        while plan.cached_entries:
            entry, records = plan.cached_entries.pop()
            source = f"{plan.task.folder.identity}: {entry.name}"
            for _, digest, prior_verdict in _CACHE_RECORD.iter_unpack(records):
                entry_request = label_request if may_learn(entry, prior_verdict, label_request) else None
                yield WriteRequest(source, ParsedMail(digest, prior_verdict), entry_request)

    def _generate_parsed_requests(
        self, plan: _ImportPlan, results: Iterator[ParseResult]
    ) -> Iterator[WriteRequest]:
        """Yield a request for each of `results`, and add it to the new scan cache of `plan`."""
        sample = [*islice(results, _REPORT_SAMPLE_SIZE)]
        skips_reports = self._should_skip_reports(plan.task, sample)
        done_count = 0
        for result in chain(sample, results):
            if result.entry_index - done_count >= 100:
                self._observer.add_progress(result.entry_index - done_count)
                plan.unopened_entries[done_count : result.entry_index] = [_RELEASED_ENTRY] * (
                    result.entry_index - done_count
                )
                done_count = result.entry_index
            entry, parsed = plan.unopened_entries[result.entry_index], result.parsed
            if entry.key and not result.is_standalone:
                plan.new_cache.extend(
                    _CACHE_RECORD.pack(_hash_entry_key(entry), parsed.digest, parsed.prior_verdict)
                )
            if result.skip_reason:
                self._observer.warn(f"{result.source}: skipped: {result.skip_reason}")
            is_skipped = result.skip_reason or (skips_reports and parsed.is_report)
            yield WriteRequest(
                result.source,
                parsed,
                None if is_skipped else self._build_label_request(plan.task, result, entry),
            )
        self._observer.add_progress(len(plan.unopened_entries) - done_count)

    def _build_label_request(
        self, task: ImportTask, result: ParseResult, entry: Entry
    ) -> LabelRequest | None:
        """Return the label request for `result`, or None if it must not be learned."""
        label_request = task.label_request
        if task.is_report_mailbox:
            if not (user := self._get_owner(result.reporter)):
                return None
            self.reporters.add(user)
            labeled_at = min(result.reported_at or task.folder.get_stored_time(entry), self._writer.rules.now)
            return label_request._replace(owner=compute_owner_id(user), labeled_at=labeled_at)
        if result.parsed.recipient and label_request.mailbox_id == SHARED_ID:
            label_request = label_request._replace(
                mailbox_id=compute_owner_id(self._get_owner(result.parsed.recipient.decode()))
            )
        if result.is_standalone:
            return label_request._replace(
                priority=LabelPriority.EXPLICIT,
                label_source=max(label_request.label_source, LabelSource.SINGLE_FILE),
            )
        return label_request if may_learn(entry, result.parsed.prior_verdict, label_request) else None

    def _should_skip_reports(self, task: ImportTask, sample: list[ParseResult]) -> bool:
        """Warn if most of `sample` is reports, and return whether to skip them.

        Reports that are learned as spam would associate the reporters' own headers with spam.
        """
        report_count = sum(result.parsed.is_report for result in sample)
        if (
            task.label_request.label_source != LabelSource.FOLDER
            or task.label_request.action == Action.FORGET
            or 2 * report_count <= len(sample)
        ):
            return False
        summary = f"{task.folder.identity} holds reports: mail from your users with other mail attached"
        if task.label_request.is_spam and report_count >= _MIN_REPORTS:
            self.failures.append(
                SourceError(
                    f"{summary}. That would teach the senders' own headers as spam, so it was not learned. "
                    "Add --reports to learn what is attached, or use the setting report_mailbox."
                )
            )
            return True
        self._observer.warn(
            f"{summary}. It was learned as it stands. If you meant what is attached, take it back with "
            "--forget, and name it again with --reports."
        )
        return False


def _hash_entry_key(entry: Entry) -> bytes:
    return xxhash.xxh3_64_digest(entry.key or b"")


def _iter_record_ranges(scan_cache: bytes) -> Iterator[tuple[int, int]]:
    """Yield the (start, end) offsets of each entry's records in `scan_cache`. An mbox has many."""
    start = 0
    for end in range(_CACHE_RECORD.size, len(scan_cache) + 1, _CACHE_RECORD.size):
        if scan_cache[end : end + 8] != scan_cache[start : start + 8]:
            yield start, end
            start = end


def is_old_enough(
    task: ImportTask, entry: Entry, settings: Settings, now: float, is_cached: bool = False
) -> bool:
    """Return whether `entry` is old enough to learn at the time `now`.

    Only scanned ham has to wait: it must be read, and either `is_cached` or older than
    `settings.scan_ham_days`.
    """
    if task.label_request.label_source != LabelSource.SCAN or task.label_request.is_spam:
        return True
    stored_by = now - settings.scan_ham_days * DAY
    return not entry.unread and (is_cached or task.folder.get_stored_time(entry) <= stored_by + 1)


def may_learn(entry: Entry, prior_verdict: int, label_request: LabelRequest) -> bool:
    """Return whether `entry`, whose message has `prior_verdict`, may be learned under `label_request`.

    An unread message whose label only repeats a filter's verdict is skipped, because no user has confirmed
    it.
    """
    if not prior_verdict:
        return True
    if prior_verdict == PriorVerdict.UNLEARNABLE:
        return False
    if not entry.unread or label_request.action == Action.FORGET:
        return True
    return (
        prior_verdict not in SPAM_VERDICTS if label_request.is_spam else prior_verdict != PriorVerdict.OWN_HAM
    )
