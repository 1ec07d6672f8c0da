"""Updates the model file and the sender reputation file when they are older than the examples."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Any

lazy import numpy as np
lazy from numpy.typing import NDArray

from milter_nb import __version__
from milter_nb.config import DEFAULT_MODEL, Settings
from milter_nb.dataset.listing import has_high_exclusion_rate, resolve_owner_names
from milter_nb.dataset.retention import EvictionCounts, evict_examples
from milter_nb.errors import StoreError
from milter_nb.senders.addresses import HASH_BYTES
from milter_nb.senders.reputation import pack_reputation_keys, publish_reputation, read_reputation
from milter_nb.store.examples import ExampleStore
from milter_nb.store.files import remove_cache_files
from milter_nb.store.health import update_health
from milter_nb.store.keys import (
    SHARED_ID,
    ExampleKey,
    get_key_owner,
    get_owner_column,
)
from milter_nb.store.model_file import read_summary
from milter_nb.store.records import LabelPriority
lazy from milter_nb.training.excerpt_cache import CacheScope
lazy from milter_nb.training.fitting import Example, fit_and_publish
lazy from milter_nb.training.ham_origins import compute_origin_keys
lazy from milter_nb.training.sender_reputation import compute_all_reputation_keys

_REPUTATION_VERSION = 2  # Increment it when the same examples yield other keys, to force a rebuild.


def update_model_file(
    store: ExampleStore, settings: Settings, on_evicted: Callable[[EvictionCounts], None] = lambda _: None
) -> EvictionCounts:
    """Evict, scrub if due, and republish any derived file that is missing, corrupt or stale.

    `on_evicted` receives the eviction counts, which are also returned.
    """
    with store.begin_transaction():
        if settings.model:
            store.metadata.model_name = settings.model
        evicted = evict_examples(store, settings, time.time())
        model_name, must_scrub = store.metadata.model_name or DEFAULT_MODEL, store.metadata.is_scrub_due
    on_evicted(evicted)  # Before the fit, which may be killed.
    if must_scrub:
        store.scrub()
        with store.begin_transaction():
            store.metadata.is_scrub_due = False
    if settings.is_member:
        remove_cache_files(store.path.parent)  # A former trainer has them, and nothing would update them.
    else:
        update_reputation_file(store)  # First, so that it is not delayed by the fit.
        _refit_if_stale(store, settings, model_name)
    return evicted


def update_reputation_file(store: ExampleStore) -> None:
    """Republish the sender reputation file if it is missing, corrupt or stale."""
    directory = store.path.parent

    def build_stamp(content: bytes) -> str:
        return f"{_REPUTATION_VERSION} {store.metadata.examples_revision} {content[:HASH_BYTES].hex()}"

    old_content = read_reputation(directory)
    with store.begin_transaction():
        if store.metadata.reputation_stamp == build_stamp(old_content):
            return
    scope = CacheScope(directory, store.load_excerpt_ids())
    with store.begin_transaction():
        new_content = pack_reputation_keys(
            chain(compute_all_reputation_keys(store), compute_origin_keys(store, scope))
        )
    if new_content != old_content:
        publish_reputation(directory, new_content)
    with store.begin_transaction():
        store.metadata.reputation_stamp = build_stamp(new_content)


def _refit_if_stale(store: ExampleStore, settings: Settings, model_name: str) -> None:
    directory = store.path.parent
    with store.begin_transaction():
        examples_revision, last_fingerprint = store.metadata.examples_revision, store.metadata.fit_fingerprint
    fit_settings = settings.prior, settings.smoothing, settings.max_terms, settings.phrases
    fingerprint = repr((__version__, examples_revision, model_name, *fit_settings))
    with suppress(StoreError):
        summary = read_summary(directory)
        if summary and summary.fingerprint == fingerprint == last_fingerprint:
            return

    with store.begin_transaction():
        rows = store.load_columns()
    order = np.argsort(rows["serial"])
    # Without a Received header, the sender controls the arrival time, so clamp it.
    received_at = np.minimum(rows["received_at"], rows["stored_at"].astype(np.int64))
    columns = [column[order] for column in (received_at, rows["key"], rows["is_spam"], rows["priority"])]
    del rows
    scope = CacheScope(directory, store.load_excerpt_ids())
    with store.map_excerpts() as excerpts:
        examples = [*map(Example._make, zip(*(column.tolist() for column in columns), excerpts, strict=True))]
        exclusions = fit_and_publish(directory, examples, model_name, settings, fingerprint, scope)
        del examples

    with store.begin_transaction():
        store.set_exclusions(exclusions)
        store.metadata.fit_fingerprint = fingerprint
        update_health(directory, doubted=_find_unreliable_users(store, settings, exclusions, columns[1]))


def _find_unreliable_users(
    store: ExampleStore, settings: Settings, exclusions: dict[ExampleKey, str], keys: NDArray[Any]
) -> list[tuple[str, int, int]]:
    """Return the name, excluded count and total count of each user with a high exclusion rate."""
    excluded_priorities = defaultdict(list)
    for key in exclusions:
        if get_key_owner(key) != SHARED_ID and (example := store.get_example(key)):
            excluded_priorities[get_key_owner(key)].append(example.priority)
    owners, unreliable = get_owner_column(keys), {}
    for owner, priorities in excluded_priorities.items():
        total_count = int((owners == int.from_bytes(owner)).sum()) if len(priorities) > 1 else 0
        if has_high_exclusion_rate(len(priorities), total_count, priorities.count(LabelPriority.EXPLICIT)):
            unreliable[owner] = len(priorities), total_count
    names = resolve_owner_names(store, settings, unreliable)
    return sorted((names[owner], *counts) for owner, counts in unreliable.items())
