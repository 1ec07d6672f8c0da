"""Obfuscated letters, links and media types. All test messages are synthetic (model-written)."""

import base64

import pytest

from tests.support.reading import (
    build_html_message,
    build_multipart,
    extract_links,
    extract_possibly_hidden_text,
    extract_rule_names,
    extract_text,
    extract_words,
    read_message,
)

HOMOGLYPHS, MARKS, REVERSED = "look-alike letters", "foreign marks on letters", "reversed text"


def build_plain_message(body):
    return f"Content-Type: text/plain; charset=utf-8\n\n{body}"


@pytest.mark.parametrize(
    ("original", "expected", "rule"),
    [
        ("Vеrіfy yοur ассоunt", "Verify your account", HOMOGLYPHS),
        ("ΡΑΥΡΑL ВΙLLΙΝG", "PAYPAL BILLING", HOMOGLYPHS),
        ("frεe gifт caгd", "free gift card", HOMOGLYPHS),
        ("please рау the invoice", "please pay the invoice", HOMOGLYPHS),
        ("ꜰʀᴇᴇ ᴍᴏɴᴇʏ", "free money", HOMOGLYPHS),
        ("Sɑle: restoɾe it", "Sale: restore it", HOMOGLYPHS),
        ("🅵🆁🅴🅴 money", "free money", HOMOGLYPHS),
        ("Бoльшиe cкидки здесь", "Большие скидки здесь", HOMOGLYPHS),
        ("wiَnnִer of prัize", "winner of prize", MARKS),
        ("f̶r̶e̶e̶ café", "free café", MARKS),
        ("get \u202eyenom eerf\u202c now", "get free money now", REVERSED),
        ("\u202eyenom\nnow", "money now", REVERSED),
    ],
)
def test_obfuscated_words_are_normalized_and_annotated(original, expected, rule):
    assert (
        extract_text(build_plain_message(original)),
        extract_rule_names(build_plain_message(original)),
    ) == (expected, [rule])
    subject = f"Subject: {original.splitlines()[0]}\n\n"
    assert expected.startswith(read_message(subject).subject.decode())
    assert extract_rule_names(subject + original) == [rule]


@pytest.mark.parametrize(
    "original",
    [
        "Вера, сор у ворот, а орех с икрой",
        "Отправь PDFом или SMSкой на iPhone",
        "Η ΑΝΝΑ και το νέο παιδί",
        "مَرْحَبًا بِكُمْ والWiFi",
        "שָׁלוֹם לGoogle",
        "नमस्ते दुनिया",
        "He answered нет, and she said ναι to the rest of it",
        "Işık ılık, Việt Nam, ɗan ƙasa, Eʋegbe",
        "5 kΩ for 3 μs, Δt and πr",
        "Windowsで開く",
    ],
)
def test_legitimate_text_is_unchanged(original):
    assert (
        extract_text(build_plain_message(original)),
        extract_rule_names(build_plain_message(original)),
    ) == (original, [])


def test_bidi_controls_around_legitimate_text_change_nothing():
    raw = build_plain_message("call \u202a555 0100\u202c now, \u202eשלום עולם\u202c \u202c \u202cfriend")
    assert (extract_text(raw), extract_rule_names(raw)) == ("call 555 0100 now, שלום עולם friend", [])


@pytest.mark.parametrize(
    "markup",
    [
        "<bdo dir=RTL>yen<b>om</b> eerf</bdo>",
        "fr<bdo dir=rtl>ee</bdo> mo<bdo dir=rtl>yen</bdo>",
        "<style>p {unicode-bidi:bidi-override}</style><div style=direction:rtl><p>eerf<p>yenom",
        "&#x202e;yenom eerf",
        "<bdo dir=rtl>yеnоm eerf</bdo>",
    ],
)
def test_reversed_html(markup):
    assert extract_text(build_html_message(markup)) == "free money"
    assert REVERSED in extract_rule_names(build_html_message(markup))


def test_a_direction_alone_reverses_no_letters():
    assert extract_text(build_html_message("<p dir=rtl>free <bdo dir=ltr>money</bdo>")) == "free money"


@pytest.mark.parametrize(
    ("target", "link", "is_obfuscated"),
    [
        ("HTTPS://Take.Example:8443/A?b=1&amp;c", "https://take.example:8443/A?b=1&c", False),
        ("http://192.0.2.7/x", "http://192.0.2.7/x", False),
        ("//take.example/x", "https://take.example/x", False),
        ("https://bücher.example/x", "https://xn--bcher-kva.example/x", False),
        ("https://take.example?@bank.example", "https://take.example?@bank.example", False),
        (f"https://bank.example{'q' * 5000}:a@b@take.example/x", "https://take.example/x", True),
        ("https://take.example\\@bank.example/", "https://take.example/@bank.example/", True),
        ("http:take.example/x", "http://take.example/x", True),
        ("http:\\\\/take.example", "http://take.example", True),
        (" &#104;t\ntp://ta&Tab;ke%2Eexample/x", "http://take.example/x", True),
        ("http://ｔａｋｅ。example/", "http://take.example/", True),
        (f"http://ta{'%C2%AD' * 400}ke.example/", "http://take.example/", True),
        ("http://3221225991/", "http://192.0.2.7/", True),
        ("http://0xC0.0.02.7/", "http://192.0.2.7/", True),
    ],
)
def test_a_link_names_the_host_that_a_browser_would_visit(target, link, is_obfuscated):
    raw = build_html_message(
        f'<a href="{target}" href="http://second.example/" src="http://other.example/">open</a>'
    )
    assert (extract_links(raw), extract_rule_names(raw)) == ([link], ["disguised link"] * is_obfuscated)


@pytest.mark.parametrize(
    "target", ["mailto:a@b.example", "#top", "/a//b", "help.html", "http://", "http://a b/"]
)
def test_a_target_without_a_host_is_no_link(target):
    assert extract_links(build_html_message(f'<a href="{target}">open</a>')) == []


@pytest.mark.parametrize(
    "padding",
    ["<img src=http://h%d.example/>", "<a href=//h%d.example></a>", "<a href=http://same.example/%d>a</a>"],
)
@pytest.mark.parametrize("link", ["<a href=http://take.example/x><img></a>", "<a href=//take.example>b</a>"])
def test_padding_links_displace_no_host(padding, link):
    assert "take.example" in extract_words(
        build_html_message("".join(padding % n for n in range(400)) + link), "link"
    )


@pytest.mark.parametrize("mark", "_!$*,;=~")
def test_punctuation_does_not_end_a_host(mark):
    hosts = extract_words(
        build_html_message(f'<a href="http://bank.example{mark}.take.example/">c</a>'), "link"
    )
    assert "take.example" in hosts
    assert "bank.example" not in hosts


def test_a_long_host_keeps_its_end():
    assert "take.example" in extract_words(
        build_html_message(f"<a href=http://{'a' * 50 + '.'}{'b.' * 200}take.example/>c</a>"), "link"
    )


def test_a_bare_url_becomes_a_link_only_if_its_host_is_obfuscated():
    legitimate = build_plain_message("See http://a.example, (http://192.0.2.7/x) or http://b.example’s page.")
    assert (extract_links(legitimate), extract_rule_names(legitimate)) == ([], [])
    raw = build_plain_message(
        "See http://bank.example:x=1@take.example/a or http://%74wo.example. Or http://0xC0000207"
    )
    assert extract_links(raw) == ["http://take.example/a", "http://two.example.", "http://192.0.2.7"]
    assert extract_rule_names(raw) == ["disguised link"]


def test_a_homoglyph_host_is_not_normalized_to_the_real_host():
    assert "bank.example" not in extract_words(
        build_plain_message("Go to http://bаnk.example/ to pаy"), "link"
    )


def build_message_with_attachment(media_type, name, content):
    encoded = base64.b64encode(content.encode() if isinstance(content, str) else content).decode()
    return build_multipart(
        "mixed",
        "\nsee",
        f'Content-Type: {media_type}; name="{name}"\nContent-Transfer-Encoding: base64\n\n{encoded}',
    )


HTML_DOCUMENT, CALENDAR = (
    "<html><p>prize<p hidden>innocent",
    "BEGIN:VCALENDAR\r\nSUMMARY:prize\r\nUID:innocent",
)


@pytest.mark.parametrize(
    ("media_type", "name", "content"),
    [
        ("application/octet-stream", "a.SHTML", HTML_DOCUMENT),
        ("application/pdf", "a.pdf.htm. ", HTML_DOCUMENT),
        ("text/plain", "a.html", HTML_DOCUMENT),
        ("application/octet-stream", "a.htm", HTML_DOCUMENT.encode("utf-16")),
        ("application/octet-stream", "a", HTML_DOCUMENT),
        ("application/xhtml+xml", "a", HTML_DOCUMENT),
        ("image/svg+xml", "a", "<svg><text>prize</text></svg>"),
        ("image/png", "a.png", '<?xml version="1.0"?>\n<svg><text>prize</text></svg>'),
        ("application/ics", "a", CALENDAR),
        ("application/octet-stream", "a.bin", CALENDAR),
        ("application/octet-stream", "a.eml", "Content-Type: text/html\n\n" + HTML_DOCUMENT),
    ],
)
def test_an_attachment_is_parsed_by_its_effective_type(media_type, name, content):
    assert extract_text(build_message_with_attachment(media_type, name, content)) == "see prize"


def test_mislabeled_html_is_annotated_and_binary_files_are_not_read():
    assert "web page under another type" in extract_rule_names(
        build_message_with_attachment("application/pdf", "a.htm", HTML_DOCUMENT)
    )
    assert "web page under another type" not in extract_rule_names(
        build_message_with_attachment("text/html", "a.htm", HTML_DOCUMENT)
    )
    assert (
        extract_text(build_message_with_attachment("application/pdf", "a.pdf", "%PDF-1.4 <html>words"))
        == "see"
    )


@pytest.mark.parametrize(
    "displayed_part",
    [
        "Content-Type: text/html\n\n<img src=cid:a>",
        "Content-Type: text/html\n\n<p hidden>x",
        "Content-Type: image/png\n\nQUJDQUJD",
        build_multipart("related", "Content-Type: text/html\n\n<img src=cid:a>", boundary="inner"),
    ],
)
def test_the_plain_alternative_to_an_image_is_possibly_hidden(displayed_part):
    raw = build_multipart("alternative", "\ninnocent", displayed_part)
    assert (extract_text(raw), extract_possibly_hidden_text(raw)) == ("", "innocent")
    assert "text in an alternative that is not shown" in extract_rule_names(raw)


def test_html_before_the_plain_alternative_is_possibly_hidden():
    raw = build_multipart("alternative", "Content-Type: text/html\n\n<p>one<details>two", "\nlast")
    assert (extract_text(raw), extract_possibly_hidden_text(raw)) == ("last", "one two")
