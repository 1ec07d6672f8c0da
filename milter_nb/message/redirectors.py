"""Extracts the URLs that a link wraps, such as the destination of a redirector, without network access.

Links in HTML and text get here only if they have a marker that `html.redirector_spans` knows.
"""

import binascii
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from milter_nb.message import limits, urls
from milter_nb.message.limits import Budget

MAX_URL_LENGTH = 32 << 10  # Web servers accept no longer request line.
MAX_WRAPPED_URLS = 16  # Per link, in all layers together.
MAX_ENCODING_DEPTH = 5  # Rounds of percent-decoding in one layer.
FREE_STEPS = 2_000_000  # Per message, so that expensive styles cannot prevent unwrapping.
_LAYER_COST = 15_000
_FIELD_COST = 5_000
_BYTE_COST = 60
_MAX_HOST_LENGTH = 1000
_MAX_REMEMBERED_URL_LENGTH = 1000
_MAX_CACHED_HOST_LENGTH = 100

# The groups are the scheme, the host with its port, and the rest.
_AUTHORITY = r"(?:[^/\\?#\s\"<>]*@)?(\[[\da-f:.]++\]|[^/\\?#&\s\"'<>()\[\]{}|,;*!$=@]*+)"
_URL = re.compile(rf"(?:(https?|ftp):)?[/\\]*+{_AUTHORITY}(.*)", re.I | re.S)
# A URL starts a value or a path segment. Yahoo puts "*" before it, and JSON a quote.
# If the slashes after the scheme are still encoded, the field needs another round of decoding.
_URL_START = re.compile(r"(?:^|[=/?*_\"|:;~+ -])(?=https?:(?!/?%))|=(?=//|www\.)", re.I)
_URL_MARKER = re.compile(r"h[tT][tT][pP]|H[tT][tT][pP]|%|HR0c|h0dH|dHRw|=//|=[wW]{3}\.")
_BASE64_URL = re.compile(r"(aHR0c|h0dH|odHRw)[\w+/-]*+", re.A)
# What restores the alignment of each encoding of "http", and the number of decoded bytes before "http".
_BASE64_ALIGNMENTS = {"aHR0c": ("", 0), "h0dH": ("AG", 1), "odHRw": ("AAB", 2)}
_BASE64_ALPHABET = str.maketrans("-_", "+/")
_DECODED_URL = re.compile(rb"https?:[^\0- \"<>]++")

_KNOWN_HOST = re.compile(
    r"(?:^|\.)(?:(?P<translate>translate\.goog)|(?P<amp>ampproject\.org|bing-amp\.com)"
    r"|(?P<url_defense>urldefense(?:\.proofpoint)?\.(?:com|us))"
    r"|(?P<search>google\.(?:com?\.)?[a-z]{2,3}|(?:youtube|facebook|duckduckgo|bing)\.com"
    r"|safelinks\.protection\.(?:outlook\.com|office365\.us)))$"
)
_AMP_CACHE_PATH = re.compile(r"/(?:[a-z]{1,4}/)+(?=[^/]*\.)(.+)", re.S)
_AMP_VIEWER_PATH = re.compile(r"/amp/(?:s/)?(.+)", re.S)
_DESTINATION_PARAMETER = re.compile(
    r"/(?:url|redirect|translate|l\.php|l/)?\?(?:[^#]*?&)??(?:q|u|url|uddg)=([^&#]++)"
)
_URL_DEFENSE_V2 = re.compile(r"/v2/url\?(?:[^#]*?&)??u=([^&#]++)")
_URL_DEFENSE_V3 = re.compile(r"/v3/__(.+?)(?:__;([\w-]*+)|$)", re.A | re.S)
_URL_DEFENSE_V2_ESCAPES = str.maketrans("-_", "%/")
_URL_DEFENSE_V3_TOKEN = re.compile(r"\*(?:\*([\w-]))?", re.A)
_URL_DEFENSE_V3_RUNS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_"


class _Site(NamedTuple):
    """The scheme and host of a URL. `origin` and `host` are empty if the host is invalid."""

    origin: bytes
    host: str
    known_host: re.Match[str] | None  # The match of `_KNOWN_HOST` on `host`.


class Unwrapper:
    """Unwraps the links of one message. Work beyond FREE_STEPS is charged to `budget`."""

    __slots__ = ("_budget", "_free_steps", "_seen_urls")

    def __init__(self, budget: Budget) -> None:
        self._budget, self._free_steps = budget, FREE_STEPS
        self._seen_urls: set[str] = set()

    def find_wrapped_origins(self, url: str) -> list[bytes]:
        """Return the origin of each URL inside `url`, through all layers, except those on the host of `url`.

        The result is empty for a `url` that this message already had.
        """
        url = url[:MAX_URL_LENGTH].rstrip(".,)")  # In plain text, these belong to the sentence.
        if url in self._seen_urls or not self._spend_steps(_LAYER_COST + _estimate_decoding_cost(url)):
            return []
        if len(url) <= _MAX_REMEMBERED_URL_LENGTH:
            self._seen_urls.add(url)
        url = urls.unescape_entities(url).replace("\t", "").replace("\r", "").replace("\n", "")
        wrapper, path = _split_url(url)
        pending = self._find_wrapped_urls(wrapper, path)[::-1]
        origins, url_count = [], 0
        while pending:
            url_count += 1
            if url_count > MAX_WRAPPED_URLS:
                self._budget.record_exceeded_limit("work")
                break
            site, path = _split_url(pending.pop())
            if site.origin and site.host != wrapper.host:
                origins.append(site.origin)
            if site.known_host or _URL_MARKER.search(path):
                if not self._spend_steps(_estimate_decoding_cost(path)):
                    break
                pending += self._find_wrapped_urls(site, path)[::-1]
        return origins

    def _find_wrapped_urls(self, site: _Site, path: str) -> list[str]:
        """Return the URLs one layer inside the URL of `site` and `path`, which has the query and fragment."""
        # The destination of a known wrapper is first, so that decoy parameters cannot displace it.
        found = [url] if site.known_host and (url := _unwrap_known_url(site.known_host, path)) else []
        if not (found and site.known_host and site.known_host.lastgroup != "search"):
            for field in filter(_URL_MARKER.search, path.replace("#", "&").split("&")):
                if len(found) > 2 * MAX_WRAPPED_URLS:
                    break
                found += self._decode_field(field)
        found = list(dict.fromkeys(found))[: MAX_WRAPPED_URLS + 1]
        return [url for url in found if self._spend_steps(_LAYER_COST + _estimate_host_cost(url))]

    def _decode_field(self, field: str) -> list[str]:
        """Return the URLs in `field`, which is a path, a query parameter or a fragment."""
        for _ in range(MAX_ENCODING_DEPTH):
            if not self._spend_steps(_FIELD_COST + _estimate_decoding_cost(field)):
                break
            field = urls.unescape_entities(unquote(field))
            start = _URL_START.search(field)
            found: list[str] = []
            if encoded := _BASE64_URL.search(field, 0, start.start() if start else len(field)):
                found += _decode_base64_urls(encoded)
            if start:
                found.append(field[start.end() :])
            if found or "%" not in field:
                return found
        return []

    def _spend_steps(self, steps: int) -> bool:
        if steps > self._free_steps:
            return self._budget.spend_steps(steps)
        self._free_steps -= steps
        return True


def _estimate_decoding_cost(text: str) -> int:
    escape_count = text.count("%") + 3 * (text.count("&") + text.count("#") + text.count("*"))
    return _BYTE_COST * len(text) + limits.URL_ESCAPE_COST * escape_count


def _estimate_host_cost(url: str) -> int:
    """Return the steps to convert the host of `url`, if it is internationalized."""
    return 0 if url.isascii() else limits.URL_ESCAPE_COST * min(len(url), _MAX_HOST_LENGTH)


def _split_url(url: str) -> tuple[_Site, str]:
    """Return the site of `url`, and what follows its host."""
    scheme, raw_host, path = _URL.match(url.lstrip()).groups("https")  # type: ignore[union-attr]
    parse_site = _parse_cached_site if len(raw_host) <= _MAX_CACHED_HOST_LENGTH else _parse_site
    return parse_site(scheme, raw_host), path


def _parse_site(scheme: str, raw_host: str) -> _Site:
    link = urls.parse_url(f"{scheme}://{raw_host[-_MAX_HOST_LENGTH:].rstrip('.:')}")
    if link is None or not (b"." in link.origin or b"[" in link.origin):
        return _Site(b"", "", None)
    host = link.origin.decode().partition("://")[2]
    return _Site(link.origin, host, _KNOWN_HOST.search(host))


_parse_cached_site = lru_cache(maxsize=256)(_parse_site)


def _unwrap_known_url(known_host: re.Match[str], path: str) -> str | None:
    """Return the destination, which may lack a scheme, of the wrapper that matched `_KNOWN_HOST`."""
    match known_host.lastgroup:
        case "translate":
            return _decode_translated_host(known_host.string[: known_host.start()], path) + path
        case "amp":
            found = _AMP_CACHE_PATH.match(path)
            return found[1] if found else None
        case "url_defense" if found := _URL_DEFENSE_V3.match(path):
            return _decode_url_defense_v3(found[1], found[2] or "")
        case "url_defense" if found := _URL_DEFENSE_V2.match(path):
            return unquote(found[1].translate(_URL_DEFENSE_V2_ESCAPES))
        case "search" if found := _AMP_VIEWER_PATH.match(path) or _DESTINATION_PARAMETER.match(path):
            url = unquote(found[1])
            is_relative = url.startswith(("/", "amp/")) and not url.startswith("//")
            return f"https://{known_host.string}/{url.removeprefix('/')}" if is_relative else url
    return None


def _decode_translated_host(label: str, path: str) -> str:
    """Return the host in the `label` of translate.goog, which has "-" for "." and "--" for "-"."""
    parameters = dict(field.partition("=")[::2] for field in path.partition("?")[2].split("&"))
    label = parameters.get("_x_tr_hp", "") + label  # The start of a host that is too long for one label.
    encodings = unquote(parameters.get("_x_tr_enc", "")).split(",")
    if "1" in encodings:
        label = label.removeprefix("1-")
    prefix = "xn--" if "0" in encodings and label.startswith("0-") else ""
    return prefix + "-".join(part.replace("-", ".") for part in label[2 * bool(prefix) :].split("--"))


def _decode_url_defense_v3(url: str, encoded_characters: str) -> str:
    """Replace each "*" in `url` with the next of `encoded_characters`, and each "**X" with a run of them."""
    characters, offset = _decode_base64(encoded_characters), 0

    def take_characters(token: re.Match[str]) -> str:
        nonlocal offset
        start = offset
        offset += _URL_DEFENSE_V3_RUNS.index(token[1]) + 2 if token[1] else 1
        return characters[start:offset].decode(errors="ignore")

    return _URL_DEFENSE_V3_TOKEN.sub(take_characters, url)


def _decode_base64_urls(encoded: re.Match[str]) -> Iterator[str]:
    """Yield the URLs in a match of `_BASE64_URL`. A JSON object, for example, may have several."""
    padding, offset = _BASE64_ALIGNMENTS[encoded[1]]
    # A "/" is either a base64 digit or the end of a path segment. In a host it is never a digit.
    segment, slash, _ = encoded[0].partition("/")
    first = _decode_base64(padding + segment)[offset:]
    is_host_only = slash and first.count(b"/") == 2 and b'"' not in first and len(padding + segment) % 4 != 3
    decoded = first if is_host_only else _decode_base64(padding + encoded[0])[offset:]
    if decoded.startswith((b"http%", b"https%")):
        decoded = unquote(decoded).encode()
    for url in _DECODED_URL.finditer(decoded):
        yield url[0].decode(errors="replace").partition("\ufffd")[0]


def _decode_base64(text: str) -> bytes:
    """Decode unpadded `text`, in the standard or the URL-safe alphabet."""
    text = text[: len(text) - (len(text) % 4 == 1)]
    return binascii.a2b_base64(text.translate(_BASE64_ALPHABET) + "=" * (-len(text) % 4))
