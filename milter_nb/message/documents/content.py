"""The text and links of one document, and their encoding between processes."""

from collections import Counter
from typing import NamedTuple

from milter_nb.message.documents import limits

# A code point takes at most 4 bytes in UTF-8.
MAX_ENCODED_BYTES = 4 * (limits.MAX_TEXT_LENGTH + limits.MAX_LINKS * (limits.MAX_URL_LENGTH + 1))


class Content(NamedTuple):
    """`exceeds_limit` means that some or all of the document was not read."""

    text: str
    urls: list[str]
    exceeds_limit: bool

    def encode(self) -> bytes:
        fields = ("limit" * self.exceeds_limit, self.text, *self.urls)
        return "\0".join(field.replace("\0", "") for field in fields).encode(errors="ignore")


UNREAD = Content("", [], True)


def decode_content(data: bytes) -> Content:
    """Reverse `Content.encode`. Empty `data` comes from a parser that was killed, and gives UNREAD."""
    fields = data.decode(errors="ignore").split("\0")
    return Content(fields[1], fields[2:], bool(fields[0])) if len(fields) > 1 else UNREAD


class ContentBuilder:
    """Accumulates a `Content` within the limits for one document."""

    def __init__(self) -> None:
        self.exceeds_limit = False
        self.remaining_length = limits.MAX_TEXT_LENGTH
        self._fragments: list[str] = []
        self._urls: dict[str, None] = {}
        self._host_counts: Counter[str] = Counter()

    def add_text(self, text: str) -> None:
        """Append `text`, with no separator."""
        self.exceeds_limit |= len(text) > self.remaining_length
        if text := text[: self.remaining_length]:
            self._fragments.append(text)
            self.remaining_length -= len(text)

    def add_separator(self) -> None:
        """End the current word. Repeated calls add nothing, so empty cells cannot fill the text."""
        if self._fragments and self._fragments[-1] != "\n":
            self.add_text("\n")

    def add_url(self, url: str) -> None:
        """Add `url`, unless its host has MAX_LINKS_PER_HOST already and could displace the others."""
        url = url[: limits.MAX_URL_LENGTH]
        host = url.partition("//")[2].partition("/")[0]
        has_capacity = self._host_counts[host] < limits.MAX_LINKS_PER_HOST
        if has_capacity and url not in self._urls and len(self._urls) < limits.MAX_LINKS:
            self._urls[url] = None
            self._host_counts[host] += 1

    def build_content(self) -> Content:
        return Content("".join(self._fragments), [*self._urls], self.exceeds_limit)
