"""Doctor's checks of the running milter. tests/install covers the systemd units."""

import re

from tests.support.dovecot import needs_dovecot
from tests.support.postfix import needs_postfix
from tests.support.site import Site

pytestmark = [needs_postfix, needs_dovecot]
OWN_HEADERS = b"X-Spam-Flag: NO\nX-Spam-Status: No, verdict=ham\n"


def test_a_correct_installation_has_no_error_or_warning(doctor_site):
    doctor_site.write_message(1, OWN_HEADERS)
    report = doctor_site.run_doctor(status=0)
    assert all(line.startswith(("ok ", "warning There is no milter-nb")) for line in report.splitlines())
    for expected in (
        "GTUBE",
        "postfix can reach",
        "accepts mail",
        "acts on X-Spam-Flag",
        "reports moves",
        "has only ours",
        "200 spam",
    ):
        assert expected in report


def test_a_stopped_milter_is_reported(stopped_site):
    assert re.search("(?s)No milter answers.*systemctl enable --now milter-nb", stopped_site.get_error())


def test_a_milter_with_different_settings_is_reported(stopped_site, tmp_path):
    other = Site(tmp_path / "other")
    with other.run_milter(listen=stopped_site.site.settings.listen):
        assert "untrained" in stopped_site.get_error()
        other.db.mkdir(exist_ok=True)
        (other.db / "table.mdb").write_bytes(b"damaged")
        assert "reason=table" in stopped_site.get_error()
        stopped_site.site.configure(header_prefix="X-NB-")
        assert "not X-NB-Flag: YES" in stopped_site.get_error()
