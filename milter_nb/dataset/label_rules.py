"""The rules by which a label request changes the stored examples."""

from enum import Enum, IntEnum, auto
from functools import cache
from typing import NamedTuple

from milter_nb.dataset.parsing import ParsedMail, PriorVerdict
from milter_nb.store.examples import ExampleStore
from milter_nb.store.keys import (
    SHARED_ID,
    ExampleKey,
    build_key,
    get_key_owner,
)
from milter_nb.store.records import (
    USER_ACTION_SOURCES,
    LabelPriority,
    LabelSource,
    Tombstone,
    TombstoneReason,
    TrainingExample,
)

_MAX_HISTORY_LENGTH = 8  # The first version of an example and the most recent ones are kept.
_MAX_CLOCK_SKEW_SECONDS = 60


class Outcome(Enum):
    """The result of one request. The values appear in the summary line of `milter-nb-train`."""

    LEARNED = "learned"
    RELABELED = "relabelled"
    KNOWN = "already known"
    SKIPPED = "skipped"
    FORGOTTEN = "forgotten"


class Action(IntEnum):
    """What a request does with a message. `Action(is_spam)` converts a label."""

    LEARN_HAM = 0
    LEARN_SPAM = 1
    FORGET = 2


class Precedence(IntEnum):
    """The classes of request and of stored state that `_YIELDS_TO` distinguishes. They are unordered."""

    SCAN = auto()  # Inferred from the folder in which the scan found the message.
    BULK_MOVE = auto()  # One of too many moves in an hour.
    NIGHTLY_FOLDER = auto()  # A folder in the configuration. It is stored as FOLDER.
    NIGHTLY_MESSAGE = auto()  # A single file in the configuration. It is stored as CORRECTION.
    FOLDER = auto()  # A folder on the command line.
    CORRECTION = auto()  # A move, a report, or a single file on the command line.
    TOMBSTONE = auto()  # Stored state only: the result of `--forget`, an undo or an erasure.


# For each class of request, the stored state that it cannot override. Otherwise the later label wins.
_YIELDS_TO: dict[Precedence, set[Precedence]] = {
    Precedence.SCAN: {Precedence.TOMBSTONE, Precedence.CORRECTION, Precedence.FOLDER, Precedence.BULK_MOVE},
    Precedence.NIGHTLY_FOLDER: {Precedence.TOMBSTONE, Precedence.CORRECTION},
    Precedence.NIGHTLY_MESSAGE: {Precedence.TOMBSTONE},
    Precedence.BULK_MOVE: set(),
    Precedence.FOLDER: set(),
    Precedence.CORRECTION: set(),
}


@cache
def _get_precedence(priority: int, source: int, is_nightly: bool) -> Precedence:
    if priority == LabelPriority.INFERRED:
        return Precedence.BULK_MOVE if source in USER_ACTION_SOURCES and not is_nightly else Precedence.SCAN
    if priority == LabelPriority.BATCH:
        return Precedence.NIGHTLY_FOLDER if is_nightly else Precedence.FOLDER
    return Precedence.NIGHTLY_MESSAGE if is_nightly else Precedence.CORRECTION


class LabelRequest(NamedTuple):
    """A request to label or forget a message. Fields shared with TrainingExample have the same meaning."""

    action: Action
    owner: bytes = SHARED_ID
    priority: int = LabelPriority.BATCH
    is_nightly: bool = False  # The path comes from the configuration, not from the command line.
    label_source: int = LabelSource.FOLDER
    labeled_at: float = 0  # For this timestamp and the next, 0 means the current time.
    stored_at: float = 0
    mailbox_id: bytes = SHARED_ID

    @property
    def is_spam(self) -> bool:
        return self.action == Action.LEARN_SPAM

    @property
    def is_low_priority(self) -> bool:
        """Whether the request is automatic, so that a `--forget`, an undo or an erasure overrides it."""
        return (
            Precedence.TOMBSTONE
            in _YIELDS_TO[_get_precedence(self.priority, self.label_source, self.is_nightly)]
        )

    def is_overridden_by(self, stored: TrainingExample) -> bool:
        """Return whether the example `stored` takes precedence over this request."""
        overriding = _YIELDS_TO[_get_precedence(self.priority, self.label_source, self.is_nightly)]
        return _get_precedence(stored.priority, stored.label_source, False) in overriding


class LabelRules(NamedTuple):
    """Applies requests to `store` at the time `now`. Every method must run inside a transaction."""

    store: ExampleStore
    now: float
    capacity: int  # The setting `max_lessons`.

    def needs_excerpt(self, digest: bytes, request: LabelRequest) -> bool:
        """Return whether `request` would store the message `digest`. If not, its file need not be read."""
        if request.action == Action.FORGET or self.store.get_example(build_key(digest, request.owner)):
            return False
        return (
            self._get_skip_outcome(
                digest, request, self.store.get_tombstone(build_key(digest, request.owner))
            )
            is None
        )

    def apply_request(self, mail: ParsedMail, request: LabelRequest) -> Outcome:
        """Add, relabel or forget the example for `mail`, unless stored state overrides `request`."""
        if request.action == Action.FORGET:
            return self._forget_message(mail.digest, request.owner, request.labeled_at or self.now)
        store, key = self.store, build_key(mail.digest, request.owner)
        copies = store.list_examples(mail.digest if request.owner == SHARED_ID else key)
        if copies and copies[0][0] == key:
            return self._update_example(key, copies[0][1], mail, request)
        tombstone = store.get_tombstone(key)
        if skip_outcome := self._get_skip_outcome(mail.digest, request, tombstone):
            return skip_outcome
        if mail.compressed_excerpt is None:
            return Outcome.SKIPPED
        outcome = Outcome.LEARNED
        for duplicate_key, duplicate in copies:  # A shared example replaces users' inferred ones.
            if duplicate.priority == LabelPriority.INFERRED:
                store.remove_example(duplicate_key, duplicate)
                if request.mailbox_id == SHARED_ID:
                    request = request._replace(mailbox_id=get_key_owner(duplicate_key))
                outcome = Outcome.KNOWN if duplicate.is_spam == request.is_spam else Outcome.RELABELED
        if tombstone:
            store.put_tombstone(key, None)
        serial = store.add_excerpt(mail.compressed_excerpt)
        store.put_example(
            key,
            self._build_example(
                request, mail.received_at, serial, request.mailbox_id, mail.sender_fingerprint
            ),
        )
        return outcome

    def is_move(self, mail: ParsedMail, request: LabelRequest) -> bool:
        """Return whether an IMAP APPEND of `mail` counts as a move.

        An APPEND to INBOX must contradict our own verdict or this user's example. Another filter's flag is
        not sufficient, because any sender can forge it.
        """
        if request.is_spam or mail.prior_verdict == PriorVerdict.OWN_SPAM:
            return True
        stored = self.store.get_example(build_key(mail.digest, request.owner))
        return bool(stored and stored.is_spam)

    def withdraw_example(self, key: ExampleKey, request: LabelRequest) -> None:
        """Remove the example `key` after conflicting labels, unless it takes precedence over `request`."""
        stored = self.store.get_example(key)
        if stored and not request.is_overridden_by(stored):
            self.store.remove_example(key, stored)

    def _build_example(
        self,
        request: LabelRequest,
        received_at: int,
        serial: int,
        mailbox_id: bytes,
        sender_fingerprint: bytes,
    ) -> TrainingExample:
        stored_at, labeled_at = request.stored_at or self.now, request.labeled_at or self.now
        return TrainingExample(
            request.is_spam,
            request.priority,
            received_at,
            stored_at,
            serial,
            request.label_source,
            labeled_at,
            mailbox_id,
            sender_fingerprint,
        )

    def _is_labeled_by(self, request: LabelRequest, timestamp: float) -> bool:
        """Return whether `request` was made by `timestamp`. A future `timestamp` is a clock error."""
        return 0 < request.labeled_at <= timestamp <= self.now + _MAX_CLOCK_SKEW_SECONDS

    def _get_skip_outcome(
        self, digest: bytes, request: LabelRequest, tombstone: Tombstone | None
    ) -> Outcome | None:
        """Return the outcome if `request` must not create a new example, or None if it may."""
        if tombstone and tombstone.reason == TombstoneReason.EVICTED:
            return None if self._can_readmit(request, tombstone) else Outcome.KNOWN
        if tombstone and self._is_labeled_by(request, tombstone.created_at):
            return Outcome.SKIPPED
        if not request.is_low_priority:
            is_erased = request.labeled_at and self._is_labeled_by(
                request, self.store.get_erasure_time(request.owner)
            )
            return Outcome.SKIPPED if is_erased else None
        if tombstone and (
            tombstone.reason != TombstoneReason.UNDONE or tombstone.was_spam == request.is_spam
        ):
            return Outcome.SKIPPED
        if self.store.get_tombstone(build_key(digest, SHARED_ID)):
            return Outcome.SKIPPED
        return Outcome.KNOWN if self.store.get_example(build_key(digest, SHARED_ID)) else None

    def _can_readmit(self, request: LabelRequest, tombstone: Tombstone) -> bool:
        """Return whether `request` may add an evicted example again."""
        has_same_label, free_capacity = (
            tombstone.was_spam == request.is_spam,
            self.capacity - self.store.count_examples(),
        )
        if has_same_label and self._is_labeled_by(request, tombstone.created_at):
            return False
        if not request.is_low_priority:
            return free_capacity > 0 or not has_same_label or request.priority == LabelPriority.EXPLICIT
        # Automatic requests readmit only after `max_lessons` was raised or the clock was corrected.
        was_premature = tombstone.created_at > self.now + _MAX_CLOCK_SKEW_SECONDS
        return has_same_label and (
            free_capacity > 0
            if was_premature
            else tombstone.was_over_capacity and free_capacity > self.capacity // 10
        )

    def _update_example(
        self, key: ExampleKey, stored: TrainingExample, mail: ParsedMail, request: LabelRequest
    ) -> Outcome:
        store = self.store
        if request.is_overridden_by(stored):
            return Outcome.KNOWN
        updated = stored
        # Copies of a message differ in their trace headers. The choice must not depend on their order.
        if mail.compressed_excerpt and _is_preferred_copy(mail, request, stored, store.get_excerpt(stored)):
            serial = store.replace_excerpt(stored, mail.compressed_excerpt)
            updated = updated._replace(
                received_at=mail.received_at, serial=serial, sender_fingerprint=mail.sender_fingerprint
            )
        if updated.mailbox_id == SHARED_ID != request.mailbox_id:
            updated = updated._replace(mailbox_id=request.mailbox_id)
        is_relabeled = stored.is_spam != request.is_spam
        is_new_label = is_relabeled or request.priority > stored.priority
        if request.labeled_at == stored.labeled_at and not is_relabeled:  # The same move, replicated.
            updated, is_new_label = updated._replace(priority=min(stored.priority, request.priority)), False
        if is_new_label and not self._is_superseded(key, stored, request):
            history = [*store.get_label_history(key), stored]
            store.set_label_history(key, history[:1] + history[1:][1 - _MAX_HISTORY_LENGTH :])
            store.put_example(
                key,
                self._build_example(
                    request,
                    updated.received_at,
                    updated.serial,
                    updated.mailbox_id,
                    updated.sender_fingerprint,
                ),
            )
            return Outcome.RELABELED if is_relabeled else Outcome.KNOWN
        if updated != stored:
            store.put_example(key, updated)
        return Outcome.KNOWN

    def _is_superseded(self, key: ExampleKey, stored: TrainingExample, request: LabelRequest) -> bool:
        """Return whether a later user action or undo supersedes `request`."""
        was_user_action = (
            stored.priority == LabelPriority.EXPLICIT or stored.label_source in USER_ACTION_SOURCES
        )
        if (
            was_user_action
            and request.labeled_at != stored.labeled_at
            and self._is_labeled_by(request, stored.labeled_at)
        ):
            return True
        tombstone = self.store.get_tombstone(key)
        if not tombstone:
            return False
        return self._is_labeled_by(request, tombstone.created_at) or (
            request.is_low_priority and tombstone.was_spam == request.is_spam
        )

    def _forget_message(self, digest: bytes, owner: bytes, timestamp: float) -> Outcome:
        """Remove the example of `owner` and leave a tombstone. SHARED_ID removes every user's copy."""
        matches = self.store.list_examples(digest if owner == SHARED_ID else build_key(digest, owner))
        for key, example in matches:
            self.store.remove_example(key, example)
        tombstone = self.store.get_tombstone(build_key(digest, owner))
        if matches or not tombstone or tombstone.reason != TombstoneReason.FORGOTTEN:
            self.store.put_tombstone(
                build_key(digest, owner), Tombstone(TombstoneReason.FORGOTTEN, False, 0, timestamp)
            )
        return Outcome.FORGOTTEN if matches else Outcome.SKIPPED


def _is_preferred_copy(
    mail: ParsedMail, request: LabelRequest, stored: TrainingExample, stored_excerpt: bytes
) -> bool:
    """Return whether `mail` should replace `stored_excerpt`.

    A copy from a report may be forged, so it never replaces a delivered one.
    """
    new_copy, stored_copy = (mail.received_at, mail.compressed_excerpt), (stored.received_at, stored_excerpt)
    return new_copy != stored_copy and (request.label_source == LabelSource.REPORT, new_copy) < (
        stored.label_source == LabelSource.REPORT,
        stored_copy,
    )
