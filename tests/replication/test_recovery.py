"""Replication recovers when Redis or the trainer is killed, flushed or full."""

from milter_nb.replication.protocol import CHANGES_KEY, SNAPSHOTS_KEY
from milter_nb.replication.trainer import CONSUMER_GROUP
from milter_nb.samples import generate_sample_mail
from milter_nb.store.files import lock_directory
from tests.support.redis import needs_redis
from tests.support.relay import HAM, train_slice
from tests.support.waiting import wait_until

pytestmark = needs_redis
UNSEEN_MESSAGES = generate_sample_mail(True, 3, seed=1) + generate_sample_mail(False, 3, seed=1)


def test_two_milters_agree_and_no_example_is_lost_when_redis_and_the_trainer_are_killed(
    server, create_host, site
):
    trainer, first, second, mx1, mx2 = (
        create_host(name).start_relay() for name in ("trainer", "a", "b", "mx1", "mx2")
    )
    with mx1.run_milter() as milter1, mx2.run_milter() as milter2:
        train_slice(first, slice(0, 20))
        mx1.wait_for_model(20, 20)
        initial_headers = milter1.tag_message(UNSEEN_MESSAGES[0])
        assert "X-Spam-Score" in initial_headers

        with lock_directory(
            trainer.db
        ):  # The lock makes the trainer die with entries read but not yet applied.
            trainer.kill_relay()
            train_slice(second, slice(20, 40))
            second.wait_for_log("sent 40")
            trainer.start_relay()
            wait_until(lambda: server.client.xpending(CHANGES_KEY, CONSUMER_GROUP)["pending"])
            trainer.kill_relay()
        server.kill()
        train_slice(first, slice(40, 60))
        first.wait_for_log("Trying again")
        assert milter1.tag_message(UNSEEN_MESSAGES[0]) == initial_headers

        server.start()
        trainer.start_relay()
        for mx in (mx1, mx2):
            mx.wait_for_model(60, 60)
        site.configure(min_lessons=5)
        train_slice(site, slice(0, 60))
        with site.run_milter() as standalone_milter:
            for raw in UNSEEN_MESSAGES:
                assert (
                    milter1.tag_message(raw) == milter2.tag_message(raw) == standalone_milter.tag_message(raw)
                )
    assert trainer.read_examples() == first.read_examples() | second.read_examples()
    assert (
        server.client.xlen(CHANGES_KEY) == server.client.xpending(CHANGES_KEY, CONSUMER_GROUP)["pending"] == 0
    )


def test_a_flushed_redis_receives_the_examples_and_the_model_again(server, create_host):
    trainer, member = create_host("trainer").start_relay(), create_host("member").start_relay()
    train_slice(member, slice(0, 5))
    member.wait_for_model(5, 5)
    server.client.flushall()
    wait_until(lambda: server.client.exists(SNAPSHOTS_KEY))
    trainer.kill_relay()
    train_slice(member, slice(5, 10))
    wait_until(lambda: server.client.xlen(CHANGES_KEY) >= 10)
    server.client.flushall()
    trainer.start_relay()
    member.wait_for_model(10, 10)


def test_several_batches_are_drained_from_a_full_redis(server, create_host):
    trainer, member = create_host("trainer").start_relay(), create_host("member")
    trainer.wait_for_log("relaying")
    trainer.kill_relay()
    messages = [b"Subject: note %d\n\n%s" % (number, HAM[number % 60]) for number in range(2500)]
    member.train("--ham", member.write_folder(messages))
    member.start_relay()
    wait_until(lambda: server.client.xlen(CHANGES_KEY) == 2500)
    server.client.config_set("maxmemory", 1)
    trainer.start_relay()
    wait_until(lambda: server.client.xlen(CHANGES_KEY) == 0)
    assert trainer.read_examples() == member.read_examples()
