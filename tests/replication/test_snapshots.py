"""The trainer publishes the model file, and members validate and install it."""

import zstandard

from milter_nb.replication.protocol import SNAPSHOTS_KEY
from milter_nb.replication.snapshots import MAX_SNAPSHOT_BYTES
from milter_nb.store.files import append_checksum
from tests.support.redis import needs_redis
from tests.support.relay import train_slice
from tests.support.waiting import wait_until

pytestmark = needs_redis


def test_the_model_is_published_once_per_interval(server, create_host):
    trainer = create_host("trainer", redis_publish_seconds=3600)
    train_slice(trainer, slice(0, 5))
    trainer.start_relay()
    member = create_host("member").start_relay()
    member.wait_for_model(5, 5)
    for end in (6, 7):
        train_slice(member, slice(0, end))
        wait_until(lambda count=2 * end: len(trainer.read_examples()) == count)
    assert trainer.read_log().count("published a new table") == 1
    assert (trainer.get_status()["spam"], member.get_status()["spam"]) == (5, 5)


def test_a_new_trainer_does_not_publish_an_empty_model(server, create_host):
    create_host("trainer").start_relay().wait_for_log("relaying")
    assert not server.client.exists(SNAPSHOTS_KEY)


def test_an_invalid_published_model_does_not_replace_the_local_one(server, create_host, trained, tmp_path):
    valid_model = (trained.db / "table.mdb").read_bytes()
    (not_lmdb := tmp_path / "checksummed").write_bytes(b"x" * 20_000)
    append_checksum(not_lmdb)
    bit_flipped = valid_model[:9000] + bytes([valid_model[9000] ^ 1]) + valid_model[9001:]
    invalid_models = map(
        zstandard.compress,
        [bit_flipped, valid_model[:-1], not_lmdb.read_bytes(), bytes(MAX_SNAPSHOT_BYTES + 1)],
    )
    server.client.hset(SNAPSHOTS_KEY, mapping={"id": "good", "data": zstandard.compress(valid_model)})
    member = create_host("member").start_relay()
    member.wait_for_model(200, 200)
    for number, data in enumerate([b"not zstd", *invalid_models], 1):
        server.client.hset(SNAPSHOTS_KEY, mapping={"id": number, "data": data})
        wait_until(lambda count=number: member.read_log().count("the old one stays") == count)
        assert (member.db / "table.mdb").read_bytes() == valid_model
    assert sorted(path.name for path in member.db.iterdir()) == ["lock", "table.mdb"]


def test_a_corrupt_local_model_is_downloaded_again(create_host):
    trainer, member = create_host("trainer").start_relay(), create_host("member").start_relay()
    train_slice(trainer, slice(0, 5))
    member.wait_for_model(5, 5)
    member.wait_for_log("took a new table")
    (member.root / "junk").write_bytes(b"junk")
    (member.root / "junk").replace(member.db / "table.mdb")
    wait_until(lambda: member.read_log().count("took a new table") == 2)
    assert member.get_status()["spam"] == 5
