"""Evaluates the rules that depend on the recipient: per-user reputation, replies and correspondents."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import islice, product
from typing import NamedTuple

from milter_nb.message.header_fields import normalize_address
from milter_nb.message.reader import Message
from milter_nb.owners import Recipient
from milter_nb.senders.addresses import hash_parts
from milter_nb.senders.citations import (
    extract_cited_ids,
    extract_returned_ids,
    has_citation_field,
    is_bounce,
    is_daemon,
)
from milter_nb.senders.correspondents import (
    compute_list_key,
    compute_pair_key,
    compute_public_key,
    compute_reply_key,
    compute_sent_key,
)
from milter_nb.senders.fingerprint import NULL_HASH, build_fingerprint
from milter_nb.senders.reputation import MIN_CONSECUTIVE_LABELS, SenderReputation
from milter_nb.senders.sender import Sender, SenderTraits, get_organization_domain
from milter_nb.store.keys import compute_owner_id

_MAX_REPLY_LOOKUPS = 300
_MAX_CITED_MESSAGES = 10
_get_cached_owner_id = lru_cache(1024)(compute_owner_id)


class Decision(NamedTuple):
    """A rule's override of the model. `reason` appears in the status header."""

    reason: str
    is_spam: bool
    description: str  # For `explain`.


_USER_BLOCK = Decision(
    "personal", True, f"the recipient junked this sender {MIN_CONSECUTIVE_LABELS} times in a row"
)
_USER_ALLOW = Decision("personal", False, "the recipient has rescued or kept this sender's mail")
_BOUNCE = Decision("reply", False, "it returns a message that the recipient sent")
_REPLY = Decision("reply", False, "it answers a message that the recipient sent")
_SHARED_REPLY = Decision("reply", False, "it answers a message that another user also sent to the recipient")
_CORRESPONDENT = Decision("correspondent", False, "the recipient has written to this sender")
# The exemptions come first, so that one owner's exemption holds for an alias.
_PRECEDENCE = (_USER_ALLOW, _BOUNCE, _REPLY, _SHARED_REPLY, _CORRESPONDENT, None, _USER_BLOCK)
PERSONAL_REASONS = ("personal", "reply", "correspondent")


def compute_pair_keys(sender: Sender, recipients: Sequence[Recipient]) -> list[bytes]:
    """Return the key that pairs `sender` with each owner of `recipients`."""
    address_hash = hash_parts(sender.address)
    return [
        compute_pair_key(_get_cached_owner_id(owner), address_hash)
        for recipient in recipients
        for owner in recipient.owners
    ]


def combine_decisions(decisions: Iterable[Decision | None]) -> Decision | None:
    """Return the first in rule order of the recipients' `decisions`, if all have the same verdict."""
    result = None
    for decision in decisions:
        if decision is None or (result and result.is_spam != decision.is_spam):
            return None
        result = min(result or decision, decision, key=_PRECEDENCE.index)
    return result


class PersonalRules:
    """The personal rules for one `message`. `recipients` are searched for the author of a cited message.

    `has_record` queries the correspondents database. Each look-up happens only when a decision needs it.
    """

    def __init__(
        self,
        message: Message,
        sender: Sender,
        recipients: Sequence[Recipient],
        reputation: SenderReputation,
        has_record: Callable[[bytes], bool],
    ) -> None:
        self._message, self._sender, self._recipients = message, sender, recipients
        self._reputation, self._has_record = reputation, has_record
        self._address_hash = hash_parts(sender.address)
        self._is_bounce = is_bounce(message)
        self._known_pairs: dict[bytes, bool] = {}

    def decide_for_recipient(self, recipient: Recipient) -> Decision | None:
        """Return an exemption that any owner of `recipient` has, or a block if all mailboxes have one."""
        decisions = [self._decide_for_mailbox(owners, recipient) for owners in recipient.list_mailboxes()]
        return min(decisions, key=_PRECEDENCE.index, default=None)

    def _decide_for_mailbox(self, owners: Iterable[str], recipient: Recipient) -> Decision | None:
        """`owners` are the names of one user, so a rule under any of them counts."""
        decisions = filter(None, (self._decide_for_owner(owner, recipient) for owner in owners))
        return min(decisions, key=lambda each: (each.reason != "personal", each.is_spam), default=None)

    def _decide_for_owner(self, owner: str, recipient: Recipient) -> Decision | None:
        owner_id = _get_cached_owner_id(owner)
        pair = compute_pair_key(owner_id, self._address_hash)
        is_own_bounce = self._is_bounce and self._is_bounce_for(owner_id)
        # Backscatter and true bounces share the daemon's address, so a block must not apply to both.
        if is_own_bounce and is_daemon(self._sender.address):
            return _BOUNCE
        if pair in self._reputation:
            if decision := self._decide_by_reputation(pair, owner if "@" in owner else recipient.address):
                return decision
            if self._reputation.is_blocked_if_authenticated(pair):
                return None  # The blocked sender may have omitted its signature.
        if is_own_bounce:
            return _BOUNCE
        if cited_messages := self._cited_messages:
            if any(author_id == owner_id for author_id, _ in cited_messages):
                return _REPLY
            if self._was_addressee(owner, recipient):
                return _SHARED_REPLY
        if self._sender.is_authenticated and self._is_known_pair(pair) and not self._is_automatic:
            traits = self._traits
            if not (traits.is_shared or traits.may_be_list or traits.may_be_service):
                return _CORRESPONDENT
        return None

    def _decide_by_reputation(self, pair: bytes, owner: str) -> Decision | None:
        sender, traits = self._sender, self._traits
        origin = build_fingerprint(sender, traits)
        if "@" in owner and get_organization_domain(sender.client_name) == get_organization_domain(
            owner.encode(errors="replace")
        ):
            origin = origin._replace(network=NULL_HASH)  # A relay of the recipient's own domain.
        # Ignore list fields here, because a blocked sender can forge them.
        direct_origin = (
            build_fingerprint(sender, traits._replace(has_list_post=False))
            if traits.has_list_post
            else origin
        )
        if self._reputation.is_blocked(pair, direct_origin):
            return _USER_BLOCK
        return _USER_ALLOW if self._reputation.is_allowed(pair, origin) and not traits.is_shared else None

    def _is_known_pair(self, pair: bytes) -> bool:
        if pair not in self._known_pairs:
            self._known_pairs[pair] = self._has_record(pair)
        return self._known_pairs[pair]

    def _is_bounce_for(self, owner_id: bytes) -> bool:
        return any(
            self._has_record(compute_sent_key(owner_id, message_id))
            and not self._has_record(compute_public_key(message_id))
            for message_id in self._bounced_ids
        )

    def _was_addressee(self, owner: str, recipient: Recipient) -> bool:
        """Return whether a cited message went to `owner`, or to the address of `recipient`."""
        addresses = {normalize_address(name.encode(errors="replace")) for name in (owner, recipient.address)}
        return any(
            self._has_record(compute_reply_key(compute_pair_key(author_id, hash_parts(address)), message_id))
            for author_id, message_id in self._cited_messages
            for address in addresses
        )

    @cached_property
    def _traits(self) -> SenderTraits:
        return self._sender.compute_traits()

    @cached_property
    def _is_automatic(self) -> bool:
        return self._sender.is_automatic

    @cached_property
    def _bounced_ids(self) -> list[bytes]:
        return extract_returned_ids(self._message) + extract_cited_ids(self._message)

    @cached_property
    def _cited_messages(self) -> list[tuple[bytes, bytes]]:
        """The owner ID and Message-ID of each cited message that a recipient sent to the sender."""
        message, has_record = self._message, self._has_record
        if not has_citation_field(message):
            return []
        owner_ids = {_get_cached_owner_id(owner): None for each in self._recipients for owner in each.owners}
        authors = [
            (owner_id, pair)
            for owner_id in owner_ids
            if self._is_known_pair(pair := compute_pair_key(owner_id, self._address_hash))
        ]
        if not authors or self._is_automatic:
            return []
        candidates = islice(product(extract_cited_ids(message), authors), _MAX_REPLY_LOOKUPS)
        matches = (
            (owner_id, message_id)
            for message_id, (owner_id, pair) in candidates
            if has_record(compute_reply_key(pair, message_id))
            and (self._sender.is_authenticated or not self._is_public(message_id))
        )
        return [*islice(matches, _MAX_CITED_MESSAGES)]

    def _is_public(self, message_id: bytes) -> bool:
        """Return whether `message_id` went to a list, which may be the sender."""
        return (
            self._traits.is_shared
            or self._traits.may_be_list
            or self._has_record(compute_public_key(message_id))
            or self._has_record(compute_list_key(self._sender.address))
        )
