"""Per-user sender reputation: allow and block rules derived from each user's training examples.

The rules are stored as a sorted array of hashes, in a file that is replaced atomically.
"""

import struct
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum, auto
from pathlib import Path
from typing import NamedTuple

from milter_nb.errors import StoreError
from milter_nb.file_version import get_file_version
from milter_nb.senders.addresses import HASH_BYTES, hash_parts
from milter_nb.senders.fingerprint import NULL_HASH, SenderFingerprint
from milter_nb.store.access import read_bytes
from milter_nb.store.files import READABLE_MODE, replace_atomically, translate_errors

REPUTATION_FILE = "opinions"
AUTHENTICATED_SCOPE = b"vouched"  # The scope of authenticated mail, which needs no signer or network.
PERSONAL_RULES_KEY = hash_parts(b"has personal rules")  # Present if any user has a rule.


def compute_block_key(pair: bytes, scope: bytes) -> bytes:
    return hash_parts(b"junk", pair, scope)


def compute_allow_key(pair: bytes, scope: bytes, name: bytes) -> bytes:
    return hash_parts(b"favour", pair, scope, name)


def get_scopes(origin: SenderFingerprint) -> list[bytes]:
    """Return the scopes of `origin`: authenticated, or otherwise its DKIM signer and client network."""
    return (
        [AUTHENTICATED_SCOPE]
        if origin.is_authenticated
        else [scope for scope in (origin.signer, origin.network) if scope != NULL_HASH]
    )


def pack_reputation_keys(keys: Iterable[bytes]) -> bytes:
    """Return the file content for `keys`: a checksum, which is also its ID, then the sorted keys."""
    numbers = sorted({int.from_bytes(key, "little") for key in keys})
    content = struct.pack(f"<{len(numbers)}Q", *numbers)
    return hash_parts(content) + content


def has_valid_checksum(content: bytes) -> bool:
    return content[:HASH_BYTES] == hash_parts(content[HASH_BYTES:]) and not len(content) % HASH_BYTES


def read_reputation(directory: Path) -> bytes:
    """Return the reputation file in `directory`, or no bytes if it is missing or corrupt."""
    with translate_errors("read", directory / REPUTATION_FILE):
        try:
            content = read_bytes(directory / REPUTATION_FILE)
        except FileNotFoundError:
            return b""
    return content if has_valid_checksum(content) else b""


def publish_reputation(directory: Path, content: bytes) -> None:
    """Replace the reputation file in `directory` with `content`. The caller must hold the directory lock."""
    with replace_atomically(directory / REPUTATION_FILE, READABLE_MODE) as temporary_path:
        temporary_path.write_bytes(content)


class SenderReputation:
    """Queries the reputation file in `directory`. If it becomes corrupt, the last valid one is kept."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._path = directory, str(directory / REPUTATION_FILE)
        self._keys = memoryview(b"").cast("Q")
        self._file_version: object = None
        self.has_personal_rules = False

    def refresh(self) -> None:
        """Reload the file if it changed. Raises StoreError."""
        try:
            version = get_file_version(self._path)
        except OSError:  # The same error is reported for the model file in this directory.
            return
        if version != self._file_version:
            content = read_reputation(self._directory)
            self._file_version = version
            if not content:
                raise StoreError(f"{self._path} is damaged. Run milter-nb-train to rebuild it.")
            self._keys = memoryview(content)[HASH_BYTES:].cast("Q")
            self.has_personal_rules = PERSONAL_RULES_KEY in self

    def __contains__(self, key: bytes) -> bool:
        number = int.from_bytes(key, "little")
        index = bisect_left(self._keys, number)
        return index < len(self._keys) and self._keys[index] == number

    def is_blocked(self, pair: bytes, origin: SenderFingerprint) -> bool:
        return any(compute_block_key(pair, scope) in self for scope in get_scopes(origin))

    def is_blocked_if_authenticated(self, pair: bytes) -> bool:
        """Return whether the block for `pair` is against the real sender, as opposed to a possible forger."""
        return compute_block_key(pair, AUTHENTICATED_SCOPE) in self

    def is_allowed(self, pair: bytes, origin: SenderFingerprint) -> bool:
        return not origin.may_be_service and any(
            compute_allow_key(pair, scope, name) in self
            for scope in get_scopes(origin)
            for name in {NULL_HASH, origin.name}
        )


MIN_CONSECUTIVE_LABELS = 3  # Consecutive examples with one label that create a rule.
MIN_RELAY_DOMAINS = 10  # A client that delivers mail from this many registered domains is a shared relay.


class EventKind(IntEnum):
    """How a training example got its label."""

    EXPLICIT = auto()  # Moved by the user, or trained as a single message.
    BATCH = auto()  # Trained as part of a folder.
    INFERRED = auto()  # Inferred by the mailbox scan.
    BULK = auto()  # Part of a bulk move.


_DELIBERATE_KINDS = frozenset((EventKind.EXPLICIT, EventKind.BATCH))


class LabelEvent(NamedTuple):
    """One labeling of a message from a sender."""

    fingerprint: SenderFingerprint
    is_spam: bool
    kind: EventKind


@dataclass
class _ReputationState:
    """The label counts for one user, one sender and one scope."""

    spam_count: int = 0
    deliberate_ham_count: int = 0
    ham_count: int = 0
    allowed_names: set[bytes] = field(default_factory=set)

    def revoke_allow(self) -> None:
        self.deliberate_ham_count = self.ham_count = 0
        self.allowed_names.clear()

    def apply_event(self, event: LabelEvent, is_disputed: bool) -> None:
        is_deliberate = event.kind in _DELIBERATE_KINDS
        if event.is_spam:
            self.spam_count += is_deliberate
            self.revoke_allow()
            return
        if is_deliberate:
            self.spam_count = 0
        if event.kind == EventKind.BULK or event.fingerprint.may_be_service:
            return
        self.deliberate_ham_count += is_deliberate
        self.ham_count += 1
        # Inferred ham counts only if another user's spam label may have biased the model.
        if (
            event.kind == EventKind.EXPLICIT
            or (self.ham_count if is_disputed else self.deliberate_ham_count) >= MIN_CONSECUTIVE_LABELS
        ):
            self.allowed_names.add(event.fingerprint.name)


def compute_reputation_keys(
    pair: bytes, history: list[LabelEvent], is_disputed: bool, relays: set[bytes]
) -> list[bytes]:
    """Return the reputation keys for the user and sender in `pair`.

    `history` is oldest first. `is_disputed` says whether any user has labeled the sender as spam. `relays`
    has the networks of shared relays.
    """
    keys = [*_generate_keys(pair, history, is_disputed, relays)]
    return [pair, *keys] if keys else []  # Mail whose pair key is absent needs no further lookup.


def _generate_keys(
    pair: bytes, history: list[LabelEvent], is_disputed: bool, relays: set[bytes]
) -> Iterator[bytes]:
    states: defaultdict[bytes, _ReputationState] = defaultdict(_ReputationState)
    for event in history:
        if (
            event.is_spam and event.fingerprint.is_authenticated
        ):  # Authenticated spam revokes the allow in every scope.
            for state in states.values():
                state.revoke_allow()
        for scope in get_scopes(event.fingerprint) or [NULL_HASH]:
            states[scope].apply_event(event, is_disputed)
    # Anyone can have a message signed by some domain, so an unaligned signer is no scope for an allow.
    unauthenticated_scopes = {NULL_HASH, *(event.fingerprint.signer for event in history)}
    for scope, state in states.items():
        is_scoped = scope != NULL_HASH and scope not in relays
        if state.spam_count >= MIN_CONSECUTIVE_LABELS:
            if is_scoped:
                yield compute_block_key(pair, scope)
            continue
        for name in state.allowed_names:
            yield compute_allow_key(pair, AUTHENTICATED_SCOPE, name)
            if is_scoped and scope not in unauthenticated_scopes:
                yield compute_allow_key(pair, scope, name)
