"""Doctor's checks of the settings, the file permissions and the spool."""

import os

from tests.support.dovecot import needs_dovecot
from tests.support.postfix import needs_postfix

pytestmark = [needs_postfix, needs_dovecot]


def test_a_mistyped_setting_and_a_missing_main_cf_are_reported(doctor_site, tmp_path):
    assert "--postfix-config" in doctor_site.get_error("--postfix-config", tmp_path)
    doctor_site.site.configure(wrokers=2)
    assert "Did you mean 'workers'" in doctor_site.get_error()


def test_the_remedies_for_permission_errors_work(doctor_site):
    db, spool = doctor_site.site.db, doctor_site.site.root / "spool"
    for path, mode in ((db / "lessons.mdb", 0o644), (db, 0o777), (spool, 0o777)):
        path.chmod(mode)
        doctor_site.apply_remedy()
    os.chown(db / "lessons.mdb", 12345, 0)
    doctor_site.apply_remedy()
    for path in (db, *db.iterdir()):
        os.chown(path, 12345, 0)
    doctor_site.apply_remedy()


def test_overdue_corrections_a_wrong_pattern_and_a_readable_password_are_reported(doctor_site):
    site = doctor_site.site
    (spool_file := site.root / "spool/ready.1.a").touch()
    doctor_site.run_doctor(status=0)
    os.utime(spool_file, (0, 0))
    assert "milter-nb-corrections.path" in doctor_site.get_error()
    spool_file.unlink()
    site.configure(redis_url=f"unix://:s3cret@{site.root}/redis.sock")
    site.config.chmod(0o644)
    assert "chmod 640" in doctor_site.get_error()
    site.config.chmod(0o640)
    site.configure(scan_inbox=[f"{site.root}/{{user}}/Maildir"])
    assert "Correct scan_inbox" in doctor_site.get_error()
