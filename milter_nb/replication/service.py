"""Runs one host's relay."""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn

import redis

from milter_nb.config import Settings
from milter_nb.errors import RelayError, StoreError
from milter_nb.processes import fork_child
from milter_nb.replication.correspondents import CorrespondentReplicator
from milter_nb.replication.member import MemberRole
from milter_nb.replication.protocol import CA_SETTING, POLL_SECONDS, create_client
from milter_nb.replication.trainer import TrainerRole
from milter_nb.tls import get_certificate_remedy


def run_relay(settings: Settings, log: Callable[[str], None]) -> NoReturn:
    """Run the relay for `settings.redis_role` until it is killed or fails. `log` receives status lines."""
    client = create_client(settings.redis_url or "")  # redis-py reconnects after a fork.
    replicator = CorrespondentReplicator(settings, client, log)
    # A separate process, so that correspondents do not wait for a fit. A thread would make forking unsafe.
    child_pid = fork_child(partial(_share_correspondents, replicator, log))
    role = (MemberRole if settings.is_member else TrainerRole)(settings, client, log)
    _run_loop(
        role.run_once,
        f"relaying as {settings.redis_role}",
        log,
        lambda: not os.waitpid(child_pid, os.WNOHANG)[0],
    )
    raise RelayError("the sharing of correspondents has failed. Start the relay again.")


def _share_correspondents(replicator: CorrespondentReplicator, log: Callable[[str], None]) -> None:
    try:
        _run_loop(replicator.run_once, "sharing correspondents", log)
    except Exception as error:
        log(f"warning: sharing correspondents failed: {error!r}")


def _run_loop(
    step: Callable[[], None],
    activity: str,
    log: Callable[[str], None],
    should_continue: Callable[[], bool] = lambda: True,
) -> None:
    """Call `step` while `should_continue()`, retrying after errors. Log `activity`, or the error, when it
    changes.
    """
    last_status = ""
    while should_continue():
        try:
            step()
            status = activity
        except (redis.RedisError, RelayError, StoreError) as error:
            status = f"warning: not {activity}: {str(error).rstrip('.')}."
            if isinstance(error, redis.exceptions.NoPermissionError):
                status += " Give the Redis user the rules in docs/several-hosts.md."
            elif remedy := get_certificate_remedy(error, CA_SETTING):
                status += f" {remedy}"
            status += " Trying again until it works."
            time.sleep(POLL_SECONDS)
        if status != last_status:
            log(last_status := status)
