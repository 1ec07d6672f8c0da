"""Erases all data that came from one user's mailbox. `update_model_file` then scrubs the store file."""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

from milter_nb.config import Settings
from milter_nb.dataset.label_rules import Outcome
from milter_nb.dataset.listing import resolve_owner_id
from milter_nb.dataset.writer import ExampleWriter
from milter_nb.errors import MilterNbError, SourceError, StoreError
from milter_nb.ingest.mailbox_owners import MailboxOwners
from milter_nb.ingest.parallel_reader import ReadJob, parse_message, read_folders
from milter_nb.ingest.sent_scan import erase_correspondents
from milter_nb.owners import OwnerResolver
from milter_nb.sources import Folder
from milter_nb.stats.logins import erase_login
from milter_nb.store.examples import ExampleStore
from milter_nb.store.keys import (
    SHARED_ID,
    compute_owner_id,
    get_key_digest,
    get_key_owner,
)
from milter_nb.store.records import Tombstone, TombstoneReason


class ErasureResult(NamedTuple):
    """The result of an erasure."""

    erased_count: int
    unattributed_count: int  # Shared examples that are kept because their mailbox is unknown.
    was_known: bool


def erase_user(writer: ExampleWriter, user_argument: str) -> list[MilterNbError]:
    """Erase the examples, login counts and correspondents of `user_argument`. Return any failures."""
    store, settings, now = writer.store, writer.settings, writer.rules.now
    user, owner = OwnerResolver(settings).get_owner(user_argument), resolve_owner_id(user_argument, settings)
    # A path such as /home/kim/Maildir contains no domain.
    login_name = user if settings.owner_domain else user.partition("@")[0]
    login_id, folders = (
        compute_owner_id(login_name),
        MailboxOwners(settings).find_folders({user, login_name} - {""}),
    )
    failures: list[MilterNbError] = []
    with store.begin_transaction():
        has_shared_examples = any(store.iterate_owner_examples(SHARED_ID))
    digests = _collect_digests(folders, settings, failures) if has_shared_examples else set()
    is_known = any([erase_login(settings, user), folders, writer.counts.outcomes[Outcome.FORGOTTEN]])
    try:
        is_known |= erase_correspondents(settings, owner) > 0
    except StoreError as error:
        failures.append(error)

    with store.begin_transaction():
        result = erase_examples(store, owner, now, digests, login_id)
        if is_known:
            _record_erasure(store, owner, now)
        has_login_examples = login_name not in (user, "") and any(store.iterate_owner_examples(login_id))

    writer.counts.erased_count += result.erased_count
    if not (is_known or result.was_known):
        failures.append(
            StoreError(
                f"nothing is known of {user_argument}, so nothing was erased. Check the address against "
                "`milter-nb lessons`. If their mail was learned with no --user, let scan_inbox match their "
                "mailbox, and repeat the command."
            )
        )
    elif has_login_examples:
        writer.observer.warn(
            f"The lessons of {login_name} are kept. If that is the same user, erase {login_name} too."
        )
    if result.unattributed_count:
        explanation = (
            "are not in that user's mailbox now"
            if folders
            else "no scan pattern leads to that user's mailbox"
        )
        writer.observer.warn(
            f"Could not attribute {result.unattributed_count} lessons with no owner, which are kept: they do "
            f"not say whose mail they are, and {explanation}. "
            "To erase more, repeat the command with --forget PATH."
        )
    return failures


def erase_examples(
    store: ExampleStore,
    owner: bytes,
    now: float,
    digests: Collection[bytes] = (),
    login_id: bytes = SHARED_ID,
) -> ErasureResult:
    """Remove the examples of `owner`. The caller holds a transaction.

    A shared example is removed if its digest is in `digests`, or if it came from the mailbox of `owner` or
    `login_id`.
    """
    examples = [*store.iterate_owner_examples(owner)]
    keys = [key for key, _ in examples] + [
        key for key, _ in store.iterate_tombstones() if get_key_owner(key) == owner
    ]
    for key in keys:
        store.put_tombstone(key, Tombstone(TombstoneReason.ERASED, False, 0))
    was_known = keys or store.get_erasure_time(owner) or owner in store.get_owner_names()
    mailbox_ids, affected_mailbox_ids, unattributed_count = {owner, login_id} - {SHARED_ID}, set(), 0
    for key, example in store.iterate_owner_examples(SHARED_ID):
        if example.mailbox_id in mailbox_ids or get_key_digest(key) in digests:
            examples.append((key, example))
            affected_mailbox_ids.add(example.mailbox_id)
            store.put_tombstone(key, Tombstone(TombstoneReason.FORGOTTEN, False, 0, now))
        else:
            unattributed_count += example.mailbox_id == SHARED_ID
    for key, example in examples:
        store.remove_example(key, example)
    if is_known := bool(was_known or examples):
        for erased_id in {owner} | (mailbox_ids & affected_mailbox_ids):
            _record_erasure(store, erased_id, now)
    return ErasureResult(len(examples), unattributed_count, is_known)


def _record_erasure(store: ExampleStore, owner: bytes, now: float) -> None:
    """Schedule a scrub, and prevent the scan from importing mail that `owner` received before `now`."""
    store.set_erasure_time(owner, now)
    store.metadata.is_scrub_due = True


def _collect_digests(folders: list[Folder], settings: Settings, failures: list[MilterNbError]) -> set[bytes]:
    digests: set[bytes] = set()
    for folder in folders:
        try:
            for contents in read_folders(
                [ReadJob(folder, folder.list_entries(), partial(parse_message, is_owned=False))]
            ):
                digests.update(result.parsed.digest for result in contents)
        except SourceError as error:
            failures.append(error)
    return digests
