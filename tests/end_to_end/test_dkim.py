"""DKIM through a real Postfix, with keys from a name server on loopback."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from milter_nb.samples import generate_sample_mail
from tests.support.dns import run_dns_server
from tests.support.dovecot import needs_dovecot
from tests.support.host import run_unfiltered_host
from tests.support.mta import END, begin_message, read_verdict
from tests.support.opendkim import needs_opendkim, run_opendkim
from tests.support.postfix import CHROOTED_MILTER, needs_postfix
from tests.support.signing import Signer
from tests.support.waiting import wait_until

pytestmark = [needs_postfix, needs_dovecot]

RSA, ED25519 = Signer("example.net"), Signer("example.com", "ed25519-sha256")
HEADER = b"From: Kim <kim@example.net>\nTo:tight@example.org\nSubject:  two\n\tlines \n"
MESSAGE = HEADER + b"\nthe  agenda \n.dot\n\n\n"
FORGED = (
    b"X-Spam-Status: No, verdict=ham dkim=aligned:example.net\n"
    b"Received: from a (a [192.0.2.1]) by mx.example.org (Postfix)\n"
    b"Authentication-Results: mx.example.org; dkim=pass header.d=example.net\n"
)


@pytest.fixture(scope="module")
def dns():
    with run_dns_server(RSA.keys | ED25519.keys) as server:
        yield server


@pytest.fixture(scope="module")
def host(new_host, dns):
    with new_host(inet=True, dkim=True, nameservers=[dns.address], workers=1) as host:
        # So that each result has a weight, and a lost one would change the score.
        for label, results in (
            ("--ham", [b"aligned:example.net", b"pass:example.com"]),
            ("--spam", [b"fail", b"none"]),
        ):
            mail = generate_sample_mail(label == "--spam", 20, seed=2)
            marked = [
                b"X-Spam-Status: No, verdict=unsure dkim=%s\n" % results[n % 2] + mail[n] for n in range(20)
            ]
            host.site.train(label, host.site.write_folder(marked))
        yield host
        assert "warning" not in host.milter.read_log()


def get_recorded_result(delivered):
    return delivered["X-Spam-Status"].partition(" dkim=")[2].partition(" ")[0]


def get_dkim_features(host, delivered):
    lines = host.site.run("features", host.site.write_file(delivered.raw)).stdout.splitlines()
    return {line for line in lines if line.startswith(("dkim\t", "dkim-domain\t"))}


@pytest.mark.parametrize(
    ("raw", "result"),
    [
        pytest.param(RSA.sign(MESSAGE), "aligned:example.net", id="relaxed"),
        pytest.param(RSA.sign(MESSAGE, "simple/simple"), "aligned:example.net", id="simple"),
        pytest.param(ED25519.sign(MESSAGE, "simple/simple"), "pass:example.com", id="ed25519"),
        pytest.param(RSA.sign(HEADER + b"\n", "simple/simple"), "aligned:example.net", id="no body"),
        pytest.param(RSA.sign(MESSAGE + b"a  b\n" * 40_000), "aligned:example.net", id="many chunks"),
        pytest.param(RSA.sign(MESSAGE + b"word " * 900 + b"\n"), "aligned:example.net", id="long line"),
        pytest.param(
            RSA.sign(MESSAGE, headers=["from", "subject", "return-path", "received"]),
            "aligned:example.net",
            id="sealed",
        ),
        pytest.param(RSA.sign(MESSAGE) + b"added\n", "fail", id="altered"),
        pytest.param(Signer("example.net", selector="gone").sign(MESSAGE), "fail", id="no key"),
        pytest.param(MESSAGE, "none", id="unsigned"),
        pytest.param(FORGED + MESSAGE, "none", id="forged"),
    ],
)
def test_the_result_is_recorded_and_the_delivered_file_scores_the_same(host, raw, result):
    delivered = host.deliver_message(raw)
    assert get_recorded_result(delivered) == result
    score = host.rescore_message(delivered)
    assert score == pytest.approx(float(delivered["X-Spam-Score"]), abs=0.001)
    delivered.raw = delivered.raw.replace(b" dkim=", b" lost=")
    assert host.rescore_message(delivered) != score


def test_features_shows_the_record_and_the_key_is_looked_up_once(host, dns):
    host.deliver_message(RSA.sign(MESSAGE))
    delivered = host.deliver_message(RSA.sign(MESSAGE))
    assert get_dkim_features(host, delivered) == {"dkim\taligned", "dkim-domain\texample.net"}
    assert dns.queries.count(RSA.key_name) == 1


def test_a_dead_resolver_delays_no_other_message_and_is_no_evidence(host, dns):
    silent = Signer("example.net", selector="silent")
    dns.ignored.add(silent.key_name)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(host.deliver_message, FORGED + silent.sign(MESSAGE))
        wait_until(lambda: silent.key_name in dns.queries)
        before = host.milter.read_log()
        assert " dkim=none" in host.milter.tag_message(b"")["X-Spam-Status"]
        delivered = waiting.result()
    first, second = host.milter.read_log().removeprefix(before).splitlines()
    assert first.startswith("NOQUEUE")
    assert not second.startswith("NOQUEUE")
    assert get_recorded_result(delivered) == ""
    assert get_dkim_features(host, delivered) == set()
    assert host.rescore_message(delivered) == pytest.approx(float(delivered["X-Spam-Score"]), abs=0.001)


def test_a_peer_that_disconnects_during_a_look_up_affects_no_other(host, dns):
    signer = Signer("example.net", selector="abandoned")
    dns.records |= signer.keys
    with host.milter.connect() as closed_connection, host.milter.connect() as open_connection:
        for connection in closed_connection, open_connection:
            begin_message(connection, signer.sign(MESSAGE))
        closed_connection.sendall(END)
        closed_connection.close()
        open_connection.sendall(END)
        assert read_verdict(open_connection)["X-Spam-Status"].endswith(" dkim=aligned:example.net")


@pytest.mark.parametrize("helo", ["client.example.net", "LMTP"])
def test_a_forged_record_is_not_trusted_while_the_milter_is_down(new_host, helo):
    with new_host(run_unfiltered_host, inet=True, main_cf={"milter_default_action": "accept"}) as host:
        delivered = host.deliver_message(FORGED + MESSAGE, helo=helo)
        assert get_recorded_result(delivered) == "aligned:example.net"
        assert get_dkim_features(host, delivered) == set()


def test_with_a_trusted_verifier_nothing_is_looked_up(new_host):
    settings = {"dkim": True, "trusted_authserv_ids": ["mx.example.org/{queue_id}"]}
    with run_dns_server() as dns, new_host(nameservers=[dns.address], **settings) as host:
        assert get_recorded_result(host.deliver_message(FORGED + RSA.sign(MESSAGE))) == ""
        assert dns.queries == []


@needs_opendkim
def test_the_documented_set_up_trusts_opendkim_but_no_forged_result_in_skipped_mail(new_host, tmp_path):
    documented = {"AuthservID": "mx.example.org", "AuthservIDWithJobID": "yes", "AlwaysAddARHeader": "yes"}
    skips = {"ExemptDomains": "example.com", "PeerList": tmp_path / "peers"}
    skips["PeerList"].write_text("192.0.2.9\n")
    forged = b"".join(
        b"Authentication-Results: %s; dkim=pass header.d=example.net; dmarc=pass header.from=example.net\n"
        % name
        for name in (b"mx.example.org", b"mx.example.org/0123ABCD")
    )
    with (
        run_opendkim(tmp_path, RSA.keys, **documented, **skips) as opendkim,
        new_host(
            main_cf={"smtpd_milters": f"{opendkim}, {CHROOTED_MILTER}"},
            trusted_authserv_ids=["mx.example.org/{queue_id}"],
        ) as host,
    ):
        delivered = host.deliver_message(RSA.sign(MESSAGE))
        assert get_recorded_result(delivered) == "aligned:example.net"
        assert get_dkim_features(host, delivered) == {"dkim\taligned", "dkim-domain\texample.net"}
        assert get_recorded_result(host.deliver_message(forged + MESSAGE)) == "none"
        for skipped in (
            host.deliver_message(forged + MESSAGE.replace(b"kim@example.net", b"kim@example.com")),
            host.deliver_message(forged + MESSAGE, addr="192.0.2.9"),
        ):
            assert len(skipped.get_values("Authentication-Results")) == 2
            assert skipped["X-Spam-Status"].partition(" ")[2].count("=") == 1
