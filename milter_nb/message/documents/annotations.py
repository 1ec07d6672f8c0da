"""Reduces the contents of a message's documents to two bounded annotations of its excerpt."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest

from milter_nb.message import urls
from milter_nb.message.documents import limits
from milter_nb.message.documents.content import Content
from milter_nb.message.excerpt import DOCUMENT_LINKS_PREFIX, DOCUMENT_TEXT_PREFIX
from milter_nb.message.limits import Budget
from milter_nb.message.redirectors import Unwrapper


def build_document_annotations(
    contents: Sequence[Content], normalize_text: Callable[[bytes], bytes]
) -> list[bytes]:
    """Return the annotations with the first distinct link origins and words of `contents`."""
    word_lists = [normalize_text(content.text.encode()).split() for content in contents]
    lines = {
        DOCUMENT_LINKS_PREFIX: _join_distinct(map(_iter_origins, contents), limits.MAX_EXCERPT_LINK_BYTES),
        DOCUMENT_TEXT_PREFIX: _join_distinct(word_lists, limits.MAX_EXCERPT_TEXT_BYTES),
    }
    return [prefix + line for prefix, line in lines.items() if line]


def _iter_origins(content: Content) -> Iterator[bytes]:
    bare_urls = dict.fromkeys(match[0] for match in urls.BARE_URL.finditer(content.text))
    unwrapper = Unwrapper(Budget())
    for url in chain(content.urls, islice(bare_urls, limits.MAX_LINKS)):
        if link := urls.parse_url(url):
            yield link.origin
            yield from unwrapper.find_wrapped_origins(link.origin.decode() + link.full_path)


def _join_distinct(token_lists: Iterable[Iterable[bytes]], max_bytes: int) -> bytes:
    """Join distinct tokens, up to `max_bytes`. The lists alternate, so that none displaces the others."""
    tokens = chain.from_iterable(zip_longest(*map(dict.fromkeys, token_lists)))
    return b" ".join(dict.fromkeys(filter(None, tokens)))[:max_bytes].decode(errors="ignore").encode()
