"""Computes per-user sender reputation from the examples. NumPy selects the few that can affect it."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from milter_nb.senders.correspondents import compute_pair_key
from milter_nb.senders.fingerprint import FINGERPRINT_STRUCT, SenderFingerprint, pack_excerpt_fingerprint
from milter_nb.senders.reputation import (
    MIN_CONSECUTIVE_LABELS,
    MIN_RELAY_DOMAINS,
    PERSONAL_RULES_KEY,
    EventKind,
    LabelEvent,
    compute_reputation_keys,
)
from milter_nb.store.examples import ExampleStore
from milter_nb.store.keys import (
    get_owner_column,
)
from milter_nb.store.records import USER_ACTION_SOURCES, LabelPriority, LabelSource

# A stored sender fingerprint, which starts with its length. The hashes are read as integers.
_FINGERPRINT_DTYPE = np.dtype(
    {
        "names": ["size", "packed", "address", "network", "client", "domain"],
        "formats": ["u1", f"V{FINGERPRINT_STRUCT.size}", "<u8", "<u8", "<u4", "<u4"],
        "offsets": [0, 1, 1, 17, 33, 37],
        "itemsize": 64,
    }
)


def compute_all_reputation_keys(store: ExampleStore) -> Iterator[bytes]:
    """Yield the key of every allow and block entry, and PERSONAL_RULES_KEY if there is one.

    The caller holds a transaction.
    """
    keys = _compute_rule_keys(store)
    if first_key := next(keys, None):
        yield from (PERSONAL_RULES_KEY, first_key)
        yield from keys


def _compute_rule_keys(store: ExampleStore) -> Iterator[bytes]:
    rows = _load_user_rows(store)
    fingerprint, owner, is_spam = (
        rows["sender_fingerprint"].view(_FINGERPRINT_DTYPE),
        get_owner_column(rows["key"], "<u8"),
        rows["is_spam"],
    )
    address, relay_networks = fingerprint["address"], _find_relay_networks(fingerprint)
    has_spam_label = np.isin(address, address[is_spam])
    pair_index = np.unique(address ^ owner, return_inverse=True)[1]

    def count_per_pair(mask: NDArray[np.bool_]) -> NDArray[Any]:
        return np.bincount(pair_index, mask)[pair_index]

    is_candidate = count_per_pair(rows["priority"] == LabelPriority.EXPLICIT) > 0
    is_candidate |= (
        count_per_pair((rows["priority"] == LabelPriority.BATCH) | (has_spam_label & ~is_spam))
        >= MIN_CONSECUTIVE_LABELS
    )
    # The scan cannot tell when a message was moved to Junk. Use its arrival time, so that older spam does not
    # cancel a later ham correction.
    event_time = np.where(
        rows["label_source"] == LabelSource.SCAN,
        np.minimum(rows["received_at"], rows["labeled_at"]),
        rows["labeled_at"],
    )
    indices = np.flatnonzero(is_candidate & (address != 0))
    indices = indices[
        np.lexsort([column[indices] for column in (is_spam, rows["received_at"], event_time, pair_index)])
    ]
    event_kinds = np.select(
        [
            rows["priority"] == LabelPriority.EXPLICIT,
            rows["priority"] == LabelPriority.BATCH,
            np.isin(rows["label_source"], [*USER_ACTION_SOURCES]),
        ],
        [EventKind.EXPLICIT, EventKind.BATCH, EventKind.BULK],
        EventKind.INFERRED,
    )
    columns = (owner, address, has_spam_label, fingerprint["packed"], is_spam, event_kinds)
    candidate_rows = zip(*(column[indices].tolist() for column in columns), strict=True)
    for (user, sender, is_spam_sender), history in groupby(candidate_rows, lambda row: row[:3]):
        events = [
            LabelEvent(SenderFingerprint._make(FINGERPRINT_STRUCT.unpack(row[3])), *row[4:])
            for row in history
        ]
        yield from compute_reputation_keys(
            compute_pair_key(user.to_bytes(8, "little"), sender.to_bytes(8, "little")),
            events,
            is_spam_sender,
            relay_networks,
        )


def _load_user_rows(store: ExampleStore) -> NDArray[Any]:
    """Return the examples that users own, except for reports, whose headers are unverified."""
    rows = store.load_columns()
    rows = rows[(get_owner_column(rows["key"], "<u8") != 0) & (rows["label_source"] != LabelSource.REPORT)]
    # Format 1 stored no sender fingerprints, so compute and store the missing ones.
    keys = rows["key"][
        rows["sender_fingerprint"].view(_FINGERPRINT_DTYPE)["size"] != FINGERPRINT_STRUCT.size
    ].tolist()
    for key in keys:
        if example := store.get_example(key):
            fingerprint = pack_excerpt_fingerprint(zstandard.decompress(store.get_excerpt(example)))
            store.put_example(key, example._replace(sender_fingerprint=fingerprint))
    return _load_user_rows(store) if keys else rows


def _find_relay_networks(fingerprint: NDArray[Any]) -> set[bytes]:
    """Return the networks of the clients that have delivered mail from many domains."""
    routes = np.unique(fingerprint["client"].astype(np.uint64) << 32 | fingerprint["domain"])
    clients, domain_counts = np.unique(routes >> 32, return_counts=True)
    networks = fingerprint["network"][
        np.isin(fingerprint["client"], clients[domain_counts >= MIN_RELAY_DOMAINS])
    ]
    return {network.to_bytes(8, "little") for network in np.unique(networks).tolist()}
