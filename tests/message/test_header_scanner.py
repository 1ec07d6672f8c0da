"""Header fields and subject tags that are added after sending affect neither features nor digests."""

import pytest

from milter_nb.dataset.parsing import PriorVerdict, parse_mail
from milter_nb.message.excerpt import split_sections
from tests.support.reading import extract_features, extract_words, read_message

RECEIVED = b"Received: from out.example.net (out.example.net [203.0.113.5])\n\tby mx.example.org (Postfix) with ESMTP id 1A;\n\tTue, 4 Mar 2025 10:00:00 +0100\n"
MAIL = b"From: a@example.net\nSubject: Lamp oil\nDate: Mon, 3 Mar 2025 09:00:00 +0000\n\nFrom the depot\n"
LOOPBACK_HOP = (
    b"Received: from localhost (localhost [127.0.0.1])\n\tby mx.example.org (Postfix) with ESMTP id 2B"
)
STATUS_FIELDS = b"X-Spam-Flag: NO\nX-Spam-Status: No, verdict=ham dkim=aligned:example.net\n"


@pytest.mark.parametrize(
    "added_fields",
    [
        b"X-Spam-Status: Yes, score=9.1\n\trequired=5.0\nX-Spam-Level: *****\nX-Spam-Prev-Subject: x",
        b"X-Spamd-Result: default: True\nX-Rspamd-Queue-Id: 1\nX-Spam: Yes\nX-Spamd-Bar: ++",
        b"X-Bogosity: Spam, tests=bogofilter\nX-CRM114-Status: SPAM\nX-DSPAM-Result: Spam",
        b"X-NB-Probability: 0.9\nX-NB-Score: 3\nX-NB-Flag: YES",
        b"Status: RO\nX-Keywords: Junk\nX-Mozilla-Status2: 0\nX-UID: 4\nContent-Length: 3",
        b"Delivered-To: b@example.org\nReceived: from mx.example.org\n\tby mx.example.org with LMTP id 2",
        LOOPBACK_HOP,
    ],
)
def test_added_fields_change_neither_excerpt_nor_digest(added_fields):
    for raw in (added_fields + b"\n" + RECEIVED + MAIL, RECEIVED + added_fields + b"\n" + MAIL):
        expected = split_sections(read_message(RECEIVED + MAIL).excerpt)
        if raw.startswith(LOOPBACK_HOP):  # A local program may have written the hop below it.
            expected = expected._replace(annotations=b"")
        assert split_sections(read_message(raw).excerpt) == expected
        assert parse_mail(raw).digest == parse_mail(RECEIVED + MAIL).digest


@pytest.mark.parametrize(
    "tag",
    [
        b"***SPAM*** ",
        b"*** SPAM *** ",
        b"[SPAM] ",
        b"SPAM: ",
        b"???UNSURE??? ",
        b"{Spam?} ",
        b"*****SPAM(7.3)***** ",
    ],
)
def test_spam_tags_are_removed_from_the_subject(tag):
    assert parse_mail(MAIL.replace(b"Lamp", tag + b"Lamp")) == parse_mail(MAIL)


def test_a_spamassassin_report_is_learned_as_the_message_inside():
    report = (
        b"Subject: [SPAM] Lamp oil\nContent-Type: multipart/mixed; boundary=r\n\n--r\n\nThis may be spam.\n--r\n"
        b"Content-Type: message/rfc822; x-spam-type=original\n\n" + RECEIVED + MAIL + b"\n--r--\n"
    )
    spamassassin_hop = b"Received: from localhost by mx.example.org\n\twith SpamAssassin (version 4.0.0);\n"
    assert parse_mail(spamassassin_hop + report) == parse_mail(RECEIVED + MAIL)
    assert "spam" in extract_words(RECEIVED + report), "a report that came by SMTP is not trusted"


def test_the_digest_ignores_storage_format_but_covers_the_body():
    digest = parse_mail(MAIL).digest
    assert parse_mail(MAIL.replace(b"\n", b"\r\n")).digest == digest
    assert parse_mail(MAIL.replace(b"\nFrom the", b"\n>From the") + b"\n").digest == digest
    assert parse_mail(MAIL + b"more").digest != digest


def test_received_time_comes_from_the_top_received_field_or_else_from_date():
    assert (
        parse_mail(RECEIVED + MAIL).received_at,
        parse_mail(MAIL).received_at,
        parse_mail(b"\nbody").received_at,
    ) == (
        1741078800,
        1740992400,
        0,
    )
    assert parse_mail(b"Date: 99 Jan 0000 99:99\n\nbody").received_at > 0


def test_the_day_is_not_a_feature():
    other_day = (RECEIVED + MAIL).replace(b"3 Mar 2025", b"9 Jun 2031").replace(b"4 Mar 2025", b"9 Jun 2031")
    assert extract_features(other_day) == extract_features(RECEIVED + MAIL)


def test_the_dkim_result_is_trusted_only_above_the_local_received_field():
    assert extract_words(STATUS_FIELDS + RECEIVED + MAIL, "dkim-domain") == {"example.net"}
    assert (
        extract_words(RECEIVED + STATUS_FIELDS + MAIL, "dkim")
        == extract_words(STATUS_FIELDS + MAIL, "dkim")
        == set()
    )


def test_fields_added_above_the_status_field_are_omitted():
    return_path = b"Return-Path: <a@example.net>\n"
    assert (
        read_message(return_path + b"X-Later: 1\n" + STATUS_FIELDS + RECEIVED + MAIL).excerpt
        == read_message(return_path + STATUS_FIELDS + RECEIVED + MAIL).excerpt
    )


def test_a_prior_verdict_is_recognized_under_any_header_prefix():
    assert parse_mail(b"X-NB-Status: Yes, verdict=spam\n" + MAIL).prior_verdict == PriorVerdict.OWN_SPAM
    assert parse_mail(STATUS_FIELDS + MAIL).prior_verdict == PriorVerdict.OWN_HAM
    assert parse_mail(b"X-Spam-Status: Yes, score=9\n" + MAIL).prior_verdict == PriorVerdict.NONE
