"""Reading corrections from the spool directory."""

import os
import pwd
import socket
import subprocess

import pytest

from milter_nb.config import Settings
from milter_nb.errors import SourceError
from milter_nb.sources import NotMail
from milter_nb.sources.spool import Correction, read_corrections, remove_correction
from tests.support.dovecot import CONTRIB
from tests.support.mailboxes import build_minimal_message, call_as_user, needs_root

CURRENT_USER = next(
    (user.pw_name for user in pwd.getpwall() if user.pw_uid == os.geteuid()), str(os.geteuid())
)
NOBODY_UID = 65534


def read_spool(spool, **overrides):
    return list(read_corrections(Settings(spool=str(spool), **overrides)))


def write_spool_file(path, user=CURRENT_USER, mtime=1000):
    path.write_bytes(f"milter-nb spam {user}\n".encode() + build_minimal_message(1))
    os.utime(path, (mtime, mtime))
    return path


def test_a_file_written_by_the_hook_remains_until_it_is_removed(tmp_path):
    hook = (CONTRIB / "spool-correction").read_text().replace("/var/spool/milter-nb", str(tmp_path))
    user = "zoë $(x) %s@example.org"
    subprocess.run(
        ["sh", "-c", hook, "hook", "ham-append", user], input=build_minimal_message(1), env={}, check=True
    )
    [file] = tmp_path.iterdir()
    for _ in range(2):
        [correction] = read_spool(tmp_path, spool_trusted_users=(CURRENT_USER,))
        assert correction == Correction(
            user, False, build_minimal_message(1), str(file), True, file.stat().st_mtime
        )
    remove_correction(correction)
    assert read_spool(tmp_path) == []


def test_a_missing_spool_is_empty(tmp_path):
    assert read_spool(tmp_path / "absent") == []


def test_corrections_are_sorted_by_mtime_and_then_by_pid(tmp_path):
    names_and_mtimes = [("ready.50.z", 1000), ("ready.9.y", 1001), ("ready.10.x", 1001)]
    paths = [str(write_spool_file(tmp_path / name, mtime=mtime)) for name, mtime in names_and_mtimes]
    assert [correction.path for correction in read_spool(tmp_path)] == paths


def test_invalid_files_are_reported_once_and_a_partial_file_is_kept(public_path, tmp_path):
    spool, target = public_path, write_spool_file(tmp_path / "target")
    (spool / "part.fresh").write_text("")
    (spool / "ready.0.directory").mkdir()
    write_spool_file(spool / "part.stale")
    write_spool_file(spool / "stray")
    write_spool_file(spool / "ready.1.shared", user="<>")
    write_spool_file(spool / "ready.2.escape", user="a\x1b[2J")
    (spool / "ready.3.garbage").write_bytes(b"\xff\0")
    (spool / "ready.4.empty").write_text(f"milter-nb ham {CURRENT_USER}\n")
    (spool / "ready.5.symlink").symlink_to(target)
    os.link(target, spool / "ready.6.hardlink")
    os.mkfifo(spool / "ready.7.fifo")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(spool / "ready.8.socket"))
    assert [type(result) for result in read_spool(spool)] == [NotMail] * 10
    assert read_spool(spool) == []
    assert sorted(os.listdir(spool)) == ["part.fresh", "ready.0.directory"]
    assert target.exists()


@needs_root
@pytest.mark.parametrize(
    ("uid", "user", "overrides", "is_accepted"),
    [
        (0, "ann@example.org", {}, True),
        (NOBODY_UID, "ann@example.org", {}, False),
        (NOBODY_UID, "ann@example.org", {"spool_trusted_users": ("nobody",)}, True),
        (NOBODY_UID, "nobody", {}, True),
        (NOBODY_UID, "nobody@example.org", {}, False),
        (NOBODY_UID, "Nobody@example.org", {"owner_domain": "example.org"}, True),
        (54321, "ann", {}, False),
        (54321, "ann", {"spool_trusted_users": ("54321",)}, True),
    ],
)
def test_only_a_trusted_uid_may_name_another_user(tmp_path, uid, user, overrides, is_accepted):
    file = write_spool_file(tmp_path / "ready.1.x", user)
    os.chown(file, uid, -1)
    [result] = read_spool(tmp_path, **overrides)
    assert isinstance(result, Correction) == is_accepted == file.exists()


def test_an_unreadable_file_is_an_error_and_is_kept(public_path):
    public_path.chmod(0o777)
    file = write_spool_file(public_path / "ready.1.x")
    file.chmod(0)
    with pytest.raises(SourceError, match="CAP_DAC_READ_SEARCH"):
        call_as_user(NOBODY_UID, lambda: read_spool(public_path))
    assert file.exists()
