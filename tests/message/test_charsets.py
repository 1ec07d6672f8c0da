"""Charsets, transfer encodings and encoded words. All test messages are synthetic (model-written)."""

import base64
import quopri

import mailparser
import pytest
import webencodings
from hypothesis import given
from hypothesis import strategies as st

from milter_nb.samples import generate_sample_mail
from tests.support.reading import extract_text, extract_words, read_message

ENCODERS = {"8bit": bytes, "base64": base64.encodebytes, "quoted-printable": quopri.encodestring}


def build_part(body, content_type="text/plain", encoding="8bit"):
    return f"Content-Type: {content_type}\nContent-Transfer-Encoding: {encoding}\n\n".encode() + body


@pytest.mark.parametrize("encoding", ENCODERS)
@pytest.mark.parametrize(
    ("label", "codec", "sample"),
    [
        ("iso-8859-1", "cp1252", "un cœur brûlé"),
        ("us-ascii", "cp1252", "naïve façade"),
        ("us-ascii", "utf-8", "naïve façade"),
        ("ISO_8859-2", "iso8859-2", "żółty łoś"),
        ("koi8-r", "koi8-r", "тёплый вечер"),
        ("windows-1253", "cp1253", "καλό βράδυ"),
        ("big5", "big5", "明天開會"),
        ("GB2312", "gbk", "歡迎光臨"),
        ("shift_jis", "cp932", "﨑さんの傘"),
        ("iso-2022-jp", "iso2022_jp", "明日は晴れ"),
        ("ks_c_5601-1987", "cp949", "똠방 저녁"),
        ("cp932", "cp932", "明日は晴れ"),
        ("windows-874", "cp874", "สวัสดี"),
        ("utf-7", "utf-7", "grüße"),
        ("'koi8-r' (Cyrillic)", "koi8-r", "вечер"),
        ("cp-1251", "cp1251", "вечер"),
        ("", "iso2022_jp", "明日は晴れ"),
        ("hz-gb-2312", "hz", "明天"),
        ("utf-8", "utf-8-sig", "smørbrød"),
        ("no-such-charset", "ascii", "plain words"),
        ("x-unknown", "utf-8", "добрый день"),
    ],
)
def test_charset_labels_are_decoded_as_in_a_mail_client(label, codec, sample, encoding):
    body = ENCODERS[encoding](sample.encode(codec))
    assert extract_text(build_part(body, f'text/plain; charset="{label}"', encoding)) == sample


@pytest.mark.parametrize(
    ("label", "codec"), [("utf-16", "utf-16"), ("utf-16be", "utf-16-be"), ("latin1", "utf-16")]
)
def test_utf16(label, codec):
    body = base64.b64encode("fjällräv".encode(codec))
    assert extract_text(build_part(body, f"text/plain; charset={label}", "base64")) == "fjällräv"


def test_every_browser_label_decodes_ascii():
    for label, name in webencodings.LABELS.items():
        if not name.startswith("utf-16"):
            assert extract_text(build_part(b"lantern", f"text/plain; charset={label}")) == "lantern", label


def test_html_may_declare_its_own_charset():
    body = '<meta charset="koi8-r"><p>привет'.encode("koi8-r")
    assert extract_text(build_part(body, "text/html")) == "привет"


def test_unlabeled_text_falls_back_to_the_subject_charset():
    assert extract_text(b"Subject: =?gb2312?B?xOO6ww==?=\n\n" + "会议".encode("gbk")) == "会议"
    assert extract_text(b"Subject: =?utf-8?q?x?=\n\ncaf\xe9") == "café"


def test_a_truncated_character_does_not_corrupt_other_words():
    assert extract_words(build_part(b"ma\xc3\xb1ana caf\xc3 ni\xc3\xb1o", "text/plain; charset=utf-8")) >= {
        "mañana",
        "niño",
    }


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b"c2lsdmVyIGtldHRsZQ", "silver kettle"),
        (b"c2lsdmVy\nIGtldHRsZQ==\nIGxpZA==\n", "silver kettle lid"),
        (b"c2lsdmVyIGtl*dHRsZSBvbiB0aGUgc3RvdmUu\n", "silver kettle on the stove."),
        (b"c2lsdmVyI", "silver"),
        (b"c2lsdmVy\n\n-- \nlist footer\n", "silver -- list footer"),
        (b"Never encoded, in fact.\n", "Never encoded, in fact."),
    ],
)
def test_malformed_base64_is_decoded(body, expected):
    assert extract_text(build_part(body, encoding="BASE64")) == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [(b"lan=\ntern", "lantern"), (b"lan= \r\ntern", "lantern"), (b"a = b, caf=c3=a9", "a = b, café")],
)
def test_malformed_quoted_printable_is_decoded(body, expected):
    assert extract_text(build_part(body, encoding="quoted-printable")) == expected


@pytest.mark.parametrize(
    ("subject", "expected"),
    [
        (b"=?utf-8?q?Sch=C3=B6ne_Gr?=\n =?UTF-8?B?w7zDn2U=?=", "Schöne Grüße"),
        (b"=?utf-8?q?caf=C3?= =?utf-8?q?=A9?=", "café"),
        (b"Re: =?latin1?q?=E5r?= and =?koi8-r?q?=C4=C1?=", "Re: år and да"),
        (b"=?utf-8*en?q?two words?=", "two words"),
        (b"=?utf-8?q?caf=C3=A9?_yes?=", "café? yes"),
        (b"=?nonsense?b?aGVsbG8?=", "hello"),
        ("smörgås".encode(), "smörgås"),
        (b"=?utf-8?q?one=0Atwo=1B?=", "one two"),
    ],
)
def test_encoded_words_in_a_subject_are_decoded(subject, expected):
    assert read_message(b"Subject: " + subject + b"\n\nbody").subject.decode() == expected


def test_an_unencoded_subject_falls_back_to_the_body_charset():
    raw = "Subject: счёт\n".encode("cp1251") + build_part(b"text", "text/plain; charset=windows-1251")
    assert read_message(raw).subject.decode() == "счёт"


def test_flowed_text():
    body = b"a ther \nmometer and  \nmore\n"
    assert extract_text(build_part(body, "text/plain; format=flowed; delsp=yes")) == "a thermometer and more"
    assert extract_text(build_part(body, "text/plain; format=flowed")) == "a ther mometer and more"


def test_a_calendar_yields_its_summary_and_description():
    body = b"BEGIN:VEVENT\r\nUID:77\r\nSUMMARY:Choir\r\nDESCRIPTION:Bring a pen\r\n cil\\nPlease\r\nEND:VEVENT\r\n"
    assert extract_text(build_part(body, "text/calendar")) == "Choir Bring a pencil Please"


@given(
    st.text(st.characters(categories=["L"], max_codepoint=0x17F), min_size=1), st.sampled_from([*ENCODERS])
)
def test_the_transfer_encoding_makes_no_difference(sample, encoding):
    encoded = build_part(ENCODERS[encoding](sample.encode()), "text/plain; charset=utf-8", encoding)
    assert extract_text(encoded) == extract_text(b"\n" + sample.encode())


def test_well_formed_mail_is_decoded_as_by_mail_parser():
    compared_count = 0
    for raw in generate_sample_mail(True, 40) + generate_sample_mail(False, 40):
        oracle = mailparser.parse_from_bytes(raw)
        assert read_message(raw).subject.decode() == oracle.subject
        if not oracle.text_html:
            assert extract_words(raw) == extract_words("\n" + "\n".join(oracle.text_plain))
            compared_count += 1
    assert compared_count > 20
