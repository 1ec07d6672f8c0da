"""Evaluates SPF (RFC 7208) with pyspf, on the answers in a `Lookups`."""

import math
import time
from typing import Any

import spf

from milter_nb.auth.lookups import Lookups, Query, RecordType

# Past either limit the result is temperror. They bound the CPU time: each answer repeats the evaluation.
MAX_QUERIES = 40
MAX_RECORD_BYTES = 16 << 10  # All records together.
_MACRO_BYTES = 50  # Expanding a macro costs as much as parsing this many bytes.
_MAX_CACHED = 4096

_results: dict[tuple[str, str], tuple[str, float]] = {}  # The result and its expiry, by client and domain.


class _Evaluation(spf.query):  # type: ignore[misc]
    """Replaces pyspf's blocking DNS client."""

    def __init__(self, client: str, sender: str, helo: str, lookups: Lookups) -> None:
        super().__init__(client, sender, helo)
        self._lookups = lookups
        self._queries: set[Query] = set()
        self._record_bytes = 0
        self.expires_at = math.inf  # Of the result, for any sender in the domain.

    def get_explanation(self, spec: str) -> None:
        """Skip the lookup for `exp=`, which cannot change the result."""

    def dns_mx(self, domainname: str) -> list[Any]:
        """Count the `mx` term as at most one void lookup (RFC 7208, section 4.6.4).

        pyspf counts each host, so three hosts without AAAA records are a permerror for any IPv6 client.
        """
        hosts = self.dns(domainname, "MX")
        if len(hosts) > spf.MAX_MX:
            raise spf.PermError("too many MX records")
        addresses = [address for _, host in hosts for address in self.dns(host, self.A, ignore_void=True)]
        if hosts and not addresses:
            self._count_void_lookup()
        return addresses

    def _count_void_lookup(self) -> None:
        self.void_lookups += 1
        if self.void_lookups > spf.MAX_VOID_LOOKUPS:
            raise spf.PermError("too many void lookups")

    def dns(self, name: object, qtype: RecordType, ignore_void: bool = False) -> list[Any]:
        name = str(name).removesuffix(".").lower()
        if not all(0 < len(label) < 64 for label in name.split(".")):
            return []
        self._queries.add((name, qtype))
        if len(self._queries) > MAX_QUERIES:
            raise spf.TempError("too many queries")
        records, expires_at = self._lookups.get_answer((name, qtype))
        self.expires_at = min(self.expires_at, expires_at)
        if records is None:
            raise spf.TempError("the lookup failed")
        if not (records or ignore_void):
            self._count_void_lookup()
        if qtype != "TXT":
            texts = [record.decode("latin-1") for record in records]
            return [*enumerate(texts)] if qtype == "MX" else [*texts]
        for record in records:
            self._record_bytes += len(record) + _MACRO_BYTES * record.count(b"%")
            if b"%" in record:
                self.expires_at = -math.inf
        if self._record_bytes > MAX_RECORD_BYTES:
            raise spf.TempError("the records are too long")
        return [[record] for record in records]


def evaluate_spf(client: str, local_part: str, domain: str, helo: str, lookups: Lookups) -> str:
    """Return the SPF result for the sender `local_part`@`domain` at the IP address `client`.

    Raises PendingLookups.
    """
    result, expires_at = _results.get((client, domain), ("", -math.inf))
    if expires_at > time.monotonic():
        return result
    # pyspf takes the domain from the first @, but a quoted local part may have one.
    evaluation = _Evaluation(client, f"{local_part.replace('@', '%40')}@{domain}", helo, lookups)
    try:
        result = evaluation.check()[0]
    except AssertionError, IndexError, ValueError:  # pyspf does not catch these for some invalid records.
        result = "permerror"
    if len(_results) >= _MAX_CACHED:
        _results.clear()
    _results[client, domain] = result, evaluation.expires_at
    return result
