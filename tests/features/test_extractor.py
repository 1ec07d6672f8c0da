"""Tokenization, rule and phrase features, and the layout of feature indices."""

import unicodedata

import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from milter_nb.features.extractor import FEATURE_CONFIGS, Extractor
from milter_nb.samples import generate_sample_mail
from milter_nb.store.model_file import FORMAT_VERSION
from tests.support.reading import extract_features, extract_words, read_message


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("Running, RUNNING; runs!", {"running", "runs"}),
        ("Ｗｉｄｅ 𝐛𝐨𝐥𝐝 ﬁne Straße", {"wide", "bold", "fine", "strasse"}),
        ("cre\u0300me ze\u200dro so\u00adft", {"crème", "zero", "soft"}),
        ("买laptop电脑", {"买", "laptop", "电", "脑", "电脑"}),
        ("ﾊﾟﾝ屋", {"パ", "ン", "屋", "パン", "ン屋"}),
        ("มาก", {"ม", "า", "ก", "มา", "าก"}),
        ("좋은 아침", {"좋은", "아침"}),
    ],
)
def test_text_is_split_into_normalized_words(body, expected):
    assert extract_words("\n" + body) == expected


@given(st.text(st.characters(categories=["Lu", "Ll"], max_codepoint=0x52F), min_size=1, max_size=9))
def test_case_does_not_change_the_feature_index_of_a_word(word):
    def extract_body_indices(text):
        feature_indices, view_offsets, names = Extractor(
            FEATURE_CONFIGS["multinomial"], ()
        ).extract_with_names(b"\0\0%s\0\0\0\0" % text.encode())
        return [
            index
            for index, name in zip(feature_indices[: view_offsets[0, -1]], names, strict=True)
            if name.field == "body"
        ]

    word = unicodedata.normalize("NFKC", word)
    assert extract_body_indices(word) == extract_body_indices(word.casefold()) != []


@pytest.mark.parametrize(
    ("rule", "matching", "non_matching"),
    [
        ("subject in capitals", "Subject: БОЛЬШАЯ SALE 50%\n\n", "Subject: BIG Sale\n\n"),
        ("FREE in capitals in the subject", "Subject: A FREE gift\n\n", "Subject: Free FREEDOM\n\nFREE"),
        ("body line in capitals", "\nhello\nORDER NOW!\nbye", "\nhello\nORDER now\nOK"),
        ("sender starts with digits", "From: A <12a@example.net>\n\n", "From: 12 <a12@example.net>\n\n"),
        ("sender is all digits", "From: 123@example.net (A)\n\n", "From: 12a@example.net\n\n"),
        ("punctuation over 20%", "\nwin!!! $$$ now", "\nplain words, and more plain words"),
    ],
)
def test_each_rule_matches_only_its_condition(rule, matching, non_matching):
    assert rule in extract_words(matching, "rule")
    assert rule not in extract_words(non_matching, "rule")


def test_phrases_cross_lines_and_can_be_added():
    raw = "Subject: Lamp Oil sale\n\nA UNIVERSITY\ndiploma, and university news"
    assert extract_words(raw, "phrase") == {"university diploma"}
    actual = extract_features(raw, ["lamp oil", "Lamp oil SALE"])
    assert {("phrase", "lamp oil"), ("phrase", "lamp oil sale")} <= actual


def test_markup_and_links():
    raw = (
        "Content-Type: text/html\n\n<FONT color='#FF0000'><a href='http://bank.example@Shop.Example.net/x'>"
        "see https://news.example.org.</a>"
    )
    assert extract_words(raw, "html-tag") == {"font", "a"}
    assert extract_words(raw, "font-colour") == {"ff0000"}
    assert extract_words(raw, "link") == {
        "shop.example.net",
        "example.net",
        "net",
        "news.example.org",
        "example.org",
        "org",
    }


def test_header_words_are_tagged_by_header():
    actual = extract_features("X-Mailer: Quill 2\nFrom: =?utf-8?q?J=C3=BCrgen?= <j@example.net>\n\n")
    assert {
        ("header:x-mailer", "quill 2"),
        ("header-order", "x-mailer from"),
        ("from-name", "jürgen"),
    } <= actual


def test_each_view_lies_within_its_offsets():
    config = FEATURE_CONFIGS["fused"]
    feature_indices, view_offsets = Extractor(config, ()).extract_features(
        read_message("From: 1@example.net\nTo: b\nSubject: ACT NOW\n\nHELLO!").excerpt
    )
    for view in range(config.view_count):
        assert set(feature_indices[view_offsets[0, view] : view_offsets[0, view + 1]] >> config.bits) == {
            view
        }


@pytest.mark.parametrize("model", FEATURE_CONFIGS)
def test_a_batch_gives_each_message_its_own_features(model):
    extractor = Extractor(FEATURE_CONFIGS[model], ())
    excerpts = [
        read_message(raw).excerpt
        for raw in [*generate_sample_mail(True, 9), b"", *generate_sample_mail(False, 9)]
    ]
    feature_indices, view_offsets, *_ = extractor.extract_batch(b"".join(excerpts), len(excerpts))
    batch_indices = [feature_indices[row[0] : row[-1]].tolist() for row in view_offsets]
    for excerpt, expected in zip(excerpts, batch_indices, strict=True):
        feature_indices, view_offsets = extractor.extract_features(excerpt)
        assert feature_indices[: view_offsets[0, -1]].tolist() == expected


def test_a_change_of_features_needs_a_new_model_file_format():
    """Otherwise an upgraded milter would score with weights that belong to other features."""
    excerpt = read_message(
        "From: 1@example.net\nSubject: FREE 电脑\nContent-Type: text/html\n\n<font color=red>Act now: http://example.com"
    ).excerpt
    digest = xxhash.xxh32()
    for config in FEATURE_CONFIGS.values():
        feature_indices, view_offsets = Extractor(config, ()).extract_features(excerpt)
        digest.update(feature_indices[: view_offsets[0, -1]].tobytes())
    assert (FORMAT_VERSION, digest.hexdigest()) == (3, "8fbc253f")
