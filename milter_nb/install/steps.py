"""The commands that `setup` leaves to the postmaster, and the files that must stay until they are run."""

import os
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from milter_nb.config import DEFAULT_FILE, Settings
from milter_nb.host.dovecot import Doveconf
from milter_nb.host.postfix import Postconf, format_milter_entry
from milter_nb.install import dovecot
from milter_nb.install.manifest import Manifest

_CRON_FILE = "/etc/cron.d/milter-nb"
_DELETE_INCLUDE = r"/^!include.*\(95-milter-nb\|milter-nb.dovecot-\)/d"
_RELOAD_DOVECOT = ["doveadm reload", f"sievec {dovecot.DIRECTORY}"]


class Step(NamedTuple):
    """Shell `commands` for the postmaster to run, and the `purpose` that is printed above them."""

    purpose: str
    commands: list[str]


class RemovalBlocker(NamedTuple):
    """A `reason` why `paths` cannot be removed yet, and the `step` that resolves it."""

    reason: str
    paths: list[str]
    step: Step


def build_install_steps(
    settings: Settings, postfix: Postconf | None, site: Doveconf | None, manifest: Manifest
) -> Iterator[Step]:
    """Yield the steps that finish an installation. `postfix` or `site` is None if that server is absent."""
    services = ["systemd-sysusers milter-nb.conf", "systemd-tmpfiles --create milter-nb.conf"]
    services += [
        "systemctl daemon-reload",
        "systemctl enable milter-nb.service",
        "systemctl restart milter-nb",
    ]
    if not manifest.resolve_path(_CRON_FILE).exists():
        services.append("systemctl enable --now milter-nb-train.timer milter-nb-corrections.path")
    yield Step("Start the services.", services)
    if steps := list(_build_postfix_steps(settings, postfix)):
        steps[-1].commands.append(postfix.reload_command if postfix else "postfix reload")
        yield from steps
    if not site:
        yield Step("No Dovecot was found. Once it is set up here, run `milter-nb setup --write` again.", [])
    else:
        junk = dovecot.resolve_junk_mailbox(settings, site)
        description = (
            f"file spam into {junk}, and report moves"
            if manifest.is_filing
            else f"report moves to and from {junk}"
        )
        purpose, link = (
            f"Have Dovecot {site.version} {description}.",
            manifest.resolve_path(dovecot.LEGACY_LINK),
        )
        if link.exists() and not link.is_symlink():
            purpose += (
                f" It reads your own {dovecot.LEGACY_LINK}. To use our file, delete that and run setup again."
            )
            yield Step(purpose, _RELOAD_DOVECOT)
        else:
            commands = [*_build_unlink_commands(manifest), build_include_command(site), *_RELOAD_DOVECOT]
            yield Step(f"{purpose} Our file must be the last that it reads.", commands)
    train_command = "milter-nb-train --spam SPAM_FOLDER --ham HAM_FOLDER"
    yield Step("Teach it, if it is new, and check the whole chain.", [train_command, "milter-nb doctor"])


def build_include_command(site: Doveconf) -> str:
    """Return an idempotent command that makes the include of our file the last line of dovecot.conf."""
    include = f"!include_try {dovecot.DIRECTORY}/dovecot-{min(site.version, '2.4')}.conf"
    return _build_sed_command(site, f"$a {include}", _DELETE_INCLUDE)


def _build_sed_command(config: Doveconf, *expressions: str) -> str:
    options = (word for expression in expressions for word in ("-e", expression))
    return shlex.join(["sed", "-i", "--follow-symlinks", *options, os.path.abspath(config.file)])


def _build_unlink_commands(manifest: Manifest) -> list[str]:
    return (
        [f"rm {dovecot.LEGACY_LINK}"] if os.path.lexists(manifest.resolve_path(dovecot.LEGACY_LINK)) else []
    )


def _build_postfix_steps(settings: Settings, postfix: Postconf | None) -> Iterator[Step]:
    listen = settings.listen
    if postfix and (
        "smtpd_milters" in postfix.unexpanded.get("non_smtpd_milters", "")
        or postfix.global_service.find_own_entries(listen, "non_smtpd_milters")
    ):
        yield Step(
            "Keep milter-nb out of non_smtpd_milters, or mail from sendmail leaves with our headers.",
            [postfix.build_removal_command(listen, "non_smtpd_milters")],
        )
    if postfix and _uses_milter(postfix, listen):
        return
    entry = (
        format_milter_entry(listen, postfix.main["queue_directory"])
        if postfix
        else format_milter_entry(listen)
    )
    postconf = postfix.postconf_command if postfix else "postconf"
    if postfix and not postfix.main["smtpd_milters"]:
        command = f'{postconf} "smtpd_milters={entry}"'
    else:
        command = f'{postconf} "smtpd_milters = $({postconf} -h smtpd_milters) {entry}"'
    yield Step("Add the milter to Postfix. Your other milters stay.", [command])


def _uses_milter(postfix: Postconf, listen: str) -> bool:
    return bool(postfix.global_service.find_own_entries(listen)) or any(
        server.find_own_entries(listen) for server in postfix.list_smtp_servers()
    )


def find_service_blockers(active_config: Doveconf | None, manifest: Manifest) -> Iterator[RemovalBlocker]:
    """Yield the blockers from Dovecot, systemd and cron. `active_config` includes milter-nb's settings."""
    services = _list_service_files(manifest)
    all_values = " ".join(active_config.values.values()) if active_config else ""
    commands = _build_unlink_commands(manifest)
    if commands or dovecot.DIRECTORY in all_values:
        paths = [
            path for path in manifest.digests if path.startswith(dovecot.DIRECTORY) or dovecot.HOOK in path
        ]
        if active_config:
            commands.append(_build_sed_command(active_config, _DELETE_INCLUDE))
        step = Step(
            f"Take milter-nb out of Dovecot, with any setting of your own that names {dovecot.DIRECTORY}.",
            [*commands, "doveadm reload"],
        )
        yield RemovalBlocker("Dovecot still names it", paths, step)
    if enabled := sorted(
        {path.name for path in manifest.resolve_path("/etc/systemd/system").glob("*.wants/milter-nb*")}
    ):
        step = Step("Stop the services.", [f"systemctl disable --now {' '.join(enabled)}"])
        yield RemovalBlocker("the services are still enabled", services, step)
    if manifest.resolve_path(_CRON_FILE).exists():
        yield RemovalBlocker(
            "cron still runs the trainer", services, Step("Stop the training.", [f"rm {_CRON_FILE}"])
        )


def find_postfix_blockers(listen: str, postfix: Postconf, manifest: Manifest) -> Iterator[RemovalBlocker]:
    list_names = [
        name
        for name in ("non_smtpd_milters", "smtpd_milters")
        if postfix.global_service.find_own_entries(listen, name)
    ]
    if list_names or _uses_milter(postfix, listen):
        # A list that is just $smtpd_milters needs no change.
        list_names = [name for name in list_names if postfix.unexpanded.get(name) != "$smtpd_milters"]
        commands = [postfix.build_removal_command(listen, name) for name in list_names]
        purpose = "Take the milter out of Postfix." if list_names else "Take the milter out of master.cf."
        yield RemovalBlocker(
            "Postfix still uses the milter",
            _list_service_files(manifest),
            Step(purpose, [*commands, postfix.reload_command]),
        )


def _list_service_files(manifest: Manifest) -> list[str]:
    return [path for path in manifest.digests if path.startswith(("/usr/local/lib/", str(DEFAULT_FILE)))]
