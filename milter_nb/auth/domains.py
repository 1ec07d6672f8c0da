"""Domain names, and their relaxed alignment with the From address (RFC 7489, section 3.1.1)."""

import re
from functools import cache, lru_cache
from typing import Any, cast

lazy from publicsuffixlist import PublicSuffixList

from milter_nb.message.status_header import AuthenticationResults

_DNS_NAME = re.compile(rb"(?:[\w-]{1,63}\.)+[\w-]{1,63}")
_MAX_NAME_BYTES = 253


def parse_dns_name(text: bytes) -> str | None:
    """Return the name in lower case, if it is an ASCII name of two labels or more."""
    return text.decode().lower() if len(text) <= _MAX_NAME_BYTES and _DNS_NAME.fullmatch(text) else None


@lru_cache(maxsize=1024)
def get_dns_domain(address: bytes) -> str | None:
    """Return the domain of the normalised `address`, if it is a DNS name."""
    return parse_dns_name(address.rpartition(b"@")[2])


@lru_cache(maxsize=1024)
def is_aligned(signer: str, author: str | None) -> bool:
    """Return whether the domains `signer` and `author` have the same organizational domain."""
    if author is None or signer == author:
        return signer == author
    organizational_domain = get_organizational_domain(signer)
    return organizational_domain is not None and organizational_domain == get_organizational_domain(author)


@lru_cache(maxsize=1024)
def get_organizational_domain(domain: str) -> str | None:
    """Return the registered domain of `domain`, or None if it is a public suffix."""
    return cast(str | None, load_public_suffixes().privatesuffix(domain))


def is_authenticated(address: bytes, results: AuthenticationResults) -> bool:
    """Return whether `results`, live or recorded, authenticate the From `address`."""
    dkim, author = results.dkim or "", get_dns_domain(address)
    if dkim.startswith("aligned:") and is_aligned(dkim.removeprefix("aligned:"), author):
        return True
    if results.spf_domain and is_aligned(results.spf_domain, author):
        return True
    return results.dmarc == "pass" and author is not None


def format_pass(signer: str, authenticates_author: bool) -> str:
    return f"aligned:{signer}" if authenticates_author else f"pass:{signer}"


@cache
def load_public_suffixes() -> Any:
    return PublicSuffixList()
