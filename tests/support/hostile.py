"""Messages built to be expensive. Each has the word `needle` where its reader would see it."""

import base64

from tests.support.documents import attach_parts, build_attachment, build_docx, build_office_file, build_pdf

_MIXED = b"Subject: big\nContent-Type: multipart/mixed; boundary=b\n\n"
_HTML = b"Subject: big\nContent-Type: text/html\n\n"
_NEEDLE = b"--b\nContent-Type: text/plain\n\nneedle\n"


def _build_encoded(encoding, body):
    return b"Subject: big\nContent-Transfer-Encoding: %s\n\n%s" % (encoding, body)


def build_large_attachment(size=25 << 20, kind=b"application/pdf"):
    head = (
        b"--b\nContent-Type: %s\nContent-Disposition: attachment\nContent-Transfer-Encoding: base64\n\n"
        % kind
    )
    return _MIXED + head + (b"QUJD" * 19 + b"\n") * (size // 57) + _NEEDLE + b"--b--\n"


def build_many_parts(count=5000):
    return _MIXED + _NEEDLE * count + b"--b--\n"


def build_nested_multiparts(count=200, padding=b""):
    opening = (b"Content-Type: multipart/mixed; boundary=%d.\n\n--%d.\n" % (n, n) for n in range(count))
    return b"Subject: big\n" + b"".join(opening) + b"\nneedle\n" + padding


def build_many_headers(count=10_000):
    return b"".join(b"X-Filler-%d: value\n" % n for n in range(count)) + b"Subject: big\n\nneedle\n"


def build_many_parameters(size=1 << 20):
    return b"Content-Type: multipart/mixed" + b";" * size + b" boundary=b\n\n" + _NEEDLE


def build_unclosed_tags(count=100_000):
    return _HTML + b"<div><b>" * (count // 2) + b"needle"


HOSTILE = {
    "attachment": build_large_attachment,
    "text attachment": lambda: build_large_attachment(kind=b"text/plain"),
    "parts": build_many_parts,
    "levels": build_nested_multiparts,
    "levels around dashes": lambda: build_nested_multiparts(padding=b"--\n" * 3_000_000),
    "forwarded levels": lambda: b"Content-Type: message/rfc822\n\n" * 200 + b"\nneedle\n",
    "false delimiters": lambda: _MIXED + b"--b\n\n" + b"--bb\n" * 5000 + _NEEDLE,
    "headers": build_many_headers,
    "parameters": build_many_parameters,
    "named parameters": lambda: b"Content-Type: text/plain" + b"; name*1=a" * 100_000 + b"\n\nneedle",
    "unclosed tags": build_unclosed_tags,
    "stray end tags": lambda: _HTML + b"<i>" * 300 + b"</b>" * 500_000 + b"needle",
    "styled tags": lambda: (
        _HTML
        + b"<style>.a{%s}</style>" % (b"top:0;" * 70)
        + b"<br class='a a a a a a'>" * 300_000
        + b"needle"
    ),
    "blank space": lambda: b"Subject: big\n\n" + b" \t\n" * 3_000_000 + b"needle",
    "invisible characters": lambda: b"Subject: big\n\n" + "\u200b\u00a0".encode() * 1_000_000 + b"needle",
    "comments": lambda: _HTML + b"<!-- innocent words -->&nbsp;" * 300_000 + b"needle",
    "hidden text": lambda: _HTML + b"<div hidden>" + b"innocent " * 1_000_000 + b"</div>needle",
    "padded base64": lambda: _build_encoded(b"base64", b"bmVlZGxlIA==" + b"IA==" * 2_000_000),
    "soft breaks": lambda: _build_encoded(
        b"quoted-printable", b"= \n" * 150_000 + b"needle" + b"= \n" * 3_000_000
    ),
    "encoded words": lambda: b"Subject: " + b"=?utf-8?q?a?= " * 100_000 + b"\n\nneedle",
    "broken lines": lambda: b"Subject: big\n\nneedle\n" + (b" " * 998 + b"\n") * 20_000,
    "accents": lambda: b"Subject: big\n\nneedle a" + "\u0301\u0316".encode() * 100_000,
    "calendar": lambda: b"Content-Type: text/calendar\n\nSUMMARY:needle\n" + b"COMMENT:\n" * 1_000_000,
}


def _attach_documents(*documents):
    return attach_parts(b"Subject: big\n\nneedle", *map(build_attachment, documents))


_SHOWN_CHARACTER = b"BT /F 9 Tf 9 9 Td (a) Tj ET "
# Each exceeds a limit for attached documents.
HOSTILE_DOCUMENTS = {
    "PDF stream": lambda: _attach_documents(build_pdf(b" " * (100 << 20))),
    "PDF operators": lambda: _attach_documents(build_pdf(_SHOWN_CHARACTER * 500_000)),
    "PDF operators in each document": lambda: _attach_documents(
        *(build_pdf(b"q Q " * (2_000_000 + number), *[b"q Q " * 2_000_000] * 4) for number in range(5))
    ),
    "PDF size": lambda: _attach_documents(build_pdf(b"") + bytes(11 << 20)),
    "documents": lambda: _attach_documents(*(build_pdf(b" " * number) for number in range(900))),
    "zip members": lambda: _attach_documents(build_office_file({f"{n}.xml": "" for n in range(5000)})),
    "XML elements": lambda: _attach_documents(build_docx("<a/>" * 2_000_000)),
    "XML levels": lambda: _attach_documents(build_docx("<a>" * 2_000_000)),
    "XML text": lambda: _attach_documents(build_docx("<w:t>" + "\ufdfa" * 5_000_000)),
    "XML attribute": lambda: _attach_documents(build_docx('<a b="' + "c" * 50_000_000)),
}


# The rest are made to a size, so that tests can use small ones with a small budget.
def _repeat_to_size(unit, size):
    line = unit * max(900 // len(unit), 1) + b"\n"
    return line * max(size // len(line), 1)


def _build_part(media_type, body, encoding=b"8bit"):
    return b"Content-Type: %s\nContent-Transfer-Encoding: %s\n\n%s" % (media_type, encoding, body)


def _repeat_part(part, size, count=990):
    """Repeat `part` up to `size` bytes or `count` times, then add the needle in base64."""
    needle = _build_part(b"text/html", base64.b64encode(b"<p>needle"), b"base64")
    return _MIXED + b"--b\n%s\n" % part * min(size // (len(part) + 5), count) + b"--b\n%s\n--b--\n" % needle


def _wrap_message(inner, encoding=b"base64", times=1):
    for _ in range(times):
        inner = _build_part(
            b"message/rfc822", base64.encodebytes(inner) if encoding == b"base64" else inner, encoding
        )
    return inner


def _build_html_part(head, unit, size, charset=b"utf-8"):
    return _build_part(
        b"text/html; charset=" + charset, head + _repeat_to_size(unit, size) + b"--></style></script>needle"
    )


_RULES = b"<style>%s</style>" % (b".a{top:-999px;color:red;font-size:9px;opacity:1}\n" * 50)
COSTLY = {
    "armour lines": lambda size: (
        b"\nneedle\n" + b"-----BEGIN PGP MESSAGE-----\n%s\n" % (b"owGb" * 16) * (size // 93)
    ),
    "file name sections": lambda size: (
        _MIXED + b"--b\nContent-Type: a/b%s\n\n" % (b";name*1*=%41" * (size // 12)) + _NEEDLE
    ),
    "BER elements": lambda size: (
        _MIXED + _NEEDLE + b"--b\nContent-Type: application/pkcs7-mime\n\n" + b"\x30\x80" * (size // 2)
    ),
    "rules in each part": lambda size: _repeat_part(
        _build_html_part(_RULES, b"<br class='a a a'>", size // 100)[:-6], size
    ),
    "rules for each element": lambda size: _build_html_part(_RULES, b"<br class='a a a a a a'>", size),
    "descendant selectors": lambda size: _build_html_part(
        b"<style>%s</style>" % (b"x i>i i>i i>i br{display:none}" * 99) + b"<i>" * 400, b"<br>", size
    ),
    "rules": lambda size: _build_html_part(b"<style>", b"q{color:red}", size),
    "selectors": lambda size: _build_html_part(
        b"<style>", b"q,q,q,q,q,q,q,q,q,q,q,q,q,q,q,q,q,q{color:red}", size
    ),
    "nested rules": lambda size: _build_html_part(b"<style>" + b"q," * 7000 + b"q{", b"color:red;s{}", size),
    "declarations": lambda size: _build_html_part(b"<br style='", b"all:unset;", size)[:-6] + b"'>needle",
    "sheets": lambda size: (
        _build_html_part(b"", b"<style>", size // 2) + _repeat_to_size(b"<style></style>", size // 2)
    ),
    "classes": lambda size: _build_html_part(_RULES + b"<br class='", b"a b ", size)[:-6] + b"'>needle",
    "attributes": lambda size: _build_html_part(b"<style>[a]{color:red}</style><br", b" a", size),
    "anchors": lambda size: _build_html_part(b"<style>a{color:red}</style>", b"<a></a>", size),
    "open elements": lambda size: _build_html_part(b"", b"<sub>", size).replace(
        b"needle", b"<font size=3>needle"
    ),
    "tables": lambda size: _build_html_part(b"", b"<table><tr>", size),
    "paragraphs": lambda size: _build_html_part(b"<i>" * 99, b"<p>", size),
    "stray end tags": lambda size: _build_html_part(b"<i>" * 600, b"</b>", size),
    "links": lambda size: _build_html_part(
        b"".join(b"<img src=http://h%d.example>" % n for n in range(600)), b"<a href=http://z>", size
    ),
    "odd links": lambda size: _build_html_part(b"", b"<form action=//%C3%A9.example></form>", size),
    "references in a link": lambda size: _build_html_part(b"<a href='//", b"&#97;", size)[:-6] + b"'>needle",
    "long hosts": lambda size: _build_html_part(
        b"", b"<form action=//%s></form>" % "".join(map(chr, range(0x4E00, 0x4F50))).encode(), size
    ),
    "bare URLs": lambda size: b"\nneedle " + _repeat_to_size(b"http://a@b ", size),
    "marks of reversal": lambda size: b"\n" + _repeat_to_size("\u202e\u202c \n".encode(), size) + b"needle",
    "entities": lambda size: _build_html_part(b"", b"&zwnj;&shy", size),
    "padding": lambda size: _build_part(b"text/plain", _repeat_to_size(b"A=", size) + b"bmVlZGxl", b"base64"),
    "equals signs": lambda size: _build_part(
        b"text/html", b"<!--" + _repeat_to_size(b"= =", size) + b"-->needle", b"quoted-printable"
    ),
    "flowed lines": lambda size: _build_part(b"text/plain; delsp=yes", b" \n" * (size // 2) + b"needle"),
    "calendar lines": lambda size: _build_part(
        b"text/calendar", b"\nX:\n\n " * (size // 6) + b"\nSUMMARY:needle"
    ),
    "percent signs": lambda size: _wrap_message(
        b"Content-Type: text/plain; name*=" + b"%" * (size * 2 // 3) + b"\n\nneedle"
    ),
    "parameters in each part": lambda size: _repeat_part(
        b"Content-Type: a/b" + b'; name*1*=%""' * 700 + b"\n\nx", size
    ),
    "names in each part": lambda size: _repeat_part(
        b'Content-Type: a/b; name="%s"\n\n' % (b"=?big5?b?gQ?=x" * 70), size
    ),
    "forwarded subjects": lambda size: _repeat_part(
        _wrap_message(b"Subject: " + b"=?utf-7?b?IA?= " * 70 + b"\n\n", b"8bit"), size
    ),
    "meta tags": lambda size: _repeat_part(
        _build_part(b"text/html", b"<!--\xe9" + b"<meta" * 38 + b"charset=" + b" " * 3900), size
    ),
    "sniffed parts": lambda size: _repeat_part(_build_part(b"a/b", b"<" * 1000), size, 10**9),
    "false documents": lambda size: _repeat_part(_build_part(b"application/pdf", b"PK\3\4" * 2500), size),
    "empty parts": lambda size: _repeat_part(b"", size, 10**9),
    "images": lambda size: _repeat_part(_build_part(b"image/png", b"x"), size, 10**9),
    "blank pages": lambda size: _repeat_part(_build_html_part(_RULES[:60], b"<b>", 1)[:-6], size, 9000),
    "header lines": lambda size: _MIXED + b"--b\n" * 1001 + (b"--b\n" + b"a\n" * 19) * (size // 42) + _NEEDLE,
    "levels around line ends": lambda size: build_nested_multiparts(29, b"\n" * size),
    "levels around near misses": lambda size: build_nested_multiparts(29, b"\n--" * (size // 3)),
    "base64 levels": lambda size: _wrap_message(b"\n" + b" " * (size // 6) + b"needle", times=5),
    "quoted levels": lambda size: _wrap_message(
        b"\n" + _repeat_to_size(b" ", size) + b"needle", b"quoted-printable", 25
    ),
    "forwarded levels": lambda size: b"Content-Type: message/rfc822\n\n" * (size // 2500) + b"\nneedle",
} | {
    f"undecodable {charset}": lambda size, charset=charset, byte=byte: _build_html_part(
        b"<!--", byte, size, charset.encode()
    )
    for charset, byte in {
        "us-ascii": b"\x81",
        "utf-7": b"\x81",
        "gbk": b"\xff",
        "iso-2022-jp": b"\x1b\xff",
        "utf-8": b"\xff",
    }.items()
}
