"""DKIM and DMARC results that are read from trusted Authentication-Results fields."""

import pytest

from milter_nb.auth.authentication_results import parse_trusted_results
from tests.support.reading import read_header

ALIGNED = "aligned:example.org"
PASSED = "mx.example.net/4A1; dkim=pass header.d=example.org"


def parse_dkim(*values, **options):
    return parse_results(*values, **options)[0]


def parse_results(*values, extra_fields="", trusted="MX.example.net/{queue_id}", queue_id=b"4A1"):
    fields = "".join(f"Authentication-Results: {value}\r\n" for value in values)
    raw = f"{fields}{extra_fields}From: ada@example.org\r\n\r\nAuthentication-Results: {PASSED}\r\n"
    results = parse_trusted_results(read_header(raw.encode()), [trusted], queue_id)
    return results.dkim, results.dmarc


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ('dkim=pass (2048-bit key; unprotected) header.d=example.org header.b="a/b"', ALIGNED),
        ('DKIM/1 = Pass header.d = "Example.ORG"', ALIGNED),
        ("dkim=pass header.i=ada@example.org", ALIGNED),
        ("dkim=pass header.d=example.com; dkim=pass header.d=example.org", ALIGNED),
        ("dkim=fail header.d=example.org; dkim=pass header.d=example.com", "pass:example.com"),
        ("dkim=none; dkim-atps=neutral", "none"),
        ("dkim=permerror", "fail"),
        ("dkim=temperror; dkim=fail", None),
        ("dmarc=pass header.from=example.org", None),
        ("none", None),
        ("dkim=pass header.d=example.org header.a=rsa-sha1", "fail"),
        ("dkim=pass header.d=ex\x1bample.org", "fail"),
        ('dkim=fail reason="x\\"; dkim=pass header.d=example.org "', "fail"),
        ("dkim=fail (a (b) \\); dkim=pass header.d=example.org )", "fail"),
        ('dkim=pass header.d=example.com header.i=" header.d=example.org "@example.com', "pass:example.com"),
    ],
)
def test_result_clauses_are_parsed(results, expected):
    assert parse_dkim(f"mx.example.net/4A1;\n\t{results}") == expected


@pytest.mark.parametrize(
    "verifier", ["mx.example.net/4A1 1", '"mx.example.net/4A1"', "(ours) mx.EXAMPLE.net/4a1"]
)
def test_each_syntax_of_the_trusted_authserv_id_is_accepted(verifier):
    assert parse_dkim(f"{verifier}; dkim=none") == "none"


@pytest.mark.parametrize(
    "verifier",
    ["", "mx.example.net", "mx.example.net.example/4A1", "(mx.example.net/4A1) x", "x mx.example.net/4A1"],
)
def test_other_verifiers_are_ignored(verifier):
    assert parse_dkim(f"{verifier}; dkim=none") is None


def test_only_the_topmost_dkim_result_counts():
    assert parse_dkim("mx.example.net/4A1; dmarc=pass", "other.example; dkim=none", PASSED) == ALIGNED
    assert parse_dkim("mx.example.net/4A1; dkim=none", PASSED) == "none"
    assert parse_dkim("mx.example.net/4A1; dkim=fail header.s=(", PASSED) is None


@pytest.mark.parametrize(
    ("tags", "expected"),
    [("h=From", ALIGNED), ("h=from; l=5", "fail"), ("h=to", "fail"), ("h=from; a=rsa-sha1", "fail")],
)
def test_a_weak_signature_does_not_pass(tags, expected):
    assert parse_dkim(PASSED, extra_fields=f"DKIM-Signature: d=example.org; {tags}\r\n") == expected


def test_several_from_fields_do_not_pass():
    assert parse_dkim(PASSED, extra_fields="From: boss@example.org\r\n") == "fail"


def test_only_the_field_with_this_queue_id_is_trusted():
    assert parse_dkim(PASSED.replace("/4A1", ""), PASSED) == ALIGNED
    assert parse_dkim(PASSED.replace("4A1", "{queue_id}")) is None
    assert parse_dkim(PASSED.replace("4A1", ""), queue_id=b"") is None
    assert parse_dkim(PASSED.replace("4A1", "4A0"), PASSED) is None, "a second guess"


DMARC = "mx.example.net/4A1; dmarc=pass (p=reject dis=none) header.from=Example.org"


def test_a_dmarc_pass_counts_before_with_or_after_the_dkim_result():
    assert parse_results(DMARC) == (None, "pass")
    assert (
        parse_results(DMARC, "mx.example.net/4A1; dkim=none")
        == parse_results(DMARC + "; dkim=none")
        == ("none", "pass")
    )
    assert parse_results("mx.example.net/4A1; dkim=none", DMARC) == ("none", "pass")
    assert parse_results(PASSED, DMARC.replace("4A1", "4A0"), DMARC) == (ALIGNED, None)
    assert parse_results(DMARC.replace("=pass", "=fail"), DMARC) == (None, None)


@pytest.mark.parametrize(
    ("tags", "fields", "expected"),
    [
        ("h=From:Subject", "Subject: a\r\n", (ALIGNED, "pass")),
        ("h=from:subject", "Subject: b\r\nSubject: a\r\n", ("fail", None)),
        ("h=from", "Reply-To: eve@example.com\r\n", ("pass:example.org", None)),
        ("h=from; l=5", "", ("fail", None)),
    ],
)
def test_a_replay_passes_neither_dkim_nor_dmarc(tags, fields, expected):
    assert (
        parse_results(DMARC, PASSED, extra_fields=f"{fields}DKIM-Signature: d=example.org; {tags}\r\n")
        == expected
    )


def test_a_dmarc_pass_must_match_the_only_from_domain():
    assert parse_results(DMARC.replace("Example.org", "example.com")) == (None, None)
    assert parse_results(DMARC, extra_fields="From: boss@example.org\r\n") == (None, None)
    assert parse_results(DMARC.replace("mx.", "other.")) == (None, None)
