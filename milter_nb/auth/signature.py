"""Parses tag lists and DKIM-Signature fields, with the checks that need no key (RFC 6376, 3.2 and 6.1.1)."""

import re
import time
from binascii import a2b_base64
from functools import lru_cache
from typing import NamedTuple

from milter_nb.auth.domains import get_dns_domain, is_aligned, parse_dns_name
from milter_nb.message.header_fields import normalize_address, parse_single_address
from milter_nb.message.reader import Message

# A message that exceeds one of these limits has no DKIM result.
MAX_MESSAGE_BYTES = 32 << 20
MAX_HEADER_BYTES = 256 << 10
MAX_FIELDS = 2000
MAX_SIGNATURES = 16
MAX_VERIFIED = 4  # Also the maximum number of key lookups per message.


Tags = dict[bytes, bytes]

_MAX_TAGS = 100
_ADDRESS_AS_DISPLAY_NAME = re.compile(rb'\s*+("?)([\w.+=-]++@[\w.-]++)\1\s*+<\2>\s*+', re.IGNORECASE)


def parse_tags(value: bytes) -> Tags:
    """Return no tags if the list is malformed. dkimpy's parser takes longer than checking a signature."""
    specs = value.translate(None, b" \t\r\n").removesuffix(b";").split(b";", _MAX_TAGS)
    try:
        tags: Tags = dict([spec.split(b"=", 1) for spec in specs])
    except ValueError:
        return {}
    return tags if len(tags) == len(specs) <= _MAX_TAGS else {}


def is_weak(tags: Tags) -> bool:
    """Return whether the signature with these `tags` could be replayed with another body or author."""
    signs_author = b":from:" in b":%s:" % tags.get(b"h", b"").lower()
    return b"l" in tags or tags.get(b"a") == b"rsa-sha1" or not signs_author


def covers_fields(signed_names: bytes, message: Message) -> bool:
    """Return whether the lower-case h= list `signed_names` keeps a replay from changing Subject or Reply-To.

    Bulk senders often leave Reply-To unsigned, which is accepted if it stays in the author's organisation.
    """
    names = b":%s:" % signed_names
    if names.find(b":subject:") < 0 and message.has_field("subject"):
        return False
    if names.find(b":reply-to:") >= 0 or not message.has_field("reply-to"):
        return True
    reply_to = message.header.get_first_value(b"reply-to")
    # In either form, no parser can find a different address.
    is_unambiguous = reply_to.count(b"@") == 1 or _ADDRESS_AS_DISPLAY_NAME.fullmatch(reply_to)
    address = parse_single_address(reply_to) if is_unambiguous else None
    domain = get_dns_domain(normalize_address(address or b""))
    return domain is not None and is_aligned(domain, get_dns_domain(message.author))


_MAX_SIGNED_NAMES_BYTES = 4096  # For the h= tag. Each name costs a scan of all fields.
_MAX_CLOCK_SKEW_SECONDS = 36_000
_IS_RELAXED = {b"simple": False, b"relaxed": True}


class Signer(NamedTuple):
    """The signature parameters that are constant across a sender's messages, and so can be cached."""

    domain: str
    key_name: str
    algorithm: bytes
    is_for_subdomain: bool
    has_relaxed_header: bool
    has_relaxed_body: bool


class Signature(NamedTuple):
    """A parsed DKIM-Signature field. `body_hash` and `value` are its decoded bh= and b= tags."""

    signer: Signer
    field_index: int  # Index of the field in the header.
    signed_names: bytes  # The h= list, in lower case.
    body_hash: bytes
    value: bytes


def parse_signature(value: bytes, field: int, *, has_body_length: bool = False) -> Signature | None:
    """Return None for a signature that cannot pass, whatever the key.

    With `has_body_length`, the l= tag is required instead of refused. Such a signature must never pass.
    """
    tags, now = parse_tags(value), time.time()
    if has_body_length and tags.pop(b"l", None) is None:
        return None
    try:
        if tags[b"v"] != b"1" or is_weak(tags) or len(tags[b"h"]) > _MAX_SIGNED_NAMES_BYTES:
            return None
        if b"x" in tags and int(tags[b"x"]) < now:
            return None
        if b"t" in tags and int(tags[b"t"]) > now + _MAX_CLOCK_SKEW_SECONDS:
            return None
        if b"q" in tags and b"dns/txt" not in tags[b"q"].split(b":"):
            return None
        # Drop the local part of i=, so that the cache key is constant per sender.
        _, at_sign, identity = tags.get(b"i", b"@" + tags[b"d"]).rpartition(b"@")
        signer = _parse_signer(tags[b"d"], tags[b"s"], identity, tags[b"a"], tags.get(b"c", b"simple"))
        digest, signature_bytes = a2b_base64(tags[b"bh"]), a2b_base64(tags[b"b"])
    except KeyError, ValueError:
        return None
    return Signature(signer, field, tags[b"h"].lower(), digest, signature_bytes) if at_sign else None


@lru_cache(maxsize=1024)
def _parse_signer(
    signing_domain: bytes, selector: bytes, identity: bytes, algorithm: bytes, canonicalization: bytes
) -> Signer:
    """Raises on invalid values, so that arbitrarily long input is never retained in the cache."""
    domain, key_name, identity_domain = map(
        parse_dns_name, (signing_domain, selector + b"._domainkey." + signing_domain, identity)
    )
    if not (domain and key_name and identity_domain and f".{identity_domain}".endswith(f".{domain}")):
        raise ValueError
    if algorithm not in (b"rsa-sha256", b"ed25519-sha256"):
        raise ValueError
    header, _, body = canonicalization.lower().partition(b"/")
    return Signer(
        domain,
        key_name,
        algorithm,
        identity_domain != domain,
        _IS_RELAXED[header],
        _IS_RELAXED[body or b"simple"],
    )
