"""A message's From address, and the evidence that authenticates it."""

import re
from collections.abc import Callable
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple

from milter_nb.auth.domains import is_authenticated, load_public_suffixes
from milter_nb.message.header_fields import Header, normalize_address
from milter_nb.message.trace_headers import Hop, parse_client_address, parse_hop
from milter_nb.senders.addresses import extract_addresses, get_domain
from milter_nb.senders.providers import is_service
lazy from milter_nb.message.reader import Message

_LIST_POST = re.compile(rb"mailto:([^\s<>?,]{1,320})", re.IGNORECASE)
_LIST_ADDRESS_PATTERN = re.compile(rb"(?:^|-)(?:list|devel|discuss|users)@|@(?:lists?|listserv|groups)\.")
_SERVICE_ADDRESS_PATTERN = re.compile(
    rb"reply|invit|invoic|notif|billing|messag|document|"
    rb"(?<![a-z])(?:calendar|docs?|drive|e?sign|files|forms|service|shares?|sharing)(?![a-z])"
)
_ON_BEHALF_PATTERN = re.compile(rb"\S[\s_]+\(?(?:via|on[ _]behalf[ _]of)[\s_]")
_TRAIT_FIELDS = (b"from", b"reply-to", b"list-post", b"list-id", b"precedence", b"x-original-from")
_MAX_NAME_BYTES = 300


class SenderTraits(NamedTuple):
    """Indications that several unrelated senders share an address."""

    author: bytes | None  # If others may use the address too: the display name and any foreign Reply-To.
    has_list_post: bool
    is_shared: bool  # Certainly a mailing list, or a service that sends on behalf of its users.
    may_be_list: bool  # Newsletters look the same.
    may_be_service: bool  # A role address with a Reply-To in another domain.


class Sender(NamedTuple):
    """The sender of a message. Most mail needs only the first two fields, so the rest is parsed lazily."""

    address: bytes  # Empty unless there is exactly one From address.
    is_authenticated: bool  # By DKIM or SPF aligned with From, or by a DMARC pass.
    dkim: str
    header: Header
    hop: Callable[[], Hop | None]  # Returns the SMTP hop by which the message entered this site.

    @property
    def client(self) -> IPv4Address | IPv6Address | None:
        return parse_client_address(hop.client.encode()) if (hop := self.hop()) else None

    @property
    def client_name(self) -> bytes:
        """The client's hostname as Postfix verified it in DNS, or `unknown`."""
        hop = self.hop()
        return hop.from_clause.rpartition(b"(")[2].partition(b" ")[0].lower() if hop else b""

    def compute_traits(self) -> SenderTraits:
        address, fields = self.address, self.header.get_first_values(_TRAIT_FIELDS)
        name = fields.get(b"from", b"").rpartition(b"<")[0][:_MAX_NAME_BYTES].lower().strip(b'" ')
        list_address = extract_list_address(fields[b"list-post"]) if b"list-post" in fields else b""
        has_list_fields = not list_address and (
            b"list-id" in fields or fields.get(b"precedence", b"").lower() == b"list"
        )
        is_shared = (
            address == list_address
            or is_service(address)
            or _ON_BEHALF_PATTERN.search(name)
            or b"x-original-from" in fields
            or (has_list_fields and address in extract_addresses(self.header.get_values(b"to"), 10))
        )
        may_be_list = has_list_fields or has_list_syntax(address)
        domain = get_organization_domain(address)
        replies_to = extract_addresses([fields[b"reply-to"]], 10) if b"reply-to" in fields else []
        external_reply_tos = [
            reply_to
            for reply_to in replies_to
            if reply_to != list_address and get_organization_domain(reply_to) != domain
        ]
        is_role = bool(_SERVICE_ADDRESS_PATTERN.search(address))
        is_name_unrelated = is_role and domain.partition(b".")[0] not in name.replace(b" ", b"")
        return SenderTraits(
            b"\0".join([name, *external_reply_tos])
            if may_be_list or external_reply_tos or is_name_unrelated
            else None,
            bool(list_address),
            bool(is_shared),
            may_be_list,
            is_role and bool(external_reply_tos),
        )

    @property
    def is_automatic(self) -> bool:
        """Whether a program sent the message: a vacation reply, a bounce or a read receipt, for example.

        Exchange marks its vacation replies `auto-generated`, not `auto-replied`.
        """
        get_field = self.header.get_first_value
        return bool(
            get_field(b"auto-submitted").lower().startswith(b"auto-")
            or get_field(b"precedence").lower() == b"auto_reply"
            or get_field(b"x-autoreply")
            or get_field(b"x-autorespond")
            or get_field(b"content-type").lower().startswith(b"multipart/report")
            or self.address.startswith(b"mailer-daemon@")
        )


def parse_stored_sender(message: Message) -> Sender:
    return _build_sender(message, lambda: message.trace.trusted_hop)


def parse_incoming_sender(message: Message) -> Sender:
    """Return the sender of `message` in the milter, which wrote the topmost Received field itself."""
    return _build_sender(message, lambda: parse_hop(message.header.get_first_value(b"received")))


def _build_sender(message: Message, hop: Callable[[], Hop | None]) -> Sender:
    return Sender(
        message.author, is_from_authenticated(message), message.authentication.dkim or "", message.header, hop
    )


def is_from_authenticated(message: Message) -> bool:
    """Return whether DKIM, SPF or DMARC authenticates the From domain of `message`."""
    results = message.authentication
    if not (results.spf_domain or results.dmarc == "pass" or (results.dkim or "").startswith("aligned:")):
        return False  # Without parsing From.
    return not message.has_duplicate_field and is_authenticated(message.author, results)


def has_list_syntax(address: bytes) -> bool:
    """Return whether `address` is named like a mailing list's."""
    return bool(_LIST_ADDRESS_PATTERN.search(address))


def extract_list_address(list_post: bytes) -> bytes:
    match = _LIST_POST.search(list_post)
    return normalize_address(match[1]) if match else b""


def get_organization_domain(address_or_name: bytes) -> bytes:
    """Return the registered domain of `address_or_name`, according to the Public Suffix List."""
    return _get_registered_domain(get_domain(address_or_name).decode("latin-1"))


@lru_cache(maxsize=4096)
def _get_registered_domain(domain: str) -> bytes:
    return str(load_public_suffixes().privatesuffix(domain) or domain).encode()
