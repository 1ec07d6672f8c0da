"""A MinHash sketch, which matches the personalized copies of one text. The words cannot be recovered."""

from zlib import crc32

SKETCH_BYTES = 32


def compute_sketch(text: bytes) -> bytes:
    """Return one byte per hash bucket: a digest of the smallest word hash in it, or zero if it is empty."""
    sketch = bytearray(SKETCH_BYTES)
    for word_hash in sorted(map(crc32, set(text.split()) or {b""}), reverse=True):
        sketch[word_hash % SKETCH_BYTES] = word_hash // SKETCH_BYTES % 255 + 1
    return bytes(sketch)


def are_similar(first: bytes, second: bytes) -> bool:
    """Return whether the texts of two sketches share about half of their words, or more."""
    matches = [left == right for left, right in zip(first, second, strict=True) if left or right]
    return 2 * sum(matches) >= len(matches)
