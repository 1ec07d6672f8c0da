"""Tests another user's file permissions, by running a process as that user."""

import os
import pwd
import subprocess


def is_writable_by_user(user: str, path: str, working_directory: str = "/") -> bool | None:
    """Return whether `user` may write `path`, or None if the check needs root.

    A relative `path` is resolved against `working_directory`.
    """
    if os.geteuid() != 0:
        return None
    try:
        account = pwd.getpwnam(user)
    except KeyError:
        return False
    groups = os.getgrouplist(user, account.pw_gid)
    result = subprocess.run(
        ["test", "-w", path],
        cwd=working_directory,
        user=account.pw_uid,
        group=account.pw_gid,
        extra_groups=groups,
    )
    return result.returncode == 0
