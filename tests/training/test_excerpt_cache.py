"""The caches change no published file, and keep nothing of a removed example."""

import shutil
from contextlib import suppress
from types import SimpleNamespace

import pytest

from milter_nb.samples import generate_sample_mail
from milter_nb.senders.reputation import read_reputation
from milter_nb.store.backup import create_backup, restore_backup
from milter_nb.store.examples import open_store
from milter_nb.store.files import open_lmdb, remove_cache_files
from milter_nb.training import excerpt_cache, feature_batches, ham_origins, sampling
from tests.support.messages import KIM, add_delivery_headers, build_message


def build_signed_ham(domain):
    return add_delivery_headers(build_message(f"news@{domain}", spam=False), dkim=f"aligned:{domain}")


@pytest.fixture
def cached_site(fitting_site, monkeypatch):
    """A trained site whose examples span several shards, and do not all fit in the sample."""
    monkeypatch.setattr(excerpt_cache, "MIN_CACHED_EXCERPTS", 10)
    monkeypatch.setattr(excerpt_cache, "_SERIALS_PER_STRIPE", 16)
    monkeypatch.setattr(excerpt_cache, "_RECORDS_PER_WRITE", 5)
    monkeypatch.setattr(sampling, "_MAX_SAMPLED_HAM", 30)
    site = fitting_site
    ham = [*generate_sample_mail(False, 60), *(build_signed_ham("bank.example") for _ in range(3))]
    site.run_training(spam=[site.write_folder(generate_sample_mail(True, 60))], ham=[site.write_folder(ham)])
    return site


def read_caches(site):
    return {path.name: path.read_bytes() for path in site.db.glob("cache-*")}


def read_published(site):
    with open_lmdb(site.db / "table.mdb", readonly=True) as environment, environment.begin() as transaction:
        return transaction.get(b"weights"), transaction.get(b"base_weights"), read_reputation(site.db)


def republish(site):
    for name in ("table.mdb", "opinions"):
        (site.db / name).unlink()
    site.run_training()
    return read_published(site)


def test_cached_and_uncached_runs_publish_the_same(cached_site, monkeypatch):
    cached_site.run_training(ham=[cached_site.write_file(build_signed_ham("shop.example"))], user=KIM)
    expected = read_published(cached_site)
    assert {path.stat().st_mode & 0o777 for path in cached_site.db.glob("cache-*")} == {0o600}
    monkeypatch.setattr(excerpt_cache, "MIN_CACHED_EXCERPTS", 1000)
    assert republish(cached_site) == expected
    assert not read_caches(cached_site)


def test_a_correction_processes_only_its_own_excerpt(cached_site, monkeypatch):
    batch_sizes, excerpts = [], []
    extract_batch, parse_origin = feature_batches.BatchExtractor._extract_batch, ham_origins._HamOrigin
    monkeypatch.setattr(
        feature_batches.BatchExtractor,
        "_extract_batch",
        lambda self, rows: batch_sizes.append(len(rows)) or extract_batch(self, rows),
    )
    monkeypatch.setattr(ham_origins, "_HamOrigin", lambda text: excerpts.append(text) or parse_origin(text))
    cached_site.run_training(ham=[cached_site.write_file(build_signed_ham("shop.example"))])
    assert (batch_sizes, len(excerpts)) == ([1], 1)


def test_forgetting_restores_every_cache_byte(cached_site):
    caches, published = read_caches(cached_site), read_published(cached_site)
    path = cached_site.write_file(build_signed_ham("shop.example"))
    cached_site.run_training(ham=[path])
    assert read_caches(cached_site) != caches
    cached_site.run_training(forget=[path])
    assert (read_caches(cached_site), read_published(cached_site)) == (caches, published)


def test_a_reused_serial_does_not_find_the_old_record(cached_site):
    path = cached_site.write_file(build_signed_ham("shop.example"))
    cached_site.run_training(ham=[path])
    with open_store(cached_site.db) as store, store.begin_transaction():
        store.remove_example(*max(store.list_examples(), key=lambda item: item[1].serial))
    cached_site.run_training(ham=[cached_site.write_file(build_signed_ham("other.example"))])
    published = read_published(cached_site)
    remove_cache_files(cached_site.db)
    assert republish(cached_site) == published


@pytest.mark.parametrize(
    "corrupt", [lambda _: b"", lambda content: content[:-9], lambda content: b"\xff" * 8 + content[8:]]
)
def test_corrupt_files_are_rebuilt(cached_site, corrupt):
    caches, published = read_caches(cached_site), read_published(cached_site)
    for name, content in caches.items():
        (cached_site.db / name).write_bytes(corrupt(content))
        (cached_site.db / f"{name}.new").write_bytes(content)
    assert (republish(cached_site), read_caches(cached_site)) == (published, caches)


def test_new_phrases_invalidate_the_features(cached_site):
    old_published = read_published(cached_site)
    words = generate_sample_mail(True, 60)[0].partition(b"\n\n")[2].decode().split()
    cached_site.configure(phrases=[" ".join(words[index : index + 3]) for index in range(len(words) - 3)])
    published = republish(cached_site)
    remove_cache_files(cached_site.db)
    assert republish(cached_site) == published != old_published


def test_a_nearly_full_disk_gets_no_new_files(cached_site, monkeypatch):
    published = read_published(cached_site)
    path = cached_site.write_file(build_signed_ham("shop.example"))
    cached_site.run_training(ham=[path])
    caches = read_caches(cached_site)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20))
    cached_site.run_training(forget=[path])
    assert read_published(cached_site) == published
    assert len(caches.keys() - read_caches(cached_site).keys()) == 2  # One shard of each cache.


def test_scrubbing_and_restoring_delete_the_caches(cached_site, tmp_path):
    create_backup(cached_site.db, tmp_path / "backup")
    with open_store(cached_site.db) as store:
        store.scrub()
    assert not read_caches(cached_site)
    republish(cached_site)
    assert read_caches(cached_site)
    restore_backup(cached_site.db, tmp_path / "backup")
    assert not read_caches(cached_site)


def test_columns_are_reloaded_after_a_rollback(cached_site):
    with open_store(cached_site.db) as store:
        with suppress(KeyError), store.begin_transaction():
            store.remove_example(*store.list_examples()[0])
            store.load_columns()
            raise KeyError
        with store.begin_transaction():
            assert len(store.load_columns()) == store.count_examples()
