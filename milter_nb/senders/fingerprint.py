"""The hashed sender identity stored with a training example, which scopes per-user reputation."""

import struct
from typing import NamedTuple

from milter_nb.auth.domains import is_authenticated
from milter_nb.message.excerpt import split_sections
from milter_nb.message.header_fields import Header, normalize_address, parse_single_address
from milter_nb.message.status_header import AuthenticationResults
from milter_nb.message.trace_headers import parse_hop
from milter_nb.senders.addresses import HASH_BYTES, hash_parts
from milter_nb.senders.providers import is_provider, is_shared_client
from milter_nb.senders.sender import Sender, SenderTraits, get_organization_domain, parse_stored_sender
lazy from milter_nb.message.reader import Message

NULL_HASH = bytes(HASH_BYTES)
FINGERPRINT_STRUCT = struct.Struct(f">{4 * f'{HASH_BYTES}s'}4s4s??")
_NETWORK_BYTES = {4: 3, 6: 8}  # A /24 or a /64.


class SenderFingerprint(NamedTuple):
    """Hashes that identify a sender. `training.sender_reputation` depends on the field offsets."""

    address: bytes = NULL_HASH  # NONE if unrelated senders share the address.
    signer: bytes = NULL_HASH  # A DKIM signer that is not aligned with From.
    network: bytes = NULL_HASH  # NONE for a network known to be shared.
    name: bytes = NULL_HASH  # The display name, only if the address may have several authors.
    # These two detect relays: clients that deliver mail from many domains.
    client: bytes = NULL_HASH
    domain: bytes = NULL_HASH
    is_authenticated: bool = False
    may_be_service: bool = False


def build_fingerprint(sender: Sender, traits: SenderTraits) -> SenderFingerprint:
    client, signer, network = sender.client, NULL_HASH, NULL_HASH
    if not sender.is_authenticated:  # An authenticated sender needs neither as a scope.
        outcome, _, domain = sender.dkim.encode().partition(b":")
        if outcome == b"pass" and not is_provider(domain):
            signer = hash_parts(get_organization_domain(domain))
        if client and not (
            traits.has_list_post or is_shared_client(client) or is_provider(sender.client_name)
        ):
            network = hash_parts(client.packed[: _NETWORK_BYTES[client.version]])
    return SenderFingerprint(
        hash_parts(sender.address),
        signer,
        network,
        NULL_HASH if traits.author is None else hash_parts(traits.author),
        hash_parts(client.packed) if client else NULL_HASH,
        hash_parts(get_organization_domain(sender.address)),
        sender.is_authenticated,
        traits.may_be_service,
    )


def pack_message_fingerprint(message: Message) -> bytes:
    """Return the packed fingerprint of the stored `message`."""
    return _pack_fingerprint(parse_stored_sender(message))


def pack_excerpt_fingerprint(excerpt: bytes) -> bytes:
    """Return the packed fingerprint for an example stored without one. `excerpt` truncates long fields."""
    sections = split_sections(excerpt)
    header = Header(sections.headers)
    annotations = dict(note.partition(b" ")[::2] for note in sections.annotations.split(b"\n"))
    dkim = (b"%s:%s" % (annotations.get(b"dkim", b""), annotations.get(b"dkim-domain", b""))).decode(
        "latin-1"
    )
    authors = header.get_values(b"from")
    address = normalize_address(parse_single_address(authors[0]) or b"") if len(authors) == 1 else b""
    hop = parse_hop(header.get_first_value(b"received"))
    has_pass = annotations.get(b"spf") == b"aligned" or annotations.get(b"dmarc") == b"pass"
    results = AuthenticationResults(dkim, dmarc="pass" if has_pass else None)
    return _pack_fingerprint(Sender(address, is_authenticated(address, results), dkim, header, lambda: hop))


def _pack_fingerprint(sender: Sender) -> bytes:
    traits = sender.compute_traits()
    is_one_sender = sender.address and not traits.is_shared
    return FINGERPRINT_STRUCT.pack(
        *(build_fingerprint(sender, traits) if is_one_sender else SenderFingerprint())
    )
