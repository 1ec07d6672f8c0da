"""Public keys from DKIM key records (RFC 6376, section 3.6.1), parsed once."""

from binascii import a2b_base64
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

lazy from dkim.crypto import parse_public_key
lazy from gmpy2 import mpz, powmod
lazy from nacl.exceptions import CryptoError
lazy from nacl.signing import VerifyKey

from milter_nb.auth.signature import parse_tags

MIN_RSA_BITS = 1024
# The sender chooses the key, so these bound the cost of verification.
MAX_RSA_BITS = 8192
MAX_EXPONENT_BITS = 64
_SHA256_DIGEST_INFO = bytes.fromhex("3031300d060960864801650304020105000420")  # RFC 8017, section 9.2.

Verifier = Callable[[bytes, bytes], bool]  # Takes a SHA-256 digest and the signature.


class Key(NamedTuple):
    """A parsed key record. `verify_signature` takes a SHA-256 digest and a signature."""

    algorithm: bytes  # As in a signature's a= tag.
    covers_subdomains: bool
    is_testing: bool  # t=y: its signatures are ignored, whether or not they verify.
    verify_signature: Verifier


@lru_cache(maxsize=1024)
def parse_key(record: bytes) -> Key | None:
    """Return None for a record that is absent, malformed, revoked, weak or not meant for mail."""
    tags = parse_tags(record)
    services, hashes, flags = (
        tags.get(name, default).lower().split(b":")
        for name, default in ((b"s", b"*"), (b"h", b"sha256"), (b"t", b""))
    )
    if (
        tags.get(b"v", b"DKIM1") != b"DKIM1"
        or {b"*", b"email"}.isdisjoint(services)
        or b"sha256" not in hashes
    ):
        return None
    key_type = tags.get(b"k", b"rsa").lower()
    try:
        public_key = a2b_base64(tags.get(b"p", b""))
    except ValueError:
        return None
    verifier = (
        _build_rsa_verifier(public_key)
        if key_type == b"rsa"
        else _build_ed25519_verifier(public_key)
        if key_type == b"ed25519"
        else None
    )
    return Key(key_type + b"-sha256", b"s" not in flags, b"y" in flags, verifier) if verifier else None


def _build_rsa_verifier(public_key: bytes) -> Verifier | None:
    """Equivalent to dkimpy's RSASSA_PKCS1_v1_5_verify, which is slow: it converts integers bytewise."""
    try:
        numbers = parse_public_key(public_key)
    except Exception:  # It raises many types, even AssertionError. `preload_dkim` tests it.
        return None
    modulus, exponent = mpz(numbers["modulus"]), mpz(numbers["publicExponent"])
    bits = modulus.bit_length()
    if not (MIN_RSA_BITS <= bits <= MAX_RSA_BITS and 1 < exponent.bit_length() <= MAX_EXPONENT_BITS):
        return None
    padding = b"\0\1" + (b"\0" + _SHA256_DIGEST_INFO).rjust((bits + 7) // 8 - 34, b"\xff")

    def verify_signature(digest: bytes, signature: bytes) -> bool:
        number = mpz.from_bytes(signature)
        return bool(
            number < modulus and powmod(number, exponent, modulus) == mpz.from_bytes(padding + digest)
        )

    return verify_signature


def _build_ed25519_verifier(public_key: bytes) -> Verifier | None:
    try:
        key = VerifyKey(public_key)
    except CryptoError:
        return None

    def verify_signature(digest: bytes, signature: bytes) -> bool:
        try:
            key.verify(digest, signature)
        except CryptoError:
            return False
        return True

    return verify_signature
