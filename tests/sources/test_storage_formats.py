"""Storage formats that only Dovecot can read, written by a real Dovecot."""

import shutil

import pytest

from milter_nb.doctor.training import check_training_health
from milter_nb.samples import generate_sample_mail
from tests.support.certificates import run_openssl
from tests.support.dovecot import IS_24, needs_dovecot, run_dovecot
from tests.support.mailboxes import make_maildir
from tests.support.site import Site

pytestmark = needs_dovecot

USER = "ann@example.org"
MESSAGES = generate_sample_mail(True, 3)
CONFIGS_23 = {
    "mdbox": "mail_location = mdbox:~/Maildir",
    "sdbox": "mail_location = sdbox:~/Maildir",
    "lz4": "mail_plugins = zlib\nplugin {\nzlib_save = lz4\n}",
    "mail_crypt": "mail_plugins = mail_crypt\nplugin {\nmail_crypt_global_private_key = <ROOT/private.pem\n"
    "mail_crypt_global_public_key = <ROOT/public.pem\nmail_crypt_save_version = 2\n}",
}
CONFIGS_24 = {
    "mdbox": "mail_driver = mdbox",
    "sdbox": "mail_driver = sdbox",
    "lz4": "mail_plugins {\nmail_compress = yes\n}\nmail_compress_write_method = lz4",
    "mail_crypt": "mail_plugins {\nmail_crypt = yes\n}\ncrypt_global_public_key_file = ROOT/public.pem\n"
    "crypt_global_private_key main {\ncrypt_private_key_file = ROOT/private.pem\n}",
}


@pytest.fixture(scope="module", params=CONFIGS_23)
def format_name(request):
    return request.param


@pytest.fixture(scope="module")
def server(format_name, tmp_path_factory):
    directory = tmp_path_factory.mktemp("keys")
    run_openssl(directory, "openssl genpkey -algorithm ec -pkeyopt ec_paramgen_curve:P-256 -out private.pem")
    run_openssl(directory, "openssl pkey -in private.pem -pubout -out public.pem")
    keys = {path.name: path.read_text() for path in directory.iterdir()}
    with run_dovecot(extra=(CONFIGS_24 if IS_24 else CONFIGS_23)[format_name], files=keys) as server:
        server.deliver_messages(USER, *MESSAGES)
        yield server


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path / "site")


def test_named_paths_fail_with_the_format_and_imap_as_the_remedy(server, format_name, site):
    mailbox = server.get_maildir(USER)
    message_file = next(path for glob in ("**/[mu].1", "new/*") for path in mailbox.glob(glob))
    results = [
        site.train("--spam", mailbox, status=1),
        site.train("--spam", mailbox, status=1),  # The scan cache must not hide the error.
        site.train("--ham", server.root / "mail", status=1),
        site.train("--spam", "-", stdin=message_file.read_bytes(), status=1),
        site.run("score", message_file, status=1),
        # In an mdbox, these directories hold only indexes.
        *(site.train("--spam", path, status=1) for path in mailbox.glob("mailboxes/INBOX/**/")),
    ]
    for result in results:
        assert format_name in result.stderr
        assert "imaps://" in result.stderr
    assert site.get_status()["spam"] == site.get_status()["ham"] == 0


@pytest.mark.parametrize("setting", ["scan_inbox", "scan_junk", "scan_sent"])
def test_a_scan_fails_and_doctor_reports_it_until_a_scan_succeeds(server, format_name, site, setting):
    with server.connect_imap(USER) as client:
        client.select_folder("INBOX")
        client.add_flags(client.search(), [b"\\Seen"])
    site.configure(scan_ham_days=0, **{setting: [f"{server.root}/mail/{{domain}}/{{user}}/Maildir"]})
    assert format_name in site.train(status=1).stderr
    site.train("--corrections")
    [(text, _)] = check_training_health(site.settings)
    assert format_name in text
    assert "imaps://" in text
    site.configure(**{setting: []})
    site.train()
    assert [*check_training_health(site.settings)] == []


def test_imap_reads_the_format(server, site):
    site.configure(imap_password_file=server.root / "password", imap_ca_file=server.root / "cert.pem")
    result = site.train("--spam", f"imaps://{USER}@127.0.0.1:{server.imaps_port}/INBOX")
    assert result.stdout.startswith("3 learned")


def test_other_folders_in_the_tree_are_still_learned(server, site):
    tree = site.root / "tree"
    shutil.copytree(server.get_maildir(USER), tree / "ann")
    make_maildir(tree / "bob", {"cur/1:2,S": MESSAGES[0]})
    assert site.train("--spam", tree, status=1).stdout.startswith("1 learned")
