"""Correspondents and sender reputation reach every host."""

import shutil

from milter_nb.replication.protocol import CORRESPONDENTS_KEY, SNAPSHOTS_KEY
from milter_nb.senders.addresses import hash_parts
from milter_nb.senders.reputation import read_reputation
from tests.support.messages import KIM, add_delivery_headers, build_message
from tests.support.mx import run_mx
from tests.support.postfix import needs_postfix
from tests.support.redis import needs_redis, run_redis
from tests.support.waiting import wait_until

pytestmark = needs_redis


@needs_postfix
def test_a_reply_a_ham_correction_and_an_erasure_reach_the_other_mx_without_a_fit(create_host):
    create_host("trainer", redis_publish_seconds=3600).start_relay().wait_for_log("relaying")
    first, second = create_host("a").start_relay(), create_host("b").start_relay()
    with run_mx(first) as outbound_mx, run_mx(second) as inbound_mx:

        def get_reasons():
            reply = build_message("bob@example.net", "In-Reply-To: <1@example.org>")
            return [inbound_mx.get_reason(raw) for raw in (reply, build_message("shop@example.com"))]

        assert get_reasons() == ["untrained", "untrained"]
        outbound_mx.submit_message(build_message(KIM, "Message-ID: <1@example.org>"), "bob@example.net")
        first.train(
            "--user", KIM, "--ham", first.write_file(add_delivery_headers(build_message("shop@example.com")))
        )
        wait_until(lambda: get_reasons() == ["reply", "personal"], 60, second.read_log)
        first.train("--erase-user", KIM)
        wait_until(lambda: get_reasons() == ["untrained", "untrained"], 60, second.read_log)
    assert not (second.db / "table.mdb").exists()


def test_correspondents_survive_the_loss_of_redis_or_of_a_file_but_not_an_erasure(server, create_host):
    trainer, first, second = (create_host(name).start_relay() for name in ("trainer", "a", "b"))
    first.add_correspondent(b"one")
    first.add_correspondent(b"other", "lee")
    trainer.wait_for_correspondent(b"other")
    server.client.flushall()
    create_host("late").start_relay().wait_for_correspondent(b"one")
    second.wait_for_correspondent(b"one")
    shutil.rmtree(second.settings.live_directory, ignore_errors=True)
    second.wait_for_correspondent(b"one")

    server.client.xadd(CORRESPONDENTS_KEY, {"records": "malformed"})
    second.train("--erase-user", "kim")
    first.wait_for_correspondent(b"one", False)

    def read_stream_records():
        return b"".join(fields[b"records"] for _, fields in server.client.xrange(CORRESPONDENTS_KEY))

    wait_until(lambda: hash_parts(b"one") not in read_stream_records())
    assert hash_parts(b"other") in read_stream_records()
    assert "skipped the entry" in first.read_log()


def test_an_invalid_published_reputation_file_does_not_replace_the_local_one(server, create_host):
    trainer, member = create_host("trainer", redis_publish_seconds=3600), create_host("member").start_relay()
    trainer.train(
        "--user", KIM, "--ham", trainer.write_file(add_delivery_headers(build_message("shop@example.com")))
    )
    trainer.start_relay()
    valid_reputation = wait_until(lambda: read_reputation(member.db))
    trainer.kill_relay()
    server.client.hset(
        SNAPSHOTS_KEY,
        mapping={"opinions-id": "bad", "opinions": server.client.hget(SNAPSHOTS_KEY, "data") or ""},
    )
    member.wait_for_log("the old one stays")
    assert read_reputation(member.db) == valid_reputation


def test_a_member_with_the_first_releases_acl_sends_examples_and_logs_the_remedy(create_host, tmp_path):
    acl_rule = "user old on >x %W~milter-nb:lessons %R~milter-nb:table %R~milter-nb:epoch +xadd +get +hget +hmget +@connection"
    with run_redis(tmp_path / "redis-with-acl", acl_rule) as acl_server:
        create_host("trainer", redis_url=acl_server.url).start_relay()
        member = create_host("member", redis_url=acl_server.url.replace("//", "//old:x@")).start_relay()
        member.train("--spam", member.write_file(build_message(KIM)))
        member.wait_for_model(1, 0)
        member.wait_for_log("Give the Redis user the rules")
