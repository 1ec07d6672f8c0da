"""Internationalized domain names under IDNA 2008, with the non-transitional mapping of UTS #46.

Python's `idna` codec and `str.casefold` both map straße.example to strasse.example, a different domain.
"""

lazy from ada_url import idna


def encode_domain(domain: bytes) -> bytes:
    """Return the lower-case ASCII form of the UTF-8 `domain`. An invalid one is only lower-cased."""
    return domain.lower() if domain.isascii() else idna.encode(domain) or domain.lower()


def fold_domain(domain: str) -> str:
    """Return `domain` in lower case, without converting between its ASCII and Unicode forms."""
    if domain.isascii() or not (encoded := idna.encode(domain.encode(errors="replace"))):
        return domain.lower()
    return idna.decode(encoded)


def encode_address(address: str) -> str:
    """Return `address` in lower case, with its domain in ASCII form. A bare login name has no domain."""
    local_part, at, domain = address.partition("@")
    return local_part.casefold() + at + encode_domain(domain.encode(errors="replace")).decode()


def list_spellings(address: str) -> list[str]:
    """Return `address`, and then its other spellings: with the domain in ASCII and in Unicode form."""
    local_part, _, domain = (encoded := encode_address(address)).partition("@")
    if "xn--" not in domain:
        return [address]
    return [*dict.fromkeys([address, encoded, f"{local_part}@{idna.decode(domain.encode())}"])]
