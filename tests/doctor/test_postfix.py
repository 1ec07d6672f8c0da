"""Doctor's checks of Postfix's settings and of the milter's socket."""

import os
import re

from tests.support.dovecot import needs_dovecot
from tests.support.postfix import CHROOTED_MILTER, needs_postfix
from tests.support.waiting import find_free_port

pytestmark = [needs_postfix, needs_dovecot]
MILTER_ENTRY = f"{{ {CHROOTED_MILTER}, default_action=accept }}"


def test_a_socket_that_postfix_cannot_access_is_reported(doctor_site):
    socket = doctor_site.postfix.milter_socket
    os.chown(socket, 0, 0)
    doctor_site.postfix.send_message(b"Subject: a\n\nb\n")
    doctor_site.postfix.wait_for_log("connect to Milter service.*Permission denied")
    assert "postfix cannot reach" in doctor_site.get_error()
    doctor_site.apply_remedy()
    socket.parent.chmod(0o700)
    doctor_site.apply_remedy()


def test_errors_in_smtpd_milters_are_reported(doctor_site):
    doctor_site.run_postconf("smtpd_milters =")
    assert f"Put `{MILTER_ENTRY}` in smtpd_milters" in doctor_site.get_error()
    doctor_site.run_postconf(f"smtpd_milters = {CHROOTED_MILTER}")
    assert re.search(f"(?s)is tempfail.*{MILTER_ENTRY}", doctor_site.get_error())
    doctor_site.run_postconf("milter_default_action = accept")
    doctor_site.run_doctor(status=0)
    doctor_site.run_postconf(f"smtpd_milters = {MILTER_ENTRY}, {MILTER_ENTRY}")
    assert "more than once" in doctor_site.get_error()

    service = f"127.0.0.1:{doctor_site.postfix.port}/inet"
    doctor_site.run_postconf(f"smtpd_milters = unix:{doctor_site.postfix.milter_socket}")
    assert "chrooted" in doctor_site.get_error()
    doctor_site.run_postconf("-F", f"{service}/chroot = n")
    assert "postfix can reach" in doctor_site.run_doctor(status=0)
    doctor_site.run_postconf("-P", f"{service}/smtpd_milters =")
    assert "is empty" in doctor_site.get_error()


def test_a_tcp_address_is_matched_after_name_resolution(stopped_site):
    listen = f"inet:127.0.0.1:{find_free_port()}"
    with stopped_site.site.run_milter(listen=listen):
        assert "does not use" in stopped_site.get_error("--listen", listen)
        stopped_site.run_postconf(
            f"smtpd_milters = {{ {listen.replace('127.0.0.1', 'localhost')}, default_action=accept }}"
        )
        stopped_site.run_doctor("--listen", listen, status=0)


def test_settings_that_bypass_the_milter_are_reported(doctor_site):
    for setting, remedy in (
        ("smtpd_proxy_filter = 127.0.0.1:10025", "as a content_filter"),
        ("receive_override_options = no_address_mappings, no_milters", "return port"),
        ("milter_mail_macros = i {mail_addr}", "Add {auth_authen}"),
    ):
        doctor_site.run_postconf(setting)
        assert remedy in doctor_site.get_error()
        doctor_site.run_postconf("-X", setting.split()[0])


def test_hidden_sessions_on_port_25_are_an_error_with_a_report_mailbox(doctor_site):
    doctor_site.site.configure(report_mailbox=f"{doctor_site.site.root}/mail/kim")
    doctor_site.run_postconf("-M", "smtp/inet=smtp inet n - y - - smtpd")
    # Before Postfix 3.10 the parameter is user-defined, and postconf lists it only if something refers to it.
    doctor_site.run_postconf("smtpd_hide_client_session = yes", "mail_name = $smtpd_hide_client_session")
    assert "only on the submission services" in doctor_site.get_error()


def test_misconfigured_reinjection_and_submission_ports_are_warnings(doctor_site):
    doctor_site.run_postconf(
        "-M", "smtp/inet=smtp inet n - y - - smtpd -o content_filter=scan:[127.0.0.1]:10024"
    )
    doctor_site.run_postconf(
        "-M", "587/inet=587 inet n - y - - smtpd -o smtpd_sasl_auth_enable=yes -o smtpd_milters="
    )
    report = doctor_site.run_doctor(status=0)
    assert "scored again" in report
    assert "send through 587/inet" in report
    doctor_site.run_postconf(
        "-P", f"127.0.0.1:{doctor_site.postfix.port}/inet/receive_override_options=no_milters"
    )
    assert "scored again" not in doctor_site.run_doctor(status=0)


def test_the_milter_in_non_smtpd_milters_is_reported(doctor_site):
    doctor_site.run_postconf(
        f"smtpd_milters = unix:dkim.sock {MILTER_ENTRY}", "non_smtpd_milters = $smtpd_milters"
    )
    directory = doctor_site.postfix.config_dir
    assert f'`postconf -c {directory} "non_smtpd_milters = unix:dkim.sock"`' in doctor_site.get_error()
    doctor_site.run_postconf("non_smtpd_milters = unix:dkim.sock")
    doctor_site.run_doctor(status=0)
