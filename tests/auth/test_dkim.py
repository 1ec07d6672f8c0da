"""DKIM verification of messages that dkimpy signed."""

import re
import subprocess
import sys
import time
from base64 import b64encode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from milter_nb.auth import signature
from milter_nb.auth.dkim import DkimVerifier
from milter_nb.auth.keys import parse_key
from milter_nb.auth.signature import MAX_HEADER_BYTES
from tests.support.reading import read_header
from tests.support.signing import Signer, encode_der_integers

MAIL = (
    b"From: Ada <ada@example.org>\r\nTo:kim@example.net\r\nSubject: A  folded\r\n\tline \r\n"
    b"\r\nHello  there \r\n\r\n"
)
AUTHOR_SIGNER = Signer("example.org")
OTHER_SIGNER = Signer("example.com", "ed25519-sha256")
KEYS = AUTHOR_SIGNER.keys | OTHER_SIGNER.keys
SIGNED = AUTHOR_SIGNER.sign(MAIL)
ALIGNED = "aligned:example.org"


def parse_mail(raw, start=0):
    return DkimVerifier(raw, read_header(raw), start)


def verify_mail(raw, keys=KEYS):
    return parse_mail(raw).compute_result(keys)


@pytest.mark.parametrize("algorithm", ["rsa-sha256", "ed25519-sha256"])
@pytest.mark.parametrize(
    "canonicalization", ["simple/simple", "simple/relaxed", "relaxed/simple", "relaxed/relaxed"]
)
def test_a_signature_passes_as_postfix_sends_it_and_fails_once_altered(algorithm, canonicalization):
    signer = Signer("Example.ORG", algorithm)
    signed = signer.sign(MAIL, canonicalization)
    wire = b"Return-Path: <ada@example.org>\r\n" + re.sub(rb"\r\n(?=[ \t])", b"\n", signed)
    assert verify_mail(signed, signer.keys) == verify_mail(wire, signer.keys) == ALIGNED
    assert verify_mail(wire.replace(b"folded", b"forged"), signer.keys) == "fail"
    assert verify_mail(wire + b"More\r\n", signer.keys) == "fail"
    respaced = verify_mail(wire.replace(b"A  folded", b"A folded"), signer.keys)
    assert respaced == (ALIGNED if canonicalization.startswith("relaxed") else "fail")


def test_repeated_fields_are_taken_from_the_bottom():
    signed = AUTHOR_SIGNER.sign(b"X: one\r\nX: two\r\n" + MAIL, headers=["from", "subject", "x", "x", "y"])
    assert verify_mail(b"X: unsigned\r\n" + signed) == ALIGNED
    assert verify_mail(b"Y: added\r\n" + signed) == "fail"


@pytest.mark.parametrize(
    "name",
    [
        *(
            "Date",
            "Sender",
            "Reply-To",
            "To",
            "Cc",
            "Bcc",
            "Message-ID",
            "In-Reply-To",
            "References",
            "Subject",
        ),
        *("Content-Type", "Content-Transfer-Encoding", "Content-Disposition"),
    ],
)
def test_a_replay_with_a_second_singleton_field_fails(name):
    raw = f"{name}: original\r\nFrom: ada@example.org\r\n\r\nHello\r\n".encode()
    signed = AUTHOR_SIGNER.sign(raw, headers=["from", name.lower()])
    assert verify_mail(signed) == ALIGNED
    assert verify_mail(f"{name.upper()} : replayed\r\n".encode() + signed) == "fail"


@pytest.mark.parametrize(
    "field",
    [
        b"Subject: added\r\n",
        b"Reply-To: eve@example.com\r\n",
        b"Reply-To: eve@example.com <ada@example.org>\r\n",
        b"Reply-To: ada@example.org.example.com <ada@example.org>\r\n",
        b'Reply-To: "eve@example.com" <eve@example.com>\r\n',
    ],
)
def test_an_unsigned_subject_or_reply_to_is_not_aligned(field):
    signed = AUTHOR_SIGNER.sign(b"From: ada@example.org\r\n\r\nHello\r\n", headers=["from"])
    assert (verify_mail(signed), verify_mail(field + signed)) == (ALIGNED, "pass:example.org")
    covering = AUTHOR_SIGNER.sign(field + signed, headers=["from", "subject", "reply-to"])
    assert verify_mail(AUTHOR_SIGNER.sign(covering, headers=["from"])) == ALIGNED


@pytest.mark.parametrize("raw", [MAIL, b"", b"\r\n" + SIGNED, MAIL + SIGNED, b"X-Old-" + SIGNED])
def test_unsigned_mail_has_the_result_none(raw):
    assert (parse_mail(raw).key_names, verify_mail(raw)) == ([], "none")


def test_unsigned_mail_loads_no_library():
    code = "import sys, milter_nb.auth.dkim as a, milter_nb.message.reader as r"
    code += "; a.DkimVerifier(b'A: b', r.Reader().read_header(b'A: b'))"
    code += "; print({'dkim', 'dns'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"set()\n"


@pytest.mark.parametrize(
    "raw",
    [
        pytest.param(Signer("example.org", "rsa-sha1").sign(MAIL), id="SHA-1"),
        pytest.param(AUTHOR_SIGNER.sign(MAIL, l=13), id="length"),
        pytest.param(AUTHOR_SIGNER.sign(MAIL, headers=["to", "subject"]), id="From unsigned"),
        pytest.param(b"From: boss@example.org\r\n" + SIGNED, id="two From"),
        pytest.param(b"FROM : boss@example.org\r\n" + SIGNED, id="two From, one spaced"),
        pytest.param(SIGNED.replace(b"From:", b"Sender:"), id="no From"),
        pytest.param(AUTHOR_SIGNER.sign(MAIL, t=1, x=int(time.time()) - 60), id="expired"),
        pytest.param(AUTHOR_SIGNER.sign(MAIL, x="9" * 5000), id="oversized number"),
        pytest.param(AUTHOR_SIGNER.sign(MAIL, i="@example.com"), id="foreign identity"),
        pytest.param(AUTHOR_SIGNER.sign(MAIL, i="example.org"), id="identity without @"),
        pytest.param(AUTHOR_SIGNER.sign(MAIL, d="a=b.example", i="@a=b.example"), id="bad domain"),
        pytest.param(AUTHOR_SIGNER.sign(MAIL, s="s" * 64), id="bad selector"),
        pytest.param(AUTHOR_SIGNER.sign(MAIL, c="loose"), id="bad canonicalization"),
        pytest.param(AUTHOR_SIGNER.sign(MAIL, t=int(time.time()) + 10**6), id="from the future"),
        pytest.param(AUTHOR_SIGNER.sign(MAIL, q="http"), id="other query"),
        pytest.param(AUTHOR_SIGNER.sign(MAIL, v=2), id="other version"),
        pytest.param(SIGNED.replace(b"v=1;", b"v=1; v=1;"), id="repeated tag"),
        pytest.param(AUTHOR_SIGNER.sign(MAIL, headers=["from", *["x"] * 3000]), id="oversized h= list"),
        pytest.param(b"DKIM-Signature: nonsense\r\n" + MAIL, id="nonsense"),
    ],
)
def test_unacceptable_signatures_fail_without_a_key_lookup(raw):
    assert (parse_mail(raw).key_names, verify_mail(raw)) == ([], "fail")


@pytest.mark.parametrize("display_name", [b"Help", b'"Help@mail.example.org"', b"help@mail.example.org"])
def test_an_unsigned_reply_to_in_the_authors_organizational_domain_is_aligned(display_name):
    assert verify_mail(b"Reply-To: %s <help@mail.example.org>\r\n" % display_name + SIGNED) == ALIGNED


def test_a_signature_passes_until_it_expires():
    assert verify_mail(AUTHOR_SIGNER.sign(MAIL, x=int(time.time()) + 3600)) == ALIGNED


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (None, None),
        (b"", "fail"),
        (b"v=DKIM1; p=", "fail"),
        (b"\xff;;", "fail"),
        (OTHER_SIGNER.record, "fail"),
        (Signer("example.net").record, "fail"),
        (AUTHOR_SIGNER.record + b"; h=sha1", "fail"),
        (AUTHOR_SIGNER.record + b"; s=tlsrpt", "fail"),
        (AUTHOR_SIGNER.record + b"; s=other", "fail"),
        (AUTHOR_SIGNER.record + b"; h=sha1 : sha256; s=email; t=s", ALIGNED),
        (AUTHOR_SIGNER.record + b"; s=email:tlsrpt", ALIGNED),
        (AUTHOR_SIGNER.record + b"; s = other : * ;", ALIGNED),
        (AUTHOR_SIGNER.record + b"; t=y", "none"),
        (AUTHOR_SIGNER.record + b"; t = s : y", "none"),
        (AUTHOR_SIGNER.record + b"; t=yes", ALIGNED),
        (AUTHOR_SIGNER.record.replace(b"DKIM1", b"DKIM2"), "fail"),
        (b"k=ed25519; p=AAAA", "fail"),
    ],
    ids=range(17),
)
def test_key_record_tags_determine_the_result(record, expected):
    assert verify_mail(SIGNED, {AUTHOR_SIGNER.key_name: record}) == expected


def test_a_key_in_test_mode_counts_as_no_signature_even_if_it_fails():
    keys = KEYS | {AUTHOR_SIGNER.key_name: AUTHOR_SIGNER.record + b"; t=y"}
    assert (
        verify_mail(SIGNED + b"More\r\n", keys)
        == verify_mail(SIGNED.replace(b"folded", b"x"), keys)
        == "none"
    )
    assert verify_mail(OTHER_SIGNER.sign(SIGNED), keys) == "pass:example.com"
    assert verify_mail(OTHER_SIGNER.sign(SIGNED) + b"More\r\n", keys) == "fail"


def test_a_modified_body_fails_with_or_without_its_key():
    assert verify_mail(SIGNED + b"More\r\n") == verify_mail(SIGNED + b"More\r\n", {}) == "fail"


def test_a_signature_invalidated_by_a_mailing_list_needs_no_key_lookup():
    verifier = parse_mail(OTHER_SIGNER.sign(SIGNED + b"List footer\r\n"))
    assert (verifier.key_names, verifier.compute_result(KEYS)) == (
        [OTHER_SIGNER.key_name],
        "pass:example.com",
    )


def test_headers_before_the_start_offset_are_not_verified():
    signed = AUTHOR_SIGNER.sign(MAIL, headers=["from", "subject", "return-path", "received"])
    trace_headers = b"Return-Path: <ada@example.org>\r\nReceived: from a (a [192.0.2.1]) (Postfix)\r\n"
    assert parse_mail(trace_headers + signed, len(trace_headers)).compute_result(KEYS) == ALIGNED
    assert verify_mail(trace_headers + signed) == "fail"


def test_concurrent_verifiers_keep_separate_results():
    verifiers = [parse_mail(raw) for raw in (SIGNED, OTHER_SIGNER.sign(b"Cc: x\r\n" + MAIL), MAIL)]
    assert [verifier.compute_result(KEYS) for verifier in verifiers] == [ALIGNED, "pass:example.com", "none"]


@pytest.mark.parametrize(
    "change", ["del c.parse_public_key", "c.parse_public_key = dict", "c.parse_public_key = list"]
)
def test_an_incompatible_dkimpy_fails_at_startup(change):
    """Runs in a new process, because a lazy import is resolved only once."""
    code = f"import dkim.crypto as c; {change}; import milter_nb.auth.dkim as p; p.preload_dkim()"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    error_line = result.stderr.splitlines()[-1]
    assert "ServerError" in error_line
    assert "dkimpy" in error_line


_TEXT = st.lists(st.sampled_from([b"a", b"B", b" ", b"\t", b"\r\n ", b"\r\n\t", b";b=", b":", b"\xe9"]))
_NAMES = st.sampled_from(["Comments", "COMMENTS", "Keywords", "X", "X-Y"])


@given(
    st.lists(st.tuples(_NAMES, _TEXT.map(b"".join))),
    st.lists(_NAMES),
    st.sampled_from(["simple/simple", "relaxed/relaxed"]),
)
def test_any_header_that_dkimpy_signs_passes(fields, names, canonicalization):
    header = b"".join(b"%s:%s\r\n" % (name.encode(), value) for name, value in fields)
    assert (
        verify_mail(OTHER_SIGNER.sign(header + MAIL, canonicalization, ["from", *map(str.lower, names)]))
        == "pass:example.com"
    )


def test_a_strict_key_does_not_sign_for_subdomains():
    signed = AUTHOR_SIGNER.sign(MAIL, i="@news.example.org")
    assert (
        verify_mail(signed),
        verify_mail(signed, {AUTHOR_SIGNER.key_name: AUTHOR_SIGNER.record + b"; t=s"}),
    ) == (ALIGNED, "fail")


def test_a_short_key_fails():
    signer = Signer("example.org", bits=1022)
    assert verify_mail(signer.sign(MAIL), signer.keys) == "fail"


@pytest.mark.parametrize(
    ("bits", "exponent", "is_usable"),
    [(8192, 3, True), (8193, 3, False), (2048, 2**64 + 1, False), (2048, 1, False)],
)
def test_rsa_modulus_and_exponent_sizes_are_limited(bits, exponent, is_usable):
    assert bool(parse_key(b"p=" + b64encode(encode_der_integers(2**bits - 1, exponent)))) == is_usable


@pytest.mark.parametrize(
    ("author", "domain", "kind"),
    [
        ("ada@News.Example.org (Ada (home))", "mail.example.org", "aligned"),
        ('"Berg, Ada <a@example.com>" <ada@example.org>', "example.org", "aligned"),
        ("Berg, Ada <ada@example.org>", "example.org", "aligned"),
        ("ada@example.org <ada@example.org>", "example.org", "aligned"),
        ('"ada@example.org" <ada@example.com>', "example.org", "pass"),
        ("(ada@example.org) ada@example.com", "example.org", "pass"),
        ("ada@example.com, Kim <kim@example.org>", "example.org", "pass"),
        ("<ada@example.org>, <kim@example.com>", "example.org", "pass"),
        ("ada@notexample.org", "example.org", "pass"),
        ("ada@example.co.uk", "other.co.uk", "pass"),
        ("ada@example.co.uk", "co.uk", "pass"),
        ("ada@one.github.io", "two.github.io", "pass"),
        ("Ada", "example.org", "pass"),
        ("ada@Straße.example", "xn--strae-oqa.example", "aligned"),
        ("ada@straße.example", "strasse.example", "pass"),
    ],
)
def test_alignment_compares_organizational_domains(author, domain, kind):
    signer = Signer(domain, "ed25519-sha256")
    assert verify_mail(signer.sign(f"From: {author}\n\nHello\n".encode()), signer.keys) == f"{kind}:{domain}"


def test_the_aligned_signature_is_preferred():
    raw = OTHER_SIGNER.sign(SIGNED)
    assert verify_mail(raw) == verify_mail(raw, AUTHOR_SIGNER.keys) == ALIGNED
    assert (
        verify_mail(raw, KEYS | {AUTHOR_SIGNER.key_name: b""})
        == verify_mail(raw, OTHER_SIGNER.keys)
        == "pass:example.com"
    )
    assert verify_mail(raw, {AUTHOR_SIGNER.key_name: b""}) is None
    assert parse_mail(raw).verify_first_candidate(AUTHOR_SIGNER.keys)
    assert not parse_mail(raw).verify_first_candidate({AUTHOR_SIGNER.key_name: b""})


def test_key_lookups_are_limited_and_unverified_signatures_give_no_result():
    raw = SIGNED
    for number in range(signature.MAX_SIGNATURES - 1):
        raw = Signer(f"n{number}.example", "ed25519-sha256").sign(raw)
    verifier = parse_mail(raw)
    assert len(verifier.key_names) == signature.MAX_VERIFIED
    assert verifier.compute_result(dict.fromkeys(verifier.key_names, b"")) is None
    assert verifier.compute_result(AUTHOR_SIGNER.keys) == ALIGNED
    assert verify_mail(OTHER_SIGNER.sign(raw)) is None


def test_mail_over_a_size_limit_gives_no_result():
    assert verify_mail(b"X: x\r\n" * signature.MAX_FIELDS + SIGNED) is None
    for padding in range(MAX_HEADER_BYTES - 30, MAX_HEADER_BYTES - 3):  # Each offset of the limit in a line.
        assert verify_mail(b"X:" + b"x" * padding + b"\r\n" + SIGNED) is None
    assert verify_mail(b"X: " + b"x" * MAX_HEADER_BYTES + b"\r\n" + SIGNED) is None
    assert verify_mail(SIGNED + b"\r\n" * (signature.MAX_MESSAGE_BYTES // 2)) is None


def test_long_runs_of_spaces_are_read():
    padded = SIGNED.replace(b" b=", b" b=" + b"\n " * 100_000).replace(b"Hello", b"Hello" + b" " * 2_000_000)
    assert len(padded) > 2_200_000
    assert verify_mail(padded) == ALIGNED


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(
    st.sampled_from([SIGNED, OTHER_SIGNER.sign(MAIL)]),
    st.integers(0, 450),
    st.integers(0, 9),
    st.binary(max_size=4),
)
def test_corrupted_mail_gives_a_valid_token(raw, start, length, replacement):
    token = verify_mail(raw[:start] + replacement + raw[start + length :])
    assert token in (None, "none", "fail", ALIGNED, "pass:example.com")
