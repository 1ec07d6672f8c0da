"""Builds the correspondent records for a message that a user sent."""

from collections.abc import Callable

from milter_nb.senders.addresses import hash_parts
from milter_nb.senders.citations import extract_cited_ids, extract_own_ids
from milter_nb.senders.correspondents import (
    REPLY_DAYS,
    CorrespondentRecord,
    compute_list_key,
    compute_pair_key,
    compute_post_key,
    compute_public_key,
    compute_reply_key,
    compute_sent_key,
    create_record,
)
from milter_nb.senders.providers import is_service
from milter_nb.senders.refusals import is_refusal, is_unsubscribe_address
from milter_nb.senders.sender import has_list_syntax, parse_incoming_sender
lazy from milter_nb.message.reader import Message

_MAX_PARENT_IDS = 3  # Bounds the look-ups for each recipient.


def build_sent_records(
    message: Message,
    owner: bytes,
    recipients: list[bytes],
    sent_at: float,
    has_record: Callable[[bytes], bool],
) -> list[CorrespondentRecord]:
    """Return the records for `message` to `recipients`, or none if it is automatic or a refusal.

    The caller must have checked that `owner` sent it. `has_record` queries the store for mailing lists.
    """
    if (
        parse_incoming_sender(message).is_automatic
        or message.header.get_first_value(b"precedence").lower() in (b"bulk", b"junk", b"list")
        or is_refusal(message)
    ):
        return []
    addresses = [
        address
        for address in dict.fromkeys(recipients)
        # Spam often forges its recipient as the sender.
        if address != message.author and not is_unsubscribe_address(address)
    ]
    if not addresses:
        return []
    pairs = [compute_pair_key(owner, hash_parts(address)) for address in addresses]
    records = [create_record(pair, owner, sent_at) for pair in pairs]
    for message_id in extract_own_ids(message):
        keys = [compute_sent_key(owner, message_id), *(compute_reply_key(pair, message_id) for pair in pairs)]
        parent_ids = extract_cited_ids(message)[:_MAX_PARENT_IDS]
        if any(_is_list(address, parent_ids, has_record) for address in addresses):
            keys.append(compute_public_key(message_id))
        records += [create_record(key, owner, sent_at, REPLY_DAYS) for key in keys]
    return records


def _is_list(address: bytes, parent_ids: list[bytes], has_record: Callable[[bytes], bool]) -> bool:
    """Return whether `address` is a known list, or was the List-Post of a message in `parent_ids`."""
    return (
        has_list_syntax(address)
        or is_service(address)
        or has_record(compute_list_key(address))
        or any(has_record(compute_post_key(address, parent_id)) for parent_id in parent_ids)
    )
