"""Doctor's checks of Dovecot's settings and Sieve scripts."""

from tests.support.dovecot import IS_24, SHIPPED_CONFIG, needs_dovecot
from tests.support.postfix import needs_postfix

pytestmark = [needs_postfix, needs_dovecot]


def test_errors_in_dovecot_settings_and_scripts_are_reported(doctor_site):
    unreachable = ("cause = copy append", "") if IS_24 else ("mailbox1", "mailbox3")
    for file, old_value, new_value, text in [
        ("junk.sieve", "X-Spam-", "X-NB-", "stays in the INBOX"),
        ("spool-correction", "/spool\n", "/other\n", "does not leave moves"),
        ("learn-ham.sieve", "pipe :copy", "pip", "cannot compile"),
        (SHIPPED_CONFIG, "protocol imap", "protocol pop3", "teach nothing"),
        (SHIPPED_CONFIG, "sieve_pipe_bin_dir = ", "sieve_pipe_bin_dir = /absent", "cannot run"),
        (SHIPPED_CONFIG, *unreachable, "teach nothing"),
    ]:
        path = doctor_site.dovecot.root / "milter-nb" / file
        original_text = path.read_text()
        path.write_text(original_text.replace(old_value, new_value))
        assert text in doctor_site.get_error()
        path.write_text(original_text)
