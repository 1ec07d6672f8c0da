"""Parses a message for training: its digest, its arrival time and its compressed excerpt."""

import hashlib
import re
from calendar import timegm
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import zstandard

from milter_nb.dataset.submission import is_from_site_user
from milter_nb.store.keys import DIGEST_BYTES

# These load Numba, which a run that finds nothing new does not need.
lazy from milter_nb.message import header_scanner
lazy from milter_nb.message.mime import has_attached_message
lazy from milter_nb.message.reader import GTUBE, Message, Reader
lazy from milter_nb.senders.fingerprint import pack_message_fingerprint

_MONTHS = b"janfebmaraprmayjunjulaugsepoctnovdec"
_DATE = re.compile(
    rb"(\d\d?)\s+([a-z]{3})[a-z]*\s+(\d{2,4})\s+(\d\d?):(\d\d?)(?::(\d\d?))?\s*([+-]\d{4})?", re.I
)
_DATE_BYTES = 120
_DELIVERED_TO = re.compile(
    rb"(?:(?:Return-Path|X-Original-To):.{0,998}+\n){0,3}+Delivered-To: ?([!-~]{1,320})", re.I
)
_FLAG_HEADER = b"x-spam-flag"
_HAM_STATUS = re.compile(rb"\bNo,\s++verdict=(?:ham|unsure)\b")
_IGNORED_BYTES = b" \t\r\n>"  # Changed by line ending conversion, folding and mbox quoting, so not hashed.
_compress = zstandard.ZstdCompressor(level=-1).compress  # Twice as fast as level 1, a third larger.


class PriorVerdict(IntEnum):
    """The verdict in a message's headers, which affects whether it may be learned. The values are stored."""

    NONE = 0
    OWN_SPAM = 1
    OWN_HAM = 2
    UNLEARNABLE = 3  # Not mail, or the GTUBE test message.
    FOREIGN_SPAM = 4  # Set by another filter, or forged. Sieve files it into Junk in either case.


SPAM_VERDICTS = frozenset((PriorVerdict.OWN_SPAM, PriorVerdict.FOREIGN_SPAM))


class ParsedMail(NamedTuple):
    """The data that training needs from one message."""

    digest: bytes
    prior_verdict: int
    received_at: int = 0
    compressed_excerpt: bytes | None = None  # None if the message is known only from the scan cache.
    sender_fingerprint: bytes = b""  # The packed SenderFingerprint.
    recipient: bytes = b""  # From Delivered-To, if present. It can be forged, so only erasure uses it.
    is_report: bool = False  # A local user sent it, with another message attached.
    claims_ham_verdict: bool = False  # An attached message has our ham or unsure status. Only for statistics.


UNLEARNABLE = ParsedMail(bytes(DIGEST_BYTES), PriorVerdict.UNLEARNABLE)


def parse_mail(raw: bytes, *, is_owned: bool = False, is_attached: bool = False) -> ParsedMail:
    """Parse the message `raw`.

    `is_owned`: it will be a user's example, which needs a sender fingerprint. `is_attached`: it was attached
    to a report, so its headers are not trusted.
    """
    message = get_reader().read_attached(raw) if is_attached else get_reader().read_stored(raw)
    if message.excerpt.find(GTUBE) >= 0:
        return UNLEARNABLE
    field_names = (
        header_scanner.FROM,
        header_scanner.TO,
        header_scanner.DATE,
        header_scanner.MESSAGE_ID,
        header_scanner.RECEIVED,
    )
    sender, to, date, message_id, received = map(message.get_raw_field, field_names)
    header_values = b"\0".join((sender, to, date, message_id, message.digest_subject, b""))
    hasher = hashlib.sha256(header_values.translate(None, _IGNORED_BYTES))
    hasher.update(message.raw[message.root_part.start :].translate(None, _IGNORED_BYTES))
    delivered_to = None if is_owned or is_attached else _DELIVERED_TO.match(raw)
    return ParsedMail(
        hasher.digest()[:DIGEST_BYTES],
        0 if is_attached else int(_get_prior_verdict(message)),
        parse_timestamp(received) or parse_timestamp(date),
        _compress(message.excerpt),
        pack_message_fingerprint(message) if is_owned else b"",
        delivered_to[1] if delivered_to else b"",
        not is_attached and _is_report(message),
        is_attached and bool(_HAM_STATUS.search(message.raw, 0, message.root_part.start)),
    )


def _get_prior_verdict(message: Message) -> PriorVerdict:
    verdict = status.verdict if (status := message.status) else "unscored"
    if verdict == "spam":
        return PriorVerdict.OWN_SPAM
    may_have_flag = (
        message.raw[: message.root_part.start].lower().find(_FLAG_HEADER) >= 0
    )  # A fast pre-check.
    if may_have_flag and any(flag.lower() == b"yes" for flag in message.header.get_values(_FLAG_HEADER)):
        return PriorVerdict.FOREIGN_SPAM
    return PriorVerdict.NONE if verdict == "unscored" else PriorVerdict.OWN_HAM


def _is_report(message: Message) -> bool:
    return (
        message.root_part.media_type == b"multipart/mixed"
        and (has_attached_message(message.excerpt) or b"message/rfc822" in message.raw)
        and is_from_site_user(message.raw, message.trace)
    )


@cache
def get_reader() -> Reader:
    """Return the shared Reader. It is created lazily, so that a run without new mail does not load Numba."""
    return Reader()


def parse_timestamp(value: bytes) -> int:
    """Return the Unix time at the end of the Received or Date header `value`, or 0."""
    match = _DATE.search(value[max(value.rfind(b";"), 0) :][:_DATE_BYTES])
    if not match or (month := _MONTHS.find(match[2].lower())) % 3:
        return 0
    day, _, year, hour, minute, second, zone = match.groups(b"0")
    hours, minutes = divmod(abs(int(zone)), 100)
    offset = (3600 * hours + 60 * minutes) * (-1 if zone.startswith(b"-") else 1)
    full_year = int(year) + (0 if int(year) >= 1000 else 2000 if int(year) < 70 else 1900)
    return timegm((full_year, month // 3 + 1, int(day), int(hour), int(minute), int(second))) - offset
