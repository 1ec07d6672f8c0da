"""The DNS answers for one message.

Checks are plain functions that never wait. One that needs a missing answer raises PendingLookups, and the
caller runs it again once an answer has arrived.
"""

import math
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

# DKIM is a TXT query for a key. TXT returns only SPF and DMARC records, and MX only host names, best first.
type RecordType = Literal["DKIM", "TXT", "A", "AAAA", "MX", "PTR"]
type Query = tuple[str, RecordType]
type Records = tuple[bytes, ...] | None  # None if the lookup failed.


class Answer(NamedTuple):
    records: Records
    expires_at: float = -math.inf  # On the monotonic clock.


FAILED = Answer(None)


class PendingLookups(Exception):
    """The check cannot finish without the answers to `queries`."""

    def __init__(self, queries: list[Query]) -> None:
        self.queries = queries


class Lookups:
    """Takes answers from `answers`, or else from `get_cached_answer`."""

    __slots__ = ("answers", "get_cached_answer", "has_expired")

    def __init__(self, get_cached_answer: Callable[[Query], Answer | None]) -> None:
        self.answers: dict[Query, Answer] = {}  # Kept for the whole message, even if a TTL is zero.
        self.get_cached_answer = get_cached_answer
        self.has_expired = False  # If set, every missing answer counts as failed.

    def get_answer(self, query: Query) -> Answer:
        """Raises PendingLookups."""
        answer = self.answers.get(query) or self.get_cached_answer(query)
        if answer is None and not self.has_expired:
            raise PendingLookups([query])
        self.answers[query] = answer = answer or FAILED
        return answer

    def get_all_records(self, queries: Iterable[Query]) -> list[Records]:
        """Raises PendingLookups with all missing `queries`, so that they are sent together."""
        records, missing = [], []
        for query in queries:
            try:
                records.append(self.get_answer(query).records)
            except PendingLookups:
                missing.append(query)
        if missing:
            raise PendingLookups(missing)
        return records
