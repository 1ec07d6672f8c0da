"""Resolves a non-canonical URL to the host that a browser would visit."""

import html
import re
from typing import NamedTuple
from urllib.parse import unquote

lazy from ada_url import URL

from milter_nb.message import limits
from milter_nb.message.html.links import MAX_HOST_BYTES

_AUTHORITY = re.compile(r"[\0- ]*+(?:(https?|ftp):([/\\]*+)|([/\\]{2,}+))([^/\\?#]*+)", re.I)
# In plain text, a URL ends at whitespace, a bracket or a quote, and its host at sentence punctuation.
BARE_URL = re.compile(r"https?://(?:[^\s/?#<>\"]{0,2000}@)?[\w%.。-]{1,2000}(?::\d+)?(?:/[^\s<>\"]*+)?", re.I)
_MAX_RAW_HOST_LENGTH = 1024  # Converting a longer host takes quadratic time.
# Browsers allow these in a host. They are replaced, or the feature extractor would end the host there.
_PUNCTUATION = re.compile(r"[^\w.:\[\]-]")
# Leading zeros are dropped and digits are limited, because `int` rejects a very long number.
_ENTITY = re.compile(r"&(?:(#x)0*([\da-f]{1,8});?|(#)0*(\d{1,8});?|\w{1,32}+(?:;|(?![=\w])))", re.I | re.A)
_IGNORED = re.compile("[\u00ad\u034f\u180b-\u180f\u200b\u2060-\u2064\ufe00-\ufe0f\ufeff]+")


class Link(NamedTuple):
    """A normalized URL. `is_obfuscated` means that its original form concealed the host."""

    origin: bytes  # As `https://host`.
    path: bytes  # The path, query and fragment, truncated.
    is_obfuscated: bool
    full_path: str = ""  # `path` before truncation, for `redirectors`.


def parse_target(target: bytes) -> Link | None:
    """Parse `target`, the raw value of an HTML attribute such as `href`."""
    return parse_url(unescape_entities(target.decode(errors="replace")))


def unescape_entities(url: str) -> str:
    """Replace the character references in `url`. As in an HTML attribute, `&copy=1` is not one."""
    if url.count("&") == url.count("&amp;"):
        return url.replace("&amp;", "&")
    return _ENTITY.sub(_decode_entity, url)


def _decode_entity(match: re.Match[str]) -> str:
    number = "".join(match.groups(""))
    return html.unescape(f"&{number};" if number else match[0])


def parse_url(url: str) -> Link | None:
    """Parse `url` as a browser does. Return None if it has no valid host."""
    url = url.replace("\t", "").replace("\r", "").replace("\n", "").rstrip()
    if not (match := _AUTHORITY.match(url)):
        return None
    scheme, slashes = (match[1] or "https").lower(), match[2] or match[3]
    userinfo, _, raw_host = match[4].rpartition("@")
    shortened = raw_host if len(raw_host) <= _MAX_RAW_HOST_LENGTH else _IGNORED.sub("", unquote(raw_host))
    try:
        host = URL(f"{scheme}://{shortened[-_MAX_RAW_HOST_LENGTH:]}/").host
    except ValueError:
        return None
    is_international = "xn--" in host and "%" not in raw_host
    is_literal_host = raw_host.lower().startswith(host) or is_international
    full_path = url[match.end() :]
    path = full_path[: max(limits.MAX_LINK_TARGET_BYTES - len(host) - len(scheme) - 3, 1)]
    path = (path if path.isprintable() else "".join(filter(str.isprintable, path))).replace("\\", "/")
    return Link(
        f"{scheme}://{_PUNCTUATION.sub('_', host[-MAX_HOST_BYTES:])}".encode(),
        path.encode(),
        bool(userinfo) or slashes != "//" or url.startswith("\\", match.end()) or not is_literal_host,
        full_path,
    )
