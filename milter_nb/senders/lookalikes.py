"""Detects a From domain that is confusable with one of the site's, or with a regular sender's."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from milter_nb.senders.addresses import hash_parts
from milter_nb.senders.reputation import SenderReputation
from milter_nb.senders.sender import get_organization_domain
from milter_nb.senders.skeletons import compute_domain_skeleton


def compute_known_domain_key(domain: bytes) -> bytes:
    """Return the reputation key that exempts the registered `domain` from being a look-alike."""
    return hash_parts(b"known domain", domain)


def compute_skeleton_key(skeleton: str) -> bytes:
    """Return the reputation key that says that a regular sender's domain has this `skeleton`."""
    return hash_parts(b"skeleton", skeleton.encode())


class AuthorDomain(NamedTuple):
    """A `registered` From domain, the `skeletons` of the ways to read it, and their reputation keys."""

    registered: bytes
    skeletons: frozenset[str]
    skeleton_keys: tuple[bytes, ...]
    known_key: bytes


@lru_cache(maxsize=4096)
def parse_author_domain(spelling: bytes) -> AuthorDomain:
    """Parse an ASCII domain. The letter case of `spelling` matters, because I is confusable with l."""
    registered = get_organization_domain(spelling.lower())
    readings = {registered}
    if b"xn--" not in registered:
        readings.add(registered.replace(b"1", b"i"))
        if not (written := spelling[-len(registered) :]).isupper():
            readings.add(written.replace(b"I", b"l").lower())
    skeletons = frozenset(map(compute_domain_skeleton, readings))
    return AuthorDomain(
        registered, skeletons, (*map(compute_skeleton_key, skeletons),), compute_known_domain_key(registered)
    )


def index_by_skeleton(domains: Iterable[bytes]) -> dict[str, set[bytes]]:
    """Return the registered domains of `domains`, by skeleton."""
    index: dict[str, set[bytes]] = {}
    for domain in map(get_organization_domain, domains):
        index.setdefault(compute_domain_skeleton(domain), set()).add(domain)
    return index


def find_imitated_domain(
    author: AuthorDomain, site_domains: dict[str, set[bytes]], reputation: SenderReputation
) -> str | None:
    """Describe the domain that `author` imitates, if any. `site_domains` is from `index_by_skeleton`."""
    if not author.skeletons.isdisjoint(site_domains):
        matches = {domain for skeleton in author.skeletons for domain in site_domains.get(skeleton, ())}
        if author.registered in matches or author.known_key in reputation:
            return None
        return min(matches).decode(errors="replace")
    for key in author.skeleton_keys:
        if key in reputation:
            return None if author.known_key in reputation else "a regular sender's domain"
    return None
