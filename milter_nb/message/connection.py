"""Turns the hop by which a message entered the site into the excerpt's connection annotations.

An excerpt without them has an unknown connection: local, private or logged-in clients, attached messages,
and examples that an earlier release stored.
"""

import re

from milter_nb.message.trace_headers import Hop

WITH_TLS, WITHOUT_TLS = b"tls yes", b"tls no"
WITH_NAME, WITHOUT_NAME = b"client-name verified", b"client-name unverified"

# RFC 1918, loopback, link-local, shared address space and unique local. Documentation ranges count as public.
_PRIVATE_ADDRESS = re.compile(
    r"(?:10|127|192\.168|172\.(?:1[6-9]|2\d|3[01])|169\.254|100\.(?:6[4-9]|[7-9]\d|1[01]\d|12[0-7]))\."
    r"|f[cd]\w\w:|fe[89ab]\w:|::1$"
)


def is_private_address(address: str) -> bool:
    """Return whether the normalized IP `address` belongs to this host or its internal network."""
    return _PRIVATE_ADDRESS.match(address) is not None


def is_public_connection(hop: Hop) -> bool:
    """Return whether `hop` records an SMTP session of an unauthenticated client on the Internet."""
    return bool(hop.has_tls is not None and hop.client_name and hop.client) and not (
        hop.is_authenticated or is_private_address(hop.client)
    )


def build_connection_annotations(hop: Hop) -> list[bytes]:
    return [
        WITH_TLS if hop.has_tls else WITHOUT_TLS,
        WITHOUT_NAME if hop.client_name == b"unknown" else WITH_NAME,
    ]


def remove_annotations(excerpt: bytes, annotations: list[bytes]) -> bytes:
    """Return `excerpt` without the connection `annotations`, which makes those features unknown."""
    start = excerpt.rindex(b"\0", 0, -1) + 1
    lines = [line for line in excerpt[start:-1].split(b"\n") if line not in annotations]
    return b"%s%s\0" % (excerpt[:start], b"\n".join(lines))
