"""Parses the verdict headers of other filters, and compares those added at this site with our verdicts."""

import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from milter_nb.evaluation.metrics import ErrorRates, Flags, compute_error_rates
from milter_nb.message.header_fields import split_fields
from milter_nb.message.status_header import parse_status
from milter_nb.message.trace_headers import parse_trace

# Header field -> (filter, spam pattern, ham pattern). A filter's first listed field takes precedence.
_VERDICT_FIELDS = {
    b"x-spam-status": ("SpamAssassin", rb"yes", rb"no"),
    b"x-spam-flag": ("SpamAssassin", rb"yes", rb"no"),
    b"x-rspamd-action": ("rspamd", rb"add.header|rewrite.subject|reject", rb"no.action|greylist"),
    b"x-spam": ("rspamd", rb"yes", rb"no"),
    b"x-spamd-result": ("rspamd", rb"\w+: true", rb"\w+: false"),
    b"x-bogosity": ("bogofilter", rb"spam|yes", rb"ham|no|unsure"),
    b"x-crm114-status": ("CRM114", rb"spam", rb"good|unsure"),
    b"x-dspam-result": ("DSPAM", rb"spam|bl[ao]cklisted|virus", rb"innocent|whitelisted"),
}
# Header field -> (filter, pattern that captures the host name or queue id that it ran under).
_ORIGIN_FIELDS = {
    b"x-spam-checker-version": ("SpamAssassin", re.compile(rb"\son\s+(\S+)")),
    b"x-rspamd-queue-id": ("rspamd", re.compile(rb"(\w+)")),
}
_ORIGINAL_FIELDS = (b"received", b"from", b"to", b"subject", b"date", b"message-id")
_BY = re.compile(rb"\sby\s+(\S+)\s+\(postfix")
_MAX_FIELDS = 1000
_MIN_VERDICTS = 10  # Fewer verdicts are assumed to come from other sites.
_SPAM_ONLY_RATIO = 50
# Verdicts at the end of the header are attributed to this site only if they meet these minimums.
_MIN_CLIENTS, _MIN_RECALL, _MIN_COVERAGE = 3, 0.25, 0.8


class FilterVerdict(NamedTuple):
    """Another filter's verdict on one message, and the SMTP `client` that sent the message."""

    flagged: bool
    is_local: bool = True  # If False, it ends the header and may come from a local milter or a remote filter.
    client: str = ""


class FilterComparison(NamedTuple):
    """The error rates of the filter `name` (`theirs`) and of each model (`ours`)."""

    name: str
    marks_only_spam: bool  # If True, mail without a verdict, between its first and last, counts as ham.
    theirs: ErrorRates
    ours: dict[str, ErrorRates]  # Per model, on the same messages.


def parse_filter_verdicts(raw: bytes) -> dict[str, FilterVerdict]:
    """Return each filter's verdict in `raw`, except those clearly added before it reached this site."""
    fields = [(name.lower(), value, end) for name, value, end in islice(split_fields(raw), _MAX_FIELDS)]
    if not any(name in _VERDICT_FIELDS for name, _, _ in fields):
        return {}
    trace = parse_trace(raw)
    original_end = max((end for name, _, end in fields if name in _ORIGINAL_FIELDS), default=0)
    local_ids = {
        *_BY.findall(raw[: trace.end].lower()),
        *(hop.queue_id.lower().encode() for hop in trace.hops),
    }
    local_filters = {
        _ORIGIN_FIELDS[name][0]
        for name, value, _ in fields
        if name in _ORIGIN_FIELDS
        and (origin := _ORIGIN_FIELDS[name][1].search(value))
        and origin[1].lower() in local_ids
    }
    verdicts: dict[str, FilterVerdict] = {}
    for field, (filter_name, spam_pattern, ham_pattern) in _VERDICT_FIELDS.items():
        for name, value, end in fields:
            if name == field and (
                match := re.match(rb"(?i)\s*(?:(%s)|%s)\b" % (spam_pattern, ham_pattern), value)
            ):
                is_local = not trace.hops or end <= trace.end or filter_name in local_filters
                if is_local or end > original_end:
                    client = trace.hops[-1].client if trace.hops else ""
                    verdicts.setdefault(filter_name, FilterVerdict(bool(match[1]), is_local, client))
    if any(name == b"x-spam-status" and parse_status(value) for name, value, _ in fields):
        verdicts.pop("SpamAssassin", None)  # We write the same two fields.
    return verdicts


def compare_filters(
    verdicts: Sequence[Mapping[str, FilterVerdict]], is_spam: Flags, flagged_by_model: Mapping[str, Flags]
) -> list[FilterComparison]:
    """Compare the error rates of each filter in `verdicts` with those of `flagged_by_model`.

    All three parameters have one entry per scored message, oldest first.
    """
    comparisons = []
    for name in sorted({name for by_filter in verdicts for name in by_filter}):
        by_index = {index: by_filter[name] for index, by_filter in enumerate(verdicts) if name in by_filter}
        local = {index: verdict for index, verdict in by_index.items() if verdict.is_local}
        is_local = len(local) >= _MIN_VERDICTS
        by_index = local if is_local else by_index
        if len(by_index) < _MIN_VERDICTS:
            continue
        filter_flagged = np.zeros(len(verdicts), bool)
        filter_flagged[[index for index, verdict in by_index.items() if verdict.flagged]] = True
        # A filter that adds headers only to spam would otherwise show no false negatives.
        marks_only_spam = bool(
            (len(by_index) - filter_flagged.sum()) * _SPAM_ONLY_RATIO < filter_flagged.sum()
        )
        span = np.arange(min(by_index), max(by_index) + 1)
        if is_local or (
            len({verdict.client for verdict in by_index.values()}) >= _MIN_CLIENTS
            and (filter_flagged & is_spam).sum() > _MIN_RECALL * is_spam[span].sum()
            and (marks_only_spam or len(by_index) >= _MIN_COVERAGE * len(span))
        ):
            indices = span if marks_only_spam else np.array([*by_index])
            by_model = {
                model: compute_error_rates(is_spam[indices], flagged[indices])
                for model, flagged in flagged_by_model.items()
            }
            comparisons.append(
                FilterComparison(
                    name,
                    marks_only_spam,
                    compute_error_rates(is_spam[indices], filter_flagged[indices]),
                    by_model,
                )
            )
    return comparisons
