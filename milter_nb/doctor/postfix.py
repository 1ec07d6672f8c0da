"""Checks that Postfix uses the milter, accepts mail while it is down, and has no conflicting filter."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from milter_nb.config import Settings
from milter_nb.doctor.findings import HEADER_CONFLICT_REMEDY, Finding, make_error, make_ok, make_warning
from milter_nb.doctor.rights import is_writable_by_user
from milter_nb.host.dovecot import find_program
from milter_nb.host.postfix import Postconf, Service, format_milter_entry, parse_entry_address, split_list

_PORT_25 = re.compile(r"(?:.*:)?(?:smtp|25)/inet|smtpd/pass")
_LOOPBACK = ("127.", "localhost:", "[::1]:")
_SPAM_FILTER = re.compile(r"spamass|spam[cd]|:11332\b", re.IGNORECASE)  # 11332 is rspamd's port.
_ACTION = re.compile(r"default_action\s*=\s*(\w+)")
_RELOAD = "`postfix reload`"


def check_postfix(settings: Settings, directory: str | None) -> Iterator[Finding]:
    if not find_program("postconf"):
        yield make_warning("Postfix is not on this host, so it was not checked.", "Run doctor where it is.")
        return
    postfix = Postconf(directory)
    servers = postfix.list_smtp_servers()
    entry = format_milter_entry(settings.listen, postfix.main["queue_directory"])
    bypasses = {server.name: _check_bypass(settings, server, entry) for server in servers}
    filtered = [server for server in servers if not bypasses[server.name]]
    findings = [finding for server in filtered for finding in _check_server(settings, server, entry)]
    public = [server for server in servers if _PORT_25.fullmatch(server.name)]
    findings += filter(None, (bypasses[server.name] for server in public or ([] if filtered else servers)))
    if not servers:
        findings.append(make_error("Postfix runs no smtpd.", "Turn on the smtp service in master.cf."))
    findings += [
        finding for server in public or filtered for finding in _check_other_filters(settings, server)
    ]
    yield from dict.fromkeys(findings)
    for server in public if settings.report_mailbox else ():
        if server.settings.get("smtpd_hide_client_session", "").lower() == "yes":
            yield make_error(
                f"Postfix's {server.name} hides client sessions, so unauthenticated mail to report_mailbox "
                "can pass for a user's report.",
                "Set smtpd_hide_client_session only on the submission services, in master.cf.",
            )
    if filtered:
        yield from _check_other_ports(
            [service for service in servers if service not in public], filtered, entry
        )
    if postfix.global_service.find_own_entries(settings.listen, "non_smtpd_milters"):
        yield make_error(
            "non_smtpd_milters lists the milter, so mail from sendmail leaves the site with our headers.",
            f"`{postfix.build_removal_command(settings.listen, 'non_smtpd_milters')}`, and {_RELOAD}",
        )
    yield from _check_delivery(postfix)


def _check_bypass(settings: Settings, server: Service, entry: str) -> Finding | None:
    """Return an error if mail through `server` bypasses the milter. `entry` is the recommended entry."""
    if not server.find_own_entries(settings.listen):
        milters = server.settings["smtpd_milters"] or "empty"
        text = f"Postfix's {server.name} does not use {settings.listen}: its smtpd_milters is {milters}."
        remedy = f"Put `{entry}` in smtpd_milters, and run {_RELOAD}."
        if server.is_chrooted and settings.listen.startswith("unix:"):
            queue = server.settings["queue_directory"]
            remedy += f" That smtpd is chrooted: the socket must be below {queue}, and named from there."
        return make_error(text, remedy)
    if "no_milters" in split_list(server.settings["receive_override_options"].lower()):
        return make_error(
            f"Postfix's {server.name} has receive_override_options = no_milters, so the milter gets no mail.",
            f"Keep that word for the return port of a content filter, in master.cf. Then run {_RELOAD}.",
        )
    if server.settings["smtpd_proxy_filter"]:
        return make_error(
            f"Postfix's {server.name} has an smtpd_proxy_filter, so the milter gets no mail.",
            f"Run that filter as a content_filter or as a milter instead. Then run {_RELOAD}.",
        )
    return None


def _check_server(settings: Settings, server: Service, entry: str) -> Iterator[Finding]:
    own_entry, *duplicates = server.find_own_entries(settings.listen)
    yield make_ok(f"Postfix's {server.name} uses the milter.")
    if duplicates:
        yield make_error("smtpd_milters lists the milter more than once.", "Keep one entry.")
    action_match = _ACTION.search(own_entry)
    if (
        action := (action_match[1] if action_match else server.settings["milter_default_action"]).lower()
    ) == "accept":
        yield make_ok("Postfix accepts mail while the milter is down.")
    else:
        text = f"While the milter is down, Postfix's action on mail is {action}."
        yield make_error(text, f"Write it in smtpd_milters as `{entry}`, and run {_RELOAD}.")
    if not {"{auth_authen}", "auth_authen"} & {*split_list(server.settings["milter_mail_macros"])}:
        yield make_error(
            "milter_mail_macros lacks {auth_authen}, so the milter takes your users' mail for incoming.",
            f"Add {{auth_authen}} to milter_mail_macros, and run {_RELOAD}.",
        )
    if settings.listen.startswith("unix:") and os.path.exists(settings.listen[5:]):
        yield _check_socket_access(
            Path(settings.listen[5:]), parse_entry_address(own_entry).partition(":")[2], server
        )


def _check_socket_access(socket: Path, configured_path: str, server: Service) -> Finding:
    user = server.settings["mail_owner"]
    effective_path = (
        f"./{configured_path}" if server.is_chrooted or configured_path[:1] != "/" else configured_path
    )
    is_accessible = is_writable_by_user(user, effective_path, server.settings["queue_directory"])
    if is_accessible is None:
        return make_warning(f"Whether {user} can reach the socket was not checked.", "Run doctor as root.")
    if is_accessible:
        return make_ok(f"The user {user} can reach the socket.")
    return make_error(
        f"The user {user} cannot reach {socket}, so mail is not filtered.",
        f"`cd {socket.parent};` `chgrp {user} . {socket.name};` `chmod 2750 .;` `chmod 660 {socket.name}`",
    )


def _check_other_ports(others: list[Service], filtered: list[Service], entry: str) -> Iterator[Finding]:
    for server in others:
        if server.name.startswith(_LOOPBACK):
            if server in filtered and any(
                service.settings["content_filter"] for service in filtered if service != server
            ):
                yield make_warning(
                    f"If the content filter returns mail to {server.name}, it is scored again as local.",
                    "Give that service `-o receive_override_options=no_milters` in master.cf.",
                )
        elif server not in filtered and server.settings["smtpd_sasl_auth_enable"].lower() == "yes":
            yield make_warning(
                f"The milter does not see what users send through {server.name}, "
                "so it will not know the replies.",
                f"Put `{entry}` in that service's smtpd_milters, in master.cf.",
            )


def _check_other_filters(settings: Settings, server: Service) -> Iterator[Finding]:
    if settings.header_prefix.lower() != Settings.header_prefix.lower():
        return
    for name in ("smtpd_milters", "content_filter"):
        for other in split_list(server.settings[name]):
            if _SPAM_FILTER.search(other):
                yield make_error(
                    f"{other} in {name} is a spam filter that writes X-Spam- headers too.",
                    HEADER_CONFLICT_REMEDY,
                )
            elif name != "smtpd_milters" or re.search("amavis|mimedefang", other):
                yield make_warning(
                    f"{other} in {name} may write X-Spam- headers too.", f"If so: {HEADER_CONFLICT_REMEDY}"
                )


def _check_delivery(postfix: Postconf) -> Iterator[Finding]:
    routes = (
        value for name, value in postfix.main.items() if re.search("transport$|^mailbox_command$", name)
    )
    has_lookup_tables = any(
        postfix.main[name] for name in ("transport_maps", "mailbox_transport_maps", "mailbox_command_maps")
    )
    if (
        find_program("doveconf")
        and not has_lookup_tables
        and not re.search("lmtp|dovecot|lda", " ".join(routes))
    ):
        yield make_warning(
            "Postfix does not seem to deliver through Dovecot, so no Sieve rule would move spam to Junk.",
            "Set mailbox_transport or virtual_transport to Dovecot's LMTP service.",
        )
