"""Our Dovecot file in the layouts that sites have, checked by logging in, delivering and running `doctor`."""

import re
import smtplib
import subprocess
from typing import NamedTuple

import pytest

from milter_nb.doctor.dovecot import check_dovecot
from milter_nb.sources.spool import read_corrections
from tests.support.dovecot import IS_24, SHIPPED_CONFIG, install_shipped_files, needs_dovecot, run_dovecot

pytestmark = needs_dovecot

USER = "ann@example.org"
FLAGGED = b"X-Spam-Flag: YES\nSubject: flagged\n\nbuy\n"
UNSURE = b"X-Spam-Flag: NO\nX-Spam-Status: No, verdict=unsure model=fused\nSubject: unsure\n\nhmm\n"
GZIP_MAGIC = b"\x1f\x8b"

# Every layout loads compression, which shows in LMTP's files, and quota, which shows in IMAP's capabilities.
if IS_24:
    PLUGINS = "mail_plugins {\nmail_compress = yes\nquota = yes\n}\nmail_compress_write_method = gz\nquota user {\n}\n"
    IMAP_PLUGINS = "protocol imap {\nmail_plugins {\nimap_quota = yes\n}\n}\n"
    LMTP_PLUGINS = "protocol lmtp {\nmail_plugins {\nsieve = yes\n}\n}\n"
    SITE_SIEVE = """
sieve_plugins = sieve_extprograms
sieve_extensions {
  vnd.dovecot.pipe = yes
}
sieve_pipe_bin_dir = ROOT/pipe
sieve_script personal {
  path = ~/sieve
  active_path = ~/.dovecot.sieve
}
sieve_script site {
  type = before
  path = ROOT/before/site.sieve
}
"""
else:
    PLUGINS = "mail_plugins = $mail_plugins zlib quota\nplugin {\nzlib_save = gz\nquota = maildir\n}\n"
    IMAP_PLUGINS = "protocol imap {\nmail_plugins = $mail_plugins imap_quota\n}\n"
    LMTP_PLUGINS = "protocol lmtp {\nmail_plugins = $mail_plugins sieve\n}\n"
    SITE_SIEVE = """
plugin {
  sieve = ~/.dovecot.sieve
  sieve_plugins = sieve_extprograms
  sieve_extensions = +vnd.dovecot.pipe
  sieve_pipe_bin_dir = ROOT/pipe
  sieve_before = ROOT/before/
}
"""
SIEVE_FILES = {"before/site.sieve": "# The site's own rules.\n"}
JUNK_MAILBOX = 'mailbox Junk {\nspecial_use = "\\\\Junk"\n}\n'
INBOX_NAMESPACE = "namespace inbox {\ninbox = yes\n}\n"
UNNAMED_NAMESPACE = "namespace {\ninbox = yes\nseparator = /\n}\n"
SHARED_NAMESPACE = "type = shared\nseparator = /\nlist = children\n" + (
    "prefix = Shared/$user/\nmail_path = %{owner_home}/Maildir\n"
    if IS_24
    else "prefix = Shared/%%u/\nlocation = maildir:%%h/Maildir\n"
)


class Layout(NamedTuple):
    config: str
    files: dict[str, str]
    prefix: str = ""


def build_iredmail_layout(inbox_name, shared_name):
    """One file with no conf.d, a shared namespace, and an include directory of its own."""
    config = (
        f"{PLUGINS}{SITE_SIEVE}{LMTP_PLUGINS}{IMAP_PLUGINS}"
        f"namespace {inbox_name} {{\ninbox = yes\nseparator = /\n{JUNK_MAILBOX}}}\n"
        f"namespace {shared_name} {{\n{SHARED_NAMESPACE}}}\n"
        "!include_try iredmail/*.conf\n"
    )
    return Layout(config, SIEVE_FILES)


DEBIAN_INCLUDES = "!include conf.d/*.conf\n!include_try local.conf\n"
DEBIAN_FILES = {
    "conf.d/10-mail.conf": INBOX_NAMESPACE,
    "conf.d/15-mailboxes.conf": f"namespace inbox {{\n{JUNK_MAILBOX}}}\n",
}
LAYOUTS = {
    "Debian": Layout(DEBIAN_INCLUDES, DEBIAN_FILES | {"local.conf": PLUGINS + IMAP_PLUGINS}),
    "iRedMail": build_iredmail_layout("inbox", "shared"),
    "docker-mailserver": Layout(
        DEBIAN_INCLUDES,
        DEBIAN_FILES
        | SIEVE_FILES
        | {
            "conf.d/10-plugins.conf": PLUGINS,
            "conf.d/20-protocols.conf": IMAP_PLUGINS + LMTP_PLUGINS,
            "conf.d/90-sieve.conf": SITE_SIEVE,
        },
    ),
    # Upstream's 2.4 file includes conf.d first, so everything else in it overrides that directory.
    "upstream": Layout(
        f"!include_try conf.d/*.conf\nnamespace inbox {{\ninbox = yes\nseparator = /\n}}\n{PLUGINS}{IMAP_PLUGINS}{SITE_SIEVE}",
        SIEVE_FILES,
    ),
    "no namespace": Layout(PLUGINS + IMAP_PLUGINS, {}),
    "other name": Layout(
        f"namespace main {{\ninbox = yes\nprefix = INBOX.\nseparator = .\n}}\n{PLUGINS}{IMAP_PLUGINS}",
        {},
        "INBOX.",
    ),
}
if not IS_24:  # 2.4 rejects a namespace with no name.
    LAYOUTS["iRedMail, unnamed"] = build_iredmail_layout("", "")
    LAYOUTS["unnamed, unmarked"] = Layout(UNNAMED_NAMESPACE + PLUGINS + IMAP_PLUGINS, {})


def list_problems(server):
    findings = check_dovecot(server.build_settings(), str(server.config))
    return [finding.text for finding in findings if finding.level != "ok"]


def move_messages(client, source, destination):
    client.select_folder(source)
    client.move(client.search(), destination)


def can_open_mailboxes(server):
    command = ["doveadm", "-c", server.config, "mailbox", "list", "-u", USER]
    return subprocess.run(command, capture_output=True).returncode == 0


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_login_delivery_learning_and_the_sites_plugins_work(layout):
    junk, unsure = f"{layout.prefix}Junk", f"{layout.prefix}Unsure"
    with run_dovecot(layout=layout.config, files=layout.files, unsure=True) as server:
        server.deliver_messages(USER, FLAGGED, UNSURE)
        for folder in "Junk", "Unsure":
            assert [raw[:2] for raw in server.read_messages(USER, folder)] == [GZIP_MAGIC]
        with server.connect_imap(USER) as client:
            assert client.has_capability("QUOTA")
            assert {junk, unsure} <= {name for *_, name in client.list_sub_folders()}
            move_messages(client, unsure, "INBOX")
            move_messages(client, junk, "INBOX")
            move_messages(client, "INBOX", unsure)
            move_messages(client, unsure, junk)
        assert [
            (correction.user, correction.is_spam, correction.raw.split()[-1])
            for correction in read_corrections(server.build_settings())
        ] == [
            (USER, False, b"hmm"),
            (USER, False, b"buy"),
            (USER, True, b"hmm"),
            (USER, True, b"buy"),
        ]
        assert "Error" not in server.log
        assert list_problems(server) == []


def test_without_the_option_a_move_from_unsure_is_not_spooled():
    with run_dovecot() as server, server.connect_imap(USER) as client:
        assert not client.folder_exists("Unsure")
        client.create_folder("Unsure")
        client.append("Unsure", UNSURE)
        move_messages(client, "Unsure", "INBOX")
        assert list(read_corrections(server.build_settings())) == []


def test_a_users_sieve_pipe_still_works_but_cannot_impersonate_another_user():
    with run_dovecot(extra=SITE_SIEVE, files=SIEVE_FILES) as server:
        server.deliver_messages(USER, UNSURE)
        script = (
            'require ["copy", "vnd.dovecot.pipe"]; pipe :copy "spool-correction" ["spam", "bob@example.org"];'
        )
        server.get_maildir(USER).with_name(".dovecot.sieve").write_text(script)
        server.deliver_messages(USER, UNSURE)
        assert [correction.user for correction in read_corrections(server.build_settings())] == [USER]


NAMESPACE_ERRORS = {
    "no inbox": ("", "", "0 namespaces have inbox = yes"),
    "renamed": ("namespace main {\ninbox = yes\n}\n", "", 'two namespaces have the prefix ""'),
    "two inboxes": (
        "namespace main {\ninbox = yes\nprefix = INBOX.\n}\n",
        "inbox = yes",
        "2 namespaces have",
    ),
}
if not IS_24:
    NAMESPACE_ERRORS["unnamed"] = (UNNAMED_NAMESPACE, "", 'two namespaces have the prefix ""')


@pytest.mark.parametrize(("layout", "setting", "expected"), NAMESPACE_ERRORS.values(), ids=NAMESPACE_ERRORS)
def test_doctor_reports_a_namespace_that_stops_logins_and_setup_repairs_it(layout, setting, expected):
    def replace_namespace(server):
        config_path = server.root / "milter-nb" / SHIPPED_CONFIG
        text = re.sub(r"(?ms)^namespace .*?^\}", "", config_path.read_text())
        config_path.write_text(f"{text}namespace inbox {{\n{setting}\n{JUNK_MAILBOX}}}\n")

    with run_dovecot(layout=layout, before_start=replace_namespace) as server:
        with pytest.raises(smtplib.SMTPException):
            server.deliver_messages(USER, UNSURE)
        assert not can_open_mailboxes(server)
        [problem] = list_problems(server)
        assert expected in problem
        install_shipped_files(server)
        assert can_open_mailboxes(server)
        assert list_problems(server) == []


@pytest.mark.parametrize("is_linked", [True, False], ids=["link in conf.d", "later edit"])
def test_doctor_reports_plugins_exactly_when_they_are_lost(is_linked):
    """Dovecot 2.3 loses a plugin that is set after our file, and 2.4 does not."""

    def add_plugins(server):
        if is_linked:
            (server.root / "conf.d/95-milter-nb.conf").symlink_to(f"../milter-nb/{SHIPPED_CONFIG}")
            (server.root / "local.conf").write_text(PLUGINS)
            server.config.write_text(server.config.read_text().rpartition("!include_try")[0])
        else:
            server.config.write_text(server.config.read_text() + PLUGINS)

    with run_dovecot(layout=DEBIAN_INCLUDES, files=DEBIAN_FILES, before_start=add_plugins) as server:
        server.deliver_messages(USER, FLAGGED)
        assert server.read_messages(USER, "Junk")[0].startswith(GZIP_MAGIC) == IS_24
        expected = (
            []
            if IS_24
            else [f"Dovecot's {name} does not load quota, zlib" for name in ("imap", "lmtp", "lda")]
        )
        assert [problem.partition(", because")[0] for problem in list_problems(server)] == expected
        (server.root / "conf.d/95-milter-nb.conf").unlink(missing_ok=True)
        install_shipped_files(server)
        assert list_problems(server) == []
