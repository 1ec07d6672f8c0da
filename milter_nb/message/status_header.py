"""Formats and parses the status header value: `Yes, verdict=spam reason=block dkim=aligned:example.org`.

A sender can forge this header. `trace_headers` decides which one to trust.
"""

import re
from functools import lru_cache
from typing import NamedTuple

FIRST_KEY = b"verdict="  # A header without this has no status field from this filter.
_STATUS = re.compile(rb"\s*+(?i:yes|no),\s++(%s\w.{0,1000})" % FIRST_KEY, re.DOTALL)
_PAIR = re.compile(r"(?<!\S)(\w+)=([\w:.-]+)", re.ASCII)


class AuthenticationResults(NamedTuple):
    """The status keys that describe the sender. None means that there is no result."""

    dkim: str | None = None  # A token, as `auth` describes it.
    spf: str | None = None  # A result of RFC 7208.
    spf_domain: str | None = None  # The domain for which SPF passed, if it is aligned with From.
    dmarc: str | None = None  # pass, fail or none
    policy: str | None = None  # With dmarc=fail: reject or quarantine, if From's domain requests that.
    unverified: str | None = None  # dns or size: why a check that might authenticate From has no result.


NO_RESULTS = AuthenticationResults()


class Status(NamedTuple):
    """The keys of the status header. A key whose value is None is omitted."""

    verdict: str  # spam, unsure, ham or unscored
    reason: str | None = None
    limit: str | None = None
    authentication: AuthenticationResults = NO_RESULTS

    def format_summary(self) -> str:
        """Return the verdict, reason and limit, formatted as in the log."""
        verdict, reason, limit, _ = self
        return f"verdict={verdict}{f' reason={reason}' if reason else ''}{f' limit={limit}' if limit else ''}"

    def format_header_value(self) -> bytes:
        flag = "Yes" if self.verdict == "spam" else "No"
        return f"{flag}, {self.format_summary()}{_format_results(self.authentication)}".encode()


@lru_cache(maxsize=256)
def _format_results(results: AuthenticationResults) -> str:
    return "".join(f" {key}={value}" for key, value in results._asdict().items() if value)


def parse_status(value: bytes) -> Status | None:
    """Parse the header `value`. Return None if it has another format, such as SpamAssassin's."""
    if not (match := _STATUS.match(value)):
        return None
    pairs = dict(reversed(_PAIR.findall(match[1].decode("latin-1"))))
    results = AuthenticationResults(*map(pairs.get, AuthenticationResults._fields))
    return Status(pairs["verdict"], pairs.get("reason"), pairs.get("limit"), results)
