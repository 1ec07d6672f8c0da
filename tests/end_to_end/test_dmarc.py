"""SPF and DMARC through a real Postfix, with a name server on loopback."""

import json

import pytest

from tests.support.dns import run_dns_server
from tests.support.dovecot import needs_dovecot
from tests.support.host import create_user
from tests.support.postfix import needs_postfix

pytestmark = [needs_postfix, needs_dovecot]

ZONE = {
    "bank.example": [b"site-verification=1", b"v=spf1 mx include:cloud.example -all"],
    ("bank.example", "MX"): ["10 mx.bank.example."],
    ("mx.bank.example", "A"): ["192.0.2.1"],
    "_dmarc.bank.example": b"v=DMARC1; p=reject",
    "cloud.example": b"v=spf1 ip6:2001:db8::/48 -all",
    "customer.example": b"v=spf1 include:cloud.example -all",
    ("example.org", "MX"): ["10 mx.example.org.", "20 backup.example.net."],
    ("backup.example.net", "A"): ["198.51.100.2"],
}


@pytest.fixture(scope="module")
def dns():
    with run_dns_server(ZONE) as server:
        yield server


@pytest.fixture(scope="module")
def host(new_host, dns):
    with new_host(
        spam_threshold=0.999999, dkim=True, nameservers=[dns.address], allow=["customer.example"], workers=1
    ) as host:
        yield host
        assert "warning" not in host.milter.read_log()


def deliver_and_get_status(host, author, addr):
    """Return the folder and the status keys, having checked that `explain` agrees with the milter."""
    user = create_user()
    raw = f"From: {author}\nSubject: agenda\n\nthe agenda for the meeting\n"
    host.postfix.send_message(raw.encode(), user, sender=author, addr=addr, name="[UNAVAILABLE]")
    [stored] = host.wait_for_mail(user)
    status = dict(pair.split("=") for pair in stored["X-Spam-Status"].split()[1:])
    explained = json.loads(host.site.run("explain", "--json", host.site.write_file(stored.raw)).stdout)
    assert (explained.get("reason"), f"{explained['score']:.3f}") == (
        status.get("reason"),
        stored["X-Spam-Score"],
    )
    return stored.folder, status.get("reason"), status.get("spf"), status.get("dmarc")


@pytest.mark.parametrize(
    ("author", "addr", "expected"),
    [
        ("news@bank.example", "203.0.113.9", ("Junk", "dmarc", "fail", "fail")),
        ("news@bank.example", "192.0.2.1", ("INBOX", None, "pass", "pass")),
        ("news@bank.example", "198.51.100.2", ("INBOX", None, None, None)),
        ("pat@customer.example", "IPV6:2001:db8::7", ("INBOX", "allow", "pass", "none")),
        ("pat@customer.example", "203.0.113.9", ("INBOX", None, "fail", "none")),
    ],
    ids=["forged", "genuine", "backup MX", "allowed by SPF", "forged allow entry"],
)
def test_spf_and_dmarc_decide(host, author, addr, expected):
    assert deliver_and_get_status(host, author, addr) == expected


def test_a_dead_name_server_is_no_evidence(host, dns):
    dns.ignored |= {"slow.example", "_dmarc.slow.example"}
    assert deliver_and_get_status(host, "a@slow.example", "203.0.113.9") == ("INBOX", None, "temperror", None)


def test_answers_are_cached(host, dns):
    deliver_and_get_status(host, "news@bank.example", "203.0.113.10")
    query_count = len(dns.queries)
    assert deliver_and_get_status(host, "news@bank.example", "203.0.113.11")[1] == "dmarc"
    assert len(dns.queries) == query_count


@pytest.mark.parametrize(
    ("settings", "spf"), [({"dkim": True, "enforce_dmarc": False}, "fail"), ({"dkim": False}, None)]
)
def test_each_setting_turns_enforcement_off(new_host, settings, spf):
    with (
        run_dns_server(ZONE) as dns,
        new_host(spam_threshold=0.999999, nameservers=[dns.address], **settings) as host,
    ):
        assert deliver_and_get_status(host, "news@bank.example", "203.0.113.9")[:3] == ("INBOX", None, spf)
        assert bool(dns.queries) == settings["dkim"]
