"""Doctor's detection of other spam filters that write the same headers."""

import re

from tests.support.dovecot import needs_dovecot
from tests.support.postfix import CHROOTED_MILTER, needs_postfix

pytestmark = [needs_postfix, needs_dovecot]
MILTER_ENTRY = f"{{ {CHROOTED_MILTER}, default_action=accept }}"
OWN_HEADERS = b"X-Spam-Flag: NO\nX-Spam-Status: No, verdict=ham\n"
FOREIGN_HEADERS = b"X-Spam-Status: No, score=0.1 required=5.0\n"


def test_another_filter_in_postfix_is_reported(stopped_site):
    stopped_site.run_postconf(
        f"smtpd_milters = unix:spamass/spamass.sock {MILTER_ENTRY}", "content_filter = scan:[127.0.0.1]:10024"
    )
    with stopped_site.site.run_milter(listen=stopped_site.site.settings.listen):
        assert re.search("(?s)spamass.sock.*header_prefix", stopped_site.get_error())
        assert "10024 in content_filter may write" in stopped_site.run_doctor(status=1)
    stopped_site.site.configure(header_prefix="X-NB-")
    stopped_site.write_message(1, FOREIGN_HEADERS + OWN_HEADERS.replace(b"X-Spam-", b"X-NB-"))
    with stopped_site.site.run_milter(listen=stopped_site.site.settings.listen):
        assert "headers too" not in stopped_site.run_doctor(status=0)


def test_another_filters_headers_in_delivered_mail_are_reported(doctor_site):
    doctor_site.write_message(1, FOREIGN_HEADERS + OWN_HEADERS)
    assert "mail/kim/new/1" in doctor_site.get_error()
    doctor_site.write_message(2, OWN_HEADERS)
    doctor_site.run_doctor(status=0)
    doctor_site.write_message(3, FOREIGN_HEADERS)
    doctor_site.write_message(4, b"")
    assert "mail/kim/new/3" in doctor_site.get_error()
