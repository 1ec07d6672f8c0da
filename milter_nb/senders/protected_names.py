"""The `protected_names` setting: matches a display name in any order, case, encoding or script."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import permutations

from milter_nb.auth.domains import get_dns_domain
from milter_nb.errors import ConfigError
from milter_nb.message.charsets import decode_header
from milter_nb.message.header_fields import normalize_address
from milter_nb.senders.skeletons import compute_skeleton

_ENTRY = re.compile(r"([^<>@]+)<\s*([^\s<>@,;]+@[^\s<>@,;]+)\s*>\s*")
_WORD = re.compile(r"[^\W_]+")
_APOSTROPHES = re.compile("['’`]")
_BARE_ADDRESS = re.compile(rb"(?<![^\s(),])[^\s(),@]*+@[^\s(),]*+")
_RIGHT_TO_LEFT_OVERRIDE = "\u202e"
_MAX_NAME_WORDS = 6  # Every permutation is indexed.
_MAX_FROM_BYTES = 2000


def _split_words(text: str) -> list[str]:
    """Return the skeletons of the words in `text`, without accents. An upper-case I may be i or l."""
    skeleton = compute_skeleton(text).replace("i", "l")
    if not skeleton.isascii():
        skeleton = "".join(each for each in skeleton if not unicodedata.category(each).startswith("M"))
    return _WORD.findall(_APOSTROPHES.sub("", skeleton))


_INITIALS_AND_TITLES = frozenset(
    _split_words("a b c d e f g h i j k l m n o p q r s t u v w x y z dr prof mr mrs ms miss sir jr sr phd")
)


def _remove_titles(words: list[str]) -> list[str]:
    return [word for word in words if word not in _INITIALS_AND_TITLES]


def _list_readings(name: str) -> list[list[str]]:
    """Return the word lists of `name`. Outside ASCII, a letter's two cases have different skeletons."""
    if name.isascii():
        return [_split_words(name)]
    spellings = [name, name.casefold()] + [name[::-1]] * (_RIGHT_TO_LEFT_OVERRIDE in name)
    return [*map(_split_words, spellings)]


class ProtectedNames:
    """The names in `entries`, with their addresses. Raises ConfigError for the first invalid entry."""

    def __init__(self, entries: tuple[str, ...]) -> None:
        # Both map the concatenated words of a name, in each order, to the name and its addresses.
        self._full_names: dict[str, dict[bytes, str]] = {}
        self._single_words: dict[str, dict[bytes, str]] = {}  # These match only a whole display name.
        for entry in entries:
            self._add_entry(entry)
        self._max_length = max(map(len, self._full_names), default=0)
        self._match_cached = lru_cache(1024)(self._match_from_value)

    def find_entries(self, from_value: bytes) -> dict[bytes, str]:
        """Return the entries whose name is displayed in the raw `from_value`, as address: name."""
        return self._match_cached(b" ".join(from_value.split(maxsplit=_MAX_FROM_BYTES))[:_MAX_FROM_BYTES])

    def _add_entry(self, entry: str) -> None:
        prefix, example = f"the protected_names entry {entry!r}", '"Jane Miller <jane@example.org>"'
        match = _ENTRY.fullmatch(entry)
        address = normalize_address(match[2].encode()) if match else b""
        if not (match and get_dns_domain(address) and _split_words(match[1])):
            raise ConfigError(f"{prefix} is not one name and one address. Write entries such as {example}.")
        name = match[1].strip().strip('"')
        for words in _list_readings(name):
            if len(untitled := _remove_titles(words)) > 1:
                words = untitled
            if len(words) > _MAX_NAME_WORDS:
                raise ConfigError(f"{prefix} has a name of over {_MAX_NAME_WORDS} words. Shorten the name.")
            index = self._full_names if len(untitled) > 1 else self._single_words
            for order in permutations(words):
                index.setdefault("".join(order), {})[address] = name
        # Some clients show only the display name, so a forger may put the real address there.
        self._single_words.setdefault("".join(_split_words(match[2])), {})[address] = name

    def _match_from_value(self, value: bytes) -> dict[bytes, str]:
        before, bracket, after = value.rpartition(b"<")
        name = before + b" " + after.partition(b">")[2] if bracket else _BARE_ADDRESS.sub(b"", value)
        entries: dict[bytes, str] = {}
        for words in _list_readings(decode_header(name, None).decode(errors="replace")):
            for variant in {(*words,), (*_remove_titles(words),)}:
                entries |= self._single_words.get("".join(variant), {})
                for text in self._join_adjacent_words(variant):
                    if text in self._full_names:
                        entries |= self._full_names[text]
        return entries

    def _join_adjacent_words(self, words: tuple[str, ...]) -> Iterator[str]:
        for start in range(len(words)):
            text = ""
            for index in range(start, len(words)):
                if len(text := text + words[index]) > self._max_length:
                    break
                yield text
