"""The DKIM body hash, compared with dkimpy's."""

from hashlib import sha256
from random import Random

import pytest
from dkim.canonicalization import Relaxed, Simple

from milter_nb.auth import canonicalization


@pytest.mark.parametrize("chunk_bytes", [1, 3, 100, 1000])
@pytest.mark.parametrize("canonicalizer", [Simple, Relaxed])
def test_the_body_hash_matches_dkimpy_for_any_chunk_size(monkeypatch, chunk_bytes, canonicalizer):
    monkeypatch.setattr(canonicalization, "CHUNK_BYTES", chunk_bytes)
    random = Random(0)
    for _ in range(1000):
        choices = [b"a", b"a b" * 21, b" ", b"\t", b"\r\n", b"\r\n", b"\r", b"\n"]
        fragments = random.choices(choices, k=random.randrange(14))
        text = b"".join(fragments)
        expected = sha256(canonicalizer.canonicalize_body(text)).digest()
        assert canonicalization.compute_body_hash(b"head" + text, 4, canonicalizer is Relaxed) == expected, (
            text
        )
