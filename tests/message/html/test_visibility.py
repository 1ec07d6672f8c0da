"""Whether a browser shows the text at `%s`. All the documents here were written by a language model."""

import pytest

from milter_nb.message import limits
from tests.support.reading import (
    build_html_message,
    extract_possibly_hidden_text,
    extract_rule_names,
    extract_text,
)


def build_styled_divs(*styles):
    return [f'<div style="{style}">%s</div>' for style in styles]


def build_document(css, body="<p class=x>%s</p>"):
    return f"<!DOCTYPE html><style>{css}</style>{body}"


HIDDEN = [
    '<div style="display:none">%s</div>',
    "<div style='DISPLAY : none !important'><div>%s</div> more</div>",
    "<span hidden>%s</span>",
    '<p style="visibility:hidden">%s</p>',
    '<p style="opacity:0.0">%s</p>',
    '<span style="font-size:0">%s</span>',
    '<span style="font-size:0.5px"><b style="font-size:2em">%s</b></span>',
    '<font color="#FFFFFF">%s</font>',
    "<font color=white>%s</font>",
    '<span style="color:rgb(254, 255, 253)">%s</span>',
    '<span style="color:transparent">%s</span>',
    '<span style="color:rgba(0,0,0,0)">%s</span>',
    '<table bgcolor="#123456"><tr><td style="color:#123456">%s</td></tr></table>',
    '<div style="max-height:0;overflow:hidden">%s</div>',
    '<style>p {margin:0} .a, .x {display:none}</style><div class="b x">%s</div>',
    "<style>@import url(a); /* c */ .x {display:/**/none} .x {margin:0}</style><p class=x>%s</p>",
    "<style><!-- div#x {color:#fff} --></style><div id=x>%s</div>",
    *build_styled_divs(
        "display:table-column-group",
        "display:none;display:nonesuch",
        "display:none!important;display:block",
        r"d\69splay:n\6f ne",
        "display&#58;none",
        "font-family:'a;b';display:none",
        "background:url(it's);display:none",
        "font:0/0 a",
        "font:bold 0.01in serif",
        "font-size:1e-1px",
        "font-size:0.001vw",
        "opacity:1%%",
        "opacity:-1",
        "filter:opacity(0)",
        "transform:scale(0)",
        "clip-path:inset(50%%)",
        "clip-path:circle(0)",
        "position:absolute;clip:rect(0,0,0,0)",
        "content-visibility:hidden",
        "width:1px;height:1px;overflow:hidden",
        "height:0;overflow-y:clip",
        "color:hsl(0 0%% 100%%)",
        "color:#0000",
        "color:rgb(0 0 0 / 0%%)",
        "color:mintcream",
        "color:teal;background:hsl(180,100%%,25%%)",
        "color:#fff;background:#fff8",
    ),
    '<font color="#fffffffff">%s</font>',
    '<div style="opacity:.2"><div style="opacity:.2">%s</div></div>',
    '<span style="float:left;width:0;overflow:hidden">%s</span>',
    "<dialog>%s</dialog>",
    "<span hidden><div></span>%s</div></span>",
    "<div hidden><table><td></div>%s</table></div>",
    '<svg><text display="none">%s</text></svg>',
    "<style>.X {display:none}</style><p class=x>%s</p>",
    "<p class=x>%s</p><style>.x {display:none}</style>",
    build_document("P {display:none}"),
    build_document(".x {display:none} p {display:block}"),
    build_document("p {display:none!important}", "<p style=display:block>%s</p>"),
    build_document(".x {display:none} .y {display:block} @media (max-width:600px) {.z {display:block}}"),
    build_document(".x {display:none} .x:hover {display:block} @media print {.x {display:block}}"),
    build_document("@media screen and (min-width:1px) {.x {display:none}}"),
    build_document("@media not print {.x {display:none}}"),
    build_document('@font-face {font-family:a} .y {content:"}"} .x {display:none}'),
    build_document(
        "html > body .a > * b.c.d {display:none}", "<div class=a><p><i><b class='d c'>%s</b></i></p></div>"
    ),
    build_document(".a > b i {display:none}", "<p class=a><b><u><b><i>%s</i></b></u></b></p>"),
    build_document("table > tbody > tr > td {display:none}", "<table><tr><td>%s</table>"),
    build_document('[data-a="b"] {display:none}', "<p data-a=b>%s</p>"),
    build_document("p:not(.y) {display:none}"),
    build_document("i:nth-child(2) {display:none}", "<p><i></i><i>%s</i></p>"),
    build_document(r".a\:b {display:none}", "<p class=a:b>%s</p>"),
    build_document(".x {display:none}", "<p class='a b c d e f g h x'>%s</p>"),
    build_document("".join(f".n{n} {{color:red}}" for n in range(300)) + ".x {display:none}"),
    build_document("a {color:#fff}", "<a href=#>%s</a>"),
]

VISIBLE = [
    '<div style="font-size:0"><div style="font-size:14px">%s</div></div>',
    '<div style="visibility:hidden"><b style="visibility:visible">%s</b></div>',
    '<table><td bgcolor="navy"><font color="white">%s</font></td>',
    '<td style="background-color:teal;color:#fff">%s</td>',
    '<div style="height:0">%s</div>',
    '<img hidden src="a.png">%s',
    '<p style="display:none"><p>%s',
    '<p><span style="display:none"><div>%s',
    '<table><td style="display:none"><tr><td>%s',
    "<div hidden>" + "<b>" * 40 + "</div>%s",
    '<p style="visibility:revert !important">%s',
    '<p style="display:none;display:block">%s',
    '<p style="color:red" style="display:none">%s',
    '<p style="left:-9999px">%s',
    '<span style="height:0;overflow:hidden">%s',
    "<div bgcolor=black>%s",
    '<p style="background:rgba(0,0,0,.1)">%s',
    '<p style="background:none #000;color:#fff">%s',
    '<p style="font-size:0"><font size=3>%s',
    '<style>body {background:#000}</style><p style="color:#fff">%s',
    '<style>td p {font-size:14px}</style><td style="font-size:0"><p>%s',
    '<style>.x {display:none}</style><p class=x style="display:block">%s',
    "<style>.x {display:none} @media screen {.x {display:block}}</style><p class=x>%s",
    "<style>/* c */ .x {background:#06c} .x {color:#fff}</style><p class=x>%s",
    '<style>@media (max-width:9px) {.a {color:red} .x {display:none}}</style><p class="x">%s</p>',
    *build_styled_divs(
        "display:nonesuch",
        "display:no/**/ne",
        "display:none x",
        "display:'none'",
        "visibility:hiddenish",
        "font-size:1pc",
        "font-size:.2in",
        "font-size:0foo",
        "font-size:-1px",
        "font:0",
        "font:700 12px serif",
        "opacity:0px",
        "opacity:0;opacity:1e0",
        "font-family:'a;display:none;'",
        "/* display:none; */",
        "display:none!importantish",
        "color:#ffffg0",
        "color:#fff;color:initial",
        "color:white;background:linear-gradient(to left,navy,blue)",
        "clip:rect(0,0,0,0)",
        "clip-path:inset(0)",
        "transform:scale(1.1) translate(2px,3px)",
        "height:0;height:auto;overflow:hidden",
        "width:calc(100%% - 2px)",
        "margin:0 auto -20px",
        "mso-hide:all",
        "filter:alpha(opacity=100)",
    ),
    "<p hidden style=display:block>%s",
    "<font color=white><a href=#>%s</a></font>",
    "<font color=white><button>%s</button></font>",
    "<dialog open>%s</dialog>",
    "<!-- <style>p {display:none}</style> --><p>%s",
    "<p title='<style>p {display:none}</style>'>%s",
    "<style media=print>p {display:none}</style><p>%s",
    "<style type=text/plain>p {display:none}</style><p>%s",
    "<body bgcolor=black text=white>%s",
    "<html style=background:black><font color=white>%s",
    build_document(".X {display:none}"),
    build_document(
        "span.x, .x.y, #x, div .x, .x > p, .x[a], p:not(.x), p:nth-child(2), h1 + p {display:none}"
    ),
    build_document("body > .x {display:none}", "<div><p class=x>%s</p></div>"),
    build_document(".x {display:none} .x {display:block}"),
    build_document("p.x {display:block} .x {display:none}"),
    build_document(".b {display:none} .a {display:block}", "<p class='a b'>%s"),
    build_document("#i {display:block} p.x.x.x {display:none}", "<p id=i class=x>%s"),
    build_document(".x {display:block!important}", "<p class=x style=display:none>%s"),
    build_document(".x:hover, .x::before, .x::-webkit-scrollbar {display:none}"),
    build_document("@media print, speech {.x {display:none}} @keyframes a {p {opacity:0}}"),
    build_document(
        "@media (max-width:600px) {.x {display:none}} @media (min-width:9999px) {.x {display:none}}"
    ),
    build_document("@media (prefers-color-scheme:dark) {.x {color:#fff}}"),
    build_document("/* .x {display:none} */ .y {content:'} .x {display:none}'}"),
]

POSSIBLY_HIDDEN = [
    *build_styled_divs(
        "position:absolute;left:-9999px",
        "text-indent:-999em",
        "margin:0 0 0 -9999px",
        "transform:translateX(-200%%)",
        "transform:rotateY(90deg)",
        "clip-path:polygon(0 0,0 0)",
        "filter:blur(20px)",
        "font-size:3px",
        "font-size:5%%",
        "color:#f5f5f5",
        "--a:none;display:var(--a)",
        "font-size:calc(1px - 1px)",
        "color:oklch(1 0 0)",
        "color:#fff;background:url(a.png)",
        "color:#fff;text-shadow:0 0 1px #000",
        "height:0;overflow:hidden;padding-bottom:50%%",
        "display:none;all:initial",
        "opacity:0;animation:a 1s forwards",
        "letter-spacing:-1em",
        "position:absolute;color:#fff",
        "color:#fff;filter:invert(1)",
        "color:#fff;box-shadow:inset 0 0 0 99px #000",
        "color:#fff;mix-blend-mode:difference",
        "-webkit-text-fill-color:#000;color:#fff",
        "-webkit-text-fill-color:#fff;color:#000",
        "background:currentColor",
        "font-size:1px;zoom:16",
        "font-size:1px;transform:scale(16)",
        "zoom:calc(0.001)",
    ),
    "<details>%s</details>",
    "<video>%s</video>",
    "<table hidden>%s</table>",
    "<td hidden>%s</td>",
    "<div style=font-size:0><table><td>%s</table></div>",
    "<svg><text fill=white>%s</text></svg>",
    build_document(".x {display:none} @media (max-width:600px) {.x {display:block}}"),
    build_document("@media (min-width:900px) {.x {display:none}}"),
    build_document("@supports (display:grid) {.x {color:#fff}} @supports (a:b) {.x {color:#000}}"),
    build_document("p:last-child {display:none}"),
    build_document("h1 + p {display:none}", "<h1></h1><p>%s</p>"),
    build_document("[class^=x] {display:none}"),
    build_document(".x, b:bogus {display:none}"),
    build_document("a {}; .x {display:none}"),
    build_document("body {.x {display:none}}"),
]


@pytest.mark.parametrize("document", HIDDEN)
def test_hidden_text_is_dropped_and_annotated(document):
    message = build_html_message(f"{document % 'innocent'} after")
    assert (extract_text(message), extract_possibly_hidden_text(message), extract_rule_names(message)) == (
        "after",
        "",
        ["hidden text"],
    )


@pytest.mark.parametrize("document", VISIBLE)
def test_visible_text_is_not_classified_as_hidden(document):
    message = build_html_message(document % "shown")
    assert (extract_text(message), extract_possibly_hidden_text(message), extract_rule_names(message)) == (
        "shown",
        "",
        [],
    )


@pytest.mark.parametrize("document", POSSIBLY_HIDDEN)
def test_possibly_hidden_text_is_extracted_separately(document):
    message = build_html_message(f"{document % 'perhaps'} after")
    assert (extract_text(message), extract_possibly_hidden_text(message), extract_rule_names(message)) == (
        "after",
        "perhaps",
        ["doubtful text"],
    )


def test_possibly_hidden_text_is_deduplicated_and_truncated():
    message = build_html_message(f"<details>{'<p>some filler' * 2000} <p>lottery <p>{'more filler ' * 2000}")
    assert set(extract_possibly_hidden_text(message).split()) == {"some", "filler", "lottery", "more"}
    varied_message = build_html_message("<details>" + " ".join(f"é{number}" for number in range(5000)))
    assert (
        limits.MAX_POSSIBLY_HIDDEN_BYTES // 2
        < len(extract_possibly_hidden_text(varied_message).encode())
        <= limits.MAX_POSSIBLY_HIDDEN_BYTES
    )


def test_the_rules_of_one_part_do_not_style_the_next():
    assert extract_text(build_html_message(build_document("p {display:none}") % "innocent")) == ""
    assert extract_text(build_html_message("<style>b {color:red}</style><p>shown")) == "shown"


def test_the_style_cache_hits_only_for_identical_attributes():
    document = "".join(f'<p style="opacity:{opacity};border:none none">w{opacity}</p>' for opacity in "0110")
    assert extract_text(build_html_message(document)) == "w1 w1"
