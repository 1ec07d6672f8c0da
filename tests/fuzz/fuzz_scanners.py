"""Fuzzes one of our scanners. From the top of the checkout:

NUMBA_BOUNDSCHECK=1 python -m tests.fuzz.fuzz_scanners message 600

The fuzzer cannot see into compiled code, so bytes from 0x80 up stand for pieces of syntax. With
NUMBA_DISABLE_JIT=1 it sees everything, but is far slower.

To find slow inputs, some are also run with their middle third repeated to a large size.
"""

import io
import sys
import time
import zlib

from milter_nb.auth.authentication_results import parse_trusted_results
from milter_nb.auth.dkim import DkimVerifier
from milter_nb.dataset.parsing import parse_mail
from milter_nb.features.extractor import FEATURE_CONFIGS, Extractor
from milter_nb.message import limits
from milter_nb.message.excerpt import join_sections, split_sections
from milter_nb.message.mime import extract_attached_messages
from milter_nb.message.reader import Reader
from milter_nb.message.trace_headers import parse_trace
from milter_nb.native.jit import IS_JIT_DISABLED
from milter_nb.sources.detection import read_file_messages
from tests.fuzz.driver import run_fuzzer

# With bounds checks, linear work stays well under this. Quadratic work does not.
LARGE_BYTES, MAX_SECONDS, LARGE_INPUT_INTERVAL = 200_000, 1.0, 200
READER = Reader()
EXTRACTORS = [Extractor(recipe, ["a a"]) for recipe in FEATURE_CONFIGS.values()]

MIME = (
    "Content-Type: |text/html|text/calendar|multipart/mixed|multipart/alternative|message/rfc822|; boundary=b|"
    "\n--b\n|\n--b--|Content-Transfer-Encoding: |base64|quoted-printable|; charset=|utf-16|utf-7|gb2312|"
    "iso-2022-jp|; delsp=yes|; name*0*=|Content-Disposition: attachment|Subject: |From: |Received: from |"
    "Date: |1 Jan 99 1:1|Return-Path: |X-Spam-Status: No, verdict=| dkim=|(Postfix| by |])|=?utf-8?b?|=?big5?q?|"
    "?=|\n|\n\n|\r\n|://|[SPAM]|漢|\u0301|ﷺ|image/svg+xml|application/x; name=a.htm|; name=a.eml|<html>|"
    "\nSUMMARY:|=\n|=3D|QUJD|multipart/digest|Content-Type: multipart/mixed; boundary=b\n\n--b\n|[IPv6:::1])"
)
HTML = (
    "<a |<font |<p>|</p>|<body |<html |<table>|<tr>|<td |</table>|<svg>|<![CDATA[|]]>|/>|<textarea>|<bdo dir=rtl>|"
    "<img |<style>|</style>|<script>|<!--|-->|</|<!doctype>| style='| class=| id=| href=| src=| color=| bgcolor=|"
    " fill=| opacity=| media=| hidden|'>|http://|//|1.2.3.4|0x7f|%41|&#|&#x|&amp|&quot;|漢|\u0301|ﷺ|\u200b|\u202e|"
    "display:none|display:|font:|font-size:|color:|background:|opacity:|clip:|clip-path:|transform:|filter:|margin:|"
    "height:|overflow:|position:|all:|!important|rgb(|hsla(|#fff|url(|var(|rect(|inset(|scale(|gradient(|1e3|-9px|.5em|"
    "inherit|initial|/*|*/|.a{|p{|@media |(max-width:|not |:not(|:nth-child(|:hover|::|[a=|<p class=a>|<style>p"
)
TEXT = (
    "а|о|Р|ж|м|ε|Ω|ᴄ|ɑ|é|\u0301|\u064e|ب|漢|🅰|ﷺ|\u202e|\u202c|\u202d|\u200b|\n|http://|@|%41|1.2.3.4|word|。"
)
MBOX = (
    "From a@b Mon Mar  3 09:00:00 2025\n|From |>From |\n|\r\n|\n\n|Subject: |X-Status: D|X-Mozilla-Status: "
)
AUTH = (
    "DKIM-Signature: v=1; a=rsa-sha256; d=a.example; s=s; h=from; b=AA==; |bh=frcCV1k9oG9oKj3dpUqdJg1PxRT2RSN/"
    'XKdLCPjaYaY=;|c=relaxed/relaxed;|x=|t=|i=|l=|\r\n|\r\n\r\n|From: |<a@a.example>|(|)|"|\\|'
    "Authentication-Results: mx;| dkim=pass| header.d="
)


def check_excerpt(message):
    assert message.excerpt.count(b"\0") == 6
    sections = split_sections(message.excerpt)
    assert "\u202e" not in b"".join([sections.subject, sections.text, sections.annotations]).decode()
    assert all(b"://" in line for line in sections.links.splitlines())
    return message.excerpt


def fuzz_message(raw):
    excerpt = check_excerpt(READER.read_stored(raw))
    if len(raw) < LARGE_BYTES // 2:
        check_features(excerpt)
    parse_mail(raw)
    parse_trace(raw)
    extract_attached_messages(raw)


def check_features(excerpt):
    for extractor in EXTRACTORS:
        slots, bounds, _ = extractor.extract_with_names(excerpt)
        assert all(
            0 <= slot < extractor.config.view_count << extractor.config.bits
            for slot in slots[: bounds[0, -1]].tolist()
        )


def fuzz_features(raw):
    parts = (raw + bytes(6)).split(b"\0")[:6]
    check_features(
        join_sections(*(part[: limits.MAX_HEADER_BYTES] for part in parts))
    )  # The reader's are bounded too.


def fuzz_html(raw):
    check_excerpt(READER.read_stored(b"Content-Type: text/html; charset=utf-8\n\n" + raw))


def fuzz_css(raw):
    page = b"<style>%s</style><div class=a><p a style='%s'>b<p id=a>c" % (raw, raw)
    fuzz_html(page)


def fuzz_text(raw):
    check_excerpt(
        READER.read_stored(
            b"Subject: %s\nContent-Type: text/plain; charset=utf-8\n\n%s" % (raw[:20].strip(), raw)
        )
    )


def fuzz_mailbox(raw):
    assert all(mail.source.startswith("file") for mail in read_file_messages(io.BytesIO(raw).read, "file"))


def fuzz_signatures(raw):
    parsed = READER.read_header(raw)
    signed = DkimVerifier(raw, parsed)
    trusted = parse_trusted_results(parsed, ["mx/{queue_id}"], b"1")
    for token in (signed.compute_result(dict.fromkeys(signed.key_names, raw)), *trusted):
        assert token is None or (token.isascii() and token.isprintable() and " " not in token)


TARGETS = {
    "message": (fuzz_message, MIME),
    "html": (fuzz_html, HTML),
    "css": (fuzz_css, HTML[HTML.index("display:none") :]),
    "text": (fuzz_text, TEXT),
    "features": (
        fuzz_features,
        "\0|From: |<|@|://|doubtful |Received: |To: |dkim-domain |.co.uk|color |FREE|act now|\n|漢|ß",
    ),
    "mailbox": (fuzz_mailbox, MBOX),
    "signatures": (fuzz_signatures, AUTH),
}


def measure_cpu_seconds(target, raw):
    started = time.process_time()
    target(raw)
    return time.process_time() - started


def run_input(target, table, data):
    def expand_syntax(part):
        return part if data[:1] == b"!" else b"".join(table[byte] for byte in part)

    target(expand_syntax(data))
    third = len(data) // 3
    if third and zlib.crc32(data) % LARGE_INPUT_INTERVAL == 0 and not IS_JIT_DISABLED:
        middle = expand_syntax(data[third : 2 * third])
        large = (
            expand_syntax(data[:third])
            + middle * (LARGE_BYTES // len(middle))
            + expand_syntax(data[2 * third :])
        )
        # The first run may include compiling.
        assert any(measure_cpu_seconds(target, large) < MAX_SECONDS for _ in range(2)), "slow input"


if __name__ == "__main__":
    target, syntax = TARGETS[sys.argv[1]]
    pieces = syntax.encode().split(b"|")
    table = [bytes([byte]) for byte in range(0x80)] + [pieces[index % len(pieces)] for index in range(0x80)]
    run_fuzzer(lambda data: run_input(target, table, data), float(sys.argv[2]))
