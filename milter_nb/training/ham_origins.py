"""Derives the site's regular senders, mailing lists and forwarders from its ham, as reputation keys."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from struct import Struct

import numpy as np
import zstandard

from milter_nb.auth.domains import is_authenticated
from milter_nb.message.excerpt import split_sections
from milter_nb.message.header_fields import normalize_address, parse_single_address
from milter_nb.message.status_header import AuthenticationResults
from milter_nb.message.trace_headers import parse_hop
from milter_nb.senders.addresses import HASH_BYTES, hash_parts
from milter_nb.senders.forwarder_keys import compute_client_keys, compute_signer_keys
from milter_nb.senders.lookalikes import compute_known_domain_key, compute_skeleton_key
from milter_nb.senders.providers import is_provider
from milter_nb.senders.sender import extract_list_address, get_organization_domain
from milter_nb.senders.skeletons import compute_domain_skeleton
from milter_nb.store.examples import ExampleStore
from milter_nb.store.keys import get_key_digest
from milter_nb.store.records import LabelPriority, LabelSource
from milter_nb.training.excerpt_cache import CacheKind, CacheScope, ExcerptCache, Rows

MIN_REGULAR_MESSAGES = 3  # Authenticated ham messages that make a domain a regular sender.
MIN_FORWARDED_AUTHORS = 3  # Authors of relayed ham that make a client or signer a forwarder.
_FIELD = re.compile(rb"\n(from|received|return-path|list-id|list-post|list-unsubscribe): ?([^\n]*+)")
_ANNOTATION = re.compile(rb"\n(dkim|dkim-domain|spf|dmarc) ([^\n]*+)")
_FORWARDING_MARK = re.compile(rb"\+(?:caf_|srs)=")  # In the envelope sender, by Gmail and Microsoft 365.
_parse_cached_hop = lru_cache(1024)(parse_hop)
_CACHE_KIND = CacheKind("origins", 1, __file__)
# A record starts with `is_authenticated`, `is_evidently_relayed`, the known-domain key, the skeleton key and
# the author's hash. The forwarder keys follow. A message that yields no key has an empty record.
_RECORD_HEADER = Struct(f"??{HASH_BYTES}s{HASH_BYTES}s{HASH_BYTES}s")


class _HamOrigin:
    """The sender and the route of one ham message, parsed from its `excerpt`."""

    def __init__(self, excerpt: bytes) -> None:
        sections = split_sections(excerpt)
        fields = _FIELD.findall(b"\n" + sections.headers.lower())
        self._fields: dict[bytes, bytes] = dict(reversed(fields))  # The first of each name.
        self._annotations: dict[bytes, bytes] = dict(_ANNOTATION.findall(b"\n" + sections.annotations))
        self._address = normalize_address(parse_single_address(self._fields.get(b"from", b"")) or b"")
        self.domain = get_organization_domain(self._address)
        self._signer = self._annotations.get(b"dkim-domain", b"")
        dkim = (b"%s:%s" % (self._annotations.get(b"dkim", b""), self._signer)).decode("latin-1")
        has_pass = self._annotations.get(b"spf") == b"aligned" or self._annotations.get(b"dmarc") == b"pass"
        results = AuthenticationResults(dkim, dmarc="pass" if has_pass else None)
        self.is_authenticated = is_authenticated(self._address, results)
        self._list_address = extract_list_address(self._fields.get(b"list-post", b""))
        list_id = self._fields.get(b"list-id", b"").rpartition(b"<")[2].rstrip(b">")
        # A newsletter has a List-Id too, usually in its own domain.
        self._is_list_mail = bool(
            self._list_address or (list_id and get_organization_domain(list_id) != self.domain)
        )

    @property
    def author(self) -> bytes:
        """What distinguishes authors. A list may replace their addresses; a direct sender has many."""
        if self._address == self._list_address:
            return self._fields[b"from"]
        return self._address if self._is_list_mail else self.domain

    @property
    def is_evidently_relayed(self) -> bool:
        """Whether an explicit ham label on this message alone identifies a list or forwarder."""
        return bool(self._list_address) or self._annotations.get(b"dmarc") == b"fail"

    def pack_record(self) -> bytes:
        forwarder_keys = self._compute_forwarder_keys() if self.domain else ()
        is_authenticated = bool(self.domain) and self.is_authenticated
        if not (is_authenticated or forwarder_keys):
            return b""
        domain_keys = _compute_domain_keys(self.domain) if is_authenticated else (b"", b"")
        author_hash = hash_parts(self.author)
        header = _RECORD_HEADER.pack(is_authenticated, self.is_evidently_relayed, *domain_keys, author_hash)
        return header + b"".join(forwarder_keys)

    def _compute_forwarder_keys(self) -> tuple[bytes, ...]:
        """Return the keys of the client and signer that relayed the message, or none if it came directly."""
        # A bulk mail service authenticates its customers' mail, but a forwarder can only preserve DKIM.
        may_be_relayed = not (self.is_authenticated or self._is_bulk_mail())
        if not (may_be_relayed or self._list_address or self._has_forwarded_envelope()):
            return ()
        hop = _parse_cached_hop(self._fields.get(b"received", b""))
        is_rewritten = self._address == self._list_address
        is_direct = get_organization_domain(hop.client_name) == self.domain and not self._list_address
        if is_provider(hop.client_name.lower()):  # Most of its mail is its customers' own.
            is_direct = not self._has_forwarded_envelope()
        keys = () if is_direct or hop.is_authenticated else compute_client_keys(hop)
        if is_rewritten or (self._is_list_mail and get_organization_domain(self._signer) != self.domain):
            keys += compute_signer_keys(self._signer)
        return keys

    def _is_bulk_mail(self) -> bool:
        """Recognize a bulk mail service in an example that has no authentication results."""
        return not self._is_list_mail and (
            b"list-unsubscribe" in self._fields or b"bounce" in self._fields.get(b"return-path", b"")
        )

    def _has_forwarded_envelope(self) -> bool:
        """Return whether SPF shows a forwarder that kept the envelope sender, or rewrote it with SRS.

        The reader reverses SRS, which leaves a Return-Path in From's domain with an unaligned SPF pass.
        """
        spf = self._annotations.get(b"spf")
        return_path = normalize_address(self._fields.get(b"return-path", b"").strip(b"<> \r"))
        if _FORWARDING_MARK.search(return_path):
            return True
        return spf in (b"fail", b"softfail") or (
            spf == b"pass" and get_organization_domain(return_path) == self.domain
        )


@lru_cache(1024)
def _compute_domain_keys(domain: bytes) -> tuple[bytes, bytes]:
    return compute_known_domain_key(domain), compute_skeleton_key(compute_domain_skeleton(domain))


def compute_origin_keys(store: ExampleStore, scope: CacheScope) -> Iterator[bytes]:
    """Yield the keys of regular senders' domains and of forwarders. The caller holds a transaction.

    `scope` has a row for every excerpt in `store`.
    """
    messages_by_domain: defaultdict[tuple[bytes, bytes], set[bytes]] = defaultdict(set)
    authors_by_forwarder: defaultdict[bytes, set[bytes]] = defaultdict(set)
    for digest, is_explicit, record in _iterate_ham(store, scope):
        is_authenticated, is_relayed, domain_key, skeleton_key, author = _RECORD_HEADER.unpack_from(record)
        if is_authenticated:
            messages_by_domain[domain_key, skeleton_key].add(digest)
            if is_explicit:
                yield domain_key
        for start in range(_RECORD_HEADER.size, len(record), HASH_BYTES):
            key = record[start : start + HASH_BYTES]
            authors_by_forwarder[key].add(author)
            if is_explicit and is_relayed:
                yield key
    for domain_keys, digests in messages_by_domain.items():
        if len(digests) >= MIN_REGULAR_MESSAGES:
            yield from domain_keys
    yield from (key for key, authors in authors_by_forwarder.items() if len(authors) >= MIN_FORWARDED_AUTHORS)


def _iterate_ham(store: ExampleStore, scope: CacheScope) -> Iterator[tuple[bytes, bool, bytes]]:
    """Yield each ham example's message digest, whether its label is explicit, and its record if not empty.

    Reports are skipped, because their headers are unverified.
    """
    columns, decompressor = store.load_columns(), zstandard.ZstdDecompressor()
    columns = columns[~columns["is_spam"] & (columns["label_source"] != LabelSource.REPORT)]
    serials = columns["serial"].astype(np.int64)

    def compute_records(rows: Rows) -> Iterator[bytes]:
        for serial in serials[rows].tolist():
            yield _HamOrigin(decompressor.decompress(store.get_excerpt_by_serial(serial))).pack_record()

    ham_scope = scope.select_rows(scope.excerpt_ids["serial"].searchsorted(serials))
    cache = ExcerptCache(_CACHE_KIND, ham_scope, compute_records)
    cache.update_files()
    is_explicit = (columns["priority"] == LabelPriority.EXPLICIT).tolist()
    records = cache.get_records(np.arange(len(columns)))
    for key, is_key_explicit, record in zip(columns["key"].tolist(), is_explicit, records, strict=True):
        if record:
            yield get_key_digest(key), is_key_explicit, bytes(record)
