"""Header field splitting, address parsing and the status header."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from milter_nb.message import header_scanner
from milter_nb.message.header_fields import (
    MAX_FIELD_VALUES,
    Header,
    find_header_end,
    parse_single_address,
    split_fields,
)
from milter_nb.message.status_header import AuthenticationResults, Status, parse_status
from tests.support.reading import read_message

_FRAGMENTS = [b"From:", b"fROM :", b"X:", b"a", b" ", b"\t", b"\n", b"\r\n", b"\n ", b":", b"\xff"]


@given(st.lists(st.sampled_from(_FRAGMENTS)).map(b"".join))
def test_the_kernel_and_python_split_fields_identically(raw):
    message, fields = read_message(raw), [*split_fields(raw)]
    end = find_header_end(raw)
    assert end == (fields[-1].end if fields else 0)
    assert raw[end : message.root_part.start] in (b"", b"\n", b"\r\n")
    authors = [field.value for field in fields if field.name.lower() == b"from"]
    assert (
        len(authors)
        == len(Header(raw).get_values(b"from"))
        == message.header_index[header_scanner.FROM_COUNT]
    )


def test_values_are_unfolded_in_order_and_never_from_the_body():
    header = Header(b"to: one\r\n\ttwo \r\nX-To: no\r\nTO :three\r\n\r\nTo: body\r\n")
    assert (header.get_values(b"To"), header.get_first_value(b"to"), header.get_first_value(b"cc")) == (
        [b"one\ttwo", b"three"],
        b"one\ttwo",
        b"",
    )
    assert len(Header(b"A: b\n" * 1000).get_values(b"a")) == MAX_FIELD_VALUES


@pytest.mark.parametrize(
    ("value", "address"),
    [
        (b" Ada <Ada@Example.org>\r", b"ada@example.org"),
        (b'"kim@example.com, <x@y>" <ada@example.org> (home)', b"ada@example.org"),
        (b"ada@example.org (Kim <kim@example.com>)", b"ada@example.org"),
        (b"ada@example.org, kim@example.org", None),
        (b"ada@example.org, Kim <kim@example.org>", None),
        (b"<ada@example.org> <kim@example.org>", None),
        (b'"Ada <ada@example.org>', None),
        (b"(" * 10**6, None),
    ],
    ids=range(8),
)
def test_only_a_single_address_is_parsed(value, address):
    assert parse_single_address(value) == address


def test_two_from_fields_have_no_author():
    assert read_message(b"From: a@example.org\n\n").author == b"a@example.org"
    assert (
        read_message(b"From: a@example.org\n" + b"X: y\n" * 2000 + b"from : b@example.org\n\n").author == b""
    )


@pytest.mark.parametrize(
    ("status", "value"),
    [
        (Status("ham"), b"No, verdict=ham"),
        (Status("unscored", "error", "size"), b"No, verdict=unscored reason=error limit=size"),
        (
            Status("spam", authentication=AuthenticationResults("pass:a.example", dmarc="pass")),
            b"Yes, verdict=spam dkim=pass:a.example dmarc=pass",
        ),
    ],
)
def test_a_status_round_trips(status, value):
    assert status.format_header_value() == value
    assert parse_status(value) == parse_status(b" " + value.replace(b" ", b"\r\n\t")) == status


@pytest.mark.parametrize(
    "value", [b"", b"Yes, score=9.1 verdict=spam", b"RO", b"No, verdict=", b"verdict=ham"]
)
def test_other_status_formats_are_rejected(value):
    assert parse_status(value) is None


def test_a_folded_address_is_the_same_with_either_line_ending():
    assert parse_single_address(b'""\r\n x@example.org') == parse_single_address(b'""\n x@example.org')


def test_a_header_over_one_mebibyte_is_marked_and_searched_in_part():
    message = read_message(
        b"List-Id: a\nX-Pad: x\n" + b" x\n" * 400_000 + b"Precedence: list\nFrom: a@b, c@d\n\n"
    )
    assert message.limit == "headers"
    assert message.header.get_first_values((b"list-id", b"precedence")) == {b"list-id": b"a"}
    assert message.header.get_values(b"from") == [b"a@b, c@d"]
