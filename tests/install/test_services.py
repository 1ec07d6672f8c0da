"""The steps that setup prints, the units' commands and the cron lines, run as their users in an overlay."""

import hashlib
import json
import re
import shlex
import socket
from contextlib import contextmanager

import pytest

from milter_nb.native.cache_files import SHARED_DIRECTORY_VARIABLE, get_shared_directory
from milter_nb.samples import generate_sample_mail
from tests.support.dovecot import SHIPPED_CONFIG
from tests.support.mailboxes import make_maildir

SPAM, HAM = generate_sample_mail(True, 12), generate_sample_mail(False, 12)
MAILDIR = "/var/vmail/kim/Maildir"
SERVICE_USERS = ("milter-nb", "milter-nb-train")


@pytest.fixture(scope="module", autouse=True)
def _install_site(system):
    system.run_script("postconf smtpd_milters=unix:other.sock 'non_smtpd_milters=$smtpd_milters'")
    for _ in range(2):
        system.run_setup_steps(system.run_script("milter-nb setup --write"))
    for directory, messages in ((MAILDIR, HAM), (f"{MAILDIR}/.Junk", SPAM)):
        make_maildir(
            system.resolve_path(directory), {f"cur/{n}:2,S": raw for n, raw in enumerate(messages[:5])}
        )
    system.run_script("chown -R nobody /var/vmail; chmod -R go= /var/vmail")
    with system.resolve_path("/etc/milter-nb/config.toml").open("a") as config:
        pattern = MAILDIR.replace("kim", "{user}")
        config.write(f'scan_inbox = "{pattern}"\nscan_junk = "{pattern}/.Junk"\nscan_ham_days = 0\n')
        config.write('min_lessons = 5\nspool_trusted_users = "nobody"\ndkim = false\n')
    system.run_script(build_unit_command(system, "milter-nb-train"))


def list_private_kernels(system, user):
    """Return the name of each kernel that the unit of `user` has compiled for itself."""
    return [
        path.name.split(".")[-2] for path in system.resolve_path(f"/var/cache/{user}").rglob("milter_nb.*")
    ]


def build_unit_command(system, name):
    """Return a shell command that runs the unit `name` with its user, capabilities and writable paths."""
    text = system.resolve_path(f"/usr/local/lib/systemd/system/{name}.service").read_text()
    unit = dict(re.findall(r"(?m)^(\w+)=(.*)", text))
    user, cache = unit["User"], f"/var/cache/{unit['CacheDirectory']}"
    capabilities = unit.get("AmbientCapabilities", "").lower().replace("cap_", "+") or "-all"
    writable = [path.removeprefix("-") for path in unit["ReadWritePaths"].split()]
    steps = [
        f"install -d -o {user} -m {unit['CacheDirectoryMode']} {cache}",
        *(f"mount --bind {path} {path}" for path in (*writable, cache)),
        *(f"mount -o remount,bind,ro {path}" for path in ("/", "/etc", "/var", "/usr/local", "/run")),
        f"umask {unit['UMask']}",
        f"exec setpriv --reuid {user} --regid {user} --init-groups --no-new-privs --inh-caps {capabilities} "
        f"--ambient-caps {capabilities} env {unit['Environment']} {unit['ExecStart']}",
    ]
    return f"exec unshare --mount sh -ec {shlex.quote('; '.join(steps))}"


def get_spam_count(system):
    return json.loads(system.run_script("milter-nb status --json"))["spam"]


def move_to_junk(system, raw):
    system.resolve_path("/run/moved").write_bytes(raw)
    system.run_script("setpriv --reuid nobody /etc/dovecot/milter-nb/spool-correction spam kim < /run/moved")


def test_the_steps_keep_other_settings_and_reach_dovecot(system):
    assert system.run_script("postconf -h smtpd_milters non_smtpd_milters header_checks").splitlines() == [
        "unix:other.sock { unix:milter-nb/milter.sock, default_action=accept }",
        "unix:other.sock",
        "",
    ]
    assert "/etc/dovecot/milter-nb/junk.sieve" in system.run_script("doveconf -n")
    assert system.resolve_path("/etc/dovecot/milter-nb/learn-ham.svbin").exists()


def test_the_services_cannot_write_the_shared_cache_and_the_trainer_compiles_nothing(system):
    assert list_private_kernels(system, "milter-nb-train") == []
    for user in SERVICE_USERS:
        command = (
            f"setpriv --reuid {user} --regid {user} --init-groups find {get_shared_directory()} -writable"
        )
        assert system.run_script(command) == ""


def test_a_unit_compiles_a_missing_kernel_for_itself_and_setup_for_all(system):
    prefix = f"export {SHARED_DIRECTORY_VARIABLE}=/var/kernels; "
    system.run_script(f"cp -r {get_shared_directory()} /var/kernels; rm /var/kernels/*.sum_weights.*")
    with run_service(system, prefix):
        assert list_private_kernels(system, "milter-nb") == ["sum_weights"]
    system.run_script("rm -r /var/cache/milter-nb")
    assert "Compiled 1 of 1." in system.run_script(f"{prefix}umask 077; milter-nb setup --write")
    with run_service(system, prefix):
        assert list_private_kernels(system, "milter-nb") == []


def test_the_trainer_reads_private_maildirs_and_the_milter_reads_only_the_model_file(system):
    assert json.loads(system.run_script("milter-nb status --json"))["ham"] == 5
    as_milter = "setpriv --reuid milter-nb --regid milter-nb --init-groups"
    system.run_script(f"{as_milter} test -r /var/lib/milter-nb/table.mdb")
    system.run_script(f"{as_milter} test -w /var/lib/milter-nb/live")
    for denied in ("-r /var/lib/milter-nb/lessons.mdb", "-w /var/lib/milter-nb", "-r /var/spool/milter-nb"):
        system.run_script(f"{as_milter} test {denied}", status=1)


@pytest.mark.parametrize("command", ["milter-nb restore /run/backup", "milter-nb-train"])
def test_root_recreates_a_lost_database_for_the_services(system, command):
    system.run_script(f"milter-nb backup /run/backup; rm -r /var/lib/milter-nb; {command}")
    assert system.run_script(
        "stat -c '%U:%G %a' /var/lib/milter-nb /var/lib/milter-nb/live"
    ).splitlines() == [
        "milter-nb-train:milter-nb 750",
        "milter-nb-train:milter-nb 2770",
    ]
    assert system.run_script("find /var/lib/milter-nb ! -user milter-nb-train") == ""
    system.run_script(build_unit_command(system, "milter-nb-train"))
    assert get_spam_count(system) == 5


def test_the_errors_remedies_repair_a_database_that_root_owns(system):
    system.run_script("chown -R root:root /var/lib/milter-nb; chmod 755 /var/lib/milter-nb")
    for _ in ("directory", "files"):
        error = " ".join(system.run_script(build_unit_command(system, "milter-nb-train"), status=1).split())
        assert "lock belongs to root, and you are milter-nb-train" in error
        system.run_script(re.search("`(.*?)`", error)[1] + " || test $? = 73")  # 73: it skips root's `live`.
    system.run_script(build_unit_command(system, "milter-nb-train"))
    assert system.run_script("find /var/lib/milter-nb -user root -o -group root") == ""


def test_the_corrections_unit_empties_the_spool(system):
    initial_count = get_spam_count(system)
    move_to_junk(system, SPAM[5])
    watched_glob = system.resolve_path("/usr/local/lib/systemd/system/milter-nb-corrections.path").read_text()
    watched_glob = re.search("PathExistsGlob=(.*)", watched_glob)[1]
    system.run_script(f"test -e {watched_glob}")
    system.run_script(build_unit_command(system, "milter-nb-corrections"))
    system.run_script(f"test ! -e {watched_glob}")
    assert get_spam_count(system) == initial_count + 1


def test_the_cron_lines_learn_silently_and_queue_no_trainer(system):
    text = system.run_script("milter-nb setup --print cron")
    variables = " ".join(map(shlex.quote, re.findall(r"(?m)^\w+=.*", text)))
    nightly, minutely = (
        f"env -i {variables} /bin/sh -c {shlex.quote(command)}"
        for command in re.findall(r"(?m)^(?:[\d*]+ ){5}root ([^%\n]*)$", text)
    )
    initial_count = get_spam_count(system)
    system.resolve_path(f"{MAILDIR}/.Junk/cur/6:2,S").write_bytes(SPAM[6])
    system.run_script(f"chown -R nobody {MAILDIR}")
    assert system.run_script(minutely) == system.run_script(nightly) == ""
    assert get_spam_count(system) == initial_count + 1
    move_to_junk(system, SPAM[7])
    assert system.run_script(f"flock /var/cache/milter-nb-train timeout 60 {minutely}") == ""
    assert get_spam_count(system) == initial_count + 1
    assert system.run_script(minutely) == ""
    assert get_spam_count(system) == initial_count + 2


def test_the_trainer_uses_recorded_special_use_attributes_without_dovecots_settings(system):
    special_use_config = 'namespace inbox {\nmailbox Wegdamit {\nspecial_use = "\\\\Trash"\n}\n}\n'
    system.resolve_path("/etc/dovecot/conf.d/20-marks.conf").write_text(special_use_config)
    system.run_script("milter-nb setup --write")
    for name, raw in ("Wegdamit", SPAM[8]), ("Kept", HAM[8]):
        make_maildir(system.resolve_path(f"/var/tree/{name}"), {"cur/1:2,S": raw})
    train = "mount -t tmpfs tmpfs /etc/dovecot; milter-nb-train --db /var/trial --ham /var/tree"
    assert system.run_script(f"unshare --mount sh -ec '{train}'").startswith("1 learned")


def test_uploads_do_not_fill_the_disk(system):
    hook = "echo Subject: a | /etc/dovecot/milter-nb/spool-correction"
    spool = "/var/spool/milter-nb"
    script = f"mount -t tmpfs -o size=1m tmpfs {spool}; {hook} ham-append kim; {hook} ham kim; cat {spool}/*"
    assert system.run_script(f"unshare --mount sh -ec '{script}'") == "milter-nb ham kim\nSubject: a\n"


@contextmanager
def run_service(system, script_prefix=""):
    system.resolve_path("/run/notify").unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(system.resolve_path("/run/notify")))
        system.resolve_path("/run/notify").chmod(0o666)
        systemd.settimeout(180)
        script = f"{script_prefix}echo $$ > /run/main.pid; export NOTIFY_SOCKET=/run/notify; {build_unit_command(system, 'milter-nb')}"
        process = system.start_script(script)
        try:
            assert [systemd.recv(100), systemd.recv(100)] == [b"READY=1", b"WATCHDOG=1"]
            yield
        finally:
            system.run_script("kill $(cat /run/main.pid)")
            assert process.wait(60) == 0


def test_doctor_passes_with_the_service_and_reports_each_disabled_component(system):
    drop_in = "/etc/systemd/system/milter-nb.service.d"
    config = "/etc/dovecot/dovecot.conf"
    triggers = "milter-nb-train.timer milter-nb-corrections.path"
    with run_service(system):
        assert system.run_doctor() == []
        assert list_private_kernels(system, "milter-nb") == []

        system.run_script(
            f"sed -i.saved /milter-nb/d {config}; systemctl disable {triggers}; mkdir {drop_in}"
        )
        system.resolve_path(f"{drop_in}/override.conf").write_text("[Service]\nReadWritePaths=\n")
        expected = [
            "timer is off",
            "path is off",
            "its socket",
            "no replies",
            "stays in the INBOX",
            "teach nothing",
        ]
        for finding, text in zip(system.run_doctor(), expected, strict=True):
            assert re.match(f"FAULT .*{text}.* Cure: ", finding)

        system.run_script(f"mv {config}.saved {config}; rm -r {drop_in}; mkdir -p /etc/cron.d")
        system.run_script("milter-nb setup --print cron > /etc/cron.d/milter-nb")
        assert system.run_doctor() == []
        system.run_script(f"rm /etc/cron.d/milter-nb; systemctl enable {triggers}")


def test_an_upgraded_site_filters_until_setup_is_run_again(system):
    unit = "/usr/local/lib/systemd/system/milter-nb.service"
    system.run_script(f"rm -r /var/lib/milter-nb/live; sed -i 's| -/var/lib/milter-nb/live||' {unit}")
    manifest = system.resolve_path("/usr/local/share/milter-nb/written.json")
    old_digests = {unit: hashlib.sha256(system.resolve_path(unit).read_bytes()).hexdigest()}
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | old_digests))
    with run_service(system):
        for finding, text in zip(
            system.run_doctor(), ["not fit this release", "It filters mail"], strict=True
        ):
            assert text in finding
            assert "milter-nb setup --write" in finding

    system.run_setup_steps(system.run_script("milter-nb setup --write"))
    with run_service(system):
        assert system.run_doctor() == []


def test_setup_replaces_a_link_in_conf_d_with_an_include(system):
    link = "/etc/dovecot/conf.d/95-milter-nb.conf"
    system.run_script(
        f"sed -i /milter-nb/d /etc/dovecot/dovecot.conf; ln -s ../milter-nb/{SHIPPED_CONFIG} {link}"
    )
    system.run_setup_steps(system.run_script("milter-nb setup --write"))
    assert not system.resolve_path(link).is_symlink()
    assert "/etc/dovecot/milter-nb/junk.sieve" in system.run_script("doveconf -n")


def test_setup_and_doctor_report_an_interpreter_that_the_units_cannot_reach(system):
    drop_in = "/etc/systemd/system/milter-nb.service.d"
    system.run_script(f"mkdir -p {drop_in} /var/venv/bin /var/tmp; cd /var/venv; touch pyvenv.cfg")
    system.run_script("for file in /var/venv/bin/milter-nb /var/tmp/python; do install /dev/null $file; done")
    system.run_script("ln -s /var/tmp/python /var/venv/bin/python")
    system.resolve_path(f"{drop_in}/override.conf").write_text(
        "[Service]\nPrivateTmp=yes\nExecStart=\nExecStart=/var/venv/bin/milter-nb serve\n"
    )
    try:
        outputs = system.run_script("milter-nb setup --write", status=1), *system.run_doctor()
    finally:
        system.run_script(f"rm -r {drop_in}")
    expected = (
        "cannot reach /var/venv/bin/python: it leads through /var/tmp, .* Install Python 3.15 under /opt"
    )
    assert re.search(expected, " ".join(outputs[0].split()))
    assert any(re.match(f"FAULT .*{expected}", finding) for finding in outputs[1:])


def test_removal_waits_for_postfix_dovecot_and_systemd(system):
    """This test must run last, because it uninstalls the shared system."""
    setup_output = system.run_script("milter-nb setup --remove", status=1)
    for retained_path in (
        "/etc/dovecot/milter-nb/junk.sieve",
        "/usr/local/lib/systemd/system/milter-nb.service",
    ):
        assert system.resolve_path(retained_path).exists()
    system.run_setup_steps(setup_output)
    assert "/var/lib/milter-nb" in system.run_script("milter-nb setup --remove")
    assert system.run_script("postconf -h smtpd_milters non_smtpd_milters").split() == ["unix:other.sock"] * 2
    remaining_paths = system.run_script(
        "find /etc /usr/local/lib/*.d /usr/local/lib/systemd /usr/local/share -path '*milter-nb*'"
    )
    assert remaining_paths.split() == ["/etc/milter-nb", "/etc/milter-nb/config.toml"]
    assert system.resolve_path("/var/lib/milter-nb/lessons.mdb").exists()
    assert "milter-nb" not in system.run_script("doveconf -n; cat /etc/dovecot/dovecot.conf")
