"""Finds the DMARC policy of a From domain (RFC 7489, sections 6.3 and 6.6.3)."""

import re
from functools import lru_cache
from typing import NamedTuple

from milter_nb.auth.domains import get_organizational_domain, is_aligned
from milter_nb.auth.lookups import Lookups

ENFORCED_POLICIES = ("reject", "quarantine")
_VERSION = re.compile(rb"v\s*+=\s*+DMARC1\s*+(?:;|\Z)")
_POLICIES = ("none", "quarantine", "reject")  # From the weakest.


class DmarcRecord(NamedTuple):
    """What the owner of the From domain `author` requests. An empty `policy` means that it has no record."""

    author: str
    policy: str = ""
    has_strict_dkim: bool = False
    has_strict_spf: bool = False

    def accepts_signer(self, domain: str) -> bool:
        return domain == self.author if self.has_strict_dkim else is_aligned(domain, self.author)

    def accepts_spf_domain(self, domain: str) -> bool:
        return domain == self.author if self.has_strict_spf else is_aligned(domain, self.author)


def find_dmarc_record(author: str, lookups: Lookups) -> DmarcRecord | None:
    """Return the record for the domain `author`, or None if a lookup failed. Raises PendingLookups."""
    for domain in dict.fromkeys((author, get_organizational_domain(author) or author)):
        records = lookups.get_answer((f"_dmarc.{domain}", "TXT")).records
        if records is None:
            return None
        if records := tuple(filter(_VERSION.match, records)):
            return _parse_record(records[0], author, domain) if len(records) == 1 else DmarcRecord(author)
    return DmarcRecord(author)


@lru_cache(maxsize=1024)
def _parse_record(record: bytes, author: str, record_domain: str) -> DmarcRecord:
    specs = "".join(record.decode("latin-1").lower().split()).split(";")
    tags = dict(spec.partition("=")[::2] for spec in reversed(specs))
    policy = tags.get("p", "")
    subdomain_policy = tags.get("sp", policy)
    if policy not in _POLICIES or subdomain_policy not in _POLICIES:
        return DmarcRecord(author, "none" if "rua" in tags else "")
    if author != record_domain:
        policy = subdomain_policy
    # Mail outside the sample of pct= gets the next weaker policy. So does all mail under t=y, its successor.
    if tags.get("t") == "y" or re.fullmatch(r"\d\d?", tags.get("pct", "")):
        policy = _POLICIES[max(_POLICIES.index(policy) - 1, 0)]
    return DmarcRecord(author, policy, tags.get("adkim") == "s", tags.get("aspf") == "s")
