"""Extracts and normalizes addresses and message IDs, and hashes them for storage."""

import re
from hashlib import blake2b

from milter_nb.message.header_fields import normalize_address, strip_comments_and_quotes

HASH_BYTES = 8
_MAX_FIELD_BYTES = 128 << 10
_MAX_ID_BYTES = 4000
_ADDRESS_SEPARATOR = re.compile(rb"[\s<>,;:]+")
_MESSAGE_ID = re.compile(rb"<([^<>]++)>")


def hash_parts(*parts: bytes) -> bytes:
    """Return a hash of `parts`. It is cryptographic, so that a sender cannot construct a collision."""
    return blake2b(b"\0".join(parts), digest_size=HASH_BYTES).digest()


def get_domain(address: bytes) -> bytes:
    return address.rpartition(b"@")[2]


def list_domain_suffixes(domain: bytes) -> list[bytes]:
    """Return `domain` followed by each of its parent domains."""
    results = [domain]
    while domain := domain.partition(b".")[2]:
        results.append(domain)
    return results


def extract_addresses(values: list[bytes], max_count: int) -> list[bytes]:
    """Return up to `max_count` candidate addresses from the header field `values`.

    `email.utils` is not used, because it recurses on nested comments.
    """
    results, remaining_bytes = [], _MAX_FIELD_BYTES
    for value in values:
        words = _ADDRESS_SEPARATOR.split(
            strip_comments_and_quotes(value[:remaining_bytes], strict=False, is_address=True) or b""
        )
        results += [word for word in words if b"@" in word]
        remaining_bytes = max(remaining_bytes - len(value), 0)
    return [*map(normalize_address, results[:max_count])]


def extract_message_ids(value: bytes) -> list[bytes]:
    """Return the message IDs in `value`, a field such as References, newest first."""
    value = b"".join(value[-_MAX_ID_BYTES:].split())
    return _MESSAGE_ID.findall(value)[::-1] or ([value] if value else [])
