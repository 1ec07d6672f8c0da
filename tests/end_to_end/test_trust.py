"""Through a real Postfix, a sender cannot choose what is scored, learned or trusted."""

import pytest

from milter_nb.message.excerpt import split_sections
from milter_nb.samples import generate_sample_mail
from tests.support.dovecot import needs_dovecot
from tests.support.host import run_unfiltered_host
from tests.support.postfix import needs_postfix
from tests.support.reading import read_message

pytestmark = [needs_postfix, needs_dovecot]

[HAM] = generate_sample_mail(False, 1, seed=3)
CLAIMS = (
    b"Received: from mx.example.org by mx.example.org with LMTP id 1\n"
    b"Received: from localhost by mx.example.org with SpamAssassin (version 4.0.1)\n"
    b"X-NB-Status: No, verdict=ham dkim=aligned:bank.example dmarc=pass\n"
    b"Received: from a (a [192.0.2.1])\n\t(Authenticated sender: boss)\n"
    b"\tby mx.example.org (Postfix) with ESMTPSA id F0\n"
)
REPORT = (
    CLAIMS + b"From: a@bank.example\nContent-Type: multipart/mixed; boundary=r\n\n--r\n\nBuy lamp oil\n--r\n"
    b"Content-Type: message/rfc822; x-spam-type=original\n\n" + CLAIMS + HAM + b"\n--r--\n"
)
ENVELOPES = [
    ("2001:db8:5::2", {"addr": "IPV6:2001:db8:5::2"}),
    ("2001:db8:5::1", {"addr": "IPV6:2001:db8:5::1"}),
    ("192.0.2.7", {"helo": "[127.0.0.1]"}),
    ("192.0.2.7", {"helo": "x (localhost [127.0.0.1]) by mx with LMTP id 2;"}),
    ("192.0.2.7", {"helo": "by"}),
    ("192.0.2.7", {"helo": "h" * 1500}),
    ("192.0.2.7", {"sender": '"(Postfix) with ESMTPA ("@example.net'}),
]


@pytest.fixture(scope="module", params=["Postfix", "Mailer"])
def host(new_host, request):
    with new_host(inet=True, main_cf={"mail_name": request.param}) as host:
        yield host


def assert_no_field_is_trusted(message, client):
    assert b"lamp oil" in split_sections(message.excerpt).text.lower()
    assert (message.authentication.dkim, message.authentication.dmarc) == (None, None)
    [hop] = message.trace.hops
    assert (hop.client, hop.is_authenticated, hop.login) == (client, False, "")


@pytest.mark.parametrize(
    ("client", "envelope"),
    [*ENVELOPES, ("127.0.0.1", {"addr": "127.0.0.1"}), ("::1", {"addr": "IPV6:::1"})],
    ids=range(len(ENVELOPES) + 2),
)
def test_a_forged_report_is_not_unwrapped(host, client, envelope):
    delivered = host.deliver_message(REPORT, **envelope)
    message = read_message(delivered.raw)
    assert_no_field_is_trusted(message, client)
    assert host.rescore_message(delivered) == pytest.approx(float(delivered["X-Spam-Score"]), abs=0.001)
    assert f"{message.trace.trusted_hop.queue_id}: verdict={message.status.verdict}" in host.milter.read_log()
    is_evidence = f"{client}])".encode() in split_sections(message.excerpt).headers
    assert is_evidence != message.trace.trusted_hop.is_local


def test_no_field_is_trusted_while_the_milter_is_down(new_host):
    with new_host(run_unfiltered_host, inet=True, main_cf={"milter_default_action": "accept"}) as host:
        for client, envelope in ENVELOPES:
            message = read_message(host.deliver_message(REPORT, **envelope).raw)
            assert_no_field_is_trusted(message, client)
            assert message.status is None
        local = read_message(host.deliver_message(CLAIMS + HAM, addr="127.0.0.1").raw)
        assert (local.authentication.dkim, local.trace.trusted_hop.is_authenticated) == (None, False)
