"""Decides which header fields of stored mail are trusted. It does not import Numba.

Each server prepends its fields. So this site wrote the top of the header, down to the Received field of the
server that accepted the message: the trusted hop. The sender controls everything below it.
"""

import re
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple

from milter_nb.message.header_fields import split_fields, strip_comments_and_quotes
from milter_nb.message.status_header import Status, parse_status

# How Postfix records a loopback client. Such hops say nothing about the sender, so they yield no features.
LOOPBACK_LITERALS = ("127.0.0.1", "::1", "ipv6:::1")

_MAX_LOCAL_FIELDS = 100
_MAX_HOP_BYTES = 8192
# The client chooses the name after `from`, and the text that qmail puts after HELO, but not the address.
_CLIENT = re.compile(rb"\s*+(from\s++\S++\s++\((?![HE][EH]LO\s)(?:([^\s()]++)\s)?\[([^\]]++)\])", re.I)
_CLAUSES = re.compile(
    rb"\s*+(?:from\s++\S++\s++)?by\s++[^\s;]++(?:\s++via\s++\S++)?"
    rb"(?:\s++with\s++(\w++))?(?:\s++id\s++([\w-]++))?",
    re.I,
)
_PICKUP = re.compile(rb"\s*+by\s++\S++\s++\([^()]*, from userid \d++\)")
_DELIVERY = re.compile(rb"(?:UTF8)?LMTPS?A?|SPAMASSASSIN")
_SMTP = re.compile(rb"(?:E|UTF8)?SMTP(S?)A?")
_AUTHENTICATED = re.compile(rb"(?:E|UTF8)SMTPS?A")
# The comment just before the first line that starts with `by`. A sender cannot inject a line break.
_LOGIN = re.compile(rb"(?:.*+\n(?![ \t]++by\s))*?[ \t]++\(Authenticated sender: (.+)\)\s++by\s")


class Hop(NamedTuple):
    """A parsed Received field. An attribute that cannot be parsed is empty."""

    client: str = ""  # The client's IP address.
    queue_id: str = ""
    is_authenticated: bool = False
    login: str = ""  # Postfix records it only under smtpd_sasl_authenticated_header.
    is_local: bool = False  # Submitted on the same host, by loopback or by sendmail(1).
    is_delivery: bool = False  # Mailbox delivery or SpamAssassin's own field, not an entry point.
    from_clause: bytes = b""  # `from helo (name [address])`: the only part that the milter knows.
    client_name: bytes = b""  # Postfix writes "unknown" unless the reverse and forward look-ups agree.
    has_tls: bool | None = None  # None unless the protocol is SMTP.


class Trace(NamedTuple):
    """The trace and status fields that this site added to a stored message."""

    # In header order, down to the first hop that is not local or is below the status field. Only a content
    # filter causes several, but any local program can forge all except the first.
    hops: tuple[Hop, ...] = ()
    status: Status | None = None
    end: int = 0  # The offset of the line after the last hop.
    return_path: bytes | None = None
    may_unwrap: bool = False  # No remote sender wrote in this header, so a spam report is local.

    @property
    def trusted_hop(self) -> Hop | None:
        """The topmost hop, which is the only one that cannot be forged."""
        return self.hops[0] if self.hops else None

    @property
    def trusted_status(self) -> Status | None:
        """The status, if it is above `trusted_hop`. Only then are its authentication results trusted."""
        return self.status if len(self.hops) == 1 else None

    @property
    def entry_hop(self) -> Hop | None:
        """The hop that the milter saw. Below a local hop, only our status field identifies it."""
        return self.hops[-1] if len(self.hops) == 1 or (self.hops and self.status) else None

    def rebuild_scored_header(self, raw: bytes, end: int) -> bytes:
        """Rebuild the header raw[:end] as `milter.session` had it, without the fields added later."""
        lines = [] if self.return_path is None else [b"Return-Path:" + self.return_path]
        if from_clause := self.hops[-1].from_clause:
            lines.append(b"Received: %s (Postfix)" % from_clause)
        return b"\n".join([*lines, memoryview(raw)[self.end : end]])


def parse_trace(raw: bytes) -> Trace:
    """Parse the fields that this site added at the top of the stored message `raw`."""
    hops: tuple[Hop, ...] = ()
    status = return_path = None
    end = 0
    for count, field in enumerate(split_fields(raw)):
        if count == _MAX_LOCAL_FIELDS:
            return Trace(hops, None if hops else status, end)
        name = field.name.lower()
        if name == b"received" and not (hop := parse_hop(field.value)).is_delivery:
            hops, end = (*hops, hop), field.end
            if status or hop.is_authenticated or not hop.is_local:
                return Trace(hops, status, end, return_path)
        elif name == b"return-path" and return_path is None and not hops:
            return_path = field.value
        elif name.endswith(b"-status"):
            status = status or parse_status(field.value)
    # A status field with hops above it and none below was written by the submitter.
    return Trace(hops, None if hops else status, end, return_path, may_unwrap=True)


def parse_hop(value: bytes) -> Hop:
    """Parse the Received `value`. Clauses are matched by position, since untrusted text surrounds them."""
    value = value[:_MAX_HOP_BYTES]
    from_clause = _CLIENT.match(value)
    address = parse_client_address(from_clause[3]) if from_clause else None
    # Not strict, because the later recipient and envelope sender may contain anything.
    clauses = _CLAUSES.match(strip_comments_and_quotes(value, strict=False) or b"")
    protocol, queue_id = clauses.groups(b"") if clauses else (b"", b"")
    is_authenticated = bool(_AUTHENTICATED.fullmatch(protocol.upper()))
    login = _LOGIN.match(value) if is_authenticated else None
    smtp = _SMTP.fullmatch(protocol.upper())
    return Hop(
        str(address or ""),
        queue_id.decode(),
        is_authenticated,
        login[1].decode(errors="replace") if login else "",
        address.is_loopback if address else bool(_PICKUP.match(value)),
        bool(_DELIVERY.fullmatch(protocol.upper())),
        from_clause[1] + b")" if from_clause else b"",
        (from_clause and from_clause[2]) or b"",
        bool(smtp[1]) if smtp else None,
    )


@lru_cache(maxsize=256)
def parse_client_address(literal: bytes) -> IPv4Address | IPv6Address | None:
    """Parse `literal`, an IP address from a Received field or the milter protocol. None if invalid."""
    try:
        address = ip_address(literal.lower().removeprefix(b"ipv6:").decode())
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
