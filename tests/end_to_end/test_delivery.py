"""Mail sent by SMTP, through Postfix and the milter, to Dovecot's folders."""

import re

import pytest

from milter_nb.samples import generate_sample_mail
from tests.support.dovecot import needs_dovecot
from tests.support.host import create_user, run_unfiltered_host
from tests.support.postfix import needs_postfix

pytestmark = [needs_postfix, needs_dovecot]

[SPAM], [HAM] = generate_sample_mail(True, 1, seed=1), generate_sample_mail(False, 1, seed=1)
NAMES = ["X-Spam-Probability", "X-Spam-Score", "X-Spam-Flag", "X-Spam-Status"]
FORGERIES = (
    b"X-Spam-Flag: YES\nx-spam-flag:YES\nX-SPAM-FLAG : YES\nX-Spam-Score: 99\nX-Spam-Level: kept\n"
    b"X-Spam-Status: Yes,\n verdict=spam\nX-Spam-Probability: 1.0000\nX-Spam-Flag:\nX-Spam-Flag: YES\n"
)
FORWARD = b"Subject: fwd\nMIME-Version: 1.0\nContent-Type: message/rfc822\n\nX-Spam-Flag: YES\n" + HAM
WORDS = b"claim your free prize before the meeting "
MESSAGES = {
    "long line": b"Subject: a\n\n" + WORDS * 100 + b"\n",
    "lines near 998": b"Subject: a\n\n"
    + b"".join((WORDS * 30)[:size] + b"\n prize\n" for size in range(996, 1001)),
    "long header": b"Subject: " + WORDS * 50 + b"\nTo: " + b"a@example.org," * 90 + b"\n\nbody\n",
    "folded header": b"Subject: free\n\tprize\n  today\nFrom:tight@example.net\nX-Empty:\n\nbody\n",
    "html": b"Content-Type: text/html\n\n" + b'<p><font color="red">free</font> prize</p>' * 90 + b"\n",
    "8-bit": "Subject: Grüße 你好\nContent-Type: text/plain; charset=utf-8\n\nfree Preis für 世界\n".encode(),
    "latin-1": b"Subject: caf\xe9\n\nfree caf\xe9\n",
    "many chunks": b"Subject: a\n\n" + b" \n" * 90_000 + (WORDS + b"\n") * 5000,
    "dots": b"Subject: a\n\n.\n..free\n.prize\n",
    "no body": b"Subject: free prize\n",
    "no headers": b"\n" + WORDS + b"\n",
    "no empty line": b"Subject: a\n" + WORDS + b"\n",
    "dropped headers": b"Return-Path: <prize@example.com>\nBcc: a@example.org\nContent-Length: 9\n" + SPAM,
    "mbox line": b"From a@example.net Sat Mar  1 00:00:00 2025\n" + SPAM,
    "forged": FORGERIES + SPAM,
    "forwarded": FORWARD,
}
ENVELOPES = {
    "unknown name": {"name": "[UNAVAILABLE]", "addr": "203.0.113.9"},
    "ipv6": {"addr": "IPV6:2001:db8::7"},
    "unknown ipv6": {"name": "[UNAVAILABLE]", "addr": "IPV6:2001:db8::7"},
    "local": {"name": "localhost", "addr": "127.0.0.1"},
    "local ipv6": {"name": "localhost", "addr": "IPV6:::1"},
    "null sender": {"sender": ""},
    "quoted sender": {"sender": '"free prize"@example.net'},
    "sender without a domain": {"sender": "Prize"},
    "sender in capitals": {"sender": "FREE+Prize@Example.NET"},
    "sender with a last dot": {"sender": "<prize@example.net.>"},
    "literal helo": {"helo": "[203.0.113.9]"},
    "odd helo": {"helo": 'a(b)<c>;d@e\\f "g"  h'},
    "helo by": {"helo": "by"},
    "helo LMTP": {"helo": "LMTP.example.net"},
    "long helo": {"helo": "mail." * 300 + "example.net"},
}


@pytest.fixture(scope="module", params=["unix, with the shipped snippet", "inet"])
def host(request, new_host):
    with new_host(inet=request.param == "inet") as host:
        yield host
        assert "warning" not in host.milter.read_log()
        assert "warning: milter" not in host.postfix.read_log()


def assert_scores_as_tagged(host, delivered, name="X-Spam-Score"):
    assert host.rescore_message(delivered) == pytest.approx(float(delivered[name]), abs=0.001)


def to_crlf(raw):
    return raw.replace(b"\n", b"\r\n")


@pytest.mark.parametrize(
    ("raw", "folder", "flag"), [(SPAM, "Junk", "YES"), (HAM, "INBOX", "NO")], ids=["spam", "ham"]
)
def test_spam_goes_to_junk_and_ham_to_the_inbox_unchanged(host, raw, folder, flag):
    delivered = host.deliver_message(raw)
    assert (delivered.folder, delivered["X-Spam-Flag"]) == (folder, flag)
    assert [len(delivered.get_values(name)) for name in NAMES] == [1] * 4
    assert delivered.raw.endswith(raw)


def test_the_score_command_agrees_with_the_header(host):
    delivered = host.deliver_message(SPAM)
    [scored] = host.site.score_paths(host.site.write_file(delivered.raw))
    assert scored["score"] == pytest.approx(float(delivered["X-Spam-Score"]), abs=0.001)
    assert scored["probability"] == pytest.approx(float(delivered["X-Spam-Probability"]), abs=0.0001)


@pytest.mark.parametrize("name", MESSAGES)
def test_a_delivered_message_scores_as_it_did_on_the_wire(host, name):
    assert_scores_as_tagged(host, host.deliver_message(MESSAGES[name]))


@pytest.mark.parametrize("name", ENVELOPES)
def test_a_delivered_message_scores_the_same_for_any_envelope(host, name):
    assert_scores_as_tagged(host, host.deliver_message(SPAM, **ENVELOPES[name]))


def test_the_client_is_evidence(host):
    usual, suspect = host.deliver_message(HAM), host.deliver_message(HAM, **ENVELOPES["unknown name"])
    assert float(suspect["X-Spam-Score"]) > float(usual["X-Spam-Score"])


def test_forged_headers_are_removed_and_change_no_score(host):
    forged, honest = host.deliver_message(FORGERIES + HAM), host.deliver_message(HAM)
    assert [forged[name] for name in NAMES] == [honest[name] for name in NAMES]
    assert forged.raw.endswith(b"X-Spam-Level: kept\n" + HAM)


def test_a_thousand_forged_headers_are_removed_and_a_flood_of_them_defers_nothing(host):
    each_once = "".join(f"{name}: NO\n" for name in NAMES).encode()
    assert len(host.deliver_message(each_once * 250 + SPAM).get_values("|".join(NAMES))) == 4
    flooded = host.deliver_message(each_once * 10_000 + SPAM)
    status, *others = flooded.get_values("X-Spam-Status")
    assert flooded.folder == "Junk"
    assert status == ("Yes, verdict=spam limit=forged" if others else "Yes, verdict=spam")


def test_an_attached_message_keeps_its_headers(host):
    assert host.deliver_message(FORWARD).raw.endswith(FORWARD)


def test_authenticated_mail_is_not_tagged(host):
    delivered = host.deliver_message(FORGERIES + SPAM, login="kim")
    assert (delivered.folder, delivered.get_values("|".join(NAMES))) == ("INBOX", [])


def test_one_log_line_names_the_queue_id_and_no_content(host):
    before = host.milter.read_log()
    queue_id = re.search(rb"\(Postfix\) with \w+ id (\w+)", host.deliver_message(SPAM).raw)[1].decode()
    line = host.milter.read_log().removeprefix(before)
    assert re.fullmatch(rf"{queue_id}: verdict=spam score=[\d.]+ size=\d+\n", line)


def test_a_session_carries_nothing_from_one_message_to_the_next(host):
    alone, user = host.deliver_message(HAM), create_user()
    with host.postfix.open_session() as smtp:
        smtp.mail("prize@example.com")
        smtp.rcpt(create_user())
        smtp.docmd("DATA")
        smtp.send(to_crlf(FORGERIES + SPAM))
        smtp.close()
    with host.postfix.open_session(login="kim") as smtp:
        smtp.mail("kim@example.org")
        smtp.rset()
        assert smtp.docmd("XCLIENT", "LOGIN=[UNAVAILABLE] ADDR=192.0.2.7 NAME=relay.example.net")[0] == 220
        smtp.ehlo()
        smtp.sendmail("sender@example.net", user, to_crlf(HAM))
        smtp.sendmail("prize@example.com", create_user(), to_crlf(FORGERIES + SPAM))
        smtp.sendmail("sender@example.net", user, to_crlf(HAM))
        smtp.mail("prize@example.com")
        smtp.rcpt(create_user())
        smtp.rset()
        smtp.sendmail("sender@example.net", user, to_crlf(HAM))
        assert smtp.mail("prize@example.com", ["SIZE=999999999"])[0] == 552
        smtp.rset()
        smtp.sendmail("sender@example.net", user, to_crlf(HAM))
    assert [each["X-Spam-Score"] for each in host.wait_for_mail(user, 4)] == [alone["X-Spam-Score"]] * 4


def test_while_the_milter_is_down_mail_arrives_unchanged(new_host):
    with new_host(run_unfiltered_host) as host:
        delivered = host.deliver_message(FORWARD)
    assert (delivered.folder, delivered.get_values("|".join(NAMES))) == ("INBOX", [])
    assert delivered.raw.endswith(FORWARD)


@pytest.mark.parametrize("version", [2, 4])
def test_an_older_protocol(new_host, version):
    with new_host(inet=True, main_cf={"milter_protocol": version}) as host:
        delivered = host.deliver_message(FORGERIES + SPAM + b"\n" * 70_000)
        assert (delivered.folder, delivered["X-Spam-Flag"]) == ("Junk", "YES")
        assert_scores_as_tagged(host, delivered)


def test_another_prefix_with_each_model(new_host):
    with new_host(inet=True, header_prefix="X-NB-", tag_authenticated=True) as host:
        for model in "bernoulli", "multinomial", "fused":
            host.site.train("--model", model)
            delivered = host.deliver_message(b"X-Spam-Flag: NO\nx-nb-flag: NO\n" + SPAM, login="kim")
            assert (delivered["X-Spam-Flag"], delivered["X-NB-Flag"]) == ("NO", "YES")
            for raw in HAM, MESSAGES["html"], MESSAGES["long line"], MESSAGES["8-bit"]:
                assert_scores_as_tagged(host, host.deliver_message(raw), "X-NB-Score")


def test_sigterm_lets_a_slow_client_finish(new_host):
    with new_host() as host, host.postfix.open_session() as smtp:
        smtp.mail("prize@example.com")
        smtp.rcpt(user := create_user())
        smtp.docmd("DATA")
        with host.milter.connect() as idle:
            host.milter.tag_message(HAM)
            host.milter.process.terminate()
            assert idle.recv(1) == b""
        smtp.send(to_crlf(SPAM + b".\n"))
        assert smtp.getreply()[0] == 250
        assert host.wait_for_mail(user)[0].folder == "Junk"
