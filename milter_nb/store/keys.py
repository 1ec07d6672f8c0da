"""The layout of an example's key: the message digest, then the owner id. No other module slices a key."""

import hashlib
import operator
from collections.abc import Callable
from typing import Any, NewType, cast

lazy import numpy as np
lazy from numpy.typing import NDArray

DIGEST_BYTES = 16
OWNER_BYTES = 8
KEY_BYTES = DIGEST_BYTES + OWNER_BYTES
SHARED_ID = bytes(OWNER_BYTES)  # The owner id of an example that belongs to no user.

# Plain bytes at run time, and the accessors are C callables, so bulk paths pay for no Python call per key.
ExampleKey = NewType("ExampleKey", bytes)
build_key = cast("Callable[[bytes, bytes], ExampleKey]", operator.concat)  # Arguments: digest, owner id.
get_key_digest: Callable[[ExampleKey], bytes] = operator.itemgetter(slice(DIGEST_BYTES))
get_key_owner: Callable[[ExampleKey], bytes] = operator.itemgetter(slice(DIGEST_BYTES, None))


def compute_owner_id(owner: str) -> bytes:
    """Return the id of the address or login name `owner`, or SHARED_ID if `owner` is empty."""
    if not owner:
        return SHARED_ID
    return hashlib.sha256(owner.encode(errors="surrogateescape")).digest()[:OWNER_BYTES]


def get_owner_column(keys: NDArray[Any], dtype: str = ">u8") -> NDArray[Any]:
    """Return a view of the owner id in each of `keys`, as integers of the 8-byte type `dtype`."""
    return keys.view([("digest", f"V{DIGEST_BYTES}"), ("owner", dtype)])["owner"]


def split_key_words(keys: list[ExampleKey]) -> NDArray[np.int64]:
    """Return one row of integers per key: the words of the digest, then the owner id."""
    return np.frombuffer(b"".join(keys), ">i8").reshape(-1, KEY_BYTES // 8).astype(np.int64)
