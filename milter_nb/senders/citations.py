"""Extracts the Message-IDs that a reply or a bounce cites."""

import re
from itertools import islice

from milter_nb.senders.addresses import extract_message_ids
lazy from milter_nb.message.header_scanner import CONTENT_TYPE, FROM, IN_REPLY_TO, MESSAGE_ID, REFERENCES
lazy from milter_nb.message.reader import Message

_MAX_REFERENCES = 30
_MAX_RETURNED_IDS = 5
_MAX_BOUNCE_BYTES = 64 << 10  # The returned header follows a short report.
_MAX_FROM_BYTES = 300
_DAEMON = re.compile(rb"mailer-daemon|postmaster")
_DAEMON_ADDRESS = re.compile(rb"(?:mailer-daemon|postmaster)@")
_RETURNED_ID = re.compile(rb"\n[ \t>]{0,8}+(?i:(?:original-)?message-id):\s{0,80}+(<[^<>]{1,998}+>)")


def extract_own_ids(message: Message) -> list[bytes]:
    """Return the Message-ID of `message` in a list, which is empty if it has none."""
    return extract_message_ids(message.get_raw_field(MESSAGE_ID))[:1]


def has_citation_field(message: Message) -> bool:
    return bool(message.header_index[IN_REPLY_TO] or message.header_index[REFERENCES])


def extract_cited_ids(message: Message) -> list[bytes]:
    """Return the distinct IDs in the In-Reply-To and References of `message`, newest first."""
    cited_ids = extract_message_ids(message.get_raw_field(IN_REPLY_TO))
    cited_ids += extract_message_ids(message.get_raw_field(REFERENCES))
    return [*dict.fromkeys(cited_ids)][:_MAX_REFERENCES]


def is_bounce(message: Message) -> bool:
    """Return whether `message` is a DSN (RFC 3464), or a plain bounce such as Exim's or qmail's."""
    if message.root_part.media_type == b"multipart/report":
        return b"delivery-status" in message.get_raw_field(CONTENT_TYPE).lower()  # Not a read receipt.
    author_field = message.get_raw_field(FROM)[:_MAX_FROM_BYTES].lower()
    return bool(_DAEMON.search(author_field)) and (not message.author or is_daemon(message.author))


def is_daemon(address: bytes) -> bool:
    """Return whether `address` is one from which mail servers send bounces."""
    return bool(_DAEMON_ADDRESS.match(address))


def extract_returned_ids(message: Message) -> list[bytes]:
    """Return the Message-IDs in the header that the bounce `message` returns in its body."""
    start = message.root_part.start
    matches = _RETURNED_ID.finditer(message.raw, start - 1, start + _MAX_BOUNCE_BYTES)
    return [extract_message_ids(match[1])[0] for match in islice(matches, _MAX_RETURNED_IDS)]
