"""The `allow` and `block` settings. An entry is an address or a domain, then optional client networks."""

import re
from collections.abc import Iterator
from functools import cache
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import NamedTuple

from milter_nb.auth.domains import load_public_suffixes
from milter_nb.config import Settings
from milter_nb.errors import ConfigError
from milter_nb.message.header_fields import (
    Header,
    normalize_address,
    strip_comments_and_quotes,
    strip_separator_spaces,
)
from milter_nb.senders.addresses import extract_addresses, list_domain_suffixes
from milter_nb.senders.sender import Sender

_DOMAIN = rb"(?:[\w-]{1,63}\.)*[\w-]{1,63}"
_SENDER = re.compile(rb'(?:[^\s@<>()*,;:"]+@)?' + _DOMAIN)
_ADDRESS = re.compile(rb'[^\s@<>(),;:"]++@[^\s@<>(),;:"]++')
_MAX_FROM_BYTES = 2000
_MAX_COMMENTED_BYTES = 128 << 10
_NAME_AND_ADDRESS = re.compile(r'(?:"[^"]*"\s*|[^<>@"]*)<([^<>]*)>')
_DOMAIN_WILDCARD = re.compile(r"^(?:\*?@)?(?:\*?\.)?")
_NETWORK_PATTERN = re.compile(r"\d[\d.*/-]*|[\da-f]*:[\da-f:.]*(?:/\d*)?")
_MIN_PREFIX_LENGTH = {4: 8, 6: 16}
_EXAMPLE = '"kim@example.com", "example.com" or "kim@example.com 192.0.2.0/24"'


class AccessEntry(NamedTuple):
    """One allowlist or blocklist entry, with the client `networks` that it lists."""

    text: str  # As written in the configuration.
    networks: tuple[IPv4Network | IPv6Network, ...]

    def matches_client(self, sender: Sender) -> bool:
        client = sender.client if self.networks else None
        return client is not None and any(client in network for network in self.networks)


class AccessLists:
    """The allowlist and blocklist of `settings`. Raises ConfigError for the first invalid entry."""

    def __init__(self, settings: Settings) -> None:
        self._allow, self._block = (
            _build_index("allow", settings.allow),
            _build_index("block", settings.block),
        )

    def find_block_entry(self, sender: Sender) -> AccessEntry | None:
        """Return the block entry that applies to `sender`, even if From is malformed or has several
        addresses.
        """
        if self._block:
            for address in (
                [sender.address] if _ADDRESS.fullmatch(sender.address) else list_from_addresses(sender.header)
            ):
                for entry in _find_entries(self._block, address):
                    if not entry.networks or entry.matches_client(sender):
                        return entry
        return None

    def find_allow_entry(self, sender: Sender) -> AccessEntry | None:
        """Return an allow entry for `sender`, if it is authenticated or its client is in the entry's
        networks.
        """
        if self._allow:
            for entry in _find_entries(self._allow, sender.address):
                if sender.is_authenticated or entry.matches_client(sender):
                    return entry
        return None

    def find_allow_candidate(self, sender: Sender) -> AccessEntry | None:
        """Return an allow entry that matches the From address of `sender`, authenticated or not."""
        return next(
            (
                entry
                for address in list_from_addresses(sender.header)
                for entry in _find_entries(self._allow, address)
            ),
            None,
        )


def list_from_addresses(header: Header) -> list[bytes]:
    """Return every address that a parser might find in the From fields of `header`."""
    fields = header.get_values(b"from")
    text = b",".join(fields)[:_MAX_COMMENTED_BYTES]
    syntax = strip_comments_and_quotes(text, is_address=True)
    # Both with and without the spaces, which in `Joe Q. joe@example.com` separate a name.
    candidates = extract_addresses(fields, 20) + extract_addresses(
        [strip_separator_spaces(syntax or b"")], 20
    )
    addresses = [*filter(_ADDRESS.fullmatch, candidates)]
    if syntax is None or not addresses:  # A quote or a comment is left open, or holds the only address.
        text = b"@".join(part.strip() for part in text[:_MAX_FROM_BYTES].split(b"@"))
        addresses += map(normalize_address, _ADDRESS.findall(text))
    return addresses


def _find_entries(index: dict[bytes, list[AccessEntry]], address: bytes) -> Iterator[AccessEntry]:
    local_part, _, domain = address.rpartition(b"@")
    base_addresses = [local_part.partition(b"+")[0] + b"@" + domain] if b"+" in local_part else []
    for key in address, *base_addresses, *list_domain_suffixes(domain):
        if key in index:
            yield from index[key]


def _build_index(setting: str, texts: tuple[str, ...]) -> dict[bytes, list[AccessEntry]]:
    index: dict[bytes, list[AccessEntry]] = {}
    for text in texts:
        try:
            key, entry = _parse_entry(text, setting)
        except ValueError as error:
            raise ConfigError(f"the {setting} entry {text!r} {error}") from None
        index.setdefault(key, []).append(entry)
    return index


@cache  # So that a reload parses only what is new.
def _parse_entry(text: str, setting: str) -> tuple[bytes, AccessEntry]:
    normalized = text.strip().encode().lower().decode()  # ASCII only: IDNA has its own case mapping.
    if name_match := _NAME_AND_ADDRESS.match(normalized):
        normalized = f"{name_match[1]} {normalized[name_match.end() :]}"
    words = [word.strip("[]()").removeprefix("ipv6:") for word in re.split(r"[\s,;]+", normalized) if word]
    first, *rest = words or [""]
    if _NETWORK_PATTERN.fullmatch(first):
        raise ValueError(f'names no sender. Put an address or a domain first, as in "example.com {first}".')
    first = first.removeprefix("mailto:")
    key = normalize_address(_DOMAIN_WILDCARD.sub("", first).encode())
    if not _SENDER.fullmatch(key) or (key == first.encode() and b"@" not in key and not _is_domain(key)):
        cause = (
            "has a wildcard, but a domain covers its subdomains" if b"*" in key else "is no address or domain"
        )
        raise ValueError(f"{cause}. Write entries such as {_EXAMPLE}.")
    if setting == "allow" and b"@" not in key and load_public_suffixes().is_public(key.decode()):
        raise ValueError(
            "covers domains that anyone can register and sign for. Name the sender's own domain."
        )
    return key, AccessEntry(text.strip(), tuple(_parse_network(word) for word in rest if word != "from"))


def _is_domain(name: bytes) -> bool:
    return (
        b"." in name or load_public_suffixes().publicsuffix(name.decode(), accept_unknown=False) is not None
    )


def _parse_network(word: str) -> IPv4Network | IPv6Network:
    try:
        network = ip_network(word, strict=False)
    except ValueError:
        raise ValueError(
            f"continues with {word!r}, which is no network. Give each sender an entry of its own, "
            f"such as {_EXAMPLE}."
        ) from None
    if network.prefixlen < _MIN_PREFIX_LENGTH[network.version]:
        raise ValueError("names so wide a network that any forger is in it. Name the sender's own servers.")
    return network
