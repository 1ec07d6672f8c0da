"""Doctor's checks of the training runs and the model file."""

import re
import time

from milter_nb.samples import generate_sample_mail
from milter_nb.store.health import NIGHTLY_RUN, update_health
from milter_nb.store.model_file import ModelFile, publish_model
from tests.support.dovecot import needs_dovecot
from tests.support.postfix import needs_postfix

pytestmark = [needs_postfix, needs_dovecot]


def test_a_killed_trainer_and_an_outdated_model_file_are_reported(doctor_site):
    site = doctor_site.site
    table = (site.db / "table.mdb").read_bytes()
    site.train("--spam", site.write_folder(generate_sample_mail(True, 1, seed=9)))
    (site.db / "table.mdb").write_bytes(table)
    assert "behind the lessons" in doctor_site.get_error()
    site.train()
    update_health(site.db, running=NIGHTLY_RUN)
    assert "it was killed" in doctor_site.get_error()
    site.train()
    doctor_site.run_doctor(status=0)


def test_a_user_whose_examples_are_excluded_is_reported(doctor_site):
    site = doctor_site.site
    site.train(
        "--user", "pat@example.org", "--ham", site.write_folder(generate_sample_mail(True, 30, seed=9))
    )
    assert "lessons from pat@example.org" in doctor_site.get_error()


def test_insufficient_and_stale_training_are_reported(doctor_site):
    doctor_site.site.configure(min_lessons=201)
    assert re.search("(?s)needs 1 more spam.*milter-nb-train", doctor_site.get_error())
    doctor_site.site.configure(min_lessons=150)
    table = ModelFile(doctor_site.site.db / "table.mdb")
    old_value = table.summary._replace(published=time.time() - 20.5 * 86_400)
    publish_model(
        doctor_site.site.db, old_value, {name: table.get_array(name) for name in ("weights", "personal")}
    )
    table.close()
    assert re.search("(?s)in 20 days.*milter-nb-train.timer", doctor_site.get_error())
