"""The milter reloads the model file after training, and survives a corrupt one."""

import os
import resource
import signal
from pathlib import Path

import pytest

from milter_nb.errors import StoreError
from milter_nb.samples import generate_sample_mail
from milter_nb.scoring.scorer import Scorer
from milter_nb.store.model_file import MODEL_FILE
from tests.support.waiting import wait_until

[SPAM] = generate_sample_mail(True, 1, seed=1)


def build_unscored_headers(reason):
    return {"X-Spam-Flag": "NO", "X-Spam-Status": f"No, verdict=unscored reason={reason}"}


def replace_with_corrupt_copy(model_path):
    content = bytearray(model_path.read_bytes())
    content[len(content) // 2] ^= 1
    model_path.with_name("damaged").write_bytes(content)
    model_path.with_name("damaged").replace(model_path)


def test_the_milter_starts_without_a_database_and_loads_each_new_model(site):
    with site.run_milter() as milter:
        assert milter.tag_message(SPAM) == build_unscored_headers("untrained")
        site.train_samples()
        first = milter.tag_message(SPAM)
        assert first["X-Spam-Flag"] == "YES"
        site.train("--ham", site.write_file(SPAM))
        assert float(milter.tag_message(SPAM)["X-Spam-Score"]) < float(first["X-Spam-Score"])


def test_the_last_valid_model_stays_in_use_and_without_one_mail_is_unscored(trained):
    model_path = trained.db / MODEL_FILE
    with trained.run_milter() as milter:
        for worker in milter.list_children():  # Even one that has had no mail.
            wait_until(lambda pid=worker: str(model_path) in Path(f"/proc/{pid}/maps").read_text(), 10)
        expected = milter.tag_message(SPAM)
        replace_with_corrupt_copy(model_path)
        assert [milter.tag_message(SPAM) for _ in range(10)] == [expected] * 10
        assert 1 <= milter.read_log().count("is damaged") <= 2

        for worker in milter.list_children():
            os.kill(worker, signal.SIGKILL)
        wait_until(lambda: milter.read_log().count("ended with status") == 2)
        assert milter.tag_message(SPAM) == build_unscored_headers("table")
        trained.train()
        assert milter.tag_message(SPAM) == expected

        os.truncate(model_path, 100)
        assert milter.tag_message(SPAM) == build_unscored_headers("table")
        assert milter.read_log().count("ended with status") == 2


@pytest.mark.parametrize("spare_descriptors", [0, 1])
def test_loading_the_model_is_retried_after_too_many_open_files(trained, spare_descriptors):
    scorer, limits = Scorer(trained.settings), resource.getrlimit(resource.RLIMIT_NOFILE)
    os.close(lowest_free := os.open(os.devnull, os.O_RDONLY))
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free + spare_descriptors, limits[1]))
    try:
        with pytest.raises(StoreError, match="Too many open files"):
            scorer.refresh()
        assert not scorer.refresh()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert scorer.refresh()
    assert scorer.score(SPAM).name == "spam"
