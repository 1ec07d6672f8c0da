"""SPF and DMARC for one message, with answers from a dictionary."""

import pytest

from milter_nb.auth.authentication_results import parse_trusted_results
from milter_nb.auth.authenticator import Authenticator
from milter_nb.auth.dkim import DkimVerifier
from milter_nb.auth.lookups import Answer, Lookups, PendingLookups
from milter_nb.message.status_header import AuthenticationResults
from milter_nb.senders.access_lists import list_from_addresses
from tests.support.reading import extract_features, read_header, read_message
from tests.support.signing import Signer

BANK, BANK_MAIL, FORGER = Signer("bank.example"), Signer("mail.bank.example"), Signer("evil.example")
MESSAGE = b"From: Bank <news@bank.example>\r\nSubject: Statement\r\n\r\nHello\r\n"
BANK_CLIENT, OTHER_CLIENT = "192.0.2.1", "203.0.113.9"
SLOW = object()  # Never answered before the deadline.
ZONE = {
    ("bank.example", "TXT"): (b"v=spf1 include:spf.bank.example -all",),
    ("spf.bank.example", "TXT"): (b"v=spf1 ip4:192.0.2.0/24 -all",),
    ("mail.bank.example", "TXT"): (b"v=spf1 ip4:192.0.2.0/24 -all",),
    ("evil.example", "TXT"): (b"v=spf1 +all",),
    ("example.org", "MX"): (b"mx.example.org", b"in.gateway.example"),
    ("in.gateway.example", "A"): (b"198.51.100.2",),
} | {(signer.key_name, "DKIM"): (signer.record,) for signer in (BANK, BANK_MAIL, FORGER)}


def build_trace(client, name="unknown"):
    return (
        f"Received: from mail.bank.example ({name} [{client}]) by localhost (Postfix) with ESMTP\r\n".encode()
    )


def authenticate(
    raw=MESSAGE, client=OTHER_CLIENT, sender=b"x@bank.example", dmarc=b"p=reject", zone=(), name="unknown"
):
    """Return the results and the queries. Slow queries expire only when no other is left."""
    records = ZONE | {("_dmarc.bank.example", "TXT"): dmarc and (b"v=DMARC1; " + dmarc,)} | dict(zone)
    trace, lookups, queries = build_trace(client, name), Lookups(lambda _: None), set()
    message = read_header(trace + raw)
    verifier = DkimVerifier(trace + raw, message, len(trace))
    authors = list_from_addresses(message.header)
    authenticator = Authenticator(message, verifier, authors, sender, [b"kim@example.org"], lookups)
    while True:
        try:
            return authenticator.compute_results(), queries
        except PendingLookups as pending:
            queries.update(pending.queries)
            answered = [query for query in pending.queries if records.get(query) is not SLOW]
            lookups.answers |= {query: Answer(records.get(query, ())) for query in answered}
            lookups.has_expired = not answered


def get_policy(*arguments, **options):
    return authenticate(*arguments, **options)[0].policy


def test_a_forgery_fails_and_genuine_unsigned_mail_passes():
    assert authenticate()[0] == AuthenticationResults("none", "fail", None, "fail", "reject")
    assert authenticate(client=BANK_CLIENT)[0] == AuthenticationResults(
        "none", "pass", "bank.example", "pass"
    )
    assert authenticate(sender=b"x@evil.example")[0] == AuthenticationResults(
        "none", "pass", None, "fail", "reject"
    )
    assert authenticate(dmarc=())[0] == AuthenticationResults("none", "fail", None, "none")


def test_a_bounce_is_checked_by_its_helo_name():
    assert authenticate(client=BANK_CLIENT, sender=b"")[0].spf_domain == "mail.bank.example"


@pytest.mark.parametrize(
    ("record", "author_domain", "expected"),
    [
        (b"p=none", b"bank.example", None),
        (b"P = Quarantine ;", b"bank.example", "quarantine"),
        (b"p=quarantine; pct=50", b"bank.example", None),
        (b"p=reject; pct=100", b"bank.example", "reject"),
        (b"p=reject; t=y", b"bank.example", "quarantine"),
        (b"p=rejct", b"bank.example", None),
        (b"p=reject", b"a.b.bank.example", "reject"),
        (b"p=reject; sp=none", b"a.bank.example", None),
        (b"p=none; sp=reject", b"a.bank.example", "reject"),
    ],
)
def test_the_policy_comes_from_the_record(record, author_domain, expected):
    assert get_policy(MESSAGE.replace(b"bank.example", author_domain), dmarc=record) == expected


def test_two_dmarc_records_count_as_none():
    records = b"v=DMARC1; p=reject", b"v=DMARC1; p=quarantine"
    assert authenticate(zone={("_dmarc.bank.example", "TXT"): records})[0].dmarc == "none"


def test_strict_alignment_refuses_a_subdomain():
    signed, options = BANK_MAIL.sign(MESSAGE), {"client": BANK_CLIENT, "sender": b"x@mail.bank.example"}
    assert (get_policy(signed), get_policy(signed, dmarc=b"p=reject; adkim=s")) == (None, "reject")
    assert (get_policy(**options), get_policy(dmarc=b"p=reject; aspf=s", **options)) == (None, "reject")


def test_nothing_is_looked_up_that_cannot_change_the_outcome():
    assert authenticate(BANK.sign(MESSAGE))[1] == {(BANK.key_name, "DKIM")}
    assert authenticate(BANK_MAIL.sign(MESSAGE))[1] == {
        (BANK_MAIL.key_name, "DKIM"),
        ("_dmarc.bank.example", "TXT"),
    }
    assert authenticate(client="10.0.0.1") == (AuthenticationResults("none"), set())
    assert ("example.org", "MX") not in authenticate(client=BANK_CLIENT)[1]


@pytest.mark.parametrize("answer", [None, SLOW])
@pytest.mark.parametrize(
    "query",
    [
        ("_dmarc.bank.example", "TXT"),
        ("spf.bank.example", "TXT"),
        (BANK.key_name, "DKIM"),
        ("example.org", "MX"),
    ],
)
def test_a_dns_failure_is_no_evidence(query, answer):
    altered = BANK.sign(MESSAGE).replace(b"Statement", b"Urgent")
    assert get_policy(altered) == "reject"
    assert authenticate(altered, zone={query: answer})[0].dmarc is None


@pytest.mark.parametrize("answer", [None, SLOW])
def test_a_forgers_own_dns_failure_does_not_hide_the_forgery(answer):
    assert get_policy(FORGER.sign(MESSAGE), zone={(FORGER.key_name, "DKIM"): answer}) == "reject"
    assert get_policy(sender=b"x@evil.example", zone={("evil.example", "TXT"): answer}) == "reject"


@pytest.mark.parametrize(
    "field", [b"From: a@evil.example, news@bank.example", b"From: news@bank.example\r\nFrom: a@evil.example"]
)
def test_an_ambiguous_from_does_not_hide_the_forgery(field):
    raw = field + b"\r\n\r\nHello\r\n"
    assert get_policy(raw, sender=b"x@evil.example") == "reject"
    assert authenticate(raw, client=BANK_CLIENT)[0] == AuthenticationResults("none", "pass")


def test_a_valid_signature_that_omits_the_subject_neither_passes_nor_fails():
    results = authenticate(BANK.sign(MESSAGE, headers=["from"]))[0]
    assert (results.dkim, results.dmarc) == ("pass:bank.example", None)


@pytest.mark.parametrize("route", [{"client": "198.51.100.2"}, {"name": "out.gateway.example"}])
def test_mail_through_the_sites_own_mx_has_no_result(route):
    assert authenticate(**route)[0] == AuthenticationResults("none")


@pytest.mark.parametrize(
    "record",
    [
        b"v=spf1 " + b"exists:%{l}.x.example " * 300,
        b"v=spf1 mx:a.example mx:b.example mx:c.example mx:d.example",
    ],
)
def test_an_expensive_spf_record_is_abandoned(record):
    zone = {("evil.example", "TXT"): (record,)}
    for domain in "a.example", "b.example", "c.example", "d.example":
        zone[domain, "MX"] = tuple(f"{index}.{domain}".encode() for index in range(10))
        zone |= {(host.decode(), "A"): (b"198.51.100.7",) for host in zone[domain, "MX"]}
    results = authenticate(sender=b"x@evil.example", zone=zone)[0]
    assert (results.spf, results.policy) == ("temperror", "reject")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["dmarc=fail (p=reject dis=none) header.from=bank.example"], {"dmarc": "fail", "policy": "reject"}),
        (
            ["dmarc=fail header.from=bank.example policy.dmarc=quarantine"],
            {"dmarc": "fail", "policy": "quarantine"},
        ),
        (["dmarc=fail (p=none dis=none) header.from=bank.example"], {"dmarc": "fail"}),
        (["dmarc=fail (p=reject)", "dkim=temperror header.d=bank.example"], {"unverified": "dns"}),
        (
            ["dmarc=fail (p=reject)", "dkim=temperror header.d=evil.example"],
            {"dmarc": "fail", "policy": "reject"},
        ),
        (["spf=pass smtp.mailfrom=x@bank.example"], {"spf": "pass", "spf_domain": "bank.example"}),
        (["dmarc=none", "spf=pass smtp.mailfrom=evil.example"], {"spf": "pass", "dmarc": "none"}),
    ],
)
def test_trusted_verifiers_supply_the_results(values, expected):
    fields = "".join(f"Authentication-Results: mx/4A1; {value}\r\n" for value in values).encode()
    message = read_header(build_trace(OTHER_CLIENT) + fields + MESSAGE)
    assert parse_trusted_results(message, ["mx/{queue_id}"], b"4A1") == AuthenticationResults(**expected)
    assert parse_trusted_results(message, ["mx/{queue_id}"], b"4A2") == AuthenticationResults()


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        (b"spf=softfail dmarc=fail", {("spf", "softfail"), ("dmarc", "fail")}),
        (b"spf=pass spf_domain=bank.example", {("spf", "aligned")}),
        (b"spf=temperror", set()),
        (b"dkim=none", set()),
    ],
)
def test_recorded_results_are_features(results, expected):
    raw = b"X-Spam-Status: No, verdict=ham %s\r\n" % results + build_trace(OTHER_CLIENT) + MESSAGE
    assert {feature for feature in extract_features(raw) if feature[0] in ("spf", "dmarc")} == expected


@pytest.mark.parametrize(
    ("received", "rewritten"),
    [
        (b"Kim=x@bank.example", b"SRS0=Hs4x=2K=bank.example=Kim=x@example.org"),
        (
            b"SRS0=a1B2=2K=bank.example=kim@relay.example",
            b"SRS1=Zz9y=relay.example==a1B2=2K=bank.example=kim@example.org",
        ),
    ],
)
def test_a_return_path_that_postsrsd_rewrote_gives_the_same_excerpt(received, rewritten):
    first, second, other = (
        read_message(b"Return-Path: <%s>\r\n" % path + MESSAGE).excerpt
        for path in (received, rewritten, b"x@example.org")
    )
    assert first == second != other


@pytest.mark.parametrize(("terms", "expected"), [(b"a mx", "pass"), (b"a mx mx", "permerror")])
def test_an_mx_term_is_at_most_one_void_lookup(terms, expected):
    zone = {
        ("bank.example", "TXT"): (b"v=spf1 %s ip6:2001:db8::/32 -all" % terms,),
        ("bank.example", "MX"): (b"a.bank.example", b"b.bank.example", b"c.bank.example"),
    }
    assert authenticate(client="IPv6:2001:db8::1", zone=zone)[0].spf == expected


def test_a_valid_signature_with_a_body_length_neither_passes_nor_fails():
    signed = BANK.sign(MESSAGE, l=7)
    results = authenticate(signed)[0]
    assert (results.dkim, results.dmarc) == ("fail", None)
    assert get_policy(signed.replace(b"Statement", b"Urgent")) == "reject"
    assert get_policy(FORGER.sign(MESSAGE, l=7)) == "reject"


def test_a_signed_message_that_is_too_large_to_verify_does_not_fail(monkeypatch):
    monkeypatch.setattr("milter_nb.auth.dkim.MAX_MESSAGE_BYTES", 10)
    assert (get_policy(BANK.sign(MESSAGE)), get_policy(MESSAGE)) == (None, "reject")


@pytest.mark.parametrize("answer", [None, SLOW])
@pytest.mark.parametrize(
    ("query", "sender", "expected"),
    [
        ((BANK.key_name, "DKIM"), b"x@evil.example", "dns"),
        (("spf.bank.example", "TXT"), b"x@bank.example", "dns"),
        ((FORGER.key_name, "DKIM"), b"x@evil.example", None),
        (("evil.example", "TXT"), b"x@evil.example", None),
    ],
)
def test_only_a_dns_failure_in_the_authors_domain_is_recorded(query, sender, expected, answer):
    raw = FORGER.sign(BANK.sign(MESSAGE).replace(b"Statement", b"Urgent"))
    assert authenticate(raw, sender=sender, dmarc=(), zone={query: answer})[0].unverified == expected
