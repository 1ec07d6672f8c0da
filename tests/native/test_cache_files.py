"""A cache file is read only if it is current and no less trusted user could have written it."""

import os
import stat

import pytest

from milter_nb.native import cache_files

OTHER_UID = 54321


@pytest.fixture
def path(tmp_path):
    previous_umask = os.umask(0o077)
    try:
        assert cache_files.prepare_directory(tmp_path / "cache")
        cache_files.write_file(tmp_path / "cache/kernel", b"key", b"code")
    finally:
        os.umask(previous_umask)
    assert cache_files.read_file(tmp_path / "cache/kernel", b"key") == b"code"
    return tmp_path / "cache/kernel"


def test_all_users_can_read_whatever_the_umask(path):
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, path)] == [0o755, 0o644]


def test_a_file_with_another_key_is_a_miss(path):
    assert cache_files.read_file(path, b"new key") is None


@pytest.mark.parametrize("mode", [0o775, 0o757])
@pytest.mark.parametrize("name", ["", "kernel"])
def test_a_path_that_others_can_write_is_a_miss(path, name, mode):
    (path.parent / name).chmod(mode)
    assert cache_files.read_file(path, b"key") is None


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
@pytest.mark.parametrize("name", ["", "kernel"])
def test_a_path_that_another_user_owns_is_a_miss(path, name):
    os.chown(path.parent / name, OTHER_UID, -1)
    assert cache_files.read_file(path, b"key") is None


def test_the_private_directory_replaces_an_unusable_shared_one(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv(cache_files.SHARED_DIRECTORY_VARIABLE, str(tmp_path / "file/shared"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "unit"))
    assert cache_files.find_writable_directory() == tmp_path / "unit/kernels"
    monkeypatch.delenv("NUMBA_CACHE_DIR")
    assert cache_files.find_writable_directory() == tmp_path / "user/milter-nb"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert cache_files.find_writable_directory() is None
