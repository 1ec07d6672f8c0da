"""The trainer applies the members' changes, and a resent change has no effect."""

import zstandard

from milter_nb.dataset.parsing import parse_mail
from milter_nb.replication.protocol import (
    CHANGES_KEY,
    EPOCH_KEY,
    MAX_EXCERPT_BYTES,
    Change,
    ChangeKind,
    StreamEntry,
)
from milter_nb.store.keys import SHARED_ID, compute_owner_id
from tests.support.redis import needs_redis
from tests.support.relay import HAM, SPAM, train_slice
from tests.support.waiting import wait_until

pytestmark = needs_redis


def test_relabels_forgets_conflicts_and_erasures_are_replicated(create_host):
    trainer, member = create_host("trainer").start_relay(), create_host("member").start_relay()
    train_slice(member, slice(0, 10))
    train_slice(member, slice(10, 15), "--user", "kim@example.org")
    member.wait_for_model(15, 15)
    erased_excerpt = parse_mail(SPAM[10]).compressed_excerpt
    assert erased_excerpt in (trainer.db / "lessons.mdb").read_bytes()

    member.kill_relay()  # The following changes then form one batch, which the member must order.
    member.train("--ham", member.write_file(SPAM[0]), "--forget", member.write_file(SPAM[1]))
    member.train("--spam", member.write_folder(SPAM[2:3]), "--ham", member.write_folder(SPAM[2:3]))
    member.train("--erase-user", "kim@example.org")
    member.train("--user", "kim@example.org", "--ham", member.write_folder([HAM[10], HAM[20]]))
    member.start_relay()
    member.wait_for_model(7, 13)
    assert trainer.read_examples() == member.read_examples()
    assert erased_excerpt not in (trainer.db / "lessons.mdb").read_bytes()


def test_a_resent_forget_keeps_later_examples(server, create_host):
    trainer, member = create_host("trainer").start_relay(), create_host("member").start_relay()
    member.train("--forget", member.write_file(SPAM[0]))
    train_slice(member, slice(0, 1), "--user", "kim")
    member.wait_for_model(1, 1)
    server.client.delete(EPOCH_KEY)
    wait_until(lambda: member.read_log().count("sent") >= 2 and "sent 3" in member.read_log())
    wait_until(lambda: server.client.xlen(CHANGES_KEY) == 0)
    assert trainer.read_examples() == member.read_examples()


def test_a_resent_erasure_keeps_later_examples_from_another_host(server, create_host):
    trainer, first, second = (create_host(name).start_relay() for name in ("trainer", "a", "b"))
    train_slice(first, slice(0, 2), "--user", "kim")
    trainer.wait_for_model(2, 2)
    first.train("--erase-user", "kim")
    trainer.wait_for_model(0, 0)
    train_slice(second, slice(2, 5), "--user", "kim")
    trainer.wait_for_model(3, 3)
    second.kill_relay()
    server.client.delete(EPOCH_KEY)
    wait_until(lambda: first.read_log().count("sent 1 changes") == 2)
    wait_until(lambda: server.client.xlen(CHANGES_KEY) == 0)
    assert trainer.read_examples() == second.read_examples()


def test_malformed_entries_are_dropped_and_block_nothing(server, create_host):
    valid_excerpt = parse_mail(SPAM[0]).compressed_excerpt
    invalid_excerpts = [
        b"",
        b"not zstd",
        valid_excerpt[:-4],
        valid_excerpt + valid_excerpt,
        *map(zstandard.compress, [bytes(5), bytes(7), bytes(6) + b"x", b"x" * MAX_EXCERPT_BYTES + bytes(6)]),
        zstandard.ZstdCompressor(write_content_size=False).compress(bytes(6)),
    ]

    def build_fields(kind=ChangeKind.SPAM, owner=SHARED_ID, data=valid_excerpt, name="", **fields):
        return StreamEntry(Change(kind, bytes(16), owner, **fields), data, name).encode_fields()

    entries = [build_fields(data=excerpt) for excerpt in invalid_excerpts]
    entries += [
        {"other": "field"},
        {"change": "short", "data": valid_excerpt},
        build_fields(kind=9),
        build_fields(priority=9),
    ]
    entries += [
        build_fields(ChangeKind.ERASE, data=bytes(16)),
        build_fields(ChangeKind.ERASE, compute_owner_id("kim"), data=b"odd"),
    ]
    entries += [
        build_fields(label_source=99),
        build_fields(labeled_at=float("nan")),
        build_fields(name="kim"),
        build_fields(ChangeKind.UNDO, data=b""),
    ]
    for fields in entries:
        server.client.xadd(CHANGES_KEY, fields)
    trainer, member = create_host("trainer").start_relay(), create_host("member").start_relay()
    train_slice(member, slice(0, 5))
    member.wait_for_model(5, 5)
    assert trainer.read_examples() == member.read_examples()
    assert trainer.read_log().count("malformed") == len(entries)
    assert server.client.xlen(CHANGES_KEY) == 0
