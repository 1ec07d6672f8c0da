"""One run of `milter-nb-train`, from the mail sources to the published model file."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from os.path import realpath
from pathlib import Path
from typing import NamedTuple

from milter_nb.config import Settings
from milter_nb.dataset.label_rules import Action, LabelRequest, Outcome
from milter_nb.dataset.listing import resolve_owner_id, resolve_owner_names
from milter_nb.dataset.parsing import UNLEARNABLE, PriorVerdict, parse_mail
from milter_nb.dataset.retention import EvictionCounts, log_evictions
from milter_nb.dataset.undo import UndoRequest, UndoResult, apply_undo
from milter_nb.dataset.writer import ExampleWriter, Observer, WriteRequest
from milter_nb.errors import MilterNbError, SourceError, StoreError
from milter_nb.ingest.importer import FolderImporter, ImportTask
from milter_nb.ingest.mailbox_owners import MailboxOwners
from milter_nb.owners import OwnerResolver
from milter_nb.sources import Folder, NotMail, open_source
from milter_nb.sources.scan import find_user_folders
from milter_nb.sources.spool import read_corrections, remove_correction
from milter_nb.stats.daily import record_moves
from milter_nb.stats.logins import create_key_pair
from milter_nb.store.examples import open_store
from milter_nb.store.files import lock_directory
from milter_nb.store.health import NIGHTLY_RUN, OTHER_RUN, update_health
from milter_nb.store.keys import SHARED_ID, compute_owner_id
from milter_nb.store.records import LabelPriority, LabelSource
from milter_nb.training.publishing import update_model_file
lazy from milter_nb.ingest.sent_scan import scan_sent_folders
lazy from milter_nb.training.erasure import erase_user

_SPOOL_BATCH_SIZE = 200


class TrainingRequest(NamedTuple):
    """The options of one run. `spam`, `ham` and `forget` are source paths, and `erase` lists users."""

    spam: Sequence[str] = ()
    ham: Sequence[str] = ()
    forget: Sequence[str] = ()
    user: str = ""
    erase: Sequence[str] = ()
    scan: bool = False
    corrections: bool = False
    reports: bool = False  # The paths contain reports, whose attached messages are learned.
    undo_since: float | None = None


@dataclass
class TrainingResult:
    """The counts and errors of one run."""

    outcome_counts: Counter[Outcome] = field(default_factory=Counter)
    evicted: EvictionCounts = field(default_factory=EvictionCounts)
    undone: UndoResult = field(default_factory=UndoResult)
    failures: list[MilterNbError] = field(default_factory=list)  # These did not stop the run.


def run_training(request: TrainingRequest, settings: Settings, observer: Observer) -> TrainingResult:
    """Carry out `request` and update the model file. `observer` receives progress and warnings."""
    result, directory = TrainingResult(), Path(settings.db)
    users: set[str] = set()
    # Open every path first, so that a mistyped one stops the run before it changes anything.
    tasks = build_tasks(request, settings, users, result.failures)
    with open_store(directory, run=NIGHTLY_RUN if request.scan else OTHER_RUN) as store:
        if store.damage_warning:
            observer.warn(f"Warning: {store.damage_warning}")
        create_key_pair(directory)
        writer = ExampleWriter(store, settings, observer)
        if request.corrections:
            _import_corrections(writer, users)
            # Now, because the spool is already empty and the scan may be killed.
            _record_moves(writer, users)
        importer = FolderImporter(writer)
        importer.import_folders(tasks)
        result.failures += importer.failures
        counts = writer.counts
        counts.first_results.clear()
        _record_moves(writer, users | importer.reporters)
        result.outcome_counts = counts.outcomes
        if request.undo_since is not None:
            _run_undo(writer, request.user, request.undo_since, result)
        for user in request.erase:
            result.failures += erase_user(writer, user)
        result.outcome_counts[Outcome.FORGOTTEN] += counts.erased_count
        del tasks

        def report_evictions(evicted: EvictionCounts) -> None:
            result.evicted = evicted._replace(
                over_capacity_count=evicted.over_capacity_count + counts.evicted_count
            )
            log_evictions(result.evicted, settings, observer.warn)

        update_model_file(store, settings, report_evictions)
    if request.scan and settings.scan_sent:
        result.failures += scan_sent_folders(settings)
    if request.scan:
        with lock_directory(directory):
            update_health(
                directory, source_errors=(len(result.failures), str(next(iter(result.failures), "")))
            )
    return result


def build_tasks(
    request: TrainingRequest, settings: Settings, users: set[str], failures: list[MilterNbError]
) -> list[ImportTask]:
    """Return the folders to import. Adds their owners to `users`, and scan errors to `failures`."""
    return [
        *_iterate_path_tasks(request, settings, users, failures),
        *(_iterate_scan_tasks(settings, users, failures) if request.scan else ()),
    ]


def _iterate_path_tasks(
    request: TrainingRequest, settings: Settings, users: set[str], failures: list[MilterNbError]
) -> Iterator[ImportTask]:
    user = OwnerResolver(settings).get_owner(request.user) if request.user else ""
    mailboxes, label_source = (
        MailboxOwners(settings),
        LabelSource.REPORT if request.reports else LabelSource.FOLDER,
    )
    if user and (request.spam or request.ham):
        users.add(user)
    for action, paths in (
        (Action.LEARN_SPAM, request.spam),
        (Action.LEARN_HAM, request.ham),
        (Action.FORGET, request.forget),
    ):
        for path in paths:
            folders = open_source(path, settings, ham=action == Action.LEARN_HAM)
            for folder in _collect_source_error(folders, failures) if request.scan else folders:
                mailbox_id = SHARED_ID if user else compute_owner_id(mailboxes.find_user(folder.identity))
                yield ImportTask(
                    folder,
                    LabelRequest(
                        action,
                        compute_owner_id(user),
                        is_nightly=request.scan,
                        label_source=label_source,
                        mailbox_id=mailbox_id,
                    ),
                )


def _iterate_scan_tasks(
    settings: Settings, users: set[str], failures: list[MilterNbError]
) -> Iterator[ImportTask]:
    owners = OwnerResolver(settings)
    report_paths = set()
    if settings.report_mailbox:
        for folder in _collect_source_error(open_source(settings.report_mailbox, settings), failures):
            report_paths.add(realpath(folder.identity))
            yield ImportTask(
                folder,
                LabelRequest(
                    Action.LEARN_SPAM, priority=LabelPriority.EXPLICIT, label_source=LabelSource.REPORT
                ),
                is_report_mailbox=True,
            )
    for user_folder in find_user_folders(settings):
        if isinstance(user_folder, SourceError):
            failures.append(user_folder)
        # Reports are not ham.
        elif not (report_paths and realpath(user_folder.folder.identity) in report_paths):
            users.add(user := owners.get_owner(user_folder.user))
            yield ImportTask(
                user_folder.folder,
                LabelRequest(
                    Action(user_folder.is_junk),
                    compute_owner_id(user),
                    LabelPriority.INFERRED,
                    label_source=LabelSource.SCAN,
                ),
            )


def _collect_source_error(folders: Iterator[Folder], failures: list[MilterNbError]) -> Iterator[Folder]:
    """Yield from `folders`. An error goes to `failures`, so that it cannot stop the nightly run."""
    try:
        yield from folders
    except SourceError as error:
        failures.append(error)


def _import_corrections(writer: ExampleWriter, users: set[str]) -> None:
    owners, spool = OwnerResolver(writer.settings), read_corrections(writer.settings)
    while True:
        requests, imported = [], []
        for item in islice(spool, _SPOOL_BATCH_SIZE):
            if isinstance(item, NotMail):
                writer.observer.warn(f"{item.source}: skipped: {item.reason}")
                requests.append(WriteRequest(item.source, UNLEARNABLE, None))
                continue
            users.add(user := owners.get_owner(item.user))
            parsed, label_source = (
                parse_mail(item.raw, is_owned=True),
                LabelSource.APPEND if item.appended else LabelSource.MOVE,
            )
            label_request = LabelRequest(
                Action(item.is_spam),
                compute_owner_id(user),
                LabelPriority.EXPLICIT,
                label_source=label_source,
                labeled_at=item.moved_at,
            )
            requests.append(
                WriteRequest(
                    item.path,
                    parsed,
                    None if parsed.prior_verdict == PriorVerdict.UNLEARNABLE else label_request,
                )
            )
            imported.append(item._replace(raw=b""))
        if not requests:
            return
        writer.write_requests(requests, in_sequence=True)
        for correction in imported:
            remove_correction(correction)


def _record_moves(writer: ExampleWriter, users: set[str]) -> None:
    """Count and log the moves since the last call, and store the addresses of `users`."""
    store, counts = writer.store, writer.counts
    record_moves(writer.settings, counts.misclassifications)

    with store.begin_transaction():
        for user in users:
            if not store.get_erasure_time(compute_owner_id(user)) or any(
                store.iterate_owner_examples(compute_owner_id(user))
            ):
                store.set_owner_name(user)
        moving_owners = {owner for owner, _ in counts.moves} | {*+counts.demoted}
        names = resolve_owner_names(store, writer.settings, moving_owners)

    for owner, user in sorted(names.items(), key=lambda item: item[1]):
        spam_count, ham_count = counts.moves[owner, True], counts.moves[owner, False]
        writer.observer.warn(f"Corrections from {user}: {spam_count} spam, {ham_count} ham.")
        if demoted_count := counts.demoted[owner]:  # It includes moves from earlier runs.
            writer.observer.warn(
                f"Over 50 moves in an hour: {demoted_count} from {user} count only as guesses."
            )
    for collection in (counts.misclassifications, counts.moves, counts.demoted):
        collection.clear()


def _run_undo(writer: ExampleWriter, user: str, since: float, result: TrainingResult) -> None:
    store, owner = writer.store, resolve_owner_id(user, writer.settings)
    with store.begin_transaction():
        is_known = any(store.iterate_owner_examples(owner)) or owner in store.get_owner_names()
    # On a member, the user's examples may have been stored on another host.
    if owner != SHARED_ID and (is_known or writer.settings.is_member):
        request = UndoRequest(owner, since, writer.rules.now)
        with store.begin_transaction():
            result.undone = apply_undo(store, request, keep_later=False)
    else:
        result.failures.append(StoreError(f"{user} has taught nothing. `milter-nb lessons` lists who has."))
