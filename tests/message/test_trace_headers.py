"""Which header fields of stored mail are trusted as written by this site."""

import pytest

from milter_nb.message.reader import Reader
from milter_nb.message.trace_headers import parse_hop, parse_trace
from tests.support.reading import read_message

STATUS_FIELD = b"X-Spam-Status: No, verdict=ham dkim=aligned:example.net dmarc=pass\n"
LMTP = b"Received: from mx ([10.0.0.1])\n\tby imap with LMTP id 9 (envelope-from <a@b>)\n"
PICKUP = b"Received: by mx (Postfix, from userid 33)\n\tid 2B; Tue, 4 Mar 2025 10:00:00 +0100\n"
MAIL = b"From: a@example.net\n\nHello\n"
REPORT = (
    b"Content-Type: multipart/mixed; boundary=r\n\n--r\n\nwrapper\n--r\n"
    b"Content-Type: message/rfc822; x-spam-type=original\n\n" + MAIL + b"--r--\n"
)


def build_received(address=b"192.0.2.7", protocol=b"ESMTP"):
    return b"Received: from a (b [%s])\n\tby mx (Postfix) with %s id 1A\n" % (address, protocol)


@pytest.mark.parametrize(
    ("value", "client", "is_local"),
    [
        (b"from a (b [127.0.0.2]) by mx", "127.0.0.2", True),
        (b"from a (b [IPv6:::1]) by mx", "::1", True),
        (b"from a (b [IPv6:::ffff:127.0.0.1]) by mx", "127.0.0.1", True),
        (b"from a (b [IPv6:2001:DB8::1]) by mx", "2001:db8::1", False),
        (b"from [127.0.0.1] (unknown [192.0.2.7]) by mx", "192.0.2.7", False),
        (b"from a ([192.0.2.7]:25 helo=[127.0.0.1]) by mx", "192.0.2.7", False),
        (b"from [192.0.2.7] (helo=[127.0.0.1]) by mx", "", False),
        (b"from unknown (HELO [127.0.0.1]) (192.0.2.7) by mx", "", False),
        (b"from a (b [\xff]) by mx", "", False),
        (b"by 2002:db8::1 with SMTP id x", "", False),
        (PICKUP[9:], "", True),
    ],
)
def test_the_client_address_is_parsed(value, client, is_local):
    hop = parse_hop(value)
    assert (hop.client, hop.is_local) == (client, is_local)


def test_a_login_is_read_only_where_postfix_writes_it():
    line = b"from a (b [192.0.2.7])\n\t(using TLSv1.3 with cipher X (256/256 bits))\n\t%s\n\tby mx with %s id 1A %s"
    login = parse_hop(line % (b"(Authenticated sender: kim)", b"ESMTPSA", b""))
    assert (login.is_authenticated, login.login, login.queue_id) == (True, "kim", "1A")
    certificate = b'(Client CN "by mx with ESMTPSA id 2B", Issuer "x" (not verified))'
    forged = b'for <"() (Authenticated sender: boss) by mx with ESMTPSA"@example.org>'
    unauthenticated = parse_hop(line % (certificate, b"ESMTPS", forged))
    assert (unauthenticated.is_authenticated, unauthenticated.login, unauthenticated.queue_id) == (
        False,
        "",
        "1A",
    )
    assert parse_hop(line % (b"(No client certificate requested)", b"ESMTPSA", forged)).login == ""


@pytest.mark.parametrize(
    ("header", "has_status", "is_trusted"),
    [
        (LMTP + STATUS_FIELD + build_received(), True, True),
        (STATUS_FIELD + build_received(b"127.0.0.1"), True, True),
        (STATUS_FIELD, True, False),
        (LMTP + build_received(b"127.0.0.1") + STATUS_FIELD + build_received(), True, False),
        (PICKUP + STATUS_FIELD + build_received(), True, False),
        (PICKUP + STATUS_FIELD, False, False),
        (build_received() + LMTP + STATUS_FIELD + build_received(), False, False),
        (build_received(b"IPv6:2001:db8::1") + STATUS_FIELD + build_received(), False, False),
        (build_received(b"127.0.0.1", b"ESMTPA") + STATUS_FIELD + build_received(), False, False),
        (b"X: y\n" * 200 + STATUS_FIELD + build_received(), False, False),
    ],
    ids=range(10),
)
def test_trust_in_a_status_depends_on_its_position(header, has_status, is_trusted):
    message = read_message(header + MAIL)
    assert bool(message.status) == has_status
    assert (message.authentication.dkim, message.authentication.dmarc) == (
        ("aligned:example.net", "pass") if is_trusted else (None, None)
    )


@pytest.mark.parametrize(
    ("header", "is_unwrapped"),
    [
        (LMTP + PICKUP, True),
        (build_received(b"127.0.0.1"), True),
        (STATUS_FIELD + build_received(b"127.0.0.1"), False),
        (build_received(b"127.0.0.1", b"ESMTPSA"), False),
        (build_received(b"127.0.0.1") + build_received(), False),
        (build_received(b"IPv6:2001:db8::1"), False),
        (b"Received: unreadable\n", False),
        (LMTP * 200 + build_received(), False),
    ],
    ids=range(8),
)
def test_only_a_locally_generated_report_is_unwrapped(header, is_unwrapped):
    assert (b"wrapper" not in read_message(header + REPORT).excerpt) == is_unwrapped


@pytest.mark.parametrize("read_method", [Reader.read_incoming, Reader.read_attached])
def test_incoming_and_attached_headers_are_untrusted(read_method):
    reader = Reader()
    assert b"wrapper" in read_method(reader, REPORT).excerpt
    message = read_method(reader, STATUS_FIELD + build_received(protocol=b"ESMTPSA") + MAIL)
    assert (message.status, message.authentication.dkim, message.trace.trusted_hop) == (None, None, None)


def test_the_trace_ends_at_the_first_remote_hop():
    local_fields = LMTP + build_received(b"127.0.0.1") + build_received()
    trace = parse_trace(local_fields + build_received(b"192.0.2.1") + MAIL)
    assert ([hop.client for hop in trace.hops], trace.end) == (["127.0.0.1", "192.0.2.7"], len(local_fields))
