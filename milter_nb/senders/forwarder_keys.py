"""The reputation keys that identify a mailing list or forwarder, from evidence that cannot be forged."""

import re
from functools import lru_cache

from milter_nb.message.trace_headers import Hop, parse_client_address
from milter_nb.senders.addresses import hash_parts
from milter_nb.senders.providers import is_provider, is_shared_client
from milter_nb.senders.sender import get_organization_domain

_NETWORK_BYTES = {4: 3, 6: 8}  # A /24 or a /64.
# A name that a hosting company generates from an address or a customer number.
_GENERIC_NAME = re.compile(rb"\d[.-]\d|\d{4}")
# These sign for any account holder, also under a foreign From address.
_FREEMAIL_SIGNERS = frozenset((b"gmail.com", b"googlemail.com"))


def compute_client_keys(hop: Hop) -> tuple[bytes, ...]:
    """Return the keys of the client's network and verified name. A provider has only the latter."""
    return _compute_client_keys(hop.client, hop.client_name.lower())


@lru_cache(maxsize=4096)
def _compute_client_keys(address: str, name: bytes) -> tuple[bytes, ...]:
    client = parse_client_address(address.encode())
    if is_provider(name):
        return (hash_parts(b"forwarder name", get_organization_domain(name)),)
    if not client or is_shared_client(client):
        return ()
    network_key = hash_parts(b"forwarder network", client.packed[: _NETWORK_BYTES[client.version]])
    if b"." not in name or _GENERIC_NAME.search(name):
        return (network_key,)
    return network_key, hash_parts(b"forwarder name", get_organization_domain(name))


def compute_signer_keys(signer: bytes) -> tuple[bytes, ...]:
    """Return the key of the verified DKIM `signer`, unless it is empty or a provider."""
    if not signer or is_provider(signer) or signer in _FREEMAIL_SIGNERS:
        return ()
    return (hash_parts(b"forwarder signer", get_organization_domain(signer)),)
