"""Verifies a message's DKIM signatures in two steps, between which the caller looks up the keys."""

from collections.abc import Callable, Mapping
from hashlib import sha256
from importlib import import_module

import numpy as np

from milter_nb.auth.canonicalization import compute_body_hash, write_signed_text
from milter_nb.auth.domains import format_pass, get_dns_domain, is_aligned, load_public_suffixes
from milter_nb.auth.keys import Key, parse_key
from milter_nb.auth.signature import (
    MAX_FIELDS,
    MAX_HEADER_BYTES,
    MAX_MESSAGE_BYTES,
    MAX_SIGNATURES,
    MAX_VERIFIED,
    Signature,
    Signer,
    covers_fields,
    parse_signature,
)
from milter_nb.errors import ServerError
from milter_nb.message.header_scanner import index_fields
from milter_nb.message.reader import Message, Reader

# Shared buffers: this module is not thread-safe.
_spans = np.zeros((MAX_FIELDS + 1, 4), np.int64)
_signatures = np.zeros((MAX_SIGNATURES, 3), np.int64)


class DkimVerifier:
    """Verifies the signatures of the message at offset `start` in `raw`.

    `raw` has CRLF line ends, though folded fields may have bare LF, and is hashed as it was sent. `message`
    is its parsed header, which the rules use too. Only the first signature that passes is reported, and the
    author's has priority, so the others are verified only if it fails.
    """

    def __init__(self, raw: bytes, message: Message, start: int = 0) -> None:
        self._pass_token: str | None = None
        self._fallback_token: str | None = None  # The result if no candidate passes or fails.
        self._candidates: list[Signature] = []
        self._signature_fields: list[list[int]] = []
        self.is_too_large = False  # The message has signatures, but exceeds MAX_MESSAGE_BYTES.
        self._is_ranked = True  # If false, only the topmost signature has been parsed.
        end = min(len(raw), start + MAX_HEADER_BYTES)
        field_count, body_start, signature_count = index_fields(raw, start, end, _spans, _signatures)
        if field_count > MAX_FIELDS or (
            end < len(raw) and field_count and not raw.endswith((b"\n\r\n", b"\n\n"), 0, body_start)
        ):
            return  # The header exceeds MAX_FIELDS or MAX_HEADER_BYTES.
        if not signature_count:
            self._fallback_token = "none"
        elif message.has_duplicate_field or not message.has_field("from"):
            self._fallback_token = "fail"
        elif len(raw) > MAX_MESSAGE_BYTES:
            self.is_too_large = True
        elif signature_count <= MAX_SIGNATURES:
            self._raw, self._body_start = raw, body_start
            self._spans, self._signature_count = _spans[:field_count].copy(), signature_count
            self._message, self._author = message, get_dns_domain(message.author)
            self._body_hashes: dict[bool, bytes] = {}
            self._signature_fields = _signatures[:signature_count].tolist()
            self._select_candidates(self._signature_fields)

    @property
    def first_signer(self) -> Signer | None:
        return self._candidates[0].signer if self._candidates else None

    @property
    def key_names(self) -> list[str]:
        self._rank_candidates()
        return [signature.signer.key_name for signature in self._candidates]

    def verify_first_candidate(self, keys: Mapping[str, bytes | None]) -> bool:
        """Return whether the first candidate passes, so that no other signature or key is needed."""
        if not self._pass_token:
            self._verify_signatures(self._candidates[:1], keys)
        return self._pass_token is not None

    def compute_result(self, keys: Mapping[str, bytes | None]) -> str | None:
        """Return the token, given each name's TXT record: b"" if there is none, None if that is unknown."""
        if self._pass_token:
            return self._pass_token
        self._rank_candidates()
        return self._verify_signatures(self._candidates, keys)

    def may_have_signature(
        self, is_accepted: Callable[[str], bool], get_keys: Callable[[list[str]], Mapping[str, bytes | None]]
    ) -> bool:
        """Return whether a signing domain that `is_accepted` has a valid signature or an unknown key.

        A key in test mode counts, and so does a valid header signature with an l= tag. `get_keys` maps key
        names to records, as in `compute_result`.
        """
        if self.is_too_large:
            return True
        self._rank_candidates()
        signatures = [
            signature
            for signature in self._candidates
            if is_accepted(signature.signer.domain) and self._has_intact_body(signature)
        ]
        signatures += [
            signature
            for field, value, stop in self._signature_fields
            if (signature := parse_signature(self._raw[value:stop], field, has_body_length=True))
            and is_accepted(signature.signer.domain)
        ][: MAX_VERIFIED - len(signatures)]
        keys = get_keys([signature.signer.key_name for signature in signatures])
        for signature in signatures:
            record = keys[signature.signer.key_name]
            if record is None or ((key := parse_key(record)) and self._verify_header(signature, key)):
                return True
        return False

    def _verify_signatures(self, signatures: list[Signature], keys: Mapping[str, bytes | None]) -> str | None:
        fallback_token = self._fallback_token
        for signature in signatures:
            record = keys.get(signature.signer.key_name)
            key = parse_key(record) if record else None
            if key and key.is_testing:
                continue
            if self._has_intact_body(signature):
                if key and self._verify_header(signature, key):
                    self._pass_token = format_pass(
                        signature.signer.domain, self._authenticates_author(signature)
                    )
                    return self._pass_token
                if record is None:
                    fallback_token = None
            fallback_token = fallback_token and "fail"
        return fallback_token

    def _select_candidates(self, fields: list[list[int]]) -> None:
        """Select only the topmost signature if its body hash matches and no other can outrank it."""
        (field, value, stop), *others = fields
        topmost = parse_signature(self._raw[value:stop], field)
        self._unparsed_fields, self._candidates = others, [topmost] if topmost else []
        is_best = topmost and (not others or self._authenticates_author(topmost))
        self._is_ranked = False
        if not (topmost and is_best and self._has_intact_body(topmost)):
            self._rank_candidates()

    def _rank_candidates(self) -> None:
        if self._is_ranked:
            return
        self._is_ranked = True
        rest = (parse_signature(self._raw[value:stop], field) for field, value, stop in self._unparsed_fields)
        acceptable = [*self._candidates, *filter(None, rest)]
        acceptable.sort(key=lambda signature: not self._authenticates_author(signature))
        # A mailing list invalidates the author's signature, whose key then needs no lookup. If no body hash
        # matches, the keys are still needed to distinguish a failure from test mode.
        first_index = next(
            (index for index, signature in enumerate(acceptable) if self._has_intact_body(signature)), 0
        )
        self._candidates = acceptable[first_index : first_index + MAX_VERIFIED]
        if len(acceptable) - first_index <= MAX_VERIFIED:
            self._fallback_token = "none" if len(self._candidates) == self._signature_count else "fail"

    def _authenticates_author(self, signature: Signature) -> bool:
        """Return whether `signature`, if it verifies, authenticates the From address."""
        is_author_domain = is_aligned(signature.signer.domain, self._author)
        return is_author_domain and covers_fields(signature.signed_names, self._message)

    def _has_intact_body(self, signature: Signature) -> bool:
        relaxed = signature.signer.has_relaxed_body
        if relaxed not in self._body_hashes:
            self._body_hashes[relaxed] = compute_body_hash(self._raw, self._body_start, relaxed)
        return signature.body_hash == self._body_hashes[relaxed]

    def _verify_header(self, signature: Signature, key: Key) -> bool:
        signer, field, names, _, value = signature
        if key.algorithm != signer.algorithm or (signer.is_for_subdomain and not key.covers_subdomains):
            return False
        text = bytearray(2 * self._body_start)  # Each line end may gain a CR.
        is_used = bytearray(len(self._spans))
        size = write_signed_text(
            self._raw, self._spans, field, names, signer.has_relaxed_header, is_used, text
        )
        return key.verify_signature(sha256(text[:size]).digest(), value)


_TEST_RECORD = (
    b"v=DKIM1; k=rsa; p=MIIAjAKCAIEAr/eKGFvGkiYKqficxLKzVcEjYCJCNqw4oPsHC9AebtLh1DzSZku1I7QXmwjWFKeiTZ"
    b"j7NDu+Apif97pEabn7AvyWncXx0nZp/EWnPXbM6ZHtJBRxpXAA85Hqn3bpG+qLZly79E0qfvV1lyv83VZP90rx9P2zQkznAV"
    b"sMsycB0icCggADAQAB"
)
TEST_KEYS = {"test._domainkey.example.org": _TEST_RECORD}
SIGNED_TEST_MESSAGE = (
    b"DKIM-Signature: v=1; a=rsa-sha256; c=relaxed/relaxed; d=example.org;\r\n i=@example.org; q=dns/txt"
    b"; s=test; t=1; h=from;\r\n bh=Z54nP3j8j4uhFNsjwtzoDMd8kQg5OYJcqDAVLy8IDQg=;\r\n b=Ua7kSbpbUdRM0bkJK/"
    b"ep8XRg2Ki8Mp/++6E2JMNTKonu8eU9nCNddnX8KdsiWXe2nWAdU\r\n QL4FUajaSkC93yJnLnlKfgBK9TLTN2K22YCxOhw2fs"
    b"8xtUtM7Ej2szxIE4D9fh627GI7wv7\r\n WQ5qPHmOZJKOQbMhyYF0HGv/LVBOyWM=\r\nFrom: a@example.org\r\n\r\nb\r\n"
)


def preload_dkim() -> None:
    """Load the DKIM libraries and run a self-test. Call it before forking, so that workers share memory."""
    try:
        load_public_suffixes()
        import_module("nacl.signing")
        verifier = DkimVerifier(SIGNED_TEST_MESSAGE, Reader().read_header(SIGNED_TEST_MESSAGE))
        if verifier.compute_result(TEST_KEYS) != "aligned:example.org":
            raise ValueError("the valid test signature does not verify")
    except Exception as error:
        raise ServerError(
            f"DKIM does not work with the installed dkimpy, gmpy2 and PyNaCl: {error}. "
            "Reinstall milter-nb, or set dkim = false."
        ) from error
