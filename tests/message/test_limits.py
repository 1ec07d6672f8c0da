"""Bounds on the cost of parsing a message, measured in calls and bytes instead of time.

Sizes and limits are scaled down together. With compiled kernels, only the Python calls around them are
counted. Under NUMBA_DISABLE_JIT=1, every byte that a kernel reads counts as a call too.
"""

import sys
import tracemalloc

import pytest

from milter_nb.message import limits
from milter_nb.message.excerpt import split_sections
from milter_nb.native.jit import IS_JIT_DISABLED
from tests.support.hostile import COSTLY, build_nested_multiparts
from tests.support.reading import (
    build_html_message,
    build_multipart,
    extract_possibly_hidden_text,
    extract_rule_names,
    extract_text,
    read_message,
    warm_up,
)

SCALE = 5000 if IS_JIT_DISABLED else 10
SIZE = 10_000_000 // SCALE
MAX_CALLS_PER_BYTE = 700 if IS_JIT_DISABLED else 0.2
MAX_MEMORY_PER_BYTE = 8
# In these cases any CSS rule might match any element.
ALL_POSSIBLY_HIDDEN = {"nested rules", "open elements"}


@pytest.fixture
def scaled_limits(monkeypatch):
    warm_up()
    monkeypatch.setattr(limits, "MAX_STEPS", limits.MAX_STEPS // SCALE)
    monkeypatch.setattr(limits, "MAX_TEXT_PARTS", limits.MAX_TEXT_PARTS // 10)


def read_and_count_calls(raw):
    calls = 0

    def count_call(frame, event, argument):
        nonlocal calls
        calls += event in ("call", "c_call")

    sys.setprofile(count_call)
    try:
        return read_message(raw), calls
    finally:
        sys.setprofile(None)


@pytest.mark.usefixtures("scaled_limits")
@pytest.mark.parametrize("name", COSTLY)
def test_work_is_bounded_and_the_text_is_still_read(name):
    raw = COSTLY[name](SIZE)
    message, calls = read_and_count_calls(raw)
    assert calls < MAX_CALLS_PER_BYTE * max(len(raw), SIZE)
    sections = split_sections(message.excerpt)
    assert b"needle" in sections.text + sections.annotations * (name in ALL_POSSIBLY_HIDDEN)


@pytest.mark.usefixtures("scaled_limits")
@pytest.mark.parametrize("name", COSTLY)
def test_memory_is_bounded(name):
    raw = COSTLY[name](SIZE)
    tracemalloc.start()
    try:
        read_message(raw)
        assert tracemalloc.get_traced_memory()[1] < MAX_MEMORY_PER_BYTE * SIZE
    finally:
        tracemalloc.stop()


EXPENSIVE_HTML = build_html_message(
    "<style>" + ".a {color:red}" * 20 + "</style>" + "<br class='a a a'>" * 20
)


def test_all_parts_share_one_budget(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STEPS", 100_000)
    assert read_message(build_multipart("mixed", EXPENSIVE_HTML)).limit is None
    raw = build_multipart("mixed", *[EXPENSIVE_HTML] * 5)
    assert read_message(raw).limit == "work"
    assert "too intricate to read" in extract_rule_names(raw)


def test_an_exhausted_budget_neither_exposes_hidden_text_nor_drops_visible_text(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STEPS", 0)
    raw = EXPENSIVE_HTML + "<p class=a>perhaps<p>shown <b hidden>innocent</b>"
    assert (extract_text(raw), extract_possibly_hidden_text(raw)) == ("shown", "perhaps")
    last_part = build_html_message("<style>.x {display:none}</style><p class=x>innocent<p>shown")
    assert extract_text(build_multipart("mixed", EXPENSIVE_HTML, last_part)) == "shown"


def test_css_rule_overflow_marks_only_matchable_elements_as_possibly_hidden():
    stylesheet = "".join(f".n{number}{{opacity:0}}" for number in range(4200))
    raw = build_html_message(f"<style>{stylesheet}</style><p class=n4199>perhaps<p>shown")
    assert (extract_text(raw), extract_possibly_hidden_text(raw), read_message(raw).limit) == (
        "shown",
        "perhaps",
        "work",
    )


def test_encoded_text_is_found_beyond_the_depth_limit():
    raw = build_nested_multiparts(40).replace(b"\nneedle", b"Content-Transfer-Encoding: base64\n\nbmVlZGxl")
    assert (extract_text(raw), read_message(raw).limit) == ("needle", "depth")
