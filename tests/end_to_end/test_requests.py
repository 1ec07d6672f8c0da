"""Each recipe in docs/requests.md, taken from the page and run through Postfix and Dovecot."""

import os
import re
import smtplib
import socketserver
import subprocess
import threading
import tomllib
from contextlib import contextmanager
from email.utils import formatdate
from pathlib import Path

import dns.message
import dns.rcode
import dns.rrset
import pytest

from milter_nb.message.reader import GTUBE
from milter_nb.samples import generate_sample_mail
from tests.support.dns import run_dns_server
from tests.support.dovecot import IS_24, MAIL_USER, needs_dovecot, run_dovecot
from tests.support.host import create_user, run_filtered_host
from tests.support.postfix import POSTFIX, needs_postfix, run_postfix
from tests.support.signing import Signer
from tests.support.site import BIN
from tests.support.waiting import find_free_port, wait_until

pytestmark = [needs_postfix, needs_dovecot]

PAGE = (Path(__file__).parents[2] / "docs/requests.md").read_text()
SPAM, HAM = generate_sample_mail(True, 8, seed=1), generate_sample_mail(False, 8, seed=1)
SIGNER = Signer("example.net")
CLIENT = {"addr": "192.0.2.7", "name": "relay.example.net"}


def read_recipe(title):
    """Return the code blocks under the heading `title`."""
    section = PAGE.split(f"\n## {title}\n")[1].split("\n## ")[0]
    return re.findall(r"(?ms)^```\w*\n(.*?)^```", section)


def set_author(address, raw, extra_fields=b""):
    """A Reply-To would make the address look like that of a service that sends for anyone."""
    raw = re.sub(rb"(?m)^Reply-To: .*\n", b"", raw)
    return extra_fields + re.sub(
        rb"(?m)^From: .*", b"From: " + address.encode(), raw[raw.index(b"From: ") :], count=1
    )


def deliver_message(host, raw, user=None, **envelope):
    """Return the folder, the reason in the status, and the stored message."""
    user = user or create_user()
    before = host.dovecot.read_messages(user) + host.dovecot.read_messages(user, "Junk")
    host.postfix.send_message(raw, user, **CLIENT | envelope)
    [new] = [each for each in host.wait_for_mail(user, len(before) + 1) if each.raw not in before]
    reason = re.search(r"reason=(\w+)", new["X-Spam-Status"])
    return new.folder, reason and reason[1], new


def run_script(host, script, *replacements):
    """Run commands from the page, redirected to this host's settings."""
    for old, new in replacements:
        script = script.replace(old, new)
    functions = f'doveadm() {{ command doveadm -c {host.dovecot.root}/dovecot.conf "$@"; }}\n'
    for name in "milter-nb", "milter-nb-train":
        functions += f'{name}() {{ {BIN / name} "$@" --config {host.site.config}; }}\n'
    functions += f"export MAIL_CONFIG={host.postfix.config_dir} PATH=$PATH:/usr/sbin\n"
    command = ["bash", "-eo", "pipefail", "-c", functions + script]
    return subprocess.check_output(command, cwd=host.site.root, text=True)


@pytest.fixture(scope="module")
def settings():
    """The threshold is low, so that sample spam is still flagged under a respectable sender's name."""
    with run_dns_server(SIGNER.keys) as server:
        yield {
            "dkim": True,
            "nameservers": [server.address],
            "workers": 1,
            "spam_threshold": 0.5,
            "spool_trusted_users": [MAIL_USER],
        }


@pytest.fixture(scope="module")
def _host(tmp_path_factory, _trained_db, settings):
    with run_dovecot() as dovecot:
        paths = {
            name: getattr(dovecot.build_settings(), name) for name in ("scan_inbox", "scan_junk", "spool")
        }
        with run_filtered_host(
            tmp_path_factory.mktemp("host"), _trained_db, dovecot, **settings, **paths
        ) as host:
            yield host


@pytest.fixture
def host(_host):
    _host.milter.reload(_host.site, allow=[], block=[])
    return _host


def apply_config(host, text):
    assert host.milter.reload(host.site, **tomllib.loads(text)) == "reloaded"


def test_never_junk_this_sender(host):
    apply_config(host, *read_recipe("Never junk this sender"))
    raw = set_author("billing@example.net", SPAM[0])
    assert deliver_message(host, SIGNER.sign(raw))[:2] == ("INBOX", "allow")
    folder, reason, forged = deliver_message(host, raw)
    assert (folder, reason) == ("Junk", None)
    shown = " ".join(host.site.run("explain", host.site.write_file(forged.raw)).stdout.split())
    assert "not vouched for" in shown
    assert '"billing@example.net 192.0.2.7"' in shown


def test_trust_a_sender_who_does_not_sign(host):
    apply_config(host, *read_recipe("Trust a sender who does not sign"))
    raw = set_author("scanner@example.net", SPAM[0])
    assert deliver_message(host, raw)[:2] == ("INBOX", "allow")
    assert deliver_message(host, raw, addr="203.0.113.9")[:2] == ("Junk", None)


def test_block_a_sender(host):
    apply_config(host, *read_recipe("Block a sender"))
    for address in "offers@example.net", "ann@mail.bulk.example":
        assert deliver_message(host, set_author(address, HAM[0]))[:2] == ("Junk", "block")
    assert deliver_message(host, set_author("ann@example.net", HAM[0]))[:2] == ("INBOX", None)


def build_reply(question, author):
    return set_author(author, SPAM[0], b"In-Reply-To: %s\n" % re.search(rb"Message-ID: (.*)", question)[1])


def test_let_replies_through(host):
    user = create_user()
    host.postfix.send_message(set_author(user, HAM[0]), "friend@example.net", user, login=user, **CLIENT)
    assert deliver_message(host, build_reply(HAM[0], "friend@example.net"), user)[:2] == ("INBOX", "reply")
    assert deliver_message(host, build_reply(HAM[0], "stranger@example.net"), user)[:2] == ("Junk", None)
    later = SIGNER.sign(set_author("friend@example.net", SPAM[1]))
    assert deliver_message(host, later, user)[:2] == ("INBOX", "correspondent")


def test_replies_to_mail_that_only_a_sent_folder_has(host):
    [text], user = read_recipe("Let replies through"), create_user()
    apply_config(host, text.replace("/var/vmail", f"{host.dovecot.root}/mail"))
    question = re.sub(rb"(?m)^To: .*", b"To: pen@example.net", set_author(user, HAM[1]))
    question = re.sub(rb"(?m)^Date: .*", b"Date: " + formatdate().encode(), question)
    with host.dovecot.connect_imap(user) as imap:
        imap.create_folder("Sent")
        imap.append("Sent", question)
    host.site.train()
    assert deliver_message(host, build_reply(question, "pen@example.net"), user)[:2] == ("INBOX", "reply")


@pytest.mark.parametrize("by", ["the user", "the postmaster"])
def test_one_rescue_is_enough(host, by):
    user, messages = create_user(), SPAM[2:4] if by == "the user" else SPAM[4:6]
    first, second = (SIGNER.sign(set_author("news@example.net", raw)) for raw in messages)
    folder, _, flagged = deliver_message(host, first, user)
    assert folder == "Junk"
    if by == "the user":
        with host.dovecot.connect_imap(user) as imap:
            imap.select_folder("Junk")
            imap.move(imap.search(), "INBOX")
        host.site.train("--corrections")
    else:
        (host.site.root / "message.eml").write_bytes(flagged.raw)
        run_script(host, *read_recipe("Keep one user's newsletter out of Junk"), ("kim@example.org", user))
    assert deliver_message(host, second, user)[:2] == ("INBOX", "personal")
    assert deliver_message(host, second)[:2] == ("Junk", None)
    host.site.train("--undo", "--user", user, "--since", "2000-01-01")  # The shared model has learned it too.


@pytest.mark.parametrize("way", [0, 1], ids=["scanned mailboxes", "doveadm"])
def test_why_was_this_flagged(host, way):
    user = create_user()
    _, _, flagged = deliver_message(host, SPAM[6], user)
    host.postfix.wait_for_log(f"to=<{user}>")
    [queue_id] = re.findall(rf"(\w+): to=<{user}>", host.postfix.read_log())
    shown = run_script(
        host, read_recipe("Why was this flagged?")[way], ("4F2A1C0DE", queue_id), ("kim@example.org", user)
    )
    verdict = f"spam, probability {flagged['X-Spam-Probability']}, score +{flagged['X-Spam-Score']}"
    assert f"Delivered as  {verdict}\nToday         {verdict}\n" in shown


def test_undo_one_users_training(host):
    user = create_user()
    host.site.train("--user", user, "--spam", host.site.write_file(HAM[7]))
    [script] = read_recipe("Undo one user's training")
    output = run_script(host, script, ("ann@example.org", user), ("2026-03-31", "2020-01-01"))
    assert user in output
    assert "1 undone, 0 restored" in output


def test_how_well_is_it_doing(tmp_path, trained):
    with run_dovecot() as dovecot:
        spool = {"spool": str(dovecot.spool), "spool_trusted_users": [MAIL_USER]}
        with run_filtered_host(tmp_path, trained.db, dovecot, **spool) as host:
            users = [create_user() for _ in range(4)]
            for user, raw in zip(users, [SPAM[0], SPAM[1], HAM[0], HAM[1]], strict=True):
                deliver_message(host, raw, user)
            for user, source, target in (users[0], "Junk", "INBOX"), (users[2], "INBOX", "Junk"):
                with dovecot.connect_imap(user) as imap:
                    imap.select_folder(source)
                    imap.move(imap.search(), target)
            for raw in SPAM[2:7]:
                host.postfix.send_message(raw, "victim@example.net", login="carol@example.org", **CLIENT)
            host.site.train("--corrections")
            shown = " ".join(run_script(host, *read_recipe("How well is it doing?")).split())
            assert "Total 4 2 0 0 1 1 5 5" in shown
            assert "carol@example.org has suddenly sent spam" in shown
            assert "<svg" in (tmp_path / "report.html").read_text()
            host.site.train("--erase-user", "carol@example.org")
            assert "suddenly" not in host.site.run("report").stdout


@pytest.fixture
def rejecting_host(new_host, settings, tmp_path):
    table, setting = read_recipe("Reject only the surest spam")
    (tmp_path / "milter-nb.reject").write_text(table)
    main_cf = [setting.strip().replace("/etc/postfix", str(tmp_path)).split(" = ")]
    with new_host(main_cf=main_cf, block=["offers@example.net"], allow=["example.net"], **settings) as host:
        yield host


def find_highest_scoring_spam(host):
    scores = [each["score"] for each in host.site.score_paths(host.site.write_folder(SPAM))]
    return SPAM[scores.index(max(scores))]


def test_reject_only_the_surest_spam(rejecting_host):
    with pytest.raises(smtplib.SMTPDataError, match=r"5\.7\.1 This looks like spam"):
        deliver_message(rejecting_host, find_highest_scoring_spam(rejecting_host))
    assert deliver_message(rejecting_host, set_author("offers@example.net", HAM[0]))[0] == "Junk"
    assert deliver_message(rejecting_host, b"X-Spam-Probability: 1.0000\n" + HAM[0])[0] == "INBOX"


def test_tag_the_subject_for_pop3_users(tmp_path, trained):
    script, config_23, config_24, skipping = read_recipe("Tag the subject for POP3 users")
    with run_dovecot(extra=config_24 if IS_24 else config_23) as dovecot:
        (dovecot.root / "milter-nb/junk.sieve").write_text(script)
        subprocess.run(
            ["sievec", "-c", dovecot.root / "dovecot.conf", dovecot.root / "milter-nb"], check=True
        )
        scan = {
            "scan_inbox": dovecot.build_settings().scan_inbox,
            "scan_ham_days": 0,
            **tomllib.loads(skipping),
        }
        with run_filtered_host(tmp_path, trained.db, dovecot, **scan) as host:
            subject = re.search(rb"Subject: (.*)", SPAM[0])[1].decode()
            for raw, user, folder, expected in (
                (SPAM[0], "pat@example.org", "INBOX", f"[SPAM] {subject}"),
                (SPAM[0], create_user(), "Junk", subject),
                (
                    b"Subject: Lunch\n" + HAM[0].replace(b"Subject:", b"X-Was:"),
                    "lee@example.org",
                    "INBOX",
                    "Lunch",
                ),
            ):
                actual_folder, _, stored = deliver_message(host, raw, user)
                assert (actual_folder, stored["Subject"]) == (folder, expected)
            with dovecot.connect_imap("pat@example.org") as imap:
                imap.select_folder("INBOX")
                imap.add_flags(imap.search(), [b"\\Seen"])
            host.site.train()
            assert host.site.get_status()["ham"] == 200


def test_use_a_backup_mx(rejecting_host):
    host, port = rejecting_host, find_free_port()
    services, transport = read_recipe("Use a backup MX")
    master_cf = host.postfix.config_dir / "master.cf"
    with master_cf.open("a") as file:
        file.write(services.replace("2525", f"127.0.0.1:{port}").replace("192.0.2.25", "127.0.0.1"))
    os.utime(master_cf, (0, 0))
    subprocess.run([POSTFIX, "-c", host.postfix.config_dir, "reload"], check=True, capture_output=True)
    host.postfix.wait_for_log("reload --")
    destination = transport.split(" = ")[1].strip().replace("mx.example.org]:2525", f"127.0.0.1]:{port}")
    with run_postfix(destination, "", myhostname="backup.example.org") as backup:
        for raw, folder in (
            (find_highest_scoring_spam(host), "Junk"),
            (HAM[0], "INBOX"),
            (SIGNER.sign(set_author("billing@example.net", SPAM[0])), "INBOX"),
        ):
            backup.send_message(raw, user := create_user(), **CLIENT)
            assert [each.folder for each in host.wait_for_mail(user)] == [folder]
    with smtplib.SMTP("127.0.0.1", port, "other.example", source_address=("127.0.0.2", 0)) as other:
        other.ehlo()
        other.mail("a@example.net")
        assert other.rcpt(create_user())[0] == 554


def install_junk_script(dovecot, script):
    (dovecot.root / "milter-nb/junk.sieve").write_text(script)
    subprocess.run(["sievec", "-c", dovecot.config, dovecot.root / "milter-nb"], check=True)


def test_give_one_user_their_own_threshold(tmp_path, trained):
    [script], kim = read_recipe("Give one user their own threshold"), "kim@example.org"
    with (
        run_dovecot() as dovecot,
        run_filtered_host(tmp_path, trained.db, dovecot, block=["offers@example.net"]) as host,
    ):
        install_junk_script(dovecot, script)
        assert [deliver_message(host, raw, kim)[0] for raw in (SPAM[0], HAM[0])] == ["Junk", "INBOX"]
        install_junk_script(dovecot, script.replace("0.9000", "0.0000"))
        assert [deliver_message(host, HAM[1], user)[0] for user in (kim, None)] == ["Junk", "INBOX"]
        install_junk_script(dovecot, script.replace("0.9000", "1.0001"))
        assert [deliver_message(host, SPAM[1], user)[0] for user in (kim, None)] == ["INBOX", "Junk"]
        assert deliver_message(host, set_author("offers@example.net", HAM[2]), kim)[:2] == ("Junk", "block")


def test_exempt_abuse(tmp_path, trained):
    script, skipping = read_recipe("Exempt abuse@")
    with run_dovecot() as dovecot:
        install_junk_script(dovecot, script)
        scan = {"scan_inbox": dovecot.build_settings().scan_inbox, "scan_ham_days": 0}
        with run_filtered_host(tmp_path, trained.db, dovecot, **scan, **tomllib.loads(skipping)) as host:
            users = ["abuse@example.org", create_user()]
            host.postfix.send_message(SPAM[0], users, **CLIENT)
            assert [host.wait_for_mail(user)[0].folder for user in users] == ["INBOX", "Junk"]
            with dovecot.connect_imap(users[0]) as imap:
                imap.select_folder("INBOX")
                imap.add_flags(imap.search(), [b"\\Seen"])
            host.site.train()
            assert host.site.get_status()["ham"] == 200


def test_do_not_forward_flagged_mail(tmp_path, trained):
    personal_script = (
        "sieve_script personal {\n  path = ~/sieve\n  active_path = ~/.dovecot.sieve\n}"
        if IS_24
        else "plugin {\n  sieve = file:~/sieve;active=~/.dovecot.sieve\n}"
    )
    with (
        run_postfix(milter="") as relay,
        run_dovecot(extra=f"submission_host = 127.0.0.1:{relay.port}\n{personal_script}") as dovecot,
        run_filtered_host(tmp_path, trained.db, dovecot) as host,
    ):
        deliver_message(host, HAM[0], "kim@example.org")  # Creates the home directory.
        run_script(host, *read_recipe("Do not forward flagged mail"))
        assert deliver_message(host, SPAM[0], "kim@example.org")[0] == "Junk"
        host.postfix.send_message(HAM[1], "kim@example.org", **CLIENT)
        relay.wait_for_log("to=<kim@example.net>.*status=sent")
        forwarded_ids = re.findall(r"message-id=(\S+)", relay.read_log())
        assert forwarded_ids == re.findall(r"Message-ID: (\S+)", HAM[1].decode())


@contextmanager
def run_blocklist(records):
    """Serve the A `records`, and yield the server's address. Postfix's resolver needs port 53."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            packet, sock = self.request
            response = dns.message.make_response(query := dns.message.from_wire(packet))
            name = query.question[0].name
            if address := records.get(name.to_text(omit_final_dot=True)):
                response.answer.append(dns.rrset.from_text(name, 60, "IN", "A", address))
            else:
                response.set_rcode(dns.rcode.NXDOMAIN)
            sock.sendto(response.to_wire(), self.client_address)

    address = "127.53.{}.{}".format(*divmod(os.getpid() % 65536, 256))
    with socketserver.UDPServer((address, 53), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield address
        finally:
            server.shutdown()


def test_put_postscreen_and_dns_blocklists_in_front(new_host):
    services, main_cf = read_recipe("Put postscreen and DNS blocklists in front")
    main_cf = [line.split(" = ") for line in main_cf.replace("zen.spamhaus.org", "list.test").splitlines()]
    main_cf += [("mynetworks", "127.0.0.1"), ("postscreen_greet_wait", "2s")]
    records, port = (
        {"2.0.0.127.list.test": "127.0.0.4", "3.0.0.127.list.test": "127.255.255.254"},
        find_free_port(),
    )

    def send_spam(client, user):
        with smtplib.SMTP("127.0.0.1", port, "client.example", 30, (client, 0)) as smtp:
            smtp.sendmail("sender@example.net", user, SPAM[0].replace(b"\n", b"\r\n"))

    with run_blocklist(records) as nameserver, new_host(main_cf=main_cf, spam_threshold=0.5) as host:
        chroot_etc = host.postfix.config_dir.parent / "queue/etc"
        chroot_etc.mkdir(exist_ok=True)
        (chroot_etc / "resolv.conf").write_text(f"nameserver {nameserver}\n")
        master_cf = host.postfix.config_dir / "master.cf"
        with master_cf.open("a") as file:
            file.write(services.replace("smtp inet", f"127.0.0.1:{port} inet"))
        os.utime(master_cf, (0, 0))
        subprocess.run([POSTFIX, "-c", host.postfix.config_dir, "reload"], check=True, capture_output=True)
        host.postfix.wait_for_log("reload --")
        with pytest.raises(smtplib.SMTPRecipientsRefused, match=r"blocked using list\.test"):
            send_spam("127.0.0.2", create_user())
        assert "verdict=" not in host.milter.read_log()
        for client in "127.0.0.3", "127.0.0.4":  # The list answers with an error code, and with NXDOMAIN.
            send_spam(client, user := create_user())
            [stored] = host.wait_for_mail(user)
            assert (stored.folder, f"[{client}]".encode() in stored.raw) == ("Junk", True)


def test_stop_a_hijacked_account_and_release_or_delete_held_mail(tmp_path, trained):
    [config] = read_recipe("Stop a hijacked account")
    list_held, release_one, delete_rest, release_all = read_recipe("Release or delete held mail")
    kim, lee, victims = "kim@example.org", "lee@example.org", [f"v{n}@example.net" for n in range(30)]
    with (
        run_dovecot() as dovecot,
        run_filtered_host(tmp_path, trained.db, dovecot, **tomllib.loads(config)) as host,
    ):
        for login in kim, lee:
            for number in range(11):  # The last two are held.
                raw = b"Subject: Offer\n\n%b\n" % GTUBE
                recipients = victims[3 * number :][:3] or [f"last-{login}"]
                host.postfix.send_message(raw, recipients, login, login=login, **CLIENT)
        host.postfix.send_message(b"Subject: Lunch\n\nAt noon?\n", friend := create_user(), kim, login=kim)
        listing = run_script(host, list_held)
        assert sorted(re.findall("Subject: (.*)", listing)) == ["Lunch", "Offer", "Offer"]
        assert not dovecot.read_messages(friend)
        run_script(host, release_one, ("4F2A1C0DE", re.search(r"(\w+) Subject: Lunch", listing)[1]))
        run_script(host, delete_rest)
        assert host.wait_for_mail(friend)[0]["Subject"] == "Lunch"
        assert run_script(host, list_held) == ""
        assert run_script(host, list_held, (kim, lee)).count("Offer") == 2
        run_script(host, release_all)
        host.wait_for_mail(f"last-{lee}")
        wait_until(lambda: "is empty" in run_script(host, "postqueue -p"))
        assert not dovecot.read_messages(f"last-{kim}")
