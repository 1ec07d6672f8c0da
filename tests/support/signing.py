"""Makes throwaway DKIM keys from a seed, and signs messages with dkimpy."""

import math
import re
from base64 import b64encode
from functools import cache
from random import Random

import dkim
from nacl.signing import SigningKey

_EXPONENT = 65537
_RSA_ENCRYPTION = bytes.fromhex("300d06092a864886f70d0101010500")
_SMALL_FACTORS = math.factorial(1000)


class Signer:
    """One domain's key. `keys` is what DNS must serve for it."""

    def __init__(self, domain, algorithm="rsa-sha256", *, selector="test", bits=1024, seed=None):
        self.domain, self.algorithm, self.selector = domain, algorithm, selector
        self.key_name = f"{selector}._domainkey.{domain}".lower()
        kind, seed = algorithm.partition("-")[0], seed or self.key_name
        self._private, public = (
            _generate_rsa_key(seed, bits) if kind == "rsa" else _generate_ed25519_key(seed)
        )
        self.record = b"v=DKIM1; k=%s; p=%s" % (kind.encode(), b64encode(public))
        self.keys = {self.key_name: self.record}

    def sign(self, message, canon="relaxed/relaxed", headers=("from", "to", "subject", "date"), **tags):
        """Return the message, with CRLF line ends, under a signature. Keywords add or replace tags."""
        message = re.sub(rb"\r?\n", b"\r\n", message)
        signer = _Signer(message, signature_algorithm=self.algorithm.encode())
        signer.names = [name.encode() for name in headers]
        signer.tags = {name.encode(): str(value).encode() for name, value in tags.items()}
        forms = tuple(canon.encode().split(b"/"))
        field = signer.sign(self.selector.encode(), self.domain.encode(), self._private, canonicalize=forms)
        return field + message


class _Signer(dkim.DKIM):
    """Signs what it is told to, including what dkimpy would refuse."""

    def gen_header(self, fields, _names, *rest):
        tags = dict(fields) | {b"h": b":".join(self.names)} | self.tags
        tags[b"b"] = tags.pop(b"b")
        return super().gen_header(list(tags.items()), self.names, *rest)


def _generate_ed25519_key(seed):
    key = SigningKey(Random(seed).randbytes(32))
    return b64encode(bytes(key)), bytes(key.verify_key)


@cache
def _generate_rsa_key(seed, bits):
    random = Random(seed)
    p, q = _generate_prime(random, bits // 2), _generate_prime(random, bits // 2)
    d = pow(_EXPONENT, -1, (p - 1) * (q - 1))
    private = encode_der_integers(0, p * q, _EXPONENT, d, p, q, d % (p - 1), d % (q - 1), pow(q, -1, p))
    pem = b"-----BEGIN RSA PRIVATE KEY-----\n%s\n-----END RSA PRIVATE KEY-----\n" % b64encode(private)
    return pem, _encode_der(
        0x30, _RSA_ENCRYPTION + _encode_der(0x03, b"\0" + encode_der_integers(p * q, _EXPONENT))
    )


def _generate_prime(random, bits):
    while True:
        number = random.getrandbits(bits) | 3 << (bits - 2) | 1
        if math.gcd(number, _SMALL_FACTORS) == 1 and number % _EXPONENT != 1 == pow(2, number - 1, number):
            return number


def encode_der_integers(*numbers):
    return _encode_der(
        0x30, b"".join(_encode_der(0x02, n.to_bytes(n.bit_length() // 8 + 1)) for n in numbers)
    )


def _encode_der(tag, content):
    length = len(content).to_bytes(2).lstrip(b"\0")
    return bytes([tag] if len(content) < 0x80 else [tag, 0x80 + len(length)]) + length + content
