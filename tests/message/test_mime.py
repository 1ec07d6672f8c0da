"""MIME structure, attachments and malformed messages."""

import base64

import pytest
from hypothesis import given
from hypothesis import strategies as st

from milter_nb.message import limits
from milter_nb.samples import generate_sample_mail
from tests.support.hostile import HOSTILE
from tests.support.reading import build_multipart, extract_features, extract_text, extract_words, read_message

IMAGE = "Content-Type: image/png; name=a.PNG\nContent-Transfer-Encoding: base64\n\nc2VjcmV0\n"


def test_nested_parts_with_similar_boundaries():
    inner = build_multipart("related", "\none", IMAGE, boundary="edge-2")
    assert extract_text(build_multipart("mixed", inner, "Content-Type: text/html\n\n<p>two")) == "one two"


def test_missing_boundaries():
    assert extract_text(build_multipart("mixed", "\none", "\ntwo", closed=False)) == "one two"
    assert extract_text("Content-Type: multipart/mixed; boundary=x\n\nall of it") == "all of it"
    assert extract_text("Content-Type: multipart/mixed\n\nall of it") == "all of it"


def test_boundary_parameter_syntax_variants():
    for parameter in ('name="boundary=x"; BOUNDARY = b1', 'boundary*0="b"; boundary*1=1', "boundary*=''b%31"):
        assert (
            extract_text(f"CONTENT-TYPE: Multipart/Mixed; {parameter}\n\n--b1 \n\nshown\n--b1--") == "shown"
        )


def test_only_the_alternative_that_is_shown_is_read():
    assert (
        extract_text(build_multipart("alternative", "\ninnocent", "Content-Type: text/html\n\nshown"))
        == "shown"
    )
    assert extract_text(build_multipart("alternative", "\nshown", "Content-Type: text/html\n\n")) == "shown"


def test_forwarded_messages():
    inner = "Subject: inner\nContent-Type: text/html\n\n<p>quoted"
    encoded = "Content-Transfer-Encoding: base64\n\n" + base64.b64encode(inner.encode()).decode()
    for wrapped in ("\n" + inner, encoded):
        assert (
            extract_text(build_multipart("mixed", "\nouter", "Content-Type: message/rfc822\n" + wrapped))
            == "outer inner quoted"
        )
    assert extract_text(build_multipart("digest", "\n" + inner)) == "inner quoted"


def test_attachments_are_named_and_attached_text_comes_last():
    notes = "Content-Disposition: attachment; filename*=utf-8''n%C3%B6tes.txt\n\nattached"
    raw = build_multipart("mixed", notes, IMAGE, "\nmessage")
    assert extract_text(raw) == "message attached"
    assert extract_words(raw, "attachment") == {"text/plain", ".txt", "image/png", ".png"}


@pytest.mark.parametrize(
    "header",
    ["Content-Type: message/rfc822\nContent-Disposition: attachment\n", "Content-Type: text/csv; name=a.csv"],
)
def test_an_attachment_does_not_displace_the_text(header):
    assert extract_text(build_multipart("mixed", f"{header}\n\n{'filler ' * 20_000}", "\nneedle")).startswith(
        "needle filler"
    )


def test_long_headers_do_not_displace_the_from_field():
    raw = f"X-Filler: {'x' * 250}\n" * 60 + "From: last@example.net\n\n"
    assert "last" in extract_words(raw, "header:from")


def test_messages_without_headers_or_without_a_body():
    assert extract_text("just some words\nand more") == "just some words and more"
    assert extract_text("\nSubject: not a header") == "Subject: not a header"
    assert (extract_words("Subject: alone", "subject"), extract_text("Subject: alone")) == ({"alone"}, "")


def test_line_ends_make_no_difference():
    for raw in generate_sample_mail(True, 30) + generate_sample_mail(False, 30):
        assert read_message(raw).excerpt == read_message(raw.replace(b"\n", b"\r\n")).excerpt


def test_long_lines_split_by_postfix_are_rejoined():
    line = b"wordy " * 400
    broken = b"\n ".join([line[:998], line[998:1995], line[1995:]])
    assert read_message(b"Subject: s\n\n" + broken).excerpt == read_message(b"Subject: s\n\n" + line).excerpt


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_mail_is_parsed_and_reports_the_exceeded_limit(name):
    expected_limits = {
        "text attachment": "text",
        "parts": "parts",
        "headers": "headers",
    } | dict.fromkeys(["levels", "forwarded levels"], "depth")
    expected_limits["broken lines"] = "text"
    expected_limits |= dict.fromkeys(["levels around dashes", "named parameters"], "work")
    expected_limits |= dict.fromkeys(["parameters", "encoded words"], "headers")
    message = read_message(HOSTILE[name]())
    assert b"needle" in message.excerpt.split(b"\0")[2]
    assert message.limit == expected_limits.get(name)


def test_a_message_over_the_size_limit_is_parsed_up_to_the_limit():
    message = read_message(
        build_multipart("mixed", "\nneedle", IMAGE, closed=False).encode()
        + b"QUJD\n" * (limits.MAX_MESSAGE_BYTES // 5)
    )
    assert (message.limit, message.excerpt.split(b"\0")[2]) == ("size", b"needle\n")


FRAGMENTS = st.sampled_from(
    [
        *(
            b"Content-Type: " + kind
            for kind in (b"text/html", b"multipart/mixed; boundary=b", b"message/rfc822")
        ),
        *(b"Content-Transfer-Encoding: " + name for name in (b"base64", b"quoted-printable")),
        *b"; charset=utf-16|; charset=utf-7|Subject: |From: |Received: from |=?utf-8?b?|?=|\n|\n\n|\r\n".split(
            b"|"
        ),
        *b"\n--b\n|\n--b--|<a |style='|color:|<!--|<style>|.a{|&#|&am|>|://|\0|\xf0\x9f|\xed\xa0\x80| ".split(
            b"|"
        ),
    ]
)


@given(st.lists(FRAGMENTS | st.binary(max_size=8), max_size=60).map(b"".join))
def test_any_bytes_give_a_well_formed_excerpt(raw):
    excerpt = read_message(raw).excerpt
    assert excerpt.count(b"\0") == 6
    excerpt.split(b"\0")[2].decode()
    assert all("\0" not in field for field, _ in extract_features(raw))
