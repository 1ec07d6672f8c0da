"""Structural features, which users see as the fields `fact` and `fact-pair`."""

import pytest

from milter_nb.features.extractor import FEATURE_CONFIGS, Extractor
from milter_nb.message.excerpt import POSSIBLY_HIDDEN_PREFIX, Excerpt, join_sections
from tests.support.reading import extract_features, extract_words, read_message

FROM = "From: Lamp Shop <news@mail.lamp-shop.co.uk>\n"
HTML = FROM + "Content-Type: text/html\n\n"


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        (FROM + "Return-Path: <NEWS@mail.lamp-shop.co.uk>\n\n", "Return-Path is the sender"),
        (FROM + "Return-Path: <>\n\n", "Return-Path has no address"),
        (FROM + "Reply-To: help@lamp-shop.co.uk\n\n", "Reply-To is at From's domain"),
        (FROM + "Reply-To: help@other.co.uk\n\n", "Reply-To is at another domain"),
        (FROM + "Reply-To: help@mylamp-shop.co.uk\n\n", "Reply-To is at another domain"),
        (FROM + "Message-ID: <1@a.b.lamp-shop.co.uk>\n\n", "Message-ID is at From's domain"),
        (FROM + "\n", "Sender is absent"),
        (FROM + "To: Kim <kim@example.org>\n\n", "To has a name"),
        (FROM + "To: <kim@example.org>\n\n", "To is a bare address"),
        (FROM + "\n", "From's subdomains: 1"),
        (FROM + "\n", "From's domain has 9 to 12 letters"),
        (FROM + "\n", "has hyphen in From's domain"),
        (FROM + "\n", "From's domain ends in .uk"),
        (FROM + "\n", "From's name is in its domain"),
        ("From: =?utf-8?q?Kim_L=C3=B6w?= <kim7@example.org>\n\n", "From's name is before its @"),
        ("From: Your Bank <x@example.org>\n\n", "From's name is not in its address"),
        ("From: kim@example.org\n\n", "From has no name"),
        ("From: nobody\n\n", "From has no domain"),
        (FROM + "\nWelcome to LAMP-SHOP", "has mention of From's domain in the text"),
        (HTML + "<a href=https://www.lamp-shop.co.uk/a>a</a>", "all links go to From's domain"),
        (HTML + "<a href=https://lamp-shop.co.uk.lure.test/>a</a>", "no links go to From's domain"),
        (FROM + "\nhttp://a.one.test http://b.one.test http://two.test", "link domains: 2"),
        (HTML, "layout is text/html"),
        (FROM + "In-Reply-To: <1@example.org>\nSubject: RE: lamps\n\n", "a reply with Re:"),
        (FROM + "Subject: Re: lamps\n\n", "Re: but cites no message"),
        (FROM + "Subject: Wow!!\n\nWow!", "exclamation marks: over 2"),
    ],
)
def test_structural_feature_values(raw, expected):
    assert expected in extract_words(raw, "fact")


def test_text_without_headers_has_no_structural_features():
    assert {field for field, _ in extract_features("\nSee http://example.com") if "fact" in field} == set()


@pytest.mark.parametrize("model", FEATURE_CONFIGS)
def test_every_model_has_structural_features_and_only_fused_has_pairs(model):
    names = Extractor(FEATURE_CONFIGS[model], ()).extract_with_names(read_message(HTML).excerpt)[2]
    assert {name for field, name in names if field == "fact"} == extract_words(HTML, "fact")
    assert any(field == "fact-pair" for field, _ in names) == (model == "fused")


def test_data_that_older_excerpts_lack_changes_no_structural_feature():
    """Otherwise the model of an upgraded site would learn the age of a training example."""
    old = Excerpt(FROM.encode(), b"Lamps", b"Buy", b"<a>", b"https://lamp-shop.co.uk/abcdefg\n" * 32)
    new = old._replace(
        links=old.links + b"https://other.test/\n",
        annotations=b"rule disguised link\n" + POSSIBLY_HIDDEN_PREFIX + b"attachment from-name x",
    )

    def extract_structural_features(excerpt):
        names = Extractor(FEATURE_CONFIGS["fused"], ()).extract_with_names(join_sections(*excerpt))[2]
        return {name for name in names if name.field.startswith("fact")}

    assert extract_structural_features(old) == extract_structural_features(new)
