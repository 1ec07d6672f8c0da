"""Finds the recipients of stored mail, for whom `score` and `explain` apply the sender rules."""

import re

from milter_nb.config import Settings
from milter_nb.message.header_fields import Header
from milter_nb.message.reader import Message
from milter_nb.owners import OwnerResolver, Recipient
from milter_nb.senders.addresses import extract_addresses
from milter_nb.senders.correspondents import MAX_RECIPIENTS
from milter_nb.senders.personal_rules import PERSONAL_REASONS

_DELIVERY_FIELDS = (b"delivered-to", b"x-original-to")
_FOR_CLAUSE = re.compile(rb"\sfor\s++<([^<>]{1,320})>;")
_NO_FOR_CLAUSE = re.compile(rb"\(Postfix\) with \w++ id \w++;\t")  # The tab remains of a fold.


def find_recipients(message: Message, owner: str, settings: Settings) -> list[Recipient]:
    """Return the recipients whose per-user rules apply to the stored `message`.

    If such a rule decided in the milter, that is the recipient of this copy, unless `owner` is another user.
    """
    named = [Recipient(owner, (owner,))] if owner else []
    if not ((status := message.status) and status.reason in PERSONAL_REASONS):
        return named
    if address := parse_only_recipient(message):
        recipients = _resolve_addresses([address], settings)
    else:
        recipients = find_header_recipients(message, settings) if owner else []
    return [each for each in recipients if not owner or owner in each.owners][:1] or named


def list_stored_recipients(message: Message, owner: str, settings: Settings) -> list[Recipient]:
    """Return the recipients whose domains the From of the stored `message` may imitate.

    They are `owner` and those in the fields that this site added. If the milter flagged an impersonation,
    aliases are resolved as they were there, and To and Cc replace an unrecorded envelope.
    """
    fields = Header(message.raw, message.trace.end).get_first_values(_DELIVERY_FIELDS)
    envelope_address = parse_only_recipient(message)
    addresses = [value.decode(errors="replace") for value in (*fields.values(), envelope_address)]
    recipients = [Recipient(address, ()) for address in (*addresses, owner) if address]
    if not (message.status and message.status.reason == "impersonation"):
        return recipients
    if envelope_address:
        return recipients + _resolve_addresses([envelope_address], settings)
    return recipients + find_header_recipients(message, settings)


def parse_only_recipient(message: Message) -> bytes:
    """Return the envelope recipient of the stored `message`. Postfix records it only if it has just one."""
    match = _FOR_CLAUSE.search(_get_entry_field(message))
    return match[1] if match else b""


def has_several_recipients(message: Message) -> bool:
    """Return whether the stored `message` shows that it had more than one envelope recipient."""
    field = _get_entry_field(message)
    return not _FOR_CLAUSE.search(field) and (
        bool(_NO_FOR_CLAUSE.search(field)) or len({*extract_addresses(_get_address_fields(message), 10)}) > 1
    )


def find_header_recipients(message: Message, settings: Settings) -> list[Recipient]:
    """Return the possible recipients of the stored `message`. To and Cc may also name other sites' users."""
    delivered_to = Header(message.raw, message.trace.end).get_values(b"delivered-to")[:1]
    addresses = extract_addresses(delivered_to + _get_address_fields(message), MAX_RECIPIENTS)
    return _resolve_addresses(addresses, settings)


def _get_entry_field(message: Message) -> bytes:
    """Return the Received value of the hop that the milter saw, or no bytes if there is none."""
    fields = Header(message.raw, message.trace.end).get_values(b"received")
    return fields[-1] if fields else b""


def _get_address_fields(message: Message) -> list[bytes]:
    return message.header.get_values(b"to") + message.header.get_values(b"cc")


def _resolve_addresses(addresses: list[bytes], settings: Settings) -> list[Recipient]:
    resolver = OwnerResolver(settings)
    return [resolver.resolve_recipient(each.decode(errors="replace")) for each in dict.fromkeys(addresses)]
