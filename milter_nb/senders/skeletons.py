"""Unicode skeletons (UTS #39, section 4): two strings are confusable if their skeletons are equal."""

import unicodedata
from functools import lru_cache

lazy from ada_url import idna
lazy from confusable_homoglyphs.confusables import confusables_data

# The prototypes of lower-case ASCII, so that ASCII text needs no data file. UTS #39 lacks w.
_ASCII_PROTOTYPES = str.maketrans({"0": "o", "1": "l", "|": "l", "m": "rn", "w": "vv"})
_DIRECTION_MARK = "\u200e"  # `confusables_data` encloses right-to-left characters in it.


def compute_skeleton(text: str) -> str:
    """Return the skeleton of `text` in lower case. Non-ASCII letters are mapped before case folding."""
    if not text.isascii():
        text = "".join(map(_get_prototype, unicodedata.normalize("NFKD", text)))
        text = unicodedata.normalize("NFD", text)
    return text.casefold().translate(_ASCII_PROTOTYPES)


def compute_domain_skeleton(domain: bytes) -> str:
    """Return the skeleton of the lower-case `domain`, whose `xn--` labels are decoded first."""
    text = domain.decode(errors="replace")
    return compute_skeleton(idna.decode(text) if "xn--" in text and text.isascii() else text)


@lru_cache(maxsize=4096)
def _get_prototype(character: str) -> str:
    """Return the prototype of `character`, or "" if it is invisible.

    `confusables_data` is undirected: a prototype lists all of its sources, and a source only its prototype.
    """
    if character.isascii():
        return character
    if unicodedata.category(character) == "Cf":
        return ""
    neighbors = confusables_data.get(character) or confusables_data.get(character.center(3, _DIRECTION_MARK))
    if not neighbors or len(neighbors) > 1:
        return character
    neighbor: str = neighbors[0]["c"]
    prototype = neighbor.strip(_DIRECTION_MARK)
    return prototype if len(confusables_data[neighbor]) > 1 else min(character, prototype)
