"""Reports the SASL logins that the milter has found sending spam in bulk."""

import shlex
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from milter_nb.config import Settings
from milter_nb.doctor.findings import Finding, make_error, make_ok, make_warning
from milter_nb.errors import StoreError
from milter_nb.escaping import escape_unprintable
from milter_nb.stats.bursts import HijackedLogin, read_hijacked_logins
from milter_nb.stats.logins import decrypt_name
from milter_nb.store.model_file import read_summary


def check_hijacked_logins(settings: Settings) -> Iterator[Finding]:
    if logins := [*read_hijacked_logins(settings, time.time())]:
        yield from (_describe_login(login, settings) for login in logins)
        return
    with suppress(StoreError):  # `check_training` reports a corrupt model file.
        summary = read_summary(Path(settings.db))
        if summary and not any(settings.count_missing_examples(summary.model, summary.spam, summary.ham)):
            yield make_ok("No login is sending spam in bulk.")
        elif settings.hold_outgoing:
            yield make_warning(
                "hold_outgoing has no effect yet: outgoing spam is not detected with so few lessons.",
                "`milter-nb status` says how many are needed.",
            )


def _describe_login(login: HijackedLogin, settings: Settings) -> Finding:
    burst, name = login.burst, decrypt_name(login.encrypted_name, settings)
    subject = f"The login {escape_unprintable(name)}" if name else "A login, named in the milter's log,"
    since = time.strftime("%Y-%m-%d %H:%M", time.localtime(burst.started_at))
    if settings.hold_outgoing:
        effect, queue_remedy = "Its mail goes to Postfix's hold queue.", "Release or delete its held mail"
    else:
        effect, queue_remedy = "Its mail is still delivered: hold_outgoing is off.", "Check the mail queue"
    return make_error(
        f"{subject} has sent spam in bulk, and is probably hijacked: {burst.spam_count:,} messages to "
        f"{burst.delivery_count:,} recipients since {since}. {effect}",
        f"Change its password, then `rm {shlex.quote(str(login.path))}`. {queue_remedy}: "
        'see "Stop a hijacked account" in docs/requests.md.',
    )
