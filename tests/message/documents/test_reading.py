"""What is read from attached documents."""

import sys
import zipfile

import pytest

from milter_nb.message.documents import limits
from milter_nb.message.excerpt import split_sections
from tests.support.documents import (
    attach_parts,
    build_attachment,
    build_docx,
    build_office_file,
    build_page,
    build_pdf,
    build_zip,
)
from tests.support.reading import extract_features, extract_words, read_message

COVER = b"Subject: s\n\n"
URL = "https://take.example/x"
PAGE = build_page("refund helpline")
PDF = build_pdf(PAGE, url=URL.encode())
RUNS = (
    "<w:p><w:r><w:t>ref</w:t></w:r><w:r><w:t>und</w:t></w:r></w:p><w:p><w:r><w:t>helpline</w:t></w:r></w:p>"
)
DOCUMENTS = {
    "pdf": PDF,
    "junk before the header": b"junk\n" * 200 + PDF,
    "empty password": build_pdf(PAGE, url=URL.encode(), password=b""),
    "kerned words on two pages": build_pdf(
        b"BT /F 9 Tf 40 700 Td [(ref) 5 (und)] TJ ET", build_page("helpline"), url=URL.encode()
    ),
    "text box": build_pdf(
        b"", url=URL.encode(), annotation=b"<</Subtype/FreeText/Rect[0 0 9 9]/Contents(refund helpline)>>"
    ),
    "docx": build_docx(RUNS, URL),
    "wrapped link": build_docx(RUNS, "https://example/r?url=https%3A%2F%2Ftake.example%2Fx"),
    "look-alike letters": build_docx(RUNS.replace("helpline", "hеlpline"), URL),
    "hidden run": build_docx(
        RUNS.replace("<w:r><w:t>und", "<w:r><w:vanish/><w:t>x</w:t></w:r><w:r><w:t>und"), URL
    ),
    "split field": build_docx(
        RUNS
        + '<w:instrText>HYPERLINK "https://ta</w:instrText><w:instrText>ke.example/"</w:instrText><w:fldChar/>'
    ),
    "simple field": build_docx(RUNS + f'<w:fldSimple w:instr="HYPERLINK &quot;{URL}&quot;"/>'),
    "xlsx": build_office_file(
        {
            "xl/sharedStrings.xml": "<sst><si><r><t>ref</t></r><r><t>und</t></r></si></sst>",
            "xl/worksheets/sheet1.xml": f'<row><c t="s"><v>0</v></c><c t="str"><f>HYPERLINK("{URL}")</f><v>helpline</v></c></row>',
        }
    ),
    "pptx": build_office_file(
        {
            "ppt/slides/slide1.xml": "<a:p><a:t>refund</a:t><a:br/><a:t>helpline</a:t></a:p>",
            "ppt/slideLayouts/slideLayout1.xml": "<a:t>template</a:t>",
        },
        URL,
    ),
    "corrupt member": build_office_file(
        {"word/document.xml": "<<", "word/footer1.xml": f"<x>{RUNS}</x>"}, URL
    ),
    "odt": build_zip(
        {"content.xml": f'<text:p>ref<text:a xlink:href="{URL}">und</text:a><text:s/>helpline</text:p>'}
    ),
}


def assert_is_read(raw):
    assert extract_words(raw) == {"refund", "helpline"}
    assert extract_words(raw, "link") == {"take.example", "example"}
    assert read_message(raw).limit is None


@pytest.mark.parametrize("name", DOCUMENTS)
def test_words_and_links_are_read(name):
    assert_is_read(attach_parts(COVER, build_attachment(DOCUMENTS[name])))


@pytest.mark.parametrize("encoding", ["base64", "quoted-printable", "binary"])
@pytest.mark.parametrize("name", ["junk before the header", "docx"])
def test_any_media_type_and_transfer_encoding_is_read_in_an_attached_message(name, encoding):
    inner = build_attachment(DOCUMENTS[name], "image/png", "a.png", encoding)
    assert_is_read(attach_parts(COVER, build_attachment(inner, "message/rfc822")))


@pytest.mark.parametrize("name", ["", "a.txt"])
def test_a_document_declared_as_text_is_read(name):
    assert {"refund", "helpline"} <= extract_words(build_attachment(PDF, "text/plain", name))


def test_a_declared_pdf_is_read_after_any_amount_of_junk():
    assert_is_read(build_attachment(b"junk\n" * 9000 + PDF, name="a.pdf"))


@pytest.mark.parametrize(
    "data",
    [
        build_pdf(PAGE, password=b"secret"),
        b"%PDF-1.4 truncated",
        build_zip({"content.xml": '<!DOCTYPE p [<!ENTITY a "word">]><p>&a;</p>'}),
        build_zip({"content.xml": "<p>word</p>"}, zipfile.ZIP_BZIP2),
    ],
    ids=["password", "truncated", "entity", "bzip2"],
)
def test_an_unreadable_document_adds_nothing(data):
    message, expected = read_message(build_attachment(data)), read_message(build_attachment(b""))
    assert (message.excerpt, message.limit) == (expected.excerpt, None)


def test_only_the_first_pages_are_read():
    pdf = build_pdf(*[build_page("early")] * limits.MAX_PAGES, build_page("late"))
    assert extract_words(build_attachment(pdf)) == {"early"}


def test_the_excerpt_is_bounded_and_one_document_cannot_displace_another():
    filler = build_docx("<w:t>{}</w:t>".format(" ".join(f"filler{number}" for number in range(2500))))
    raw = attach_parts(COVER, build_attachment(filler), build_attachment(PDF))
    assert "helpline" in extract_words(raw)
    assert len(split_sections(read_message(raw).excerpt).annotations) < limits.MAX_EXCERPT_TEXT_BYTES + 200


def test_a_document_adds_only_words_and_links():
    features = extract_features(build_attachment(DOCUMENTS["look-alike letters"]))
    assert {field for field, _ in features - extract_features(build_attachment(b""))} == {"body", "link"}


@pytest.mark.parametrize("name", ["a.pdf", "a.txt"])
def test_the_reader_does_not_retain_a_message_with_an_attachment(name):
    raw = attach_parts(COVER, build_attachment(PDF, name=name))
    expected_count = sys.getrefcount(raw)
    read_message(raw)
    assert sys.getrefcount(raw) == expected_count
