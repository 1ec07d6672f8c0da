"""Links that wrap another URL, and the cost of unwrapping them."""

import base64
import tracemalloc
from urllib.parse import quote

import pytest

from milter_nb.message import limits, redirectors
from tests.message.test_limits import (
    MAX_CALLS_PER_BYTE,
    MAX_MEMORY_PER_BYTE,
    SCALE,
    SIZE,
    read_and_count_calls,
)
from tests.support.reading import (
    build_html_message,
    extract_links,
    extract_rule_names,
    extract_text,
    extract_words,
    read_message,
    warm_up,
)

HOST = "final-host.example"
URL = f"https://{HOST}/sign?id=1&step=2"
TRACKER = "https://track.example/c"


def escape_url(url):
    return quote(url, safe="")


def encode_base64(text):
    return base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")


def build_anchor(url):
    return f'<a href="{url}">a</a>'


def wrap_url(url, layer_count):
    for layer in range(layer_count):
        url = f"https://layer{layer}.example/?a=1&to={escape_url(url)}"
    return url


WRAPPED_LINKS = {
    "plain parameter": f"{TRACKER}?to={URL}",
    "no path": f"https://track.example?to={URL}",
    "encoded parameter": f"{TRACKER}?a=1&to={escape_url(URL)}&b=2",
    "encoded three times": f"{TRACKER}?to={escape_url(escape_url(escape_url(URL)))}",
    "slashes encoded twice": f"{TRACKER}?to=https:%252F%252F{HOST}",
    "every byte encoded": f"{TRACKER}?to=" + "".join(f"%{byte:02x}" for byte in URL.encode()),
    "uppercase": f"{TRACKER}?to={URL.upper()}",
    "entities": f"{TRACKER}?a=1&amp;to=&#104;ttps&colon;&#x2f;&#47;{HOST}",
    "entity without a semicolon": f"{TRACKER}?a=1&copy=https://final-host&shy.example",
    "fragment": f"{TRACKER}#{URL}",
    "whole query": f"{TRACKER}?{URL}",
    "path": f"{TRACKER}/L0/https:%2F%2F{HOST}%2Fa/1/0100",
    "scheme-relative": f"{TRACKER}?to=//{HOST}/a",
    "www": f"{TRACKER}?to=www.{HOST}",
    "user name": f"{TRACKER}?to={escape_url(f'https://bank.example;a@{HOST}/')}",
    "wrapper with a user name": f"https://bank.example@track.example/{'a' * 200}?to={URL}",
    "after a decoy": f"{TRACKER}?ref=https://decoy.example/&to={URL}",
    "long wrapper": f"{TRACKER}?pad={'a' * 5000}&to={escape_url(URL)}",
    "eight layers": wrap_url(URL, 8),
    "google": f"https://www.google.co.uk/url?sa=t&q=&url={escape_url(URL)}",
    "google without a scheme": f"https://www.google.com/url?sa=t&q={HOST}/a",
    "google after decoys": "https://google.com/url?"
    + "".join(f"a=http://d{index}.example&" for index in range(40))
    + f"q={URL}",
    "google to amp": f"https://www.google.com/url?q=amp/s/{HOST}/a",
    "google to absolute amp": f"https://www.google.com/url?q=/amp/s/{HOST}/a",
    "amp viewer": f"https://www.google.com/amp/s/{HOST}/a",
    "amp viewer without tls": f"https://google.de/amp/{HOST}",
    "amp cache": f"https://final--host-example.cdn.ampproject.org/c/s/{HOST}/a",
    "translate host": "https://final--host-example.translate.goog",
    "translate host prefix": "https://host-example.translate.goog/a?_x_tr_hp=final--",
    "translate parameter": f"https://translate.google.com/translate?sl=auto&u={HOST}",
    "bing": f"https://www.bing.com/ck/a?!&&p=12ab&u=a1{encode_base64(URL)}&ntb=1",
    "yahoo": f"https://r.search.yahoo.com/_ylt=A/RV=2/RU={escape_url(f'https://{HOST}')}/RK=2/RS=a-",
    "youtube": f"https://www.youtube.com/redirect?event=a&q={HOST}",
    "safe links": f"https://eur01.safelinks.protection.outlook.com/?url={escape_url(URL)}&data=05%7C01",
    "url defense 1": f"https://urldefense.proofpoint.com/v1/url?u={escape_url(URL)}&k=a",
    "url defense 2": "https://urldefense.proofpoint.com/v2/url?u=https-3A__final-2Dhost.example_a&d=Dw",
    "url defense 3": f"https://urldefense.com/v3/__https://{HOST}__;!!a!b$",
    "url defense 3 with one slash": f"https://urldefense.com/v3/__https:/{HOST}/a__;!!a!b$",
    "url defense 3 with tokens": "https://urldefense.us/v3/__https://final*h**At.example/__;LW9z!!a$",
    "base64 parameter": f"{TRACKER}?r={encode_base64(URL)}",
    "base64 path segment": f"{TRACKER}/{encode_base64(f'https://{HOST}')}/abcd",
    "base64 of an encoded url": f"{TRACKER}?r={encode_base64(escape_url(URL))}",
    **{
        f"base64 json at offset {offset}": f"{TRACKER}?p="
        + encode_base64(f'{{"{"k" * offset}":"https:\\/\\/{HOST}","a":1}}')
        for offset in range(3)
    },
    "mixed layers": "https://a.safelinks.protection.outlook.com/?url="
    + escape_url(f"https://bing.com/ck/a?u=a1{encode_base64(f'https://google.com/amp/s/{HOST}')}"),
}


@pytest.mark.parametrize("name", WRAPPED_LINKS)
@pytest.mark.parametrize("template", [build_html_message(build_anchor("%s")), "\nOpen (%s)."])
def test_the_final_host_is_a_link_feature(name, template):
    raw = template % WRAPPED_LINKS[name]
    assert HOST in extract_words(raw, "link")
    assert "redirected link" in extract_rule_names(raw)


def test_every_wrapper_is_a_link_feature_too():
    hosts = extract_words(build_html_message(build_anchor(wrap_url(URL, 2))), "link")
    assert hosts == {"layer1.example", "layer0.example", HOST, "example"}


@pytest.mark.parametrize(
    "html",
    [
        f'<form action="{TRACKER}?to={URL}">',
        f'<area href="{TRACKER}?to={URL}">',
        f'<a href="{TRACKER}?to={URL}"><img src=cid:a></a>',
        build_anchor(f"{TRACKER}?to=ht\ntps://{HOST}"),
        build_anchor(f"//track.example/{'a' * 200}?to={URL}"),
    ],
)
def test_other_forms_of_link_are_unwrapped(html):
    assert "redirected link" in extract_rule_names(build_html_message(html))
    assert HOST in extract_words(build_html_message(html), "link")


@pytest.mark.parametrize(
    "html",
    [
        build_anchor(f"{TRACKER}?next=https://track.example/home"),
        build_anchor(f"{TRACKER}?q={HOST}&url=index.html"),
        build_anchor(f"https://www.google.com/search?q={HOST}&url=1"),
        build_anchor(f"{TRACKER}/amp/s/{HOST}"),
        build_anchor(f"{TRACKER}/docs/http:basics"),
        f'<img src="{TRACKER}?url={URL}">',
        f'<a hidden href="{TRACKER}?url={URL}">Open</a>shown',
    ],
)
def test_a_link_that_leads_to_no_other_host_is_not_a_redirect(html):
    raw = build_html_message(html)
    assert len(extract_links(raw)) == 1
    assert "redirected link" not in extract_rule_names(raw)


@pytest.mark.parametrize(
    "filler",
    [
        '<a href="https://f{0}.example/">a</a>',
        '<a href="https://track.example/?to=https://filler.example/">a</a>',
        '<a href="https://track.example/?to=https://f{0}.example/"></a>',
        '<area href="https://track.example/?to=https://' + ("a" * 60 + ".") * 4 + 'f{0}.example/">',
    ],
)
def test_filler_links_do_not_displace_the_final_host(filler):
    html = "".join(map(filler.format, range(3000))) + build_anchor(f"{TRACKER}?to={URL}")
    assert f"https://{HOST}/" in extract_links(build_html_message(html))


def test_an_exhausted_budget_still_allows_some_unwrapping(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STEPS", 0)
    assert f"https://{HOST}/" in extract_links(build_html_message(build_anchor(wrap_url(URL, 3))))


def test_too_many_layers_exceed_the_work_limit():
    assert read_message("\n" + wrap_url(URL, redirectors.MAX_WRAPPED_URLS)).limit is None
    assert read_message("\n" + wrap_url(URL, redirectors.MAX_WRAPPED_URLS + 1)).limit == "work"


def test_a_very_long_character_reference_is_decoded():
    html = build_anchor(f"&#{'0' * 5000}104;ttps://{HOST}/&#{'9' * 5000};")
    assert HOST in extract_words(build_html_message(html), "link")


# Each `{0}` is the index of the link, which makes the links distinct.
COSTLY_LINKS = {
    "short wrappers": "http://a.example/?u=http://b{0}.example",
    "layers": "http://a.example/{0}" + "/http://b.example" * 1500,
    "parameters": "http://a.example/?{0}" + "&%25" * 7000,
    "schemes without a host": "http://a.example/?{0}" + "&http:" * 5000,
    "percent-encoding": "http://a.example/?{0}=" + "%2525252525" * 2500,
    "entities": "http://a.example/?{0}=" + "&#104;" * 5000,
    "base64": "http://a.example/?{0}" + "&aHR0c" * 5000,
    "base64 urls": "http://a.example/?{0}=" + encode_base64("http:a " * 3000),
    "url defense tokens": "https://urldefense.com/v3/__http://a.example/{0}" + "*a" * 15000 + "__;QUJD",
    "translate parameters": "https://a{0}.translate.goog/?" + "a&" * 15000,
    "amp segments": "https://a.cdn.ampproject.org/" + "c/" * 15000 + "{0}",
    "international hosts": "http://a.example/?{0}" + ("&u=http://" + "漢字" * 300 + ".example") * 15,
}


@pytest.mark.parametrize("name", COSTLY_LINKS)
def test_work_and_memory_are_bounded(name, monkeypatch):
    warm_up()
    monkeypatch.setattr(limits, "MAX_STEPS", limits.MAX_STEPS // SCALE)
    anchor = build_anchor(COSTLY_LINKS[name])
    html = "".join(map(anchor.format, range(SIZE // len(anchor.encode()) + 1)))
    raw = build_html_message(html + "<p>needle").encode()
    tracemalloc.start()
    try:
        calls = read_and_count_calls(raw)[1]
        assert tracemalloc.get_traced_memory()[1] < MAX_MEMORY_PER_BYTE * len(raw)
    finally:
        tracemalloc.stop()
    assert calls < MAX_CALLS_PER_BYTE * len(raw)
    assert extract_text(raw).endswith("needle")
