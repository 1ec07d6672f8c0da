"""The address that a rule uses is the address that the signer was compared with."""

import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from milter_nb.auth.authentication_results import parse_trusted_results
from milter_nb.auth.dkim import DkimVerifier
from milter_nb.message.header_fields import normalize_address, parse_single_address
from milter_nb.message.reader import Reader
from milter_nb.message.status_header import AuthenticationResults
from milter_nb.senders.fingerprint import FINGERPRINT_STRUCT, SenderFingerprint, pack_excerpt_fingerprint
from milter_nb.senders.sender import parse_incoming_sender, parse_stored_sender
from tests.support.messages import add_delivery_headers, build_ambiguous_from, build_message
from tests.support.signing import Signer

READER = Reader()
SIGNER = Signer("evil.example", "ed25519-sha256")
AUTH_RESULTS = (
    b"Authentication-Results: mx/1; dkim=pass header.d=evil.example; dmarc=pass header.from=evil.example\r\n"
)
PADDING = "\0"  # Stands for the padding that makes its line 998 bytes long.
_SYNTAX = ['"', "(", ")", "\\", " ", ",", "@", ".", "\n ", "\r", "ß", "＠", PADDING, PADDING + "\\\n "]
_ADDRESSES = ["x@evil.example", "<x@evil.example>", "<boss@evil.example>", "<news@bank.example>"]
_FILLER = st.lists(st.sampled_from(_SYNTAX), max_size=3).map("".join)
_FOLDS = st.sampled_from(["", "\\\n ", PADDING + "\n ", PADDING + "\\\n ", PADDING + "p" * 997 + "\\\n "])
_FROM_VALUES = st.one_of(
    st.lists(st.sampled_from(_SYNTAX + _ADDRESSES), max_size=10).map("".join),
    st.tuples(_FILLER, st.sampled_from(_ADDRESSES), _FILLER).map("".join),
    st.builds('"{}" {} (" {} ({}))'.format, _FOLDS, *[st.sampled_from(_ADDRESSES)] * 2, _FOLDS),
)


def pad_lines(text):
    lines = text.encode().split(b"\n")
    return b"\n".join(line.replace(b"\0", b"p" * (999 - len(line)), 1).replace(b"\0", b"") for line in lines)


def store_message(raw, dkim, dmarc):
    """Return `raw` as Postfix delivers it, with lines broken at 998 bytes, under our status."""
    broken = re.sub(rb"(?m)^(.{998})(.+)", break_line, raw.replace(b"\r\n", b"\n"))
    return add_delivery_headers(broken, dkim=f"{dkim} dmarc={dmarc}" if dmarc else dkim)


def break_line(match):
    return b"\n ".join([match[1], *re.findall(rb".{1,997}", match[2])])


@settings(max_examples=1000)
@given(_FROM_VALUES)
@example(build_ambiguous_from("x@evil.example", "news@bank.example"))
@example(build_ambiguous_from("x@evil.example", "boss@evil.example"))
def test_no_from_value_authenticates_another_address_than_was_signed(value):
    raw = AUTH_RESULTS + SIGNER.sign(pad_lines(f"From: {value}") + b"\n\nHello\n")
    [sent_value] = re.findall(rb"(?s)\nFrom:(.*?)\r\n\r\n", raw)
    signed_address = normalize_address(parse_single_address(sent_value) or b"")
    parsed = READER.read_header(raw)
    verified = DkimVerifier(raw, parsed).compute_result(SIGNER.keys)
    trusted = parse_trusted_results(parsed, ["mx/{queue_id}"], b"1")
    for dkim, dmarc in (verified, None), (trusted.dkim, trusted.dmarc):
        incoming = parse_incoming_sender(READER.read_incoming(raw, AuthenticationResults(dkim, dmarc=dmarc)))
        assert incoming.is_authenticated == (dkim == "aligned:evil.example")
        for sender in (
            incoming,
            parse_stored_sender(READER.read_stored(store_message(raw, dkim, dmarc))),
        ):
            if sender.is_authenticated:
                assert sender.address == signed_address
                assert re.search(rb"(^|[@.])evil\.example$", sender.address)


@pytest.mark.parametrize(
    ("results", "fields", "expected"),
    [
        ("aligned:mail.bank.example", (), True),
        ("none dmarc=pass", (), True),
        ("aligned:evil.example", (), False),
        ("pass:bank.example", (), False),
        ("none dmarc=fail", (), False),
        ("aligned:bank.example", ("Cc: a@example.org", "Cc: b@example.org"), False),
    ],
)
def test_a_recorded_result_authenticates_only_its_own_domain(results, fields, expected):
    stored = add_delivery_headers(build_message("news@bank.example", *fields), dkim=results)
    assert parse_stored_sender(READER.read_stored(stored)).is_authenticated == expected


@pytest.mark.parametrize(("signer", "expected"), [("bank.example", True), ("evil.example", False)])
def test_a_stored_excerpt_authenticates_only_its_signers_domain(signer, expected):
    excerpt = READER.read_stored(
        add_delivery_headers(build_message("news@bank.example"), dkim=f"aligned:{signer}")
    ).excerpt
    assert (
        SenderFingerprint(*FINGERPRINT_STRUCT.unpack(pack_excerpt_fingerprint(excerpt))).is_authenticated
        == expected
    )


def test_messages_whose_headers_are_read_first_keep_their_own_excerpts():
    messages = [build_message("a@example.org"), build_message("b@example.net", spam=False)]
    parsed = [*map(READER.read_header, messages)]
    excerpts = [READER.read_body(message, AuthenticationResults()).excerpt for message in parsed]
    assert excerpts == [READER.read_incoming(raw).excerpt for raw in messages]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ('"Berg, Ada" <Ada.Berg+News@Example.ORG>', "ada.berg+news@example.org"),
        ("o'neil@example.org (Pat)", "o'neil@example.org"),
        ('"kim"@example.org.', "kim@example.org"),
        ("JÖRG@BÜCHER.example", "jörg@xn--bcher-kva.example"),
    ],
)
def test_address_normalization_is_stable(value, expected):
    assert READER.read_stored(build_message(value)).author == expected.encode()
